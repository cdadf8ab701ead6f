"""TorchRec's `KeyedJaggedTensor` and `JaggedTensor`, known by their methods. TorchRec is never imported."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.sparse.engine.batch import as_ids, is_traced
from oarlock.sparse.errors import TableError


class Feature(NamedTuple):
    """One key's ids. `bounds` run from 0 to their number. `samples` gives each sample's bag, if samples share bags."""

    ids: Tensor
    bounds: Tensor
    weights: Tensor | None
    samples: Tensor | None = None


def is_jagged(value: Any) -> bool:
    """With keys or without."""
    has_bags = not isinstance(value, Tensor | Mapping) and (hasattr(value, "offsets") or hasattr(value, "lengths"))
    return has_bags and callable(getattr(value, "values", None))


def is_keyed(value: Any) -> bool:
    return is_jagged(value) and hasattr(value, "keys")


def _ask(value: Any, name: str) -> Any:
    """What TorchRec would compute or raise for, it answers with None under a longer name."""
    method = getattr(value, f"{name}_or_none", None) or getattr(value, name, None)
    return method() if method else None


def whole(jagged: Any) -> Feature:
    feature = _unchecked(jagged)
    if not is_traced():
        _check_ends(feature.ids, [*feature.bounds[:1].tolist(), *feature.bounds[-1:].tolist()])
    return feature


def _check_ends(ids: Tensor, ends: list[int]) -> None:
    if ends[:1] != [0] or ends[-1] != len(ids) or ends != sorted(ends):
        raise TableError(f"The features have {len(ids)} ids, but their lengths put the keys' ends at {ends[1:]}.")


def _unchecked(jagged: Any) -> Feature:
    ids, bounds = as_ids(jagged.values()), _ask(jagged, "offsets")
    if bounds is None:
        if (lengths := _ask(jagged, "lengths")) is None:
            raise TableError(f"The {type(jagged).__name__} has neither lengths nor offsets.")
        bounds = F.pad(as_ids(lengths).reshape(-1).cumsum(0), (1, 0))
    return Feature(ids, as_ids(bounds), _ask(jagged, "weights"))


def split(keyed: Any) -> dict[str, Feature]:
    keys, (ids, bounds, weights, _) = list(keyed.keys()), _unchecked(keyed)
    if not keys:
        return {}
    bags = bounds.shape[0] - 1
    sizes = keyed.stride_per_key() if _ask(keyed, "variable_stride_per_key") else [bags // len(keys)] * len(keys)
    firsts = [0, *itertools.accumulate(sizes)]
    if len(set(keys)) < len(keys) or not (is_traced() or firsts[-1] == bags):
        raise TableError(f"The features have {bags} bags for the keys {keys}. Give each key once, with a bag a sample.")
    ends = torch.stack([bounds[first] for first in firsts]).tolist()
    if not is_traced():
        _check_ends(ids, ends)
    names, samples = _ask(keyed, "inverse_indices") or ((), ())
    shared = dict(zip(names, samples, strict=True))
    return {
        key: Feature(
            ids[ends[i] : ends[i + 1]],
            bounds[firsts[i] : firsts[i + 1] + 1] - bounds[firsts[i]],
            None if weights is None else weights[ends[i] : ends[i + 1]],
            shared.get(key),
        )
        for i, key in enumerate(keys)
    }


def check_unshared(features: Mapping[str, Feature], accessor: Any) -> None:
    if accessor and any(feature.samples is not None for feature in features.values()):
        raise TableError("With inverse_indices, an accessor would count one show for many. Give a bag for each sample.")


def _class_beside(given: Any, name: str) -> Any:
    modules = (sys.modules.get(kind.__module__) for kind in type(given).__mro__)
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)


def pooled_like(given: Any, results: dict[str, Tensor]) -> Any:
    """A `KeyedTensor` of the library that `given` comes from, or else the dict."""
    if not results or (kind := _class_beside(given, "KeyedTensor")) is None:
        return results
    sizes = [result.shape[0] for result in results.values()]
    if any(size != sizes[0] for size in sizes):
        raise TableError(f"The keys {list(results)} have {sizes} bags. Give inverse_indices, with a bag a sample.")
    widths = [result.shape[1] for result in results.values()]
    return kind(keys=list(results), length_per_key=widths, values=torch.cat(list(results.values()), dim=1))


def rows_like(given: Any, rows: Tensor, feature: Feature) -> Any:
    """A `JaggedTensor` of the library that `given` comes from, or else one of torch."""
    bounds = feature.bounds.to(rows.device, non_blocking=True)
    if (kind := _class_beside(given, "JaggedTensor")) is None:
        return torch.nested.nested_tensor_from_jagged(rows, bounds)
    return kind(values=rows, lengths=bounds.diff(), offsets=bounds)
