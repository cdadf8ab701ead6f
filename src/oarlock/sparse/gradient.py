"""A table's gradient between backward and its step, in a form that clipping and `GradScaler` can work on."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.sparse import replicas
from oarlock.sparse.engine.batch import Update, as_matrix, is_traced, merge
from oarlock.sparse.errors import TableError
from oarlock.sparse.stand_in import ALIASES, METADATA, StandIn, is_in_place, name_of

if TYPE_CHECKING:
    from oarlock.sparse.table import Table

# These give the same whether trainers' gradients are summed before or after.
_LINEAR = {"mul_", "div_", "neg_", "__imul__", "__itruediv__", "__idiv__"}

in_optimizers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By `id`, the empty parameters that a dense optimizer has been given."""


class Gradient(Tensor):
    """The `.grad` of a table's empty parameter. It is empty too, but arithmetic on it acts on the rows' gradients."""

    stepper: "Stepper"
    update: Update
    is_whole = False  # every trainer holds the sum over all, and not its own term
    is_waiting = True
    is_too_late = False  # it was applied before its owner could change it
    is_unscaled = False
    is_zeroed = False
    was_reduced = False

    def values_of_rows(self) -> Tensor:
        """Summed over the trainers, so that all compute one norm, and skip the same steps."""
        if not self.is_whole and self.stepper.trainers > 1:
            parts = self.stepper.table.backend.step("sum", self.update, collective=True) or []
            self.stepper.is_first = self.stepper.table.backend.is_first  # of those that have not joined
            self.update, self.is_whole = merge(parts), True
        return self._own_values()

    def _own_values(self) -> Tensor:
        return torch.from_numpy(self.update.values if self.is_waiting else self.update.values.copy())

    def own_term(self) -> Update:
        """What this trainer adds to the sum."""
        return self.update.part(slice(0)) if self.is_whole and not self.stepper.is_first else self.update

    def before_all_reduce(self, is_sum: bool, ranks: int) -> Tensor:
        """It stands for the mean over trainers already. Returns what to reduce in its place."""
        if ranks > 1 and self.stepper.is_local:
            replicas.refuse("With gradients that are all-reduced")
        if is_sum:
            self._own_values().mul_(ranks)
        self.was_reduced = True
        return torch.empty(0, device=self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        tensors = _torch.tree.tensors_in((args, kwargs))
        own = next(x for x in tensors if isinstance(x, Gradient))
        if name in ALIASES and args[0] is own:
            return own
        if func is dist.all_reduce:
            is_sum, ranks = kwargs["op"] == dist.ReduceOp.SUM, dist.get_world_size(kwargs["group"])
            return func(own.before_all_reduce(is_sum, ranks), **kwargs)
        # Beside another empty tensor, such as the parameter in a hand-written update, the rows have no part.
        is_empty = any(not isinstance(x, Gradient) and x.shape[:1] == (0,) for x in tensors)
        if name in METADATA or name.startswith("is_") or is_empty:
            with _torch.dispatch.no_dispatch():
                return func(*args, **kwargs)
        if is_traced():
            raise UnsupportedError(
                "A static function cannot clip, unscale or read a sparse table's gradient. Make only the model static,"
                " and take the step outside it."
            )
        if name == "zero_":
            own.stepper.settle()
            own.update, own.is_zeroed = own.update.part(slice(0)), True
            return own
        return own._compute(func, name, args, kwargs)

    def _compute(self, func: Callable[..., Any], name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        writes = is_in_place(name)
        if writes and self.is_too_late and not self.was_reduced:
            raise TableError(
                "This gradient has updated its sparse table already, so it can no longer be clipped or scaled. Give the"
                " table to the dense optimizer, as in SGD(model.parameters()), and it waits for that optimizer's step."
            )
        is_list_op = "foreach" in name
        if is_list_op and not self.is_cpu and len(args[0]) > 1:
            # The rows' gradients are on the host, and cannot share a call with those on the device.
            parts = [
                func(*(arg[i : i + 1] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
                for i in range(len(args[0]))
            ]
            return None if writes else [part[0] for part in parts]

        def operand(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(operand, value))
            if isinstance(value, Gradient):
                values = value._own_values() if name in _LINEAR else value.values_of_rows()
                # A maximum needs an element.
                return values if len(values) else values.new_zeros(1, values.shape[1])
            if not isinstance(value, Tensor) or (is_list_op and self.is_cpu):
                return value
            if value.numel() != 1 or name in ("cat", "concat", "concatenate"):
                raise UnsupportedError(
                    f"{name}: a sparse table's gradient has another shape in each step, and cannot be joined with"
                    " other tensors. Leave out the parameters that have no elements."
                )
            return (value.full_tensor() if hasattr(value, "is_dist") else value).cpu()  # type: ignore[attr-defined]

        result = func(*operand(args), **{key: operand(value) for key, value in kwargs.items()})
        if is_list_op and not writes and not self.is_cpu:
            return [result[0].to(self.device)]
        if not isinstance(result, Tensor):
            return result
        if writes and args[0] is self:
            return self
        rows, width = self.update.values.shape
        if result.is_floating_point() and result.shape == (max(rows, 1), width):
            values = as_matrix(result[:rows], width)
            return self.stepper.gradient(**vars(self) | {"update": self.update._replace(values=values)})
        return result.to(self.device)


class Stepper:
    """Decides when a table's gradient is applied.

    If a dense optimizer holds the table, that is at its step. Otherwise each backward pass is a step, which a table in
    this process puts off until it is next used, so that the gradient can still be clipped.
    """

    def __init__(self, table: "Table", is_local: bool, trainers: int, is_first: bool) -> None:
        self._table = weakref.ref(table)
        self.is_local, self.trainers, self.is_first = is_local, trainers, is_first
        self.hidden: Tensor | None = None  # the gradient, while the dense optimizer must find none
        self.awaits_closure = False
        self.before_receive: Callable[[], None] | None = None  # set inside DDP's `join`
        self.gain = 1.0  # of new gradients, where DDP's `join` averages over fewer trainers than all
        self.due: tuple[Gradient, dict[str, Any]] | None = None
        self.attach()

    @property
    def table(self) -> "Table":
        if (table := self._table()) is None:
            raise TableError("The table that this gradient belongs to no longer exists.")
        return table

    @property
    def is_held(self) -> bool:
        return id(self.table.proxy) in in_optimizers

    def attach(self, grad: Any = None) -> None:
        """Take up the table's parameter, which may have a new device or dtype."""
        table = self.table
        StandIn.make_of(table.proxy)
        _torch.optim.stand_ins[id(table.proxy)] = table
        nothing = Update(np.empty(0, np.int64), np.empty((0, table.dim), np.float32))
        self._placeholder = self.gradient(update=nothing, is_whole=True, is_waiting=False)
        if isinstance(grad, Gradient):
            table.proxy.grad = self.gradient(**vars(grad))

    def gradient(self, **fields: Any) -> Gradient:
        made = torch.empty_like(self.table.proxy).as_subclass(Gradient)
        vars(made).update(fields, stepper=self)
        return made

    def waiting(self) -> Gradient | None:
        grad = self.table.proxy.grad
        return grad if isinstance(grad, Gradient) and grad.is_waiting else None

    def note_traced_backward(self) -> None:
        """A trace pushes nothing, and clipping would pass over a parameter without a gradient."""
        if self.table.proxy.grad is None:
            self.table.proxy.grad = self._placeholder

    def receive(self, update: Update, is_scaled: bool = False) -> bool:
        """Take the gradient of a backward pass. False if it was dropped, since it overflowed under a `GradScaler`."""
        table = self.table
        with table.lock:
            self.settle()
            if self.before_receive is not None:
                self.before_receive()
            if self.is_held:
                earlier = self.waiting()
                update = update if earlier is None else merge([earlier.own_term(), update])
            table.proxy.grad = grad = self.gradient(update=update, is_unscaled=is_scaled)
            if self.is_held:
                return True
            if is_scaled and table.is_collective:
                grad.values_of_rows()  # or only the trainer that overflowed would skip the step
            if is_scaled and not np.isfinite(grad.update.values).all():
                grad.is_waiting = False
                return False
            if self.is_local:
                _torch.optim.note_step(table.optimizer)
                self.due = grad, table.optimizer.settings()
            else:
                grad.is_too_late = True
                self.apply(grad)
        return True

    def apply(self, grad: Gradient, settings: dict[str, Any] | None = None) -> None:
        grad.is_waiting = False
        if self.is_first or not grad.is_whole or self.table.is_collective:
            self.table.commit(grad.own_term(), settings)

    def keep(self, grad: Gradient) -> None:
        """A gradient outlasts its step, as a dense one does, until it is zeroed."""
        if self.is_held:
            # A push to servers may still be reading the values.
            update = grad.update if self.is_local else grad.update._replace(values=grad.update.values.copy())
            self.table.proxy.grad = self.gradient(**vars(grad) | {"update": update, "is_waiting": True})

    def settle(self) -> None:
        """Take the step that was put off."""
        if self.due is None:
            return
        with self.table.lock:
            # `due` stays set meanwhile, so that other threads wait here.
            if self.due is None or self.due[0].is_too_late:
                return
            (made, settings), current = self.due, self.waiting()
            grad = made if current is None else current
            made.is_too_late = grad.is_too_late = True
            try:
                grad.update.check_finite("gradient")
                self.apply(grad, settings)
            finally:
                made.is_waiting = grad.is_waiting = False
                self.due = None
