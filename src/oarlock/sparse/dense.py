"""Tie tables to the dense optimizer that was given their parameter, and to `GradScaler`.

The parameter is in the optimizer's groups, for all that read gradients there. The optimizer itself finds none on it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.engine.batch import is_traced
from oarlock.sparse.gradient import in_optimizers
from oarlock.sparse.stand_in import StandIn
from oarlock.sparse.table import Table


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])


def _hold(optimizer: Any) -> None:
    # An unpickled parameter is a plain one until its table, which may come later, takes it up.
    in_optimizers.update(
        {id(p): p for p in _parameters(optimizer) if type(p) in (StandIn, nn.Parameter) and not p.numel()}
    )


def _tables(optimizer: Any) -> list[Table]:
    if not _torch.optim.stand_ins:
        return []
    owners = {_torch.optim.owner_of_stand_in(p) for p in _parameters(optimizer) if type(p) is StandIn}
    return pending.in_order(table for table in owners if table is not None and table.is_open)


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
        table.stepper.keep(grad)


def _end_step(tables: list[Table], apply: bool) -> None:
    if is_traced():
        for table in tables:
            registry.operators["step_table"](table.name, apply)
    else:
        end_step(tables, apply)


def _hide(tables: list[Table]) -> None:
    for table in tables:
        if (grad := table.proxy.grad) is not None:
            table.stepper.hidden, table.proxy.grad = grad, None


def _show(tables: list[Table]) -> None:
    for table in tables:
        if table.proxy.grad is None:
            table.proxy.grad = table.stepper.hidden
        table.stepper.hidden = None


@contextlib.contextmanager
def _hidden(tables: list[Table]) -> Iterator[None]:
    _hide(tables)
    try:
        yield
    finally:
        _show(tables)


def _run_closure(tables: list[Table], closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _show(tables)
    loss = closure(*args, **kwargs)
    _hide(tables)
    return loss


def _before_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """Without a closure the tables step first, so that a bad gradient leaves the dense parameters unchanged too."""
    if not (tables := _tables(optimizer)):
        return None
    if _has_closure(args, kwargs):
        for table in tables:
            table.stepper.awaits_closure = True
    # A fused optimizer is told of the scale, and is stepped even after an overflow.
    elif not getattr(optimizer, "found_inf", False):
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for table in tables:
                if (grad := table.stepper.waiting()) is not None:
                    grad.div_(scale)
        _end_step(tables, apply=True)
    _hide(tables)

    def wrapped(value: Any) -> Any:
        return functools.partial(_run_closure, tables, value) if callable(value) else value

    return (args[0], *map(wrapped, args[1:])), {key: wrapped(value) for key, value in kwargs.items()}


def _after_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    _show(tables := _tables(optimizer))
    if _has_closure(args, kwargs):
        # A step that passes its closure to another, as to `super().step`, is still one step.
        tables = [table for table in tables if table.stepper.awaits_closure]
        for table in tables:
            table.stepper.awaits_closure = False
        _end_step(tables, apply=True)


def _has_closure(args: tuple, kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


@contextlib.contextmanager
def _zero_grad(optimizer: Any) -> Iterator[None]:
    _end_step(tables := _tables(optimizer), apply=False)
    with _hidden(tables):
        yield


@contextlib.contextmanager
def _gradients_to_unscale(optimizer: Any) -> Iterator[list[Tensor]]:
    tables = _tables(optimizer)
    grads = [table.stepper.waiting() for table in tables]
    values = [grad.values_of_rows() for grad in grads if grad is not None and not grad.is_unscaled]
    with _hidden(tables):
        yield values


def _with_tables(optimizer: Any, state: Any) -> Any:
    """Add the tables' parameters to a state that was saved without them, as by 0.1."""
    if not _tables(optimizer) or len(state.get("param_groups", ())) != len(optimizer.param_groups):
        return state
    groups = []
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        places = [i for i, parameter in enumerate(own["params"]) if type(parameter) is StandIn]
        if len(saved["params"]) + len(places) == len(own["params"]):
            saved = {key: list(value) if key in ("params", "param_names") else value for key, value in saved.items()}
            for i in places:
                saved["params"].insert(i, None)
                if "param_names" in saved:
                    saved["param_names"].insert(i, own["param_names"][i] if "param_names" in own else "table")
        groups.append(saved)
    return {**state, "param_groups": groups}


def _note_scale(scaler: torch.amp.GradScaler, loss: Tensor) -> None:
    if _torch.optim.stand_ins and loss.requires_grad:
        pending.on_backward(loss, lambda pushes: pushes.note_scale(scaler))


_torch.patches.after_parameters_given(_hold)
_torch.patches.before_every_optimizer_load(_with_tables)
_torch.patches.before_every_step(_before_step)
_torch.patches.after_every_step(_after_step)
_torch.patches.around_every_zero_grad(_zero_grad)
_torch.patches.also_unscale(_gradients_to_unscale)
_torch.patches.after_every_scale(_note_scale)
