"""A thread's passage through the stages. A schedule gives each microbatch its own, to see and to pause its moves."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from oarlock.errors import UnsupportedError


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
        """How often a value has been asked for that must travel, or whose gradient must."""
        self.born: list[Any] | None = None
        """While it is a list, weak references to the results of calls on stages."""
        self.opened: list[int] = []
        """Under a schedule, the id of a plain tensor for each use of its `.data`."""
        self.common_pass: int | None = None
        """While all stages run a custom Function's backward or a module's backward hook: the id of that pass."""
        self.plain_module: str | None = None
        """The one that a stage of one rank is running on plain tensors."""
        self.repeatables = 0
        """How many calls `repeatable` has been told of."""
        self.functions = 0
        """How many custom Functions have been applied. Their backward may move values."""

    @property
    def pauses(self) -> bool:
        """Whether another microbatch's forward may run in the middle of this one's, on any rank."""
        return False

    def calling(self, model: Any) -> None:
        """A pipelined model is about to run."""

    def entering(self, entrance: Any, training: bool) -> None:
        """The module that begins a stage is about to run."""

    def applying(self, function: Any) -> None:
        """A custom Function has been applied."""
        self.functions += 1

    def hooking(self, hook: Callable[..., Any]) -> None:
        """An activation of a stage has been given a hook."""

    def hook_returned(self) -> None:
        """A hook has replaced a gradient."""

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


def changed_ways(module: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"forward_backward: {module} {what}, unlike in earlier calls with such arguments. Let what it does depend on "
        "its arguments and its own attributes alone."
    )


class _Current(threading.local):
    def __init__(self) -> None:
        self.flow = Flow()


current = _Current()
