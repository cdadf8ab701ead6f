"""Share out the arithmetic of a mixture that picks each expert's rows from the batch by itself.

What a token gets there may depend on all the others, as under a capacity, so the picks are made on the gathered batch.
Every rank then has all of an expert's rows, and would repeat its products. A hint gives each rank a share of them.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from oarlock.layout import REPLICATE, Layout, Shard
from oarlock.parallel.auto import hinting
from oarlock.parallel.experts import stacks
from oarlock.tensor.dispatch import hooks

LEAST_ROWS = 4
"""For each rank. With fewer, as in generation, a product takes the time of reading its weight whatever the rows."""


def _shared_out(actual: Sequence[Layout]) -> list[Layout] | None:
    rows, *weights = actual
    if len(rows.shape) != 2 or rows.splits[0] or any(len(at.shape) > 2 for at in weights):
        return None
    parts = 1
    for axis, (name, size) in enumerate(zip(rows.mesh.names, rows.mesh.shape, strict=True)):
        is_idle = name != "tp" and size > 1 and all(at.placements[axis] == REPLICATE for at in actual)
        split = rows.with_placement(axis, Shard(0))
        if is_idle and rows.shape[0] >= LEAST_ROWS * parts * size and not split.has_empty_shard:
            rows, parts = split, parts * size
    return [rows, *weights] if parts > 1 else None


_HINTS = hinting.ByName(dict.fromkeys(["linear", "matmul", "mm"], _shared_out))


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    hooks.enter(module, _HINTS)


def install(model: nn.Module) -> None:
    undeclared = set(stacks.stacks_of(model)) - set(stacks.routed_stacks(model))
    holders = [module for module in model.modules() if undeclared.intersection(module.parameters(recurse=False))]
    listed = [expert for experts in stacks.listed_experts(model).values() for expert in experts.children()]
    hinting.install(model, holders + listed, _enter)
