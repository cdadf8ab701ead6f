"""Mixtures of experts: find them, lay their weights out, and run each token where its experts are."""

from oarlock.parallel.experts.operation import adopt
from oarlock.parallel.experts.stacks import stacks_of

__all__ = ["adopt", "stacks_of"]
