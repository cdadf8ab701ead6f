"""Draw which rank holds which block of a tensor."""

import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from oarlock.errors import LayoutError
from oarlock.layout import Layout, Partial
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of

MAX_RUNS = 12
"""Along one dimension. The rest are left out, and counted."""

Run = tuple[int, int]


class Grid(NamedTuple):
    """The blocks along the dimensions `dims`: none to two of them, of which a lone one runs across."""

    dims: list[int]
    rows: list[Run]
    columns: list[Run]
    holders: list[list[list[int]]]
    """By row and column."""
    notes: list[str]


def grid_of(layout: Layout) -> Grid:
    """A third split dimension is seen at its first index."""
    mesh, shape = layout.mesh, layout.shape
    split = [dim for dim, axes in enumerate(layout.splits) if any(mesh.shape[axis] > 1 for axis, _ in axes)]
    dims = sorted([*split, *(dim for dim in range(len(shape)) if dim not in split)][:2])
    notes = [f"Dimension {dim} is split too, and is shown at index 0." for dim in split[2:]]
    places = list(itertools.product(*map(range, mesh.shape)))
    held = {dim: [layout.indices(dim, place) for place in places] for dim in split}
    sides: list[list[Run]] = [[(0, 1)]] * (2 - len(dims))
    for dim in dims:
        starts = {0, *(int(i) for own in held.get(dim, []) for i in own[np.diff(own, prepend=-2) > 1])}
        runs = list(itertools.pairwise([*sorted(starts), shape[dim]]))
        sides.append(runs[:MAX_RUNS])
        if len(runs) > MAX_RUNS:
            notes.append(f"Dimension {dim} goes on for {len(runs) - MAX_RUNS} more blocks.")

    def holders(*runs: Run) -> list[int]:
        index = dict(zip(dims, (start for start, _ in runs[2 - len(dims) :]), strict=True))
        return [rank for i, rank in enumerate(mesh.ranks) if all(index.get(d, 0) in held[d][i] for d in split)]

    for name, placement in zip(mesh.names, layout.placements, strict=True):
        if isinstance(placement, Partial):
            notes.append(f"The ranks along {name} each hold a partial value, and the tensor is their {placement.op}.")
    rows, columns = sides
    return Grid(dims, rows, columns, [[holders(row, column) for column in columns] for row in rows], notes)


def spell_ranks(ranks: list[int]) -> str:
    steps = {b - a for a, b in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1:
        return f"{ranks[0]}-{ranks[-1]}" if steps == {1} else f"{ranks[0]},{ranks[1]},..,{ranks[-1]}"
    return ",".join(map(str, ranks))


def draw(layout: Layout) -> str:
    if 0 in layout.shape:
        return "It has no elements."
    grid = grid_of(layout)
    cells = [[f"rank{'s' * (len(ranks) != 1)} {spell_ranks(ranks)}" for ranks in row] for row in grid.holders]
    tops = [f"{start}:{end}" for start, end in grid.columns] if grid.dims else [""]
    sides = [f"{start}:{end}" if len(grid.dims) == 2 else "" for start, end in grid.rows]
    width, margin = max(map(len, itertools.chain(tops, *cells))) + 2, max(map(len, sides)) + 1
    rule = " " * margin + "+" + ("-" * width + "+") * len(tops)
    lines = [(" " * (margin + 1) + " ".join(top.center(width) for top in tops)).rstrip(), rule]
    for side, row in zip(sides, cells, strict=True):
        lines += [f"{side} ".rjust(margin) + "|" + "".join(cell.center(width) + "|" for cell in row), rule]
    if len(layout.shape) > 2:
        lines.append(f"Dimension {grid.dims[0]} runs down, and dimension {grid.dims[1]} across.")
    return "\n".join(filter(None, lines + grid.notes))


def visualize(x: Tensor) -> str:
    """Print which ranks hold which block of the DistTensor `x`, and return the text. One rank alone may call it.

    Raises:
        LayoutError: `x` is not a DistTensor.
    """
    if not isinstance(x, DistTensor):
        raise LayoutError(
            f"visualize takes a DistTensor, not a {type(x).__name__}. A plain tensor is whole on every rank, "
            "and for a model there is ol.explain."
        )
    layout = layout_of(x)
    placed = ", ".join(f"{name}: {p}" for name, p in zip(layout.mesh.names, layout.placements, strict=True))
    text = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}  {placed}\n{draw(layout)}"
    print(text)
    return text
