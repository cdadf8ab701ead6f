"""Show where a model's tensors live and what its step sends."""

from oarlock.parallel.explain.blocks import visualize
from oarlock.parallel.explain.report import explain

__all__ = ["explain", "visualize"]
