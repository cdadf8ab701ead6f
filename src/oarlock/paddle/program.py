"""A loaded model as a static `Program`: traced where a fixed list of steps can hold it, and otherwise outlined."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from oarlock import static
from oarlock.paddle.description import offsets_name, shown
from oarlock.paddle.interpreter.control_flow import Branch, Loop
from oarlock.paddle.interpreter.steps import Call, Step
from oarlock.paddle.translation import Translation

Examples = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
_SOME_SIZE = 2


def _nested(steps: Sequence[Step], depth: int = 1) -> Iterator[tuple[int, Step | None]]:
    """Each step with its depth. None stands between the two sides of a branch."""
    for step in steps:
        yield depth, step
        if isinstance(step, Loop):
            yield from _nested(step.body.steps, depth + 1)
        if isinstance(step, Branch):
            yield from _nested(step.then.steps, depth + 1)
            if step.otherwise.steps:
                yield depth, None
                yield from _nested(step.otherwise.steps, depth + 1)


def _line(step: Step | None) -> str:
    if step is None:
        return "else:"
    if isinstance(step, Branch | Loop):
        return f"{step.name} {shown(step.condition)}:"
    settings = step.constants.items() if isinstance(step, Call) else ()
    arguments = [*map(shown, step.reads), *(f"{name}={shown(repr(value))}" for name, value in settings)]
    return f"{', '.join(map(shown, step.writes)) or '_'} = {shown(step.name)}({', '.join(arguments)})"


class Outline(static.Program):
    """The operators of a model that has no graph. It can be read, but not called or saved."""

    _translation: Translation
    _reason: str

    def __init__(self, translation: Translation, reason: str) -> None:
        vars(self).update(_translation=translation, _reason=reason, name=translation.description.path.stem, state=[])

    @property
    def graph(self) -> NoReturn:
        raise static.ProgramError(f"{self.name} has only an outline, since {self._reason}. Call the model itself.")

    @property
    def ops(self) -> list[static.Op]:
        return [
            static.Op(step.name, f"paddle.{step.name}", dict(getattr(step, "constants", {})), (), None)
            for _, step in _nested(self._translation.forward)
            if step
        ]

    def verify(self) -> None:
        self._translation.check()

    def __str__(self) -> str:
        translation = self._translation
        lines = [
            f"program {shown(self.name)}:  # an outline, since {self._reason}",
            *(f"  input {feed}" for feed in translation.feeds),
            *(f"  state {variable}" for variable in translation.state),
            *(
                f"  constant {shown(name)} = {list(value.items)}"
                for name, value in translation.known.items()
                if name in translation.read
            ),
            *("  " * depth + _line(step) for depth, step in _nested(translation.forward)),
            f"  return {', '.join(map(shown, translation.fetches))}",
        ]
        return "\n".join(lines)


def _inputs(translation: Translation, examples: Examples, device: torch.device) -> Iterator[Any]:
    def example(name: str, shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
        shape, dtype = examples.get(name, ([_SOME_SIZE if size < 0 else size for size in shape], dtype))
        return torch.zeros(shape, dtype=dtype, device=device)

    for feed in translation.feeds:
        values, offsets = example(feed.name, feed.shape, feed.dtype), offsets_name(feed.name)
        yield (values, example(offsets, [-1], torch.int64)) if offsets in {*translation.read, *examples} else values


def program_of(model: nn.Module, translation: Translation, examples: Examples, device: torch.device) -> static.Program:
    try:
        with torch.no_grad():
            return static.trace(model, *_inputs(translation, examples, device))
    except static.TraceError:
        return Outline(translation, "its control flow or its shapes depend on data")
    except (RuntimeError, ValueError, IndexError) as error:
        if examples:
            raise
        # The sizes were a guess, or the job lacks the ranks that the model was saved for.
        return Outline(translation, f"it has not been called, and sizes of {_SOME_SIZE} give: {shown(str(error))}")
