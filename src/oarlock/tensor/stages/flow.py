"""A thread's passage through the stages. A schedule gives each microbatch its own, to see and to pause its moves."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor


class Flow:
    """That of a plain loop."""

    tag = -2
    """Of its messages in forward. Those in backward have the one below. Programs' own tags are not negative."""
    is_scheduled = False
    defers_weights = False
    """Whether linear layers leave their weights' gradients to `put_off`."""

    def __init__(self) -> None:
        self.depth = 0
        """How many models and operations are running. Outside those and any optimizer, small results are shared."""
        self.is_stepping = False
        self.moves = 0
        """How many values have travelled, or will have their gradients travel."""
        self.born: list[Any] | None = None
        """While it is a list, weak references to the results of calls on stages."""
        self.opened: list[int] = []
        """Under a schedule, the id of a plain tensor for each use of its `.data`."""
        self.common_pass: int | None = None
        """While all stages run a custom Function's backward or a module's backward hook: the id of that pass."""
        self.is_plain = False
        """Whether a stage of one rank is running a module on plain tensors."""
        self.repeatables = 0
        """How many calls `repeatable` has been told of."""
        self.functions = 0
        """How many custom Functions have been applied. Their backward may move values."""

    def calling(self, model: Any) -> None:
        """A pipelined model is about to run."""

    def entering(self, entrance: Any, training: bool) -> None:
        """The module that begins a stage is about to run."""

    def moving(self, move: Any, tracked: bool) -> None:
        """Before a value moves."""

    def moving_back(self, move: Any) -> None:
        """Before its gradient does."""

    def lend(self, weight: Any, mesh: Any, move: Callable[[Any, Any], Any]) -> Any:
        """A weight on a stage that does not hold it."""
        return move(weight, mesh)

    def differentiating(self, inputs: list[Tensor]) -> None:
        """`autograd.grad` is about to be asked for their gradients."""

    def using_gradient(self) -> None:
        """A parameter's `.grad` is about to be read or set."""

    def repeatable(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
        """Under a schedule: a call that checkpointing may run again, or is running again."""

    def put_off(self, weight: Tensor, rows: Tensor, columns: Tensor) -> bool:
        """Whether this takes care of adding `rows.mT @ columns` to the gradient of `weight`."""
        return False


class _Current(threading.local):
    def __init__(self) -> None:
        self.flow = Flow()


current = _Current()
