"""Turn a graph into something that runs."""
