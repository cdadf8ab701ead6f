"""Passes that optimise a graph, or check it against other ranks' graphs."""
