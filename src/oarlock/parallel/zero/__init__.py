"""ZeRO: each data-parallel rank keeps one part of the optimizer's state, of the gradients, and of the parameters."""

from oarlock.parallel.zero.optimizer import shard_optimizer

__all__ = ["shard_optimizer"]
