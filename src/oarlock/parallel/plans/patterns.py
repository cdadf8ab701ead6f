"""Read a hand-written plan: patterns over parameter names, or a function of a name and a parameter."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from oarlock import _torch
from oarlock.errors import LayoutError, OarlockError
from oarlock.layout import Layout, Mesh, Placements

Patterns = Mapping[str, Placements] | Callable[[str, nn.Parameter], Placements | None]


def asked_layouts(caller: str, model: nn.Module, mesh: Mesh, plan: Patterns) -> dict[Tensor, Layout]:
    """Of the parameters that the plan names. `caller` starts each error's message."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(plan, Mapping):
        _require_matches(caller, plan, list(parameters))
    elif not callable(plan):
        raise LayoutError(f"{caller}: the plan is {plan!r}. Give a dict from name patterns to placements.")
    asked: dict[Tensor, tuple[str, Layout]] = {}
    for name, parameter in parameters.items():
        if _torch.optim.owner_of_stand_in(parameter) is not None:
            continue
        if nn.parameter.is_lazy(parameter):
            raise LayoutError(f"{caller}: {name} has no shape yet. Run the model once before sharding it.")
        if isinstance(plan, Mapping):
            placements = next((plan[pattern] for pattern in plan if fnmatch.fnmatchcase(name, pattern)), None)
        else:
            placements = plan(name, parameter)
        if placements is None:
            continue
        try:
            layout = Layout.parse(mesh, parameter.shape, placements)
        except OarlockError as error:
            raise type(error)(f"{caller}: {name}: {error}") from None
        first, other = asked.setdefault(parameter, (name, layout))
        if other != layout:
            raise LayoutError(
                f"{caller}: {first} and {name} are one tied parameter, but the plan places them as "
                f"{list(other.placements)} and {list(layout.placements)}. Give both the same placements."
            )
    return {parameter: layout for parameter, (_, layout) in asked.items()}


def _require_matches(caller: str, plan: Mapping[str, Placements], names: list[str]) -> None:
    for pattern in plan:
        if not isinstance(pattern, str):
            raise LayoutError(f"{caller}: the plan has the key {pattern!r}. Give patterns over parameter names.")
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            parts = len(re.findall(r"[^.*]+", pattern))

            def likeness(name: str, pattern: str = pattern, parts: int = parts) -> float:
                words = name.split(".")
                windows = (".".join(words[i : i + parts]) for i in range(max(len(words) - parts, 0) + 1))
                return max(difflib.SequenceMatcher(None, pattern.strip("*."), w).ratio() for w in (name, *windows))

            near = sorted(names, key=likeness, reverse=True)[:3]
            raise LayoutError(f"{caller}: the pattern {pattern!r} matches no parameter. The nearest are {near}.")
