"""ZeRO (stage 3 is FSDP): shard the optimizer's state, the gradients and the parameters over data-parallel ranks."""

from oarlock.parallel.zero.optimizer import shard_optimizer

__all__ = ["shard_optimizer"]
