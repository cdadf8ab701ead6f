"""Have accelerate act as in one process. Ranks keep their numbers, so that only the first logs and writes."""

import os
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from oarlock import comm
from oarlock._torch import tree
from oarlock.hf import trl_parts
from oarlock.hf.batches import Batches
from oarlock.parallel.auto import Parallelism, parallelism_of, parallelize
from oarlock.parallel.loading.generators import Generators
from oarlock.tensor import DistTensor


def _one_process() -> dict[str, Any]:
    rank = comm.rank()
    local = int(os.environ.get("LOCAL_RANK", rank)) if comm.world_size() > 1 else 0
    fields = {"process_index": rank, "local_process_index": local, "num_processes": 1}
    return {**fields, "distributed_type": DistributedType.NO, "backend": None}


def one_process_state(device: torch.device) -> PartialState:
    """Unlike accelerate's own, it is not shared, so making other `TrainingArguments` does not reset it."""
    state = object.__new__(PartialState)
    vars(state).update(_one_process(), device=device, debug=False, fork_launched=False, _cpu=device.type == "cpu")
    return state


def act_as_one_process(device: torch.device) -> None:
    """For the functions of accelerate that a trainer calls. The first rank may still prepare files for the others."""
    fields = {**_one_process(), "device": device, "wait_for_everyone": comm.barrier}
    PartialState._shared_state.update(vars(one_process_state(device)) | PartialState._shared_state | fields)
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state.update(fields)


def whole(value: Any) -> Any:
    return tree.map_tensors(lambda tensor: tensor.full_tensor() if isinstance(tensor, DistTensor) else tensor, value)


def spread(model: nn.Module, like: Parallelism | None = None) -> Parallelism:
    """`parallelize`, which leaves a model that has been through it as it is. It draws no random number."""
    options: dict[str, Any] = {"mesh": like.mesh, "zero": like.zero} if like and not parallelism_of(model) else {}
    with Generators().unchanged():
        found = parallelism_of(parallelize(model, **options))
    assert found is not None
    return found


class ShardedAccelerator(Accelerator):
    takes_sharded_models = True
    is_every_rank_main = False
    parallelism: Parallelism
    held_back: list[Tensor] | None = None
    """While it is a list, `backward` leaves its loss there, for a pipeline's schedule to start from."""

    @property
    def is_main_process(self) -> bool:
        return self.is_every_rank_main or comm.rank() == 0

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not getattr(model, "_is_accelerate_prepared", False):
            # A reference model comes here unsharded, and a trainer may have replaced its own model's forward.
            spread(model, self.parallelism)
            trl_parts.run_fused_head_on_shards()
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        act_as_one_process(self.device)
        if isinstance(data_loader, Batches):
            return data_loader
        return Batches(super().prepare_data_loader(data_loader, *args, **kwargs), self.parallelism, self.device)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.held_back is None:
            return super().backward(loss, **kwargs)
        loss = loss / self.gradient_accumulation_steps
        return self.held_back.append(loss if self.scaler is None else self.scaler.scale(loss))

    def gather(self, tensor: Any) -> Any:
        return whole(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return super().gather_for_metrics(whole(input_data), use_gather_object)

    def reduce(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().reduce(whole(tensor), *args, **kwargs)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor
