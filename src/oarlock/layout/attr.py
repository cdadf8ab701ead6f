"""A layout as JAX's `PartitionSpec` gives it: for each tensor dimension, the mesh dimension that splits it."""

from collections.abc import Sequence

from oarlock.errors import LayoutError
from oarlock.layout.layout import Layout, read_placements
from oarlock.layout.mesh import Mesh
from oarlock.layout.placements import Shard


class DistAttr:
    """A mesh and placements in one value, as in Paddle. Any rank may make one: it never communicates.

    Args:
        mesh: The mesh, which is kept as `process_mesh`.
        sharding_specs: For each tensor dimension, the name of the mesh dimension that splits it, or None.

    Raises:
        LayoutError: `sharding_specs` is not a list, or repeats a name.
        MeshError: The mesh has no dimension of that name.

    Example:
        >>> ol.DistAttr(ol.init_mesh(dp=2), [None, "dp"]).placements
        [Shard(1)]
    """

    def __init__(self, mesh: Mesh, sharding_specs: Sequence[str | None]) -> None:
        if not isinstance(sharding_specs, list | tuple):
            raise LayoutError(f"sharding_specs is {sharding_specs!r}. Give a list, such as ['dp', None].")
        shards = {name: Shard(dim) for dim, name in enumerate(sharding_specs) if name is not None}
        self.process_mesh = mesh
        self._placements = read_placements(mesh, shards)
        if len(shards) < sum(name is not None for name in sharding_specs):
            raise LayoutError(
                f"sharding_specs {list(sharding_specs)} repeats a mesh dimension. Name each once at most."
            )
        self._mapping = tuple(-1 if name is None else mesh.axis(name) for name in sharding_specs)

    @classmethod
    def of(cls, layout: Layout) -> "DistAttr":
        """That of `layout`. Only `placements` keeps its groups, units, partial values and inner splits."""
        attr = cls(layout.mesh, [layout.mesh.names[split[0][0]] if split else None for split in layout.splits])
        attr._placements = layout.placements
        return attr

    @property
    def placements(self) -> list:
        """One placement for each mesh dimension."""
        return list(self._placements)

    @property
    def dims_mapping(self) -> list[int]:
        """For each tensor dimension, the outermost mesh dimension that splits it, or -1."""
        return list(self._mapping)

    @property
    def sharding_specs(self) -> list[str | None]:
        """As `dims_mapping`, with names, or None."""
        return [None if axis < 0 else self.process_mesh.names[axis] for axis in self._mapping]

    def _identity(self) -> tuple:
        return self.process_mesh, self._placements, self._mapping

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistAttr) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"DistAttr({self.process_mesh}, sharding_specs={self.sharding_specs}, placements={self.placements})"
