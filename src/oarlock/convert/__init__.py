"""Convert `torch.distributed` source code by a table of rules. It is parsed, never run, and torch is not imported."""
