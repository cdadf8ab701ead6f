"""Connect workers, and carry messages between them."""
