"""Run a model's training step on fake tensors, with no weights and no other rank."""
