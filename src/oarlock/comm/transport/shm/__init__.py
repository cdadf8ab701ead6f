"""The shared-memory transport, for CPU tensors of ranks on one host."""
