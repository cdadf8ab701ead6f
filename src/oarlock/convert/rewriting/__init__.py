"""The second stage: match names with rules, and turn the matches into edits of the text."""
