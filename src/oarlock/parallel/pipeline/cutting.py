"""Where to cut a model into stages: its blocks, what each costs, and the most even division of them."""

import itertools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock.errors import LayoutError

_LISTS = nn.ModuleList | nn.Sequential
_TABLES = nn.Embedding | nn.EmbeddingBag


class Use(NamedTuple):
    """One call's use of weights."""

    module: str
    """The innermost module that was running."""
    parameters: tuple[str, ...]
    flops: float


class Cut(NamedTuple):
    starts: tuple[str, ...]
    """The modules that begin the second stage and each later one."""
    stage_of: dict[Tensor, int]
    """For each parameter, the first stage that uses it."""


def blocks_of(model: nn.Module) -> list[str]:
    """The names of the layers at which a stage may begin: the members of its outermost lists, or else its children."""
    found = _listed(model, "")
    prefix = ""
    while len(found) < 2 and (children := [name for name, child in model.named_children() if _has_weights(child)]):
        found = [prefix + name for name in children]
        model, prefix = model.get_submodule(children[0]), found[0] + "."
    return found


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _listed(module: nn.Module, prefix: str) -> list[str]:
    found = []
    for name, child in module.named_children():
        if isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList):
            found += [prefix + name] * (_has_weights(child) and not isinstance(child, _TABLES))
        else:
            found += _listed(child, f"{prefix}{name}.")
    return found


def uses_by_size(model: nn.Module) -> list[Use]:
    """For a model that cannot be traced: layers run as they are listed, and each weight meets each token once."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        Use(name, (names[p],), 0.0 if isinstance(module, _TABLES) else 2.0 * p.numel())
        for name, module in model.named_modules()
        for p in module.parameters(recurse=False)
    ]


def balance(costs: Sequence[Sequence[float]], parts: int) -> list[int]:
    """Where each part after the first begins, so that the largest share of any kind of cost is least.

    `costs` has a row for each block, with a column for each kind. Ties go to the most even division.
    """
    totals = [sum(column) or 1.0 for column in zip(*costs, strict=True)]
    sums = [[0.0, *itertools.accumulate(column)] for column in zip(*costs, strict=True)]
    # For a number of blocks: the largest share, the sum of the shares' squares, and the starts.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, ())}
    for part in range(parts):
        earlier, best = best, {}
        for end in range(part + 1, len(costs) + 1):
            options = []
            for start, (largest, squares, starts) in earlier.items():
                if start < end:
                    shares = [(own[end] - own[start]) / total for own, total in zip(sums, totals, strict=True)]
                    squared = squares + sum(share**2 for share in shares)
                    options.append((round(max(largest, *shares), 9), squared, (*starts, start)))
            best[end] = min(options)
    return list(best[len(costs)][2][1:])


def cut(model: nn.Module, ranks: int, stages: Any, uses: Sequence[Use]) -> Cut:
    """`stages` is as `parallelize` takes it. Two for each rank come back with the middle two joined."""
    is_count = stages is None or (isinstance(stages, Integral) and not isinstance(stages, bool))
    choose = _balanced if is_count else _named
    try:
        starts = choose(model, ranks, ranks if stages is None else stages, uses)
    except LayoutError:  # a trace may have passed layers by, as LayerDrop does
        starts = choose(model, ranks, ranks if stages is None else stages, uses := uses_by_size(model))
    if len(starts) + 1 == 2 * ranks:
        del starts[ranks - 1]
    stage_of: dict[Tensor, int] = {}
    for use, stage in zip(uses, _places(starts, uses), strict=True):
        for name in use.parameters:
            stage_of.setdefault(model.get_parameter(name), stage)
    return Cut(tuple(starts), with_neighbours(model, stage_of))


def with_neighbours(model: nn.Module, stage_of: Mapping[Tensor, int]) -> dict[Tensor, int]:
    """A parameter that has no stage gets that of the nearest module around it in which one has."""
    found = dict(stage_of)

    def fill(module: nn.Module, outer: int) -> int:
        own = next((stage_of[p] for p in module.parameters() if p in stage_of), outer)
        for parameter in module.parameters(recurse=False):
            found.setdefault(parameter, own)
        for child in module.children():
            own = fill(child, own)
        return own

    fill(model, 0)
    return found


def _within(name: str, names: Any) -> str | None:
    """The outermost of `names` that is this module, or holds it."""
    return next((each for each in itertools.accumulate(name.split("."), "{}.{}".format) if each in names), None)


def in_running_order(names: Sequence[str], uses: Sequence[Use]) -> list[str]:
    known = set(names)
    return [name for name in dict.fromkeys(_within(use.module, known) for use in uses) if name is not None]


def _places(starts: Sequence[str], uses: Sequence[Use]) -> list[int]:
    """For each use, how many of `starts` have begun."""
    numbers = {name: number for number, name in enumerate(starts, 1)}
    return list(itertools.accumulate((numbers.get(_within(use.module, numbers) or "", 0) for use in uses), max))


def _require_count(count: int, ranks: int, given: str) -> None:
    if count not in (ranks, 2 * ranks - 1, 2 * ranks):
        raise LayoutError(
            f"parallelize: {given}, and the mesh has pp={ranks}. Give {ranks} stages, or {2 * ranks} to interleave two "
            "on each rank."
        )


def _balanced(model: nn.Module, ranks: int, count: Any, uses: Sequence[Use]) -> list[str]:
    _require_count(count, ranks, f"stages is {count}")
    count = count if count == ranks else 2 * ranks
    blocks = in_running_order(blocks_of(model), uses)
    if len(blocks) < count:
        raise LayoutError(
            f"parallelize: the model has {len(blocks)} layer{'s' * (len(blocks) != 1)}, too few for {count} stages. "
            "Give 'pp' fewer ranks, or name the modules that begin the stages, as in stages=['blocks.1.mlp']."
        )
    costs, counted = [[0.0, 0.0] for _ in blocks], set[str]()
    # What comes before the first block, such as an embedding, counts with it. So does what comes after any.
    for use, place in zip(uses, _places(blocks[1:], uses), strict=True):
        costs[place][0] += use.flops
        costs[place][1] += sum(model.get_parameter(name).nbytes for name in use.parameters if name not in counted)
        counted.update(use.parameters)
    return [blocks[start] for start in balance(costs, count)]


def _named(model: nn.Module, ranks: int, stages: Any, uses: Sequence[Use]) -> list[str]:
    stages = [stages] if isinstance(stages, str) else stages
    if not isinstance(stages, list | tuple):
        raise LayoutError(f"parallelize: stages is {stages!r}. Give a number, or the modules that begin the stages.")
    modules = {name: module for name, module in model.named_modules() if name}
    names = {module: name for name, module in modules.items()}
    starts = [names.get(stage, stage) if isinstance(stage, nn.Module) else stage for stage in stages]
    for name in starts:
        if not isinstance(name, str) or name not in modules:
            raise LayoutError(
                f"parallelize: stages names {name!r}, which is no module of the model. Give names from "
                f"model.named_modules(), such as {next(reversed(blocks_of(model)), None)!r}."
            )
    _require_count(len(starts) + 1, ranks, f"stages names {len(starts)} cut{'s' * (len(starts) != 1)}")
    if (running := in_running_order(starts, uses)) != starts:
        raise LayoutError(
            f"parallelize: stages is {starts}. Name modules that hold weights and do not hold each other, once each, "
            f"in the order in which they run: {running}."
        )
    return starts
