"""A running worker: calls, futures, references and autograd contexts."""
