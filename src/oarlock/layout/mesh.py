"""An n-dimensional grid of ranks with named dimensions. Inside the package a mesh dimension is called an axis."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from oarlock.errors import MeshError


class Mesh:
    """Immutable. A sub-mesh remembers its `parent`, since each group of the parent's ranks has a different one."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        self._grid = _read_grid(mesh)
        self.shape: tuple[int, ...] = self._grid.shape
        self.ranks: tuple[int, ...] = tuple(self._grid.ravel().tolist())
        self.names = _read_names(dim_names, self.shape)
        self.parent: Mesh | None = None
        self._hash = hash((self.shape, self.ranks, self.names))

    @property
    def ndim(self) -> int:
        """The number of mesh dimensions."""
        return len(self.shape)

    @property
    def process_ids(self) -> list[int]:
        """The ranks, in row-major order."""
        return list(self.ranks)

    @property
    def dim_names(self) -> list[str]:
        """The names of the mesh dimensions."""
        return list(self.names)

    def axis(self, dim: str | int) -> int:
        """The position of a mesh dimension given by name or number."""
        if dim in self.names:
            return self.names.index(dim)
        if isinstance(dim, int) and -self.ndim <= dim < self.ndim:
            return dim % self.ndim
        raise MeshError(f"the mesh has no dimension {dim!r}. Use one of {self.dim_names}.")

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """Where `rank` stands in the grid, or None if it is outside."""
        if rank not in self.ranks:
            return None
        return tuple(int(i) for i in np.unravel_index(self.ranks.index(rank), self.shape))

    def line(self, axis: int, coordinate: tuple[int, ...]) -> tuple[int, ...]:
        """The ranks whose coordinates differ from this one along `axis` alone."""
        if (line := self._lines.get(key := (axis, *coordinate))) is None:
            line = self._lines[key] = tuple(self._through(coordinate, [axis]).tolist())
        return line

    @cached_property
    def _lines(self) -> dict[tuple, tuple[int, ...]]:
        return {}

    def submesh(self, dims: Sequence[str | int], rank: int) -> Self:
        """The part of the mesh that spans `dims` and holds `rank`."""
        axes = [self.axis(dim) for dim in dims]
        if not axes or len(set(axes)) < len(axes):
            raise MeshError(f"cannot take the sub-mesh {list(dims)}. Name one or more of {self.dim_names}, each once.")
        if (coordinate := self.coordinate(rank)) is None:
            raise MeshError(f"rank {rank} is outside {self}, so no sub-mesh holds it. Ask on ranks {self.process_ids}.")
        part = type(self)(self._through(coordinate, axes), [self.names[axis] for axis in axes])
        part.parent = self.parent or self
        return part

    def _through(self, coordinate: tuple[int, ...], axes: list[int]) -> np.ndarray:
        others = [axis for axis in range(self.ndim) if axis not in axes]
        return self._grid.transpose(others + axes)[tuple(coordinate[axis] for axis in others)]

    def same_grid(self, other: "Mesh") -> bool:
        """Whether the same ranks stand in the same places, whatever the dimensions are called."""
        return self.ranks == other.ranks and self.shape == other.shape

    def tolist(self) -> list[Any]:
        """The grid of ranks, as nested lists."""
        return self._grid.tolist()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self.same_grid(other) and self.names == other.names)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ProcessMesh({self.tolist()}, dim_names={self.dim_names})"


def _read_grid(mesh: Any) -> np.ndarray:
    try:
        grid = np.array(mesh.tolist() if hasattr(mesh, "tolist") else mesh)
    except ValueError:
        raise MeshError(f"the rows of mesh {mesh!r} differ in length. Give a rectangular grid of ranks.") from None
    if grid.ndim == 0 or grid.size == 0 or grid.dtype.kind not in "iu":
        raise MeshError(f"a mesh is a list of integer ranks, such as [0, 1] or [[0, 1], [2, 3]], not {mesh!r}.")
    if grid.min() < 0:
        raise MeshError(f"mesh {grid.tolist()} names rank {grid.min()}. Use ranks from 0 up.")
    rank, count = Counter(grid.ravel().tolist()).most_common(1)[0]
    if count > 1:
        raise MeshError(f"mesh {grid.tolist()} repeats rank {rank}. Name each rank once.")
    return grid


def _read_names(dim_names: Sequence[str] | None, shape: tuple[int, ...]) -> tuple[str, ...]:
    if dim_names is None:
        return tuple(f"d{axis}" for axis in range(len(shape)))
    names = (dim_names,) if isinstance(dim_names, str) else tuple(dim_names)
    if not all(isinstance(name, str) for name in names) or not len(set(names)) == len(names) == len(shape):
        raise MeshError(
            f"dim_names is {list(names)}, but the mesh has shape {list(shape)}. "
            f"Give {len(shape)} different strings, one for each mesh dimension."
        )
    return names
