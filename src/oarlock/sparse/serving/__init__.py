"""Export a model's weights to one file, and look them up there."""
