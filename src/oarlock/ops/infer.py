"""Shapes, dtypes and sequence offsets (LoD) of an operator's outputs, worked out without running it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from oarlock.ops.declaration import Declaration, Inference, RegistryError


def _axis(shape: list[int], dim: int) -> int:
    if not -len(shape) <= dim < len(shape):
        raise RegistryError(f"dimension {dim} is out of range for shape {shape}")
    return dim


def _joined(shape: list[int], group: Sequence[int], dim: int) -> list[int]:
    shape[_axis(shape, dim)] *= len(group)
    return shape


def _divided(shape: list[int], group: Sequence[int], dim: int) -> list[int]:
    if shape[_axis(shape, dim)] % len(group):
        raise RegistryError(f"dimension {dim} of shape {shape} does not divide among {len(group)} ranks. Pad it first")
    shape[dim] //= len(group)
    return shape


def _exchanged(shape: list[int], group: Sequence[int], sent: Sequence[int], received: Sequence[int]) -> list[int]:
    if not sent and not received:
        return _joined(_divided(shape, group, 0), group, 0)
    if not len(sent) == len(received) == len(group) or sum(sent) != shape[_axis(shape, 0)]:
        raise RegistryError(
            f"sent={list(sent)} and received={list(received)} need one count for each of {len(group)} ranks,"
            f" and sent must add up to the rows of shape {shape}"
        )
    return [sum(received), *shape[1:]]


# A rule takes the shape of the `like` argument, and then whichever arguments of the operator it names.
SHAPE_RULES: dict[str, Callable[..., list[int]]] = {"joined": _joined, "divided": _divided, "exchanged": _exchanged}
RULE_ARGUMENTS = {name: list(inspect.signature(rule).parameters)[1:] for name, rule in SHAPE_RULES.items()}


def _empty(rule: Inference, like: torch.Tensor, values: Mapping[str, Any]) -> torch.Tensor:
    shape = list(like.shape)
    if rule.shape:
        shape = SHAPE_RULES[rule.shape](shape, *(values[name] for name in RULE_ARGUMENTS[rule.shape]))
    if rule.append:
        shape.append(values[rule.append])
    return like.new_empty(shape, dtype=rule.dtype)


def empty_outputs(declaration: Declaration, *args: Any, **kwargs: Any) -> Any:
    """Uninitialised, contiguous tensors in the form that this call returns."""
    values = declaration.named(*args, **kwargs)
    outputs: list[Any] = []
    try:
        for output in declaration.returns:
            rule = declaration.infer[output.name]
            like = values[rule.like]
            outputs.append([_empty(rule, x, values) for x in like] if output.is_list else _empty(rule, like, values))
    except RegistryError as error:
        raise RegistryError(f"{declaration.name}: {error}.") from None
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def output_lods(declaration: Declaration, lods: Mapping[str, Any]) -> dict[str, Any]:
    """The LoD of each output, given those of the arguments (for a list, a list of them). None means no LoD."""
    return {name: lods.get(rule.lod) if rule.lod else None for name, rule in declaration.infer.items()}
