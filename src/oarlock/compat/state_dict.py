"""PyTorch's helpers for the state of a model and its optimizers, extended to gather and to shard DistTensors."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions

from oarlock import _torch
from oarlock.tensor.creation import reshard
from oarlock.tensor.dist_tensor import DistTensor, is_dist
from oarlock.tensor.local import layout_of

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


def _needs_full_tensors(model: nn.Module, options: Options) -> bool:
    """PyTorch takes a DistTensor for a plain tensor, which is wrong only with `full_state_dict`."""
    return bool(options and options.full_state_dict) and any(map(is_dist, (*model.parameters(), *model.buffers())))


def _sharded(options: Any) -> StateDictOptions:
    return dataclasses.replace(options, full_state_dict=False, broadcast_from_rank0=False, cpu_offload=False)


@torch.no_grad()
def _gathered(state: dict[str, Any], options: Any) -> dict[str, Any]:
    def gather(value: Any) -> Any:
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return value.cpu() if options.cpu_offload and isinstance(value, Tensor) else value

    state = _torch.tree.map_leaves(gather, state)
    return {} if options.cpu_offload and dist.get_rank() != 0 else state


def _shard_like(state: Any, like: Any) -> Any:
    if isinstance(like, DistTensor) and isinstance(state, Tensor) and state.shape == like.shape:
        placed = reshard(state.detach(), like.process_mesh, layout_of(like).placements)
        return placed if like.is_meta else placed.to(like.device)
    if isinstance(state, dict) and isinstance(like, dict):
        return {key: _shard_like(value, like.get(key)) for key, value in state.items()}
    return state


def _broadcast_and_shard(
    state: dict[str, Any], like: dict[str, Any], options: Any
) -> tuple[dict[str, Any], StateDictOptions]:
    # PyTorch takes rank 0's values even without `broadcast_from_rank0`, since it calls distribute_tensor.
    box = [state if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box, 0)
    return _shard_like(box[0], like), dataclasses.replace(options, broadcast_from_rank0=False)


def get_model_state_dict(model: nn.Module, *, submodules: Any = None, options: Options = None) -> dict[str, Any]:
    """Return a model's state. Every rank must call it.

    Args:
        model: The module.
        submodules: Keep only what belongs to these.
        options: A `StateDictOptions`. With `full_state_dict`, DistTensors are gathered.
    """
    if not _needs_full_tensors(model, options):
        return state_dict.get_model_state_dict(model, submodules=submodules, options=options)
    return _gathered(state_dict.get_model_state_dict(model, submodules=submodules, options=_sharded(options)), options)


def get_optimizer_state_dict(
    model: nn.Module, optimizers: Any, *, submodules: Any = None, options: Options = None
) -> dict[str, Any]:
    """Return optimizers' state, by parameter name. Every rank must call it.

    Args:
        model, optimizers: The module, and its optimizer or several.
        submodules: Keep only what belongs to these.
        options: A `StateDictOptions`. With `full_state_dict`, DistTensors are gathered.
    """
    if not _needs_full_tensors(model, options):
        return state_dict.get_optimizer_state_dict(model, optimizers, submodules=submodules, options=options)
    state = state_dict.get_optimizer_state_dict(model, optimizers, submodules=submodules, options=_sharded(options))
    return _gathered(state, options)


def get_state_dict(
    model: nn.Module, optimizers: Any, *, submodules: Any = None, options: Options = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a model's state and its optimizers'. Every rank must call it.

    Args:
        model, optimizers: The module, and its optimizer or several.
        submodules: Keep only what belongs to these.
        options: A `StateDictOptions`. With `full_state_dict`, DistTensors are gathered.
    """
    if not _needs_full_tensors(model, options):
        return state_dict.get_state_dict(model, optimizers, submodules=submodules, options=options)
    states = state_dict.get_state_dict(model, optimizers, submodules=submodules, options=_sharded(options))
    return _gathered(states[0], options), _gathered(states[1], options)


def set_model_state_dict(model: nn.Module, model_state_dict: dict[str, Any], *, options: Options = None) -> Any:
    """Load a model's state, and return the missing and unexpected keys. Every rank must call it.

    Args:
        model: The module.
        model_state_dict: As `get_model_state_dict` gives it.
        options: A `StateDictOptions`. With `full_state_dict`, rank 0's values are broadcast and sharded.
    """
    if _needs_full_tensors(model, options):
        like = state_dict.get_model_state_dict(model, options=_sharded(options))
        model_state_dict, options = _broadcast_and_shard(model_state_dict, like, options)
    return state_dict.set_model_state_dict(model, model_state_dict, options=options)


def set_optimizer_state_dict(
    model: nn.Module, optimizers: Any, optim_state_dict: dict[str, Any], *, options: Options = None
) -> None:
    """Load optimizers' state. Every rank must call it.

    Args:
        model, optimizers: The module, and its optimizer or several.
        optim_state_dict: As `get_optimizer_state_dict` gives it.
        options: A `StateDictOptions`. With `full_state_dict`, rank 0's values are broadcast and sharded.
    """
    if _needs_full_tensors(model, options):
        like = state_dict.get_optimizer_state_dict(model, optimizers, options=_sharded(options))
        optim_state_dict, options = _broadcast_and_shard(optim_state_dict, like, options)
    state_dict.set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)


def set_state_dict(
    model: nn.Module,
    optimizers: Any,
    *,
    model_state_dict: dict[str, Any],
    optim_state_dict: dict[str, Any],
    options: Options = None,
) -> Any:
    """Load both states, and return the model's missing and unexpected keys. Every rank must call it.

    Args:
        model, optimizers: The module, and its optimizer or several.
        model_state_dict, optim_state_dict: As `get_state_dict` gives them.
        options: A `StateDictOptions`. With `full_state_dict`, rank 0's values are broadcast and sharded.
    """
    if not _needs_full_tensors(model, options):
        given = {"model_state_dict": model_state_dict, "optim_state_dict": optim_state_dict}
        return state_dict.set_state_dict(model, optimizers, **given, options=options)
    if optimizers:
        set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return set_model_state_dict(model, model_state_dict, options=options)
