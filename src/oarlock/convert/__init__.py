"""Convert `torch.distributed` source code by a table of rules. It is parsed, never run, and torch is not imported.

`project` takes a file or a folder through `reading` and `rewriting`, and `reporting` describes the result.
"""
