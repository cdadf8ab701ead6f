"""Where a table's rows are kept, and how they are saved and loaded."""
