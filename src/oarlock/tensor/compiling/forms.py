"""Tell which runs of a graph's steps are the same code, as a model's layers are, so that one plan serves them all."""

from typing import Any, NamedTuple

from torch import Tensor, fx

Renaming = dict[fx.Node, fx.Node]


class _Form(NamedTuple):
    number: int
    """Equal for runs that are the same code."""
    nodes: list[fx.Node]
    """Its steps and their operands, in the order in which they are first named."""


def shape_of(example: Tensor) -> tuple[int | None, ...]:
    """None is a size that varies."""
    return tuple([size if type(size) is int else None for size in example.shape])


def _kind_of(example: Any) -> Any:
    if isinstance(example, Tensor):
        return example.dtype, shape_of(example)
    return (type(example), *map(_kind_of, example)) if isinstance(example, tuple | list) else type(example)


class Forms:
    def __init__(self, steps: list[fx.Node], last_use: dict[fx.Node, int], unreached: set[fx.Node]) -> None:
        self._steps, self._last_use, self._unreached = steps, last_use, unreached
        self._numbers: dict[tuple, int] = {}
        self._forms: dict[tuple[int, int], _Form] = {}
        self._renamings: dict[tuple[int, int, int], Renaming | None] = {}

    def of(self, start: int, length: int) -> _Form:
        """Of so many steps and the one after them, which decided where they end."""
        if (form := self._forms.get((start, length))) is None:
            places: dict[fx.Node, int] = {}
            parts: list[Any] = []

            def place_of(node: fx.Node) -> Any:
                return {places.setdefault(node, len(places))}  # no argument is a set

            for step in self._steps[start : start + length + 1]:
                arguments = fx.node.map_arg((step.args, step.kwargs), place_of)
                is_kept = self._last_use[step] >= start + length
                parts += step.op, step.target, repr(arguments), is_kept, bool(step.meta.get("unbacked_bindings"))
                parts.append(step in self._unreached)
                places[step] = len(places)
            parts += [_kind_of(node.meta.get("example_value")) for node in places]
            number = self._numbers.setdefault(tuple(parts), len(self._numbers))
            form = self._forms[start, length] = _Form(number, list(places))
        return form

    def renaming(self, old: int, new: int, length: int) -> Renaming | None:
        """From the nodes of the run at `old` to those of the one at `new`, or None if they are not the same code."""
        if (key := (old, new, length)) not in self._renamings:
            first, second = self.of(old, length), self.of(new, length)
            is_same = first.number == second.number
            self._renamings[key] = dict(zip(first.nodes, second.nodes, strict=True)) if is_same else None
        return self._renamings[key]
