"""Turn functions, values and tensors into bytes, and back."""
