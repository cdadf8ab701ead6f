"""Placement hints that hold for every call of a name while a module runs. They change no value."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from oarlock import _torch
from oarlock._torch.patches.dynamo import left_out_of_graphs
from oarlock.layout import Layout
from oarlock.tensor.dispatch import hooks

Change = Callable[[Sequence[Layout]], list[Layout] | None]
"""From a call's layouts, those to choose from. None leaves the choice to the solver."""


class _Hint(hooks.PlacementHint):
    def __init__(self, change: Change) -> None:
        super().__init__(())
        self.change = change

    def layouts(self, actual: Sequence[Layout]) -> list[Layout] | None:
        return self.change(actual)


class ByName(Mapping[tuple[str, int], hooks.PlacementHint]):
    def __init__(self, changes: Mapping[str, Change]) -> None:
        self.hints = {name: _Hint(change) for name, change in changes.items()}

    def __getitem__(self, key: tuple[str, int]) -> _Hint:
        return self.hints[key[0]]

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((name, 0) for name in self.hints)

    def __len__(self) -> int:
        return len(self.hints)


@left_out_of_graphs
class _Hook:
    """A deep copy of the model keeps it. A pickled model opens with no oarlock, and gets a hook that does nothing."""

    def __init__(self, run: Callable[..., Any], enter: Callable[..., Any]) -> None:
        self.run, self.enter = run, enter

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    def __deepcopy__(self, memo: dict) -> "_Hook":
        return self

    def __reduce__(self) -> tuple:
        return getattr, (contextlib.nullcontext(), "__exit__")


def _leave(module: nn.Module, args: tuple, output: Any) -> None:
    hooks.leave(module)


def install(model: nn.Module, hinted: Iterable[nn.Module], enter: Callable[[nn.Module, tuple, dict], Any]) -> None:
    """`enter` is a pre-hook, which may call `hooks.enter` for its module. It comes off the model's other modules."""
    for module in model.modules():
        _torch.modules.drop_forward_hooks(module, lambda hook: isinstance(hook, _Hook) and hook.enter is enter)
    for module in dict.fromkeys(hinted):
        module.register_forward_pre_hook(_Hook(enter, enter), with_kwargs=True)
        module.register_forward_hook(_Hook(_leave, enter), always_call=True)
