"""Tie tables to the dense optimizer that was given their parameter, and to `GradScaler`.

The parameter never enters the optimizer's groups, so its `state_dict` and its sharding know nothing of tables.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.engine.batch import is_traced
from oarlock.sparse.table import Table

_held: weakref.WeakKeyDictionary[Any, list[Table]] = weakref.WeakKeyDictionary()


def _take(optimizer: Any, parameter: Any) -> bool:
    if (table := _torch.optim.owner_of_stand_in(parameter)) is None:
        return False
    table.stepper.is_held = True
    if table not in _held.setdefault(optimizer, []):
        _held[optimizer].append(table)
    return True


def _tables(optimizer: Any) -> list[Table]:
    return pending.in_order(table for table in _held.get(optimizer, ()) if table.is_open) if _held else []


def end_step(tables: list[Table], apply: bool) -> None:
    """Apply the waiting gradients, all or none, or else drop them."""
    for table in tables:
        table.stepper.settle()
        if not apply:
            table.proxy.grad = None
    grads = {table: grad for table in tables if (grad := table.stepper.waiting()) is not None}
    pending.check({table: grad.update for table, grad in grads.items()})
    for table, grad in grads.items():
        table.stepper.apply(grad)


def _end_step(tables: list[Table], apply: bool) -> None:
    if is_traced():
        for table in tables:
            registry.operators["step_table"](table.name, apply)
    else:
        end_step(tables, apply)


def _before_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """Before, so that a bad gradient leaves the dense parameters unchanged too."""
    if not _has_closure(args, kwargs) and (tables := _tables(optimizer)):
        # A fused optimizer is told of the scale, and is stepped even after an overflow.
        if getattr(optimizer, "found_inf", False):
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for table in tables:
                if (grad := table.stepper.waiting()) is not None:
                    grad.div_(scale)
        _end_step(tables, apply=True)


def _after_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if _has_closure(args, kwargs):
        _end_step(_tables(optimizer), apply=True)


def _has_closure(args: tuple, kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _zero_grad(optimizer: Any) -> None:
    _end_step(_tables(optimizer), apply=False)


def _gradients_to_unscale(optimizer: Any) -> list[Tensor]:
    grads = [table.stepper.waiting() for table in _tables(optimizer)]
    return [grad.values_of_rows() for grad in grads if grad is not None and not grad.is_unscaled]


def _note_scale(scaler: torch.amp.GradScaler, loss: Tensor) -> None:
    if _torch.optim.stand_ins and loss.requires_grad:
        pending.on_backward(loss, lambda pushes: pushes.note_scale(scaler))


_torch.patches.divert_parameters(_take)
_torch.patches.before_every_step(_before_step)
_torch.patches.after_every_step(_after_step)
_torch.patches.before_every_zero_grad(_zero_grad)
_torch.patches.also_unscale(_gradients_to_unscale)
_torch.patches.after_every_scale(_note_scale)
