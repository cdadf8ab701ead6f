"""One rank's static program: a `torch.fx` graph over ATen and the registry's operators, with the state that it uses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, fx

from oarlock import _torch, comm
from oarlock.layout import Layout
from oarlock.static import serialize
from oarlock.static.backends.python import Runner, interpret
from oarlock.static.errors import ProgramError
from oarlock.static.ir.graph import Memory, Result, TensorType, calls, named, outputs, placeholders, traits
from oarlock.static.ir.printer import program_text
from oarlock.static.ir.verifier import verify_graph
from oarlock.static.passes import pairing
from oarlock.static.tracing.arguments import argument_keys, constants_of
from oarlock.tensor import DistTensor, views
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.local import is_linked, layout_of, shard_of
from oarlock.tensor.spec import spec_for


class Op(NamedTuple):
    """One step of a rank's program, as `Program.ops` lists it.

    Attributes:
        name: Such as "add" or "broadcast_".
        target: The qualified operator, such as "aten.add.Tensor".
        attributes: Its arguments that are constants, by name.
        effects: What it does besides giving a result, such as "communicates" or "random".
        site: The file and line that it came from, if known.
    """

    name: str
    target: str
    attributes: Mapping[str, Any]
    effects: tuple[str, ...]
    site: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """One rank's graph of ATen operators and explicit collectives, from `to_static`, `trace` or `Program.load`.

    Call it with the tensors that it was traced with, or others of the same shapes and layouts. It records no
    gradients. If it has collectives, every rank of their groups must call its own program.

    Attributes:
        graph: The `torch.fx` graph. Its first placeholders are the arguments.
        state: The values of the other placeholders, such as weights.
        returns: Tuples, lists and dicts of `Result`s and constants.
        name: That of the traced function.
        rank: The only rank on which it gives the right answer, if there is one.
        constants: The text of each argument that was no tensor, with its keyword.
        keys: For each argument, the keyword or dict key under which it was passed.
        agreements: What it has already checked with other ranks.

    Example:
        >>> ol.static.trace(torch.neg, torch.empty(2)).save(path := f"neg-{ol.rank()}.safetensors")
        >>> ol.Program.load(path)(torch.ones(2))
        tensor([-1., -1.])
    """

    graph: fx.Graph
    state: list[Any]
    returns: Any
    name: str = "program"
    rank: int | None = None
    constants: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    agreements: pairing.Agreements = field(default_factory=pairing.Agreements)

    @cached_property
    def ops(self) -> list[Op]:
        """Its steps, in the order in which they run."""
        return [
            Op(about.name, about.target, _attributes(node), about.effects, node.meta.get("site"))
            for node, about in ((node, traits(node.target)) for node in calls(self.graph))
        ]

    @cached_property
    def arguments(self) -> list[fx.Node]:
        """The placeholders that a call's tensors fill."""
        nodes = placeholders(self.graph)
        return nodes[: len(nodes) - len(self.state)]

    def __str__(self) -> str:
        return program_text(self.graph, self.name, self.rank, len(self.arguments))

    def __repr__(self) -> str:
        return f"<Program {self.name!r}: {len(self.ops)} operations>"

    def verify(self) -> None:
        """Raise a ProgramError unless every step is well formed and has the type that it states. Never communicates."""
        verify_graph(self.graph, self.state, self.rank)
        count = len(outputs(self.graph))
        for leaf in _torch.tree.flatten(self.returns, (Result,))[0]:
            if isinstance(leaf, Result) and not 0 <= leaf.index < count:
                raise ProgramError(f"{self.name} returns output {leaf.index}, but its graph has {count}.")

    def check_pairing(self, group: comm.Group | None = None) -> None:
        """Raise a CommError on every rank of `group` (by default all) unless their programs can run side by side.

        Each rank calls this on its own program. Sends and receives count too.
        """
        pairing.check_all(self.graph, group or comm.group_of(tuple(range(comm.world_size()))))

    def save(self, path: str | os.PathLike) -> None:
        """Write one file with the graph and the present values of its state. Each rank saves its own.

        Args:
            path: The file. An earlier one is replaced only once the new one is complete and on the disk.

        Raises:
            ProgramError: If the program holds a value that has no saved form, or the file cannot be written.
        """
        serialize.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike, allow: Sequence[str] = ()) -> "Program":
        """Read and verify a saved program. Nothing in the file is run or imported, and no other rank takes part.

        Args:
            path: A file that `save` wrote.
            allow: Namespaces of custom operators that it may call, besides ATen's and oarlock's.

        Raises:
            ProgramError: If the file is missing, damaged or newer, or calls an operator that is not allowed.
        """
        return serialize.load(path, allow, Program)

    @cached_property
    def run(self) -> Runner:
        """The bare graph, with no checks."""
        return interpret(self.graph)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, keys = argument_keys(args, kwargs)
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if len(given) < len(leaves) and (others := constants_of(args, kwargs)) != self.constants:
            raise ProgramError(
                f"{self.name} was traced with ({', '.join(self.constants)}) beside its tensors, and got"
                f" ({', '.join(others)}). Pass them as they were, or trace it again with these."
            )
        if len(given) != len(self.arguments):
            raise ProgramError(f"{self.name} takes {len(self.arguments)} tensors, and got {len(given)}.")
        if any(keys):
            given = self._by_key(given, keys)
        if self.rank not in (None, comm.rank()):
            raise ProgramError(
                f"{self.name} is rank {self.rank}'s program, and this is rank {comm.rank()}. Save and load one file for"
                " each rank."
            )
        shards = [self._shard(node, value) for node, value in zip(self.arguments, given, strict=True)]
        self._check_overlap([*shards, *self.state])
        # The graph's views hold only for the strides that it was traced with.
        values = [_with_strides(shard, node.meta["val"]) for node, shard in zip(self.arguments, shards, strict=True)]
        self.agreements.check(self.graph)
        results = self.run([*values, *self.state])
        for node, value, shard, original in zip(self.arguments, values, shards, given, strict=True):
            if node in self._changed and value is not shard:
                shard.detach().copy_(value)
            if node in self._changed and isinstance(original, DistTensor):
                views.note_write(original)
        leaves, structure = _torch.tree.flatten(self.returns, (Result,))
        return structure.fill(iter([_present(leaf, results) for leaf in leaves]))

    def _by_key(self, tensors: list[Tensor], keys: tuple[str, ...]) -> list[Tensor]:
        if sorted(keys) != sorted(self.keys):
            raise ProgramError(
                f"{self.name} was traced with tensors under the keys {list(filter(None, self.keys))}, and got"
                f" {list(filter(None, keys))}. Pass them as they were, or all by position."
            )
        queues = {key: iter([x for k, x in zip(keys, tensors, strict=True) if k == key]) for key in keys}
        return [next(queues[key]) for key in self.keys]

    def _shard(self, node: fx.Node, value: Tensor) -> Tensor:
        kind, layout = node.meta["val"], node.meta.get("layout")
        found = layout_of(value) if isinstance(value, DistTensor) else None
        if isinstance(value, DistTensor):
            if node in self._changed and is_linked(value):
                raise ProgramError(
                    f"{self.name} writes to {node.meta['label']}, a view that needed a reshard. Clone it."
                )
            value = shard_of(value)
        if found != layout or (value.dtype, value.shape, value.device) != (kind.dtype, kind.shape, kind.device):
            raise ProgramError(
                f"{self.name}: {node.meta['label']} must be {_described(kind, layout)}, and is"
                f" {_described(TensorType.of(value), found)}. A program is for one set of shapes: trace it again."
            )
        return value

    @cached_property
    def _changed(self) -> set[fx.Node]:
        memory = Memory(self.graph)
        return {node for node in placeholders(self.graph) if memory.owner[node] in memory.written}

    def _check_overlap(self, values: list[Any]) -> None:
        """Passes took tensors that were traced apart to be apart."""
        firsts: dict[int, fx.Node] = {}
        for node, value in zip(placeholders(self.graph), values, strict=True) if self._changed else ():
            if isinstance(value, Tensor) and value.numel():
                first = firsts.setdefault(_torch.tensors.memory_id(value), node)
                if first.meta["memory"] != node.meta["memory"] and {first, node} & self._changed:
                    raise ProgramError(
                        f"{self.name} writes to {first.meta['label']} or {node.meta['label']}, which share memory here"
                        " and did not when it was traced. Clone one."
                    )


def _attributes(node: fx.Node) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in named(node).items()
        if not any(isinstance(x, fx.Node) for x in _torch.tree.leaves(value))
    }


def _with_strides(tensor: Tensor, kind: TensorType) -> Tensor:
    if tensor.stride() == kind.strides or (tensor.is_contiguous() and 0 in kind.strides):
        return tensor
    return tensor.detach().contiguous() if 0 in kind.strides else kind.empty().copy_(tensor.detach())


def _described(kind: TensorType, layout: Layout | None) -> str:
    if layout is None:
        return f"a plain {kind} on {kind.device}"
    return f"a DistTensor of shape {list(layout.shape)} placed as {list(layout.placements)}, with a shard of {kind}"


def _present(leaf: Any, results: list[Any]) -> Any:
    if not isinstance(leaf, Result):
        return leaf
    value = results[leaf.index]
    return (
        value if leaf.layout is None else wrap(value, spec_for(leaf.layout, value.dtype, leaf.device or value.device))
    )
