"""Change a tensor's layout or mesh, and keep its value."""
