"""The cold rows of a table that has a memory budget."""
