"""PyTorch's helpers for the state of a model and its optimizers, taught to gather and to cut DistTensors too."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as theirs
from torch.distributed.checkpoint.state_dict import StateDictOptions

from oarlock import _torch
from oarlock.tensor.creation import reshard
from oarlock.tensor.dist_tensor import DistTensor, is_dist

__all__ = [
    "StateDictOptions",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]

Options = StateDictOptions | None


def _needs_us(model: nn.Module, options: Options) -> bool:
    """Only whole values need more than PyTorch does, which takes a DistTensor for a plain tensor."""
    return bool(options and options.full_state_dict) and any(map(is_dist, (*model.parameters(), *model.buffers())))


def _sharded(options: Any) -> StateDictOptions:
    return dataclasses.replace(options, full_state_dict=False, broadcast_from_rank0=False, cpu_offload=False)


@torch.no_grad()
def _gathered(state: dict[str, Any], options: Any) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return value.cpu() if options.cpu_offload and isinstance(value, Tensor) else value

    state = _torch.tree.map_leaves(whole, state)
    return {} if options.cpu_offload and dist.get_rank() != 0 else state


def _cut(state: Any, like: Any) -> Any:
    if isinstance(like, DistTensor) and isinstance(state, Tensor) and state.shape == like.shape:
        placed = reshard(state.detach(), like.process_mesh, like._spec.layout.placements)
        return placed if like.is_meta else placed.to(like.device)
    if isinstance(state, dict) and isinstance(like, dict):
        return {key: _cut(value, like.get(key)) for key, value in state.items()}
    return state


def _spread(state: dict[str, Any], like: dict[str, Any], options: Any) -> tuple[dict[str, Any], StateDictOptions]:
    # Without being asked to, PyTorch takes rank 0's values too, since it spreads them with distribute_tensor.
    box = [state if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box, 0)
    return _cut(box[0], like), dataclasses.replace(options, broadcast_from_rank0=False)


def get_model_state_dict(model: nn.Module, *, submodules: Any = None, options: Options = None) -> dict[str, Any]:
    if not _needs_us(model, options):
        return theirs.get_model_state_dict(model, submodules=submodules, options=options)
    return _gathered(theirs.get_model_state_dict(model, submodules=submodules, options=_sharded(options)), options)


def get_optimizer_state_dict(
    model: nn.Module, optimizers: Any, *, submodules: Any = None, options: Options = None
) -> dict[str, Any]:
    if not _needs_us(model, options):
        return theirs.get_optimizer_state_dict(model, optimizers, submodules=submodules, options=options)
    state = theirs.get_optimizer_state_dict(model, optimizers, submodules=submodules, options=_sharded(options))
    return _gathered(state, options)


def get_state_dict(
    model: nn.Module, optimizers: Any, *, submodules: Any = None, options: Options = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    if not _needs_us(model, options):
        return theirs.get_state_dict(model, optimizers, submodules=submodules, options=options)
    states = theirs.get_state_dict(model, optimizers, submodules=submodules, options=_sharded(options))
    return _gathered(states[0], options), _gathered(states[1], options)


def set_model_state_dict(model: nn.Module, model_state_dict: dict[str, Any], *, options: Options = None) -> Any:
    if _needs_us(model, options):
        like = theirs.get_model_state_dict(model, options=_sharded(options))
        model_state_dict, options = _spread(model_state_dict, like, options)
    return theirs.set_model_state_dict(model, model_state_dict, options=options)


def set_optimizer_state_dict(
    model: nn.Module, optimizers: Any, optim_state_dict: dict[str, Any], *, options: Options = None
) -> None:
    if _needs_us(model, options):
        like = theirs.get_optimizer_state_dict(model, optimizers, options=_sharded(options))
        optim_state_dict, options = _spread(optim_state_dict, like, options)
    theirs.set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)


def set_state_dict(
    model: nn.Module,
    optimizers: Any,
    *,
    model_state_dict: dict[str, Any],
    optim_state_dict: dict[str, Any],
    options: Options = None,
) -> Any:
    if not _needs_us(model, options):
        given = {"model_state_dict": model_state_dict, "optim_state_dict": optim_state_dict}
        return theirs.set_state_dict(model, optimizers, **given, options=options)
    if optimizers:
        set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return set_model_state_dict(model, model_state_dict, options=options)
