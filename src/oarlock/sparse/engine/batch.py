"""Prepare a batch for a table: validate and deduplicate its ids, and sum its gradients by id."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch
from oarlock.sparse.engine import kernels
from oarlock.sparse.engine.memory import floats
from oarlock.sparse.engine.spec import as_int64
from oarlock.sparse.errors import TableError, TableTypeError

MAX_IDS = 2**29
# A result this large would push the rows out of the cache before the push that follows needs them.
_PAST_CACHE = 4 << 20
_NO_SOURCES, _NO_WEIGHTS, _NO_ROWS = np.empty(0, np.int32), np.empty(0, np.float32), np.empty((0, 1), np.float32)


def is_traced() -> bool:
    """Whether tensors may be fake, without values, so that only the registry's operators can touch a table."""
    return torch.compiler.is_compiling() or bool(_torch.dispatch.dispatch_modes())


def jagged_like(rows: Tensor, ids: Any) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(rows, ids.offsets()) if ids.is_nested else rows


def as_ids(ids: Any) -> Tensor:
    """An int64 tensor, from a tensor, an array or nested lists of any integer type."""
    if isinstance(ids, Tensor):
        if ids.is_nested and (ids.layout is not torch.jagged or not ids.is_contiguous()):
            raise TableTypeError("Nested ids must be contiguous, with layout=torch.jagged.")
        if ids.dtype is torch.int64:
            return ids
        if not (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
            return ids.view(torch.int64) if ids.dtype is torch.uint64 else ids.long()
        kind = str(ids.dtype)
    else:
        # Left to itself, NumPy makes floats of a list that mixes small and very large integers.
        array = np.asarray(ids, dtype=None if isinstance(ids, np.ndarray) else object)
        if array.dtype.kind in "iu":
            return torch.from_numpy(array.astype(np.int64, order="C"))
        odd = [x for x in array.flat if isinstance(x, bool | np.bool_) or not isinstance(x, int | np.integer)]
        if not odd:
            return torch.tensor([as_int64("An id", x) for x in array.flat], dtype=torch.int64).view(array.shape)
        kind = type(odd[0]).__name__
    raise TableTypeError(
        f"Ids must be integers, but these are {kind}. A float cannot hold every id: keep ids as int64 from the start,"
        " and turn strings into ids with sparse.hash_ids."
    )


def expand_to_ids(name: str, values: Any, ids: Any) -> Tensor:
    """A float for each id, from values whose shape is the start of the ids' shape."""
    values = torch.as_tensor(values).detach().to(ids.device, torch.float32)
    while values.ndim and values.shape[-1] == 1:
        values = values.squeeze(-1)
    if values.shape != ids.shape[: values.ndim]:
        raise TableError(
            f"{name} has shape {list(values.shape)}, which does not fit ids of shape {list(ids.shape)}."
            " Give one number for each sample, or for each id."
        )
    if ids.is_nested:
        flat = ids.values()
        return expand_to_ids(name, values.expand(ids.shape[0]).repeat_interleave(ids.offsets().diff()), flat)
    return values.reshape(values.shape + (1,) * (ids.ndim - values.ndim)).expand(ids.shape).flatten()


def as_matrix(values: Tensor, width: int) -> np.ndarray:
    return values.detach().to("cpu", torch.float32).resolve_neg().contiguous().numpy().reshape(-1, width)


def take(
    source: np.ndarray, places: np.ndarray, width: int, rows: np.ndarray = _NO_SOURCES, narrow: np.ndarray = _NO_ROWS
) -> np.ndarray:
    """The first `width` columns of `source[places]`, or of `source[rows[places]]`. A -1 gives zeros.

    Lower numbers are the places of a `Store`'s `narrow` rows.
    """
    out, zeros = floats(len(places), width), np.zeros(width, np.float32)
    kernels.take(source, narrow, rows, places, zeros, out, out.nbytes > _PAST_CACHE and width % 16 == 0)
    return out


def by_server(ids: np.ndarray, servers: int) -> tuple[np.ndarray | None, list[slice]]:
    """The order that groups `ids` by their server, or None if they are grouped, and each server's share."""
    if servers == 1:
        return None, [slice(None)]
    owners = np.empty(len(ids), np.uint16)
    kernels.assign_servers(ids, servers, owners)
    order = np.argsort(owners, kind="stable") if (owners[1:] < owners[:-1]).any() else None
    ends = np.searchsorted(owners if order is None else owners[order], np.arange(servers + 1, dtype=np.uint16))
    return order, [slice(start, stop) for start, stop in itertools.pairwise(ends)]


class Keys(NamedTuple):
    """The distinct ids of a batch, and for each id of the batch its place among them, or -1 for padding."""

    distinct: np.ndarray
    inverse: np.ndarray

    @staticmethod
    def of(ids: Tensor | np.ndarray, padding: int | None = None, servers: int = 1) -> "Keys":
        """The ids come out grouped by server, so that neither a pull nor a push has to reorder rows."""
        if (count := ids.numel() if isinstance(ids, Tensor) else ids.size) > MAX_IDS:
            raise TableError(f"A call takes at most {MAX_IDS:,} ids, and got {count:,}. Split the batch.")
        flat = np.ascontiguousarray(ids.numpy(force=True) if isinstance(ids, Tensor) else ids).reshape(-1)
        seen = np.zeros(1 << (2 * count).bit_length(), np.int32)
        room, inverse = np.empty(count + 1, np.int64), np.empty(count, np.int32)
        distinct = room[1 : 1 + kernels.deduplicate(flat, padding is not None, padding or 0, seen, room, inverse)]
        order, _ = by_server(distinct, servers)
        if order is None:
            return Keys(distinct, inverse)
        places = np.full(len(order) + 1, -1, np.int32)
        places[order] = np.arange(len(order), dtype=np.int32)
        return Keys(distinct[order], places.take(inverse))

    def sum(
        self,
        values: np.ndarray,
        scale: float = 1.0,
        sources: np.ndarray = _NO_SOURCES,
        weights: np.ndarray = _NO_WEIGHTS,
    ) -> np.ndarray:
        """For each distinct id, the sum of its occurrences' `values`, or of the rows of them that `sources` names."""
        # Adagrad squares each gradient, and g1² + g2² is not (g1 + g2)², so repeated ids are summed before a step.
        sums = floats(len(self.distinct), values.shape[1])
        begun, zeros = np.zeros(len(sums), np.uint8), np.zeros(values.shape[1], np.float32)
        kernels.add_rows(sums, begun, self.inverse, values, sources, weights, zeros, scale)
        return sums

    def counts(self, shows: Any, clicks: Any, slots: Any = 0) -> np.ndarray:
        """Shows, clicks and slot of each distinct id, from one number for all occurrences or one for each."""
        counts = np.zeros((len(self.distinct), 3), np.float32)
        given = [np.require(values, np.float32, ["C", "W"]).reshape(-1) for values in (shows, clicks, slots)]
        if any(len(values) not in (1, len(self.inverse)) for values in given):
            raise TableError(f"Give one show, click and slot for all {len(self.inverse)} ids, or one for each.")
        # The highest slot, since the first or the last would depend on how trainers split the batch.
        kernels.add_counts(self.inverse, *given, counts)
        return counts


class Update(NamedTuple):
    """Distinct ids with a row of values each and, for a table with an accessor, their shows, clicks and slot."""

    ids: np.ndarray
    values: np.ndarray
    counts: np.ndarray | None = None

    def part(self, which: Any) -> "Update":
        return Update(self.ids[which], self.values[which], None if self.counts is None else self.counts[which])

    def split(self, servers: int) -> list["Update"]:
        order, shares = by_server(self.ids, servers)
        return [self.part(share if order is None else order[share]) for share in shares]

    def check_finite(self, what: str) -> None:
        for name, values in ((what, self.values), ("show or click", self.counts)):
            if values is not None and not kernels.is_finite(values):
                bad = self.ids[~np.isfinite(values).all(1)]
                others = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
                raise TableError(
                    f"The {name} of id {bad[0]}{others} is NaN or infinite, so the table was left unchanged."
                    " Look for NaN in the inputs and the loss, or lower the learning rate."
                )


def merge(updates: Sequence[Update]) -> Update:
    """One update that holds the sums of several, added in their order."""
    if len(updates) == 1:
        return updates[0]
    keys = Keys.of(np.concatenate([update.ids for update in updates]))
    sums = keys.sum(np.concatenate([update.values for update in updates]))
    counts = [update.counts for update in updates if update.counts is not None]
    return Update(keys.distinct, sums, keys.counts(*np.concatenate(counts).T) if counts else None)
