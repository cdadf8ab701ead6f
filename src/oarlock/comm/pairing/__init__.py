"""Check that the ranks' calls belong together, and say where they first differed."""
