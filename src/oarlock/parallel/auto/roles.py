"""What each name of a mesh dimension means to `parallelize`, and the record of what it did to a model."""

import difflib
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from oarlock import comm
from oarlock.errors import MeshError
from oarlock.layout import Mesh

ROLES = {
    "dp": "the batch, with ZeRO",
    "dp_replicate": "the batch, without ZeRO",
    "tp": "each layer's weights",
    "cp": "the sequence",
    "pp": "the layers",
    "ep": "the experts, and elsewhere the batch",
}


@dataclass(frozen=True)
class Parallelism:
    """How `parallelize` has spread a model.

    Attributes:
        mesh: The ranks, with a role in each dimension's name.
        zero: The stage of ZeRO, from 0 for none to 3.
        microbatches: Into how many a batch like the example is best divided, for `ol.forward_backward`.
    """

    mesh: Mesh
    zero: int
    microbatches: int = 1

    @property
    def batch_dims(self) -> tuple[str, ...]:
        """The mesh dimensions that split the batch's rows, outermost first."""
        return tuple(name for name in self.mesh.names if name in ("dp", "dp_replicate", "ep"))

    @property
    def zero_dims(self) -> tuple[str, ...]:
        """The mesh dimensions that ZeRO shards over. Experts, which "ep" splits already, are sharded over the rest."""
        return tuple(name for name in self.mesh.names if name in ("dp", "cp", "ep"))

    def __str__(self) -> str:
        sizes = " x ".join(f"{name}={size}" for name, size in zip(self.mesh.names, self.mesh.shape, strict=True))
        return f"mesh {sizes}, zero={self.zero}"


def parallelism_of(model: nn.Module) -> Parallelism | None:
    """How `parallelize` has spread `model`, or the model that it wraps. None if it has not. Any rank may ask.

    Example:
        >>> from oarlock.parallel.auto import parallelism_of
        >>> spread = parallelism_of(ol.parallelize(nn.Linear(4, 6), ol.init_mesh(dp=2), zero=3))
        >>> spread.mesh.shape, spread.zero, spread.batch_dims
        ((2,), 3, ('dp',))
    """
    notes = (vars(module).get("_oarlock_parallelism") for module in model.modules())
    return next((note.parallelism for note in notes if note), None)


class _Note:
    """A deep copy of a model is parallel too. A pickled one has plain tensors, and is not."""

    def __init__(self, parallelism: Parallelism) -> None:
        self.parallelism = parallelism

    def __deepcopy__(self, memo: dict) -> "_Note":
        return self

    def __reduce__(self) -> tuple:
        return tuple, ()


def note_parallelism(module: nn.Module, parallelism: Parallelism) -> None:
    vars(module)["_oarlock_parallelism"] = _Note(parallelism)


def size_of(mesh: Mesh, name: str) -> int:
    return mesh.shape[mesh.axis(name)] if name in mesh.names else 1


def require_roles(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise MeshError(f"parallelize: the mesh is {mesh!r}. Give one such as ol.init_mesh(dp=-1, tp=2), or none.")
    for name in mesh.names:
        if name not in ROLES:
            known = ", ".join(f"{role!r} ({split})" for role, split in ROLES.items())
            near = "".join(f" Did you mean {role!r}?" for role in difflib.get_close_matches(name.lower(), ROLES, 1))
            raise MeshError(
                f"parallelize: the mesh has a dimension named {name!r}, and a dimension's name says what it splits. "
                f"The known names are {known}.{near}"
            )


def say(mesh: Mesh, line: str) -> None:
    """Not a warning, which a filter could turn into an error on this one rank."""
    if comm.rank() == mesh.ranks[0]:
        print(f"oarlock: {line}", file=sys.stderr, flush=True)
