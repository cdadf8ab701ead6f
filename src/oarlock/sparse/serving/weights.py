"""Open exported weights as read-only tables, which modules and exported programs look up."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from oarlock.sparse.engine.batch import as_ids, is_traced
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.process import names
from oarlock.sparse.reading.source import Binding, Source, plain
from oarlock.sparse.serving.layers import Export, Stack
from oarlock.sparse.serving.parts import bindings_of, parts_of, unwrapped
from oarlock.sparse.table import Table


class _Version(NamedTuple):
    newest: Export
    stacks: dict[int, Stack]


def _stacked(version: _Version | None, paths: Sequence[str | os.PathLike]) -> _Version:
    if not paths:
        raise TableFileError("Give a file of export_weights, and then its deltas in order.")
    for export in map(Export, paths):
        if export.base and (version is None or export.base[0] != version.newest.id):
            after = f"the last file here is {version.newest.path}" if version else "no file comes before it"
            raise TableFileError(
                f"{export.path} is a delta for another base: it follows the export that was named {export.base[1]}, and"
                f" {after}. Give a whole export, and then each of its deltas in order."
            )
        if version and export.handles != version.newest.handles:
            raise TableFileError(
                f"{export.path} holds other tables than {version.newest.path}: it comes from another model, or from a"
                " trainer that has started again. Open it with open_weights, and call load_into on a second copy of"
                " the model or program."
            )
        stacks = {
            handle: Stack([layer] if layer.is_whole or not version else [layer, *version.stacks[handle].layers])
            for handle, layer in export.layers.items()
        }
        version = _Version(export, stacks)
    assert version
    return version


def _are_same(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so that a NaN is itself."""
    is_alike = one.dtype == other.dtype and one.shape == other.shape
    return is_alike and torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))


def _adds_nothing(name: str, tensor: Tensor, held: list[Tensor]) -> bool:
    return name.endswith(".num_batches_tracked") or any(_are_same(tensor, other) for other in held)


def _check_fit(
    export: Export, saved: dict[str, Tensor], bindings: dict[str, Binding], dense: dict[str, Tensor], is_program: bool
) -> None:
    if empty := [name for name, tensor in dense.items() if tensor.is_meta]:
        raise TableError(f"load_into: {empty[0]!r} is on the meta device. Call model.to_empty(device=...) first.")
    dims = {name: export.layers[handle].dim for name, handle in export.handles.items()}
    # A program lacks the tables that it never looks up, and may know one of this very export by no name.
    found = {k: [v.dim] for k, v in bindings.items() if k in dims or not (is_program and v.handle in export.layers)}
    wanted = {name: [dim] for name, dim in dims.items() if name in found or not is_program}
    found |= {name: list(tensor.shape) for name, tensor in dense.items()}
    # After a strict export it also lacks BatchNorm's counter, and knows tied weights by one name.
    held = [saved[name] for name in dense.keys() & saved.keys()]
    for name, tensor in saved.items():
        if name in dense or not (is_program and _adds_nothing(name, tensor, held)):
            wanted[name] = list(tensor.shape)
    problems = [
        f"{name!r} is {found.get(name, 'missing')} in the model, and {wanted.get(name, 'missing')} in the file"
        for name in sorted(found | wanted)
        if found.get(name) != wanted.get(name)
    ]
    firsts: dict[int, str] = {}
    for name in sorted(bindings.keys() & dims.keys()):
        if export.handles[first := firsts.setdefault(bindings[name].handle, name)] != export.handles[name]:
            problems.append(f"{first!r} and {name!r} are one table in the model, and two in the file")
    ties: dict[int, str] = {}
    for name in sorted(dense.keys() & saved.keys()):
        if (first := ties.setdefault(id(dense[name]), name)) != name and not _are_same(saved[first], saved[name]):
            problems.append(f"{first!r} and {name!r} are one tensor in the model, and differ in the file")
    if problems:
        fix = "Build the model as it was when it was exported"
        if is_program:
            fix = "Make the program from that model, and without strict=True, which drops weights that it does not use"
        raise TableError(f"The model does not fit {export.path}: {problems[0]}. {fix}.")


def _unshare(program: nn.Module, dense: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every `module()` of a program has the same tensors, as has the model that was exported. They may be in use."""
    own = copy.deepcopy(dense)
    for name, tensor in own.items():
        parent, _, child = name.rpartition(".")
        setattr(program.get_submodule(parent), child, tensor)
    return own


_open: dict[int, "Weights"] = {}  # by `id`, since a mapping has no hash
_pinned: ContextVar[tuple[tuple["Weights", _Version], ...]] = ContextVar("pinned", default=())


class ServedTable(Source):
    """A read-only table of `open_weights`, which `Embedding` and `EmbeddingBag` take. Threads may share it.

    An unknown id gives what the trained table gave for one, and makes no row.
    """

    def __init__(self, weights: "Weights", handle: int, dim: int) -> None:
        super().__init__()
        self._weights = weights
        self._bind(Binding(handle, dim))
        self.register_buffer("proxy", torch.empty(0, dim, device="cpu"), persistent=False)

    @property
    def backend(self) -> Stack:
        """The files that hold the rows now."""
        return self._weights.version().stacks[self.handle]

    def __len__(self) -> int:
        return self.backend.layers[0].count

    def extra_repr(self) -> str:
        return str(self.dim)

    def pull(self, ids: Any, *, create: bool | None = None) -> Tensor:
        """A copy of the rows, as float32 of shape `ids.shape + (dim,)`. It makes none, whatever `create` says."""
        ids = as_ids(plain(ids))
        if is_traced():
            return self.read_traced(ids, None)
        return self.look_up(ids, None, False)[1].view(*ids.shape, self.dim)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ServedTable":
        return ServedTable(self._weights, self.handle, self.dim).to(self.proxy.device)

    def __getstate__(self) -> NoReturn:
        raise TableError("A served table cannot be pickled. Call open_weights in each process: they share the memory.")


class Weights(Mapping[str, ServedTable]):
    """What `open_weights` returns: the tables by their names in the model. They are open until `close()`."""

    def __init__(self, paths: Sequence[str | os.PathLike]) -> None:
        version = _stacked(None, paths)
        self._present: _Version | None = version
        self._updating = threading.Lock()
        self.by_handle = {h: ServedTable(self, h, layer.dim) for h, layer in version.newest.layers.items()}
        self._tables = {name: self.by_handle[handle] for name, handle in version.newest.handles.items()}
        _open[id(self)] = self

    def __getitem__(self, name: str) -> ServedTable:
        if name not in self._tables:
            raise KeyError(f"There is no table {name!r}; there are {list(self._tables)}.")
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def version(self) -> _Version:
        """The files that this thread reads now."""
        version = next((version for weights, version in _pinned.get() if weights is self), self._present)
        if version is None:
            raise TableError("The weights have been closed.")
        return version

    def update(self, *paths: str | os.PathLike) -> None:
        """Switch all tables at once to newer rows, while other threads look up. Dense weights are left to `load_into`.

        Args:
            paths: The next deltas in order, or a whole export of the same tables and then its deltas.

        Raises:
            TableFileError: A file is damaged, or is a delta for another base. The tables are unchanged.
        """
        with self._updating:
            if self._present is None:
                raise TableError("The weights have been closed.")
            self._present = _stacked(self._present, paths)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Inside the block this thread or task sees no update, and its exported programs read these weights."""
        token = _pinned.set(((self, self.version()), *_pinned.get()))
        try:
            yield
        finally:
            _pinned.reset(token)

    def load_into(self, model: nn.Module) -> None:
        """Make a model or program look up these tables, and copy the newest file's dense weights into it.

        Tables are matched by their names in the model, so the weights may come from any run of the trainer.

        Args:
            model: One like the exported model, or the `module()` of its exported program. No thread may be running it.

        Raises:
            TableError: The model has other names or shapes. It is unchanged.
        """
        if isinstance(model, Source) or not isinstance(model, nn.Module):
            raise TableError(
                f"load_into takes a model that holds tables, or a program's module(); got a {type(model).__name__}."
                " For a table itself, use weights[name]."
            )
        model, newest = unwrapped(model), self.version().newest
        (tables, dense), saved = parts_of(model), newest.dense()
        is_program = bool(bindings := bindings_of(model)) and not tables
        _check_fit(newest, saved, bindings, dense, is_program)
        with torch.no_grad():
            for name, tensor in (_unshare(model, dense) if is_program else dense).items():
                tensor.copy_(saved[name])
        for name in bindings.keys() & self.keys():
            if (table := tables.get(name)) is None:
                model.get_submodule(name).binding = self[name].binding
                continue
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, copy.deepcopy(self[name]).to(table.proxy.device))
            if isinstance(table, Table):
                names.note_served(table)

    def close(self) -> None:
        """Let go of the files. Lookups that have begun still finish."""
        with self._updating:
            self._present = None
            _open.pop(id(self), None)


def open_weights(path: str | os.PathLike, *deltas: str | os.PathLike) -> Weights:
    """Open the files of `export_weights`, read-only and memory-mapped. No row is read until it is looked up.

    From then on, programs that `torch.export` made of the same model look up these tables.

    Args:
        path: A whole export.
        deltas: Its deltas, in order.

    Raises:
        TableFileError: A file is missing or damaged, or is a delta for another base.
    """
    return Weights([path, *deltas])


def find_served(handle: int) -> ServedTable | None:
    """The table that an exported program means, if its weights are open."""
    for weights, _ in _pinned.get():
        if handle in weights.by_handle:
            return weights.by_handle[handle]
    # Another thread may close any of them meanwhile.
    versions = [(weights._present, weights) for weights in _open.copy().values() if handle in weights.by_handle]
    found = {version.newest.id: (version.newest.path, weights) for version, weights in versions if version}
    if len(found) > 1:
        paths = " and ".join(str(path) for path, _ in found.values())
        raise TableError(
            f"{paths} are open, and each holds a table of this program. Close all but one, or call the program inside"
            " `with weights.pinned():`."
        )
    return next((weights.by_handle[handle] for _, weights in found.values()), None)
