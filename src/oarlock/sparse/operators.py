"""The registry's sparse operators, bound to tables, and the function that gives Paddle's pull its labels and LoD."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.ops import registry
from oarlock.sparse import dense, lookup, pending, replicas
from oarlock.sparse.engine.batch import Keys, Update, as_ids, as_matrix, expand_to_ids, is_traced, jagged_like
from oarlock.sparse.engine.spec import as_int64
from oarlock.sparse.errors import TableError
from oarlock.sparse.process.names import by_handle, find_table
from oarlock.sparse.reading.source import Binding, Source, plain
from oarlock.sparse.serving.weights import find_served
from oarlock.sparse.table import Table

_WITH_SLOTS = ("DownpourCtrAccessor", "DownpourCtrDymfAccessor")
# As in Paddle, gradients are scaled only for an accessor class that it knows.
_SCALED = (*_WITH_SLOTS, "DownpourFeatureValueAccessor", "DownpourSparseValueAccessor")


class _Variable(NamedTuple):
    value: Tensor
    was_traced: bool


class _Scope(threading.local):
    variables: Mapping[str, _Variable] = {}


_scope = _Scope()


@contextlib.contextmanager
def variables(named: Mapping[str, Any] | None = None, /, **more: Any) -> Iterator[None]:
    """Name the tensors that `ctrlabel_name` can refer to: `with sparse.variables(click=labels): ...`.

    The names hold in this thread, inside the block. Each trainer gives its own batch's tensors.

    Args:
        named: Tensors by name, for names that are not Python identifiers.
        more: Tensors by keyword.
    """
    outer, given = _scope.variables, {**(named or {}), **more}
    _scope.variables = {**outer, **{name: _Variable(torch.as_tensor(x), is_traced()) for name, x in given.items()}}
    try:
        yield
    finally:
        _scope.variables = outer


def _variable(name: str) -> _Variable:
    if name not in _scope.variables:
        raise TableError(
            f"ctrlabel_name is {name!r}, but no variable has that name. Give it one around the step:"
            f" with sparse.variables({{{name!r}: labels}})."
        )
    return _scope.variables[name]


def _is_counted(table: Table, width: int) -> bool:
    """Whether rows of this width are a show and a click followed by the weights, as Paddle's pull records are."""
    if width == table.dim or (table.accessor and width == table.dim + 2):
        return width != table.dim
    counted = f", or {table.dim + 2} with its shows and clicks" if table.accessor else ""
    raise TableError(f"The embedding dimension is {width}, but table {table.name} has {table.dim}{counted}.")


def _batch_size(sizes: Sequence[int]) -> int:
    if any(size != sizes[0] for size in sizes):
        raise TableError(
            f"The slots hold {list(sizes)} samples, and must agree. Give a slot of sequences as a jagged tensor."
        )
    return sizes[0]


def _samples(ids: Sequence[Tensor]) -> int:
    return _batch_size([len(slot) if slot.ndim else 1 for slot in ids])


def _slot_numbers(table: Table, accessor_class: str, input_names: Sequence[str], count: int) -> list[int]:
    if not (table.accessor and input_names and accessor_class in _WITH_SLOTS):
        return [0] * count
    if len(input_names) != count or not all(name.isdecimal() and int(name) <= 2**24 for name in input_names):
        raise TableError(
            f"input_names is {list(input_names)}. {accessor_class} needs a slot number for each of the ids."
        )
    return [int(name) for name in input_names]


def _flat(ids: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_ids(slot).reshape(-1) for slot in ids])


def _pull(table: Table, ids: Tensor, padding: int | None, width: int, create: bool) -> Tensor:
    counted, create = _is_counted(table, width), create and table.proxy.requires_grad
    return table.look_up(ids, padding, create, counted)[1]


def _push(table: Table, keys: Keys, grads: np.ndarray, scale: float, clicks: Tensor | None, slots: Any = 0) -> None:
    shows: Any = 1
    labels: Any = 0 if clicks is None else clicks.numpy(force=True)
    if _is_counted(table, grads.shape[1]):
        if clicks is None:
            shows, labels = grads[:, 0], grads[:, 1]
        grads = np.ascontiguousarray(grads[:, 2:])
    counts = keys.counts(shows, labels, slots) if table.accessor else None
    pending.add(table, Update(keys.distinct, keys.sum(grads, scale), counts))


def _check_gradient(ids: Tensor, grad: Tensor, width: int) -> None:
    if grad.shape != (*ids.shape, width):
        raise TableError(f"A gradient has shape {list(grad.shape)}, but its ids need {[*ids.shape, width]}.")


@registry.implements("pull_sparse_v2")
def _pull_sparse_v2(
    ids: Sequence[Tensor],
    w: Tensor | None,
    embedding_dim: int = 11,
    table_id: int = 0,
    accessor_class: str = "",
    ctrlabel_name: str = "",
    padding_id: int = 0,
    scale_sparse_grad: bool = True,
    input_names: Sequence[str] = (),
    is_distributed: bool = True,
) -> list[Tensor]:
    table = find_table(table_id)
    if not ids:
        return []
    rows = _pull(table, _flat(ids), padding_id, embedding_dim, table.training)
    parts = [rows] if len(ids) == 1 else [part.clone() for part in rows.split([slot.numel() for slot in ids])]
    return [part.view(*slot.shape, embedding_dim).detach() for part, slot in zip(parts, ids, strict=True)]


@registry.implements("push_sparse_v2")
def _push_sparse_v2(
    ids: Sequence[Tensor],
    w: Tensor | None,
    out_grad: Sequence[Tensor],
    embedding_dim: int = 11,
    table_id: int = 0,
    accessor_class: str = "",
    ctrlabel_name: str = "",
    padding_id: int = 0,
    scale_sparse_grad: bool = True,
    input_names: Sequence[str] = (),
    is_distributed: bool = True,
) -> None:
    table = find_table(table_id)
    if len(ids) != len(out_grad) or not ids:
        raise TableError(f"push_sparse_v2 got {len(ids)} tensors of ids and {len(out_grad)} gradients. Give one each.")
    for slot, grad in zip(ids, out_grad, strict=True):
        _check_gradient(slot, grad, embedding_dim)
    # Scaled, each gradient is one sample's own, so the trainers' add up. Otherwise each is of a mean, and they average.
    scale = _samples(ids) if scale_sparse_grad and accessor_class in _SCALED else 1 / table.backend.trainers
    clicks = None
    if ctrlabel_name and table.accessor:
        clicks = torch.cat([expand_to_ids(ctrlabel_name, _variable(ctrlabel_name).value, slot) for slot in ids])
    slots = np.repeat(_slot_numbers(table, accessor_class, input_names, len(ids)), [slot.numel() for slot in ids])
    grads = np.concatenate([as_matrix(grad, embedding_dim) for grad in out_grad])
    _push(table, Keys.of(_flat(ids), padding_id, table.backend.shards), grads, scale, clicks, slots)


@registry.implements("pull_rows")
def _pull_rows(
    ids: Tensor,
    clicks: Tensor | None,
    width: int,
    table_id: int,
    padding: Sequence[int],
    create: bool,
    scale: float,
    share: float,
) -> Tensor:
    rows = _pull(find_table(table_id), as_ids(ids), next(iter(padding), None), width, create)
    return rows.view(*ids.shape, width).detach()


@registry.implements("push_rows")
def _push_rows(
    ids: Tensor,
    clicks: Tensor | None,
    out_grad: Tensor,
    width: int,
    table_id: int,
    padding: Sequence[int],
    create: bool,
    scale: float,
    share: float,
) -> None:
    table = find_table(table_id)
    _check_gradient(ids, out_grad, width)
    keys = Keys.of(as_ids(ids), next(iter(padding), None), table.backend.shards)
    if _is_counted(table, width):
        _push(table, keys, as_matrix(out_grad, width), scale, clicks)
    else:
        lookup.LookupOptions(table, None, create, scale, share).push(keys, clicks, out_grad)


def _source(binding: Tensor) -> Source:
    if (wanted := Binding.read(binding)) is None:
        raise TableError("This lookup's `binding` names no table. Give a table's own, unchanged.")
    table: Source | None = find_served(wanted.handle)
    if table is None and (table := by_handle.get(wanted.handle)) is None:
        raise TableError(
            f"This program looks up a table of dimension {wanted.dim} that is not open in this process. Write it with"
            " sparse.export_weights(model, path), and call weights = sparse.open_weights(path) here. If another run of"
            " the trainer wrote them, call weights.load_into(program) too."
        )
    return table


@registry.implements("read_rows")
def _read_rows(ids: Tensor, binding: Tensor, width: int, padding: Sequence[int]) -> Tensor:
    rows = _source(binding).look_up(as_ids(ids), next(iter(padding), None), False)[1]
    return rows.view(*ids.shape, width).detach()


@registry.implements("read_bags")
def _read_bags(
    ids: Sequence[Tensor],
    starts: Sequence[Tensor],
    weights: Tensor | None,
    binding: Tensor,
    width: int,
    padding: Sequence[int],
    mean: bool,
) -> list[Tensor]:
    options = lookup.LookupOptions(_source(binding), next(iter(padding), None), only_reads=True)
    ids, starts = [as_ids(slot) for slot in ids], [as_ids(own) for own in starts]
    if weights is not None and len(weights) != (count := sum(map(len, ids))):
        raise TableError(f"per_sample_weights has {len(weights)} numbers, and there are {count} ids.")
    with torch.no_grad():
        parts = lookup.pooled(options, ids, starts, weights, None, mean, starts[0].device)
    return [part.clone() if len(parts) > 1 else part for part in parts]


def _read_exported(table: Table, ids: Sequence[Tensor], width: int, padding: int) -> list[Tensor]:
    if _is_counted(table, width):
        raise UnsupportedError(
            f"An exported program reads only weights, and this lookup of width {width} also wants shows and clicks."
            " Serve the model itself, in eval mode, on a table from Table.load."
        )
    return [table.read_traced(slot, padding) for slot in ids]


@registry.implements("step_table")
def _step_table(table_id: int, apply: bool) -> None:
    dense.end_step([find_table(table_id)], apply)


class _Record(torch.autograd.Function):
    """Turns the gradient of pulled rows into Paddle's push record: scaled, after a show and a click if it has them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, clicks: Tensor | None, scale: float, counted: bool) -> Tensor:
        ctx.scale, ctx.counted = scale, counted
        ctx.save_for_backward(clicks)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.counted:
            return grad * ctx.scale, None, None, None
        (clicks,) = ctx.saved_tensors
        counts = grad[..., :2] if clicks is None else torch.stack([torch.ones_like(clicks), clicks], dim=-1)
        return torch.cat([counts, grad[..., 2:] * ctx.scale], dim=-1), None, None, None


def pull_sequences(
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    label: Tensor | None,
    create: bool = True,
    **attributes: Any,
) -> list[Tensor]:
    """`pull_sparse_v2` with the two things that Paddle keeps outside the operator's inputs: LoD, and the label."""
    named = registry["pull_sparse_v2"].named(ids, None, **attributes)
    table, width = find_table(named["table_id"]), named["embedding_dim"]
    if _torch.dispatch.is_exporting():
        return _read_exported(table, ids, width, named["padding_id"])
    sizes = [len(slot) if lod is None else len(lod) - 1 for slot, lod in zip(ids, offsets, strict=True)]
    is_scaled = named["scale_sparse_grad"] and named["accessor_class"] in _SCALED
    # The operator averages over trainers what it does not scale itself.
    scale = _batch_size(sizes) * table.backend.trainers if is_scaled else 1
    clicks: list[Tensor | None] = [None] * len(ids)
    if label is not None and table.accessor:
        if label.numel() != _batch_size(sizes):
            raise TableError(f"The label has shape {list(label.shape)}, but the ids hold {sizes[0]} samples.")
        for number, (slot, lod) in enumerate(zip(ids, offsets, strict=True)):
            own = label.reshape(-1) if lod is None else label.reshape(-1)[lookup.bag_of_each_id(lod, len(slot))]
            clicks[number] = expand_to_ids("The label", own, slot).view(slot.shape)
    # Labels travel in the first two columns, so those are pulled even if the caller does not want them.
    hidden = 0 if _is_counted(table, width) or clicks[0] is None else 2
    if create and torch.is_grad_enabled():
        named |= {"embedding_dim": width + hidden, "ctrlabel_name": "", "scale_sparse_grad": False}
        pulled = registry.operators["pull_sparse_v2"](*named.values())
    else:
        fixed = width + hidden, table.name, [named["padding_id"]], False, 1 / table.backend.trainers, 1.0
        pulled = [registry.operators["pull_rows"](slot, None, *fixed) for slot in ids]
    if is_traced() and pulled:
        pending.watch_traced(table, pulled[0])
    records = [_Record.apply(x, own, scale, width + hidden != table.dim) for x, own in zip(pulled, clicks, strict=True)]
    return [rows[..., hidden:] for rows in records] if hidden else records


def pull_sparse_v2(
    ids: Sequence[Tensor],
    w: Any,
    embedding_dim: int = 11,
    table_id: int = 0,
    accessor_class: str = "",
    ctrlabel_name: str = "",
    padding_id: int = 0,
    scale_sparse_grad: bool = True,
    input_names: Sequence[str] = (),
    is_distributed: bool = True,
) -> list[Tensor]:
    """Paddle's operator: look up rows for each slot of ids. Its backward is `push_sparse_v2`.

    On synchronous servers every trainer runs that backward in every step.

    Args:
        ids: A list with a tensor for each slot. A slot with LoD is a jagged tensor, and so is its result.
        w: Never read.
        embedding_dim: The table's `dim` or, with an accessor, `dim + 2`, for show and click in the first columns.
        table_id: That of a `Table`.
        accessor_class: Paddle's name for the accessor, which decides whether gradients are scaled and slots recorded.
        ctrlabel_name: The name that `variables` gave the click labels.
        padding_id: An id that gives zeros, and is never sent.
        scale_sparse_grad: Multiply gradients by the number of samples, for the accessor classes where Paddle does.
        input_names: The number of each slot, as text.
        is_distributed: Has no effect.

    Returns:
        For each slot, rows of shape `slot.shape + (embedding_dim,)`.

    Raises:
        TableError: There is no such table, or the arguments do not fit it.

    >>> table = ol.sparse.Table(4, table_id=9)
    >>> ol.sparse.pull_sparse_v2([torch.tensor([[1], [2]])], None, embedding_dim=4, table_id=9)[0].shape
    torch.Size([2, 1, 4])
    >>> table.close()
    """
    if not isinstance(ids, list | tuple):
        raise TableError(f"pull_sparse_v2 takes a list of tensors of ids, one a slot; got a {type(ids).__name__}.")
    slots, table = [as_ids(plain(slot)) for slot in ids], find_table(table_id)
    # What would stop the push is refused now, before a row is made.
    if table.stepper.is_local and table.proxy.requires_grad and torch.is_grad_enabled():
        replicas.check_forward()
    _is_counted(table, embedding_dim)
    _slot_numbers(table, accessor_class, input_names, len(slots))
    attributes: dict[str, Any] = {
        "embedding_dim": embedding_dim,
        "table_id": table_id,
        "accessor_class": accessor_class,
        "ctrlabel_name": ctrlabel_name,
        "padding_id": as_int64("padding_id", padding_id),
        "scale_sparse_grad": scale_sparse_grad,
        "input_names": list(input_names),
        "is_distributed": is_distributed,
    }
    if not slots:
        return []
    trains = torch.is_grad_enabled() and not _torch.dispatch.is_exporting()
    label = _variable(ctrlabel_name) if ctrlabel_name and table.accessor and trains else None
    # A label that was named outside a static function changes from call to call, so its program looks it up by name.
    by_name = label is None or (is_traced() and not label.was_traced)
    if not trains:
        attributes["scale_sparse_grad"] = False
    elif by_name and not any(slot.is_nested for slot in slots):
        if scale_sparse_grad and accessor_class in _SCALED:
            _samples(slots)
        rows = registry.operators["pull_sparse_v2"](slots, w if isinstance(w, Tensor) else None, **attributes)
        if is_traced():
            pending.watch_traced(table, rows[0])
        return rows
    values = [slot.values() if slot.is_nested else slot for slot in slots]
    offsets = [slot.offsets() if slot.is_nested else None for slot in slots]  # type: ignore[attr-defined]
    pulled = pull_sequences(values, offsets, label.value if label else None, **attributes)
    return [jagged_like(rows, slot) for rows, slot in zip(pulled, slots, strict=True)]
