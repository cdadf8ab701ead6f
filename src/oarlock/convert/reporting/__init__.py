"""The last stage: the JSON report, the summary and the diff."""
