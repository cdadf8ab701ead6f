"""`TrainingArguments` as one process would have them at the global batch size, and the options that cannot hold."""

import copy
import copyreg
import functools
import os
import re
from typing import Any

from oarlock import comm
from oarlock.comm.devices import leave_first_gpu
from oarlock.errors import UnsupportedError
from oarlock.hf.accelerator import one_process_state

_SHARDING = "oarlock shards the model. Remove it, and call ol.parallelize(model, mesh, zero=3) for FSDP or ZeRO"
_REFUSED = {
    "fsdp": _SHARDING,
    "deepspeed": _SHARDING,
    "parallelism_config": "oarlock shards the model. Remove it, and give ol.parallelize a mesh",
    "torch_compile": "it would compile for each length. Remove it, and compile the blocks after ol.parallelize",
    "use_liger_kernel": "its kernels cannot read sharded tensors. Remove it",
    "activation_offloading": "it would offload each rank's shards by their memory. Use gradient_checkpointing",
    "auto_find_batch_size": "one rank may run out of memory while the others go on. Set the batch size",
    "save_on_each_node": "each rank writes its own shards. Remove it, and give an output_dir that all hosts share",
}
_LAUNCHED_WITH = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
_RAW_OPTIMIZERS = re.compile("bnb|[48]bit|32bit|paged|lion|ademamix|lomo|layerwise|apex|npu|xla")
"""These hand their parameters' memory to kernels of their own, or step inside backward."""


def require_supported(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise UnsupportedError(f"hf.Trainer cannot take {name}={getattr(args, name)!r}: {reason}.")
    if any("vllm" in name for name in vars(args)) and comm.world_size() > 1:
        raise UnsupportedError(
            f"hf.wrap cannot take a {type(args).__name__}: a trainer that generates as it trains, as GRPO does, seeds "
            "and slices its batches by rank, so it would not give one process's results. Run it without oarlock."
        )
    for name in _LAUNCHED_WITH:
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("1", "true", "yes"):
            raise UnsupportedError(
                f"hf.Trainer cannot run with ACCELERATE_USE_{name} set, as an accelerate configuration does: oarlock "
                "shards the model. Start the script with `oarlock run`."
            )
    if _RAW_OPTIMIZERS.search(name := getattr(args.optim, "value", args.optim)):
        raise UnsupportedError(
            f"hf.Trainer cannot take optim={name!r}, which cannot step sharded parameters. Use one of torch's, such "
            "as 'adamw_torch', and save memory with ol.parallelize(model, zero=3)."
        )


class GlobalBatch:
    """A batch has `per_device_*_batch_size` rows for each rank that splits it."""

    batch_ranks = 1
    stock_class: type
    per_device_train_batch_size: int
    per_device_eval_batch_size: int

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.batch_ranks

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size * self.batch_ranks

    def __reduce_ex__(self, protocol: Any) -> Any:
        """So that `training_args.bin` opens without oarlock."""
        return copyreg._reconstructor, (self.stock_class, object, None), vars(self)  # type: ignore[attr-defined]


@functools.cache
def _with_global_batch(kind: type) -> type:
    return type(kind.__name__, (GlobalBatch, kind), {"stock_class": kind})


def for_one_process(args: Any) -> Any:
    """A copy, since the program may give the original to another trainer."""
    device, gpus = args.device, args.n_gpu
    if device.type == comm.device().type != "cpu" and comm.world_size() > 1:
        leave_first_gpu()  # which arguments that saw no job have chosen, on every rank
        device = comm.device()
    if device.type != "cpu" and hasattr(args, "model_init_kwargs"):
        # TRL reads this from the original, and would spread a reference model over every device that it sees.
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}
    own = copy.copy(args)
    own.__class__ = _with_global_batch(own.__class__)
    own.distributed_state, own._n_gpu = one_process_state(device), min(gpus, 1)
    vars(own)["_setup_devices"] = device
    return own
