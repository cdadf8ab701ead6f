"""The rows of a table in one process, and the kernels that read and update them."""
