"""Sequence parallelism (Megatron's): under "tp", norms and residuals are split along the sequence.

A layer's pending sum is reduce-scattered where it would be all-reduced, and gathered again for the next split weight.
The bytes are the same, and a rank saves only its share of the norms' tensors. Both are placement hints, so they change
no value.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.layout import REPLICATE, SUM, Layout, Mesh, Shard
from oarlock.parallel.auto import hinting
from oarlock.parallel.auto.roles import size_of
from oarlock.tensor import DistTensor
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.local import layout_of

LEAST_TOKENS = 256
"""With fewer, activations are small beside the weights, and twice as many collectives would cost more."""


def _tp_axis(layout: Layout) -> int | None:
    return layout.mesh.axis("tp") if size_of(layout.mesh, "tp") > 1 else None


def _scattered(actual: Sequence[Layout]) -> list[Layout] | None:
    if (axis := _tp_axis(actual[0])) is None:
        return None
    shape = next((at.shape for at in actual if at.placements[axis] == SUM and len(at.shape) == 3), None)
    hinted = [at.with_placement(axis, Shard(1)) if at.shape == shape else at for at in actual]
    return None if shape is None or any(at.has_empty_shard for at in hinted) else hinted


def _gathered(position: int) -> hinting.Change:
    """For a product whose tokens are this operand, and whose weight the next. It must not gather the weight."""

    def change(actual: Sequence[Layout]) -> list[Layout] | None:
        if len(actual) < position + 2 or (axis := _tp_axis(actual[0])) is None:
            return None
        x, weight = actual[position : position + 2]
        by_tokens = isinstance(split := x.placements[axis], Shard) and split.dim < len(x.shape) - 1
        if not (by_tokens and isinstance(weight.placements[axis], Shard)):
            return None
        return [*actual[:position], x.with_placement(axis, REPLICATE), *actual[position + 1 :]]

    return change


_HINTS = hinting.ByName(
    dict.fromkeys(["add", "mul", "pow", "square", "to", "float", "layer_norm", "rms_norm"], _scattered)
    | {"linear": _gathered(0), "addmm": _gathered(1)}
)


def _is_long(value: Any) -> bool:
    is_stream = isinstance(value, Tensor) and not value.is_nested and value.ndim == 3 and value.is_floating_point()
    return is_stream and value.shape[0] * value.shape[1] >= LEAST_TOKENS


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    # A reentrant checkpoint's first pass has no grad mode, and its result is the next block's saved input.
    if not (module.training or torch.is_grad_enabled()) or not any(map(_is_long, (*args, *kwargs.values()))):
        return None
    hooks.enter(module, _HINTS)
    # Such a block of `transformers` starts its checkpoint after this hook, so its own sums get no hints. They follow a
    # residual that is split already. A checkpointed function cannot write to its input, so a copy will do.
    if module.training and vars(module).get("gradient_checkpointing") is True and args and _is_long(args[0]):
        return (_split(args[0]), *args[1:]), kwargs
    return None


def _split(stream: Tensor) -> Tensor:
    if not isinstance(stream, DistTensor) or (axis := _tp_axis(layout := layout_of(stream))) is None:
        return stream
    target = layout.with_placement(axis, Shard(1))
    return stream if target == layout or target.has_empty_shard else reshard_to(stream, target)


def install(model: nn.Module, mesh: Mesh) -> None:
    """After the parameters are laid out. It does nothing unless the mesh has "tp"."""
    if size_of(mesh, "tp") > 1 and any(map(_is_stack, model.modules())):
        hinting.install(model, _hinted(model), _enter)


def _is_stack(module: nn.Module) -> bool:
    """A list of blocks, as against a chain of single layers, which has no residuals."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return is_list and any(next(block.children(), None) is not None for block in module.children())


def _hinted(module: nn.Module, depth: int = 0) -> Iterator[nn.Module]:
    """The blocks, their parts that hold matrices, and the layers outside them that do, such as the head.

    Each has hints of its own, since a checkpoint follows only those that are given inside it. `depth` is 1 for a block,
    and 2 for a part.
    """
    is_called = type(module).forward is not nn.Module.forward
    if is_called and any(isinstance(p, DistTensor) and p.ndim > 1 for p in module.parameters(recurse=depth > 0)):
        yield module
    if depth < 2 or not is_called:
        for child in module.children():
            yield from _hinted(child, depth + is_called if depth else int(_is_stack(module)))
