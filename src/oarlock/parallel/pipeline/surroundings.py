"""Tell whether some code changed the Python state that other code can reach: globals, closures and shared objects.

A block's results have a fingerprint made from its arguments alone, and a gradient has none. So nothing else would show
what they read from there.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from oarlock import _torch
from oarlock.parallel.pipeline.changes import history_of
from oarlock.static.tracing.guards.reachable import Guards
from oarlock.tensor.replica_check import digest_of


class _Reach(Guards):
    """Gradients and hooks are left out. They change all the time, and a block with hooks is never skipped."""

    def __init__(self, roots: Sequence[Any], enters_modules: bool) -> None:
        self.held: list[Tensor] = []
        self._enters_modules, self._hooks = enters_modules, set[int]()
        super().__init__(("self", root) for root in roots)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            if not self._enters_modules:
                return
            self._hooks.update(map(id, _torch.modules.hook_tables(value)))
        if isinstance(value, Tensor):
            self.held.append(value)
        elif id(value) not in self._hooks:
            super()._visit(label, value)

    def stamps(self) -> list[Any]:
        return [*map(history_of, self.held), *(digest_of(each.get_state()) for each in self.generators)]


class Surroundings:
    def __init__(self, roots: Sequence[Any], in_backward: bool = False) -> None:
        """In backward, modules' attributes are set back, and only a change that is certain counts."""
        self._roots, self._in_backward = roots, in_backward
        self._reach: _Reach | None = None
        self._stamps: list[Any] = []

    def mark(self) -> None:
        if self._reach is None or self._reach.difference():
            self._reach = _Reach(self._roots, not self._in_backward)
        self._stamps = self._reach.stamps()

    def change(self) -> str | None:
        """The name of something that has changed since `mark`, or may have."""
        if (reach := self._reach) is None:
            return None
        if name := reach.difference():
            self._reach = None  # it holds the earlier values
            return name
        if reach.stamps() != self._stamps:
            return "a tensor or a generator"
        return None if self._in_backward else reach.unguardable
