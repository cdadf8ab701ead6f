"""The files of a checkpoint: its index, its values and its shards."""
