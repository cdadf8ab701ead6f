"""Logs that are lines of text: columns, PaddleRec's slots, and libsvm."""
