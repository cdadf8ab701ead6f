"""Autograd over shards: gradients and hooks, custom Functions, the graph's nodes, and function transforms."""
