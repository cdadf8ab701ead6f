"""`Embedding` and `EmbeddingBag`: every form of input is flattened into one lookup."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock.sparse import keyed, lookup, replicas
from oarlock.sparse.engine.batch import as_ids, expand_to_ids, jagged_like
from oarlock.sparse.engine.spec import as_int64
from oarlock.sparse.errors import TableError, TableTypeError
from oarlock.sparse.reading.source import Source
from oarlock.sparse.table import Table


def _is_dist(value: Any) -> bool:
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "is_dist")


def _is_jagged(value: Any) -> bool:
    return value.is_nested if isinstance(value, Tensor) else keyed.is_jagged(value)


def _has_slots(ids: Any) -> bool:
    return isinstance(ids, Mapping) or (isinstance(ids, list | tuple) and any(isinstance(x, Tensor) for x in ids))


def _by_slot(name: str, values: Any, ids: Any) -> list[Any]:
    """One item for each slot of `ids`."""
    if not _has_slots(ids):
        return [values]
    if values is None:
        return [None] * len(ids)
    if isinstance(ids, Mapping) and isinstance(values, Mapping) and values.keys() <= ids.keys():
        return [values.get(slot) for slot in ids]
    if not isinstance(ids, Mapping) and isinstance(values, list | tuple) and len(values) == len(ids):
        return list(values)
    raise TableError(f"The ids are a {type(ids).__name__} of {len(ids)} slots, so {name} must be one like it.")


def _like_slots(results: list[Tensor], ids: Any) -> Any:
    if isinstance(ids, Mapping):
        return dict(zip(ids, results, strict=True))
    return results if _has_slots(ids) else results[0]


class _IdSharding(NamedTuple):
    """How DistTensors of ids are looked up: each rank its own shard or, with no mesh, every rank all of them."""

    mesh: Any = None
    placements: Any = None

    def local(self, value: Any) -> Any:
        if self.mesh is not None and isinstance(value, Tensor) and value.ndim:
            from oarlock.tensor import reshard

            return reshard(value, self.mesh, self.placements).to_local()
        return value.full_tensor() if _is_dist(value) else value

    def joined(self, result: Tensor, ids: Any) -> Tensor:
        if not _is_dist(ids):
            return result
        from oarlock.tensor import from_local, reshard

        if self.mesh is not None:
            return from_local(result, self.mesh, self.placements, (ids.shape[0], *result.shape[1:]))
        is_by_sample = _split_by_sample(ids) and result.shape[:-1][:1] == ids.shape[:1]
        return reshard(result, ids.process_mesh, ids.placements) if is_by_sample else result


def _split_by_sample(ids: Any) -> bool:
    from oarlock.layout import Replicate, Shard

    return all(placement in (Replicate(), Shard(0)) for placement in ids.placements)


class _Lookup(nn.Module):
    def __init__(self, table: Source, padding_id: int | None) -> None:
        super().__init__()
        if not isinstance(table, Source):
            raise TableTypeError(f"{type(self).__name__} takes a sparse.Table, which needs no size; got {table!r}.")
        self.table = table
        self.padding_id = None if padding_id is None else as_int64("padding_id", padding_id)

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def prefetch(self, ids: Any) -> None:
        """Start the pull, and the copy to the device, for a later call with these ids. Its result stays the same."""
        slots = [x.values() if _is_jagged(x) else x for x in _by_slot("ids", ids, ids)]
        # Which rank looks up which part of a DistTensor is settled by the call.
        if slots and not any(map(_is_dist, slots)):
            self.table.prefetch(lookup.joined([as_ids(slot) for slot in slots]), self.padding_id)

    def _prepare(self, slots: list[Any], can_split: bool) -> tuple[lookup.LookupOptions, _IdSharding]:
        if not isinstance(self.table, Table) or _torch.dispatch.is_exporting():
            return lookup.LookupOptions(self.table, self.padding_id, only_reads=True), _IdSharding()
        backend, first, create = self.table.backend, slots[0], self.table.creates_rows(self.training)
        # Each trainer's loss is taken to be the mean over its own batch, as DistributedDataParallel takes it.
        split, scale, share = _IdSharding(), 1 / backend.trainers, 1.0
        if any(map(_is_dist, slots)):
            alike = all(
                _is_dist(x) and x.dist_attr == first.dist_attr and x.shape[:1] == first.shape[:1] for x in slots
            )
            if (
                alike
                and can_split
                and _split_by_sample(first)
                and len(first.process_mesh.process_ids) == backend.trainers
            ):
                mesh, copies = first.process_mesh, 1
                for size, placement in zip(mesh.shape, first.placements, strict=True):
                    copies *= 1 if hasattr(placement, "dim") else size
                split, scale = _IdSharding(mesh, first.placements), 1 / copies
            share = scale
        elif self.table.stepper.is_local and create and self.table.proxy.requires_grad:
            replicas.check_forward()
        return lookup.LookupOptions(self.table, self.padding_id, create, scale, share), split


class Embedding(_Lookup):
    """Look up a table's rows by id. The table's own optimizer updates them.

    That happens at the step of the dense optimizer that was given this module's parameters, or else at each backward.

    On synchronous servers every trainer runs backward in every step, with no ids if need be.

    Args:
        table: Holds the rows.
        padding_id: An id that gives zeros, and has no row.

    >>> rows = ol.sparse.Embedding(ol.sparse.Table(8), padding_id=0)
    >>> rows(torch.tensor([[5, 10**12, 0]])).shape, len(rows.table)
    (torch.Size([1, 3, 8]), 2)
    """

    def __init__(self, table: Source, padding_id: int | None = None) -> None:
        super().__init__(table, padding_id)

    def forward(self, ids: Any, *, clicks: Any = None) -> Any:
        """`ids` has any shape, or is jagged, or is a list or dict of slots. `clicks` are labels for an accessor.

        TorchRec's `JaggedTensor` gives another, and its `KeyedJaggedTensor` a dict of them.
        """
        if keyed.is_keyed(ids):
            return self._rows_of(ids, keyed.split(ids), clicks)
        if keyed.is_jagged(ids):
            return self._rows_of(ids, {"": keyed.whole(ids)}, clicks)[""]
        if not (slots := _by_slot("ids", ids, ids)):
            return {}
        options, split = self._prepare(slots, can_split=True)
        local = [as_ids(split.local(slot)) for slot in slots]
        values = [slot.values() if slot.is_nested else slot for slot in local]
        if clicks is not None and self.table.accessor:
            clicks = split.local(clicks)
            clicks = lookup.joined([expand_to_ids("clicks", clicks, slot) for slot in local])
        else:
            clicks = None
        if len(values) == 1:
            results = [lookup.rows(options, values[0], clicks)]
        else:
            parts = lookup.rows(options, lookup.joined(values), clicks).split([value.numel() for value in values])
            results = [part.view(*value.shape, options.table.dim) for part, value in zip(parts, values, strict=True)]
        results = [jagged_like(result, slot) for result, slot in zip(results, local, strict=True)]
        return _like_slots([split.joined(result, slot) for result, slot in zip(results, slots, strict=True)], ids)

    def _rows_of(self, given: Any, features: dict[str, keyed.Feature], clicks: Any) -> dict[str, Any]:
        keyed.check_unshared(features, self.table.accessor)
        if clicks is not None and self.table.accessor:
            nested = {key: torch.nested.nested_tensor_from_jagged(f.ids, f.bounds) for key, f in features.items()}
            rows = {key: result.values() for key, result in self.forward(nested, clicks=clicks).items()}
        else:
            rows = self.forward({key: feature.ids for key, feature in features.items()})
        return {key: keyed.rows_like(given, rows[key], feature) for key, feature in features.items()}


class _Bags(NamedTuple):
    ids: Tensor
    starts: Tensor
    weights: Tensor | None
    shape: tuple[int, ...]


def _bags(ids: Any, offsets: Any, weights: Any) -> _Bags:
    if ids.is_nested:
        if offsets is not None or ids.ndim != 2:
            raise TableError("EmbeddingBag: jagged ids must be a list of ids for each sample, without offsets.")
        ids, offsets = ids.values(), ids.offsets()[:-1]
    if weights is not None:
        weights = torch.as_tensor(weights)
        weights = weights.values() if weights.is_nested else weights
        if weights.shape != ids.shape:
            raise TableError(f"per_sample_weights has shape {list(weights.shape)}, and the ids {list(ids.shape)}.")
        weights = weights.reshape(-1).float()
    if offsets is None:
        if ids.ndim < 2:
            raise TableError("EmbeddingBag: flat ids need offsets, the start of each bag. Or give ids of [bags, size].")
        starts = torch.arange(math.prod(ids.shape[:-1]), device=ids.device) * ids.shape[-1]
        return _Bags(ids.reshape(-1), starts, weights, ids.shape[:-1])
    offsets = as_ids(offsets)
    if ids.ndim != 1 or not offsets.ndim:
        raise TableError(f"EmbeddingBag: offsets go with flat ids, but the ids have shape {list(ids.shape)}.")
    return _Bags(ids, offsets.reshape(-1), weights, offsets.shape)


class EmbeddingBag(_Lookup):
    """Pool each bag of a table's rows. It trains as `Embedding` does, and the same trainers call it.

    Args:
        table: Holds the rows.
        mode: "sum" or "mean". A mean divides by the number of ids that are not padding, whatever their weights.
            An empty bag gives zeros.
        padding_id: An id that gives zeros, and has no row.

    >>> bags = ol.sparse.EmbeddingBag(ol.sparse.Table(8), mode="mean")
    >>> bags(torch.tensor([3, 4, 5]), offsets=torch.tensor([0, 2])).shape
    torch.Size([2, 8])
    """

    def __init__(self, table: Source, mode: str = "sum", padding_id: int | None = None) -> None:
        super().__init__(table, padding_id)
        if mode not in ("sum", "mean"):
            raise TableError(f"EmbeddingBag: mode is {mode!r}. Give 'sum' or 'mean'.")
        self.mode = mode

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"

    def forward(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None, *, clicks: Any = None) -> Any:
        """Bags are the last dimension of `ids`, or its jagged one, or start at `offsets`, which may have any shape.

        For many slots, give lists or dicts of each. `clicks` are labels for an accessor. TorchRec's `JaggedTensor` and
        `KeyedJaggedTensor` bring their own offsets and weights, and the latter gives a `KeyedTensor`.
        """
        if keyed.is_jagged(ids):
            if offsets is not None or per_sample_weights is not None:
                raise TableError(
                    f"EmbeddingBag: a {type(ids).__name__} has its own offsets and weights. Give it alone."
                )
            if keyed.is_keyed(ids):
                return keyed.pooled_like(ids, self.pool_features(keyed.split(ids), clicks))
            return self.pool_features({"": keyed.whole(ids)}, clicks)[""]
        if not (slots := _by_slot("ids", ids, ids)):
            return {}
        options, split = self._prepare(slots, can_split=offsets is None)
        given = zip(slots, _by_slot("offsets", offsets, ids), _by_slot("weights", per_sample_weights, ids), strict=True)
        bags = [_bags(as_ids(split.local(x)), split.local(starts), split.local(w)) for x, starts, w in given]
        weights = next((bag.weights for bag in bags if bag.weights is not None), None)
        if weights is not None:
            weights = lookup.joined([weights.new_ones(b.ids.shape) if b.weights is None else b.weights for b in bags])
        if clicks is not None and self.table.accessor and not options.only_reads:
            clicks = split.local(clicks)
            clicks = lookup.joined([expand_to_ids("clicks", clicks, bag.starts.view(bag.shape)) for bag in bags])
        else:
            clicks = None
        flat, starts, device = (
            [bag.ids for bag in bags],
            [bag.starts for bag in bags],
            self.table.device_for(bags[0].ids),
        )
        parts = lookup.pooled(options, flat, starts, weights, clicks, self.mode == "mean", device)
        results = [part.view(*bag.shape, options.table.dim) for part, bag in zip(parts, bags, strict=True)]
        return _like_slots([split.joined(result, slot) for result, slot in zip(results, slots, strict=True)], ids)

    def pool_features(self, features: Mapping[str, keyed.Feature], clicks: Any) -> dict[str, Tensor]:
        """A row for each sample, by key."""
        keyed.check_unshared(features, self.table.accessor)
        ids, weights = {k: f.ids for k, f in features.items()}, {k: f.weights for k, f in features.items()}
        bags = self.forward(ids, {key: f.bounds[:-1] for key, f in features.items()}, weights, clicks=clicks)
        return {key: bags[key] if f.samples is None else bags[key][f.samples] for key, f in features.items()}


class EmbeddingBagCollection(nn.Module):
    """Pool the features of TorchRec's `KeyedJaggedTensor`, each in its own table, as TorchRec's class does.

    Args:
        embedding_bags: An `EmbeddingBag` for each table's name.
        features: For a table's name, the keys that it looks up. The default is the name itself.
        is_weighted: Whether the features' weights multiply the rows.

    >>> bags = {name: ol.sparse.EmbeddingBag(ol.sparse.Table(8)) for name in ("user", "item")}
    >>> ol.sparse.EmbeddingBagCollection(bags, {"item": ["item", "history"]}).features
    {'user': ['user'], 'item': ['item', 'history']}
    """

    def __init__(
        self,
        embedding_bags: Mapping[str, EmbeddingBag],
        features: Mapping[str, Sequence[str]] | None = None,
        is_weighted: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(embedding_bags, Mapping) or not all(
            isinstance(x, EmbeddingBag) for x in embedding_bags.values()
        ):
            raise TableTypeError(
                "EmbeddingBagCollection takes a dict with a sparse.EmbeddingBag for each table's name."
            )
        features = features or {}
        if odd := [name for name, keys in features.items() if name not in embedding_bags or isinstance(keys, str)]:
            raise TableError(f"features has {odd[0]!r}. Give a list of keys for any of {list(embedding_bags)}.")
        self.embedding_bags, self.is_weighted = nn.ModuleDict(embedding_bags), is_weighted
        self.features = {name: list(dict.fromkeys(features.get(name) or [name])) for name in embedding_bags}

    def _by_table(self, features: Any) -> Iterator[tuple[str, Any, dict[str, keyed.Feature]]]:
        if not keyed.is_keyed(features):
            raise TableTypeError(f"EmbeddingBagCollection takes a KeyedJaggedTensor; got a {type(features).__name__}.")
        given = keyed.split(features)
        if missing := [key for keys in self.features.values() for key in keys if key not in given]:
            raise TableError(f"The features lack the key {missing[0]!r}; they have {list(given)}.")
        if not self.is_weighted:
            given = {key: feature._replace(weights=None) for key, feature in given.items()}
        elif any(feature.weights is None for feature in given.values()):
            raise TableError("The collection has is_weighted=True, but the features have no weights.")
        return (
            (name, bag, {key: given[key] for key in self.features[name]}) for name, bag in self.embedding_bags.items()
        )

    def prefetch(self, features: Any) -> None:
        """As `EmbeddingBag.prefetch`, for a later call with these `features`."""
        for _, bag, own in self._by_table(features):
            bag.prefetch([feature.ids for feature in own.values()])

    def forward(self, features: Any, *, clicks: Any = None) -> Any:
        """A `KeyedTensor`, in the order of the tables. A key that several tables look up is named `key@table`."""
        keys, results = [key for own in self.features.values() for key in own], {}
        for name, bag, own in self._by_table(features):
            for key, pooled in bag.pool_features(own, clicks).items():
                results[key if keys.count(key) == 1 else f"{key}@{name}"] = pooled
        return keyed.pooled_like(features, results)
