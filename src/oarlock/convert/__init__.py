"""Convert `torch.distributed` source code by a table of rules. Source is parsed, never run, and torch is not imported."""
