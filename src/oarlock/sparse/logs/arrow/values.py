"""Turn Arrow's arrays into numbers and ids. A value has the id of the text that pandas writes for it in a CSV."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from oarlock.sparse.errors import TableTypeError
from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.cells import TIME_REWRITES, Cells, empty_id
from oarlock.sparse.logs.rows import Bags

Hasher = Callable[[int, np.ndarray], None]
"""Fills an array with the ids of the rows from a given one on."""
Bagger = Callable[[int, int], Bags]
"""Gives the bags of the rows from one up to another."""

_TEXTS = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")
_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_NUMBERS = ("integer", "floating", "boolean", "decimal", "null")
_TIMES = ("date", "time", "timestamp")


def _plain(kind: Any) -> Any:
    while types.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType):
        kind = kind.value_type if types.is_dictionary(kind) else kind.storage_type
    return kind


@functools.lru_cache(1 << 10)
def _is(kind: Any, names: tuple[str, ...]) -> bool:
    return any(getattr(types, f"is_{name}")(kind) for name in names)


def is_list(kind: Any) -> bool:
    return _is(_plain(kind), _LISTS)


def item_type(kind: Any) -> Any:
    return _plain(kind).value_type if is_list(kind) else kind


def has_numbers(kind: Any) -> bool:
    return _is(_plain(kind), _TEXTS + _NUMBERS)


def has_ids(kind: Any) -> bool:
    return _is(_plain(kind), _TEXTS + _NUMBERS + _TIMES)


def is_typed(kind: Any) -> bool:
    """Whether writers of text spell its values in several ways."""
    return _is(_plain(kind), ("boolean", *_TIMES))


def _large_binary(array: Any) -> Any:
    try:
        return array.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:  # pyarrow 17 casts no views, which Polars gives
        return pa.array(array.to_pylist(), pa.large_binary())


def _decoded(array: Any) -> Any:
    while types.is_dictionary(array.type) or isinstance(array, pa.ExtensionArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        else:
            words = array.dictionary
            array = (_large_binary(words) if _is(words.type, _TEXTS) else words).take(array.indices)
    return array


# `to_numpy` and Arrow's scalars would import pandas, so these read the buffers.


def _buffer(array: Any, number: int, dtype: Any, extra: int = 0) -> np.ndarray:
    if (buffer := array.buffers()[number]) is None or not len(array):
        return np.zeros(len(array) + extra, dtype)
    return np.frombuffer(buffer, dtype, len(array) + extra, array.offset * np.dtype(dtype).itemsize)


def _bits(array: Any, number: int) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[number] or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def _valid(array: Any) -> np.ndarray:
    return _bits(array, 0) if array.null_count else np.ones(len(array), bool)


def _values(array: Any) -> np.ndarray:
    """Of booleans, integers or floats. A null's is arbitrary."""
    if types.is_boolean(array.type):
        return _bits(array, 1)
    letter = "f" if types.is_floating(array.type) else "i" if types.is_signed_integer(array.type) else "u"
    return _buffer(array, 1, f"{letter}{array.type.bit_width // 8}")


def _cells(array: Any) -> Cells:
    if _is(array.type, _TIMES):
        import pyarrow.compute as pc

        array = array.cast(pa.large_string())
        for pattern, replacement in TIME_REWRITES:
            array = pc.replace_substring_regex(array, pattern, replacement)
    elif not _is(array.type, _TEXTS):
        array = array.cast(pa.large_string())
    is_small = types.is_string(array.type) or types.is_binary(array.type)
    array = array if is_small else _large_binary(array)
    bounds = _buffer(array, 1, np.int32 if is_small else np.int64, extra=1).astype(np.int64, copy=False)
    starts, ends = bounds[:-1], bounds[1:]
    if array.null_count:
        ends = starts + (ends - starts) * _valid(array)
    return Cells(np.frombuffer(array.buffers()[2] or b"", np.uint8), starts, ends)


def _float_ids(values: np.ndarray, valid: np.ndarray, salt: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole, valid = values.astype(np.int64), valid & ~np.isnan(values)
    kernels.hash_integers(whole, valid, salt, 0, ids := np.empty(len(values), np.int64))
    # Beyond the integers that it holds exactly, a float's text is shorter than its digits.
    is_whole = (whole == values) & (abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
    if (others := valid & ~is_whole).any():
        distinct, inverse = np.unique(values[others], return_inverse=True)
        texts = distinct.astype("S32")
        starts = np.arange(len(texts), dtype=np.int64) * texts.itemsize
        ids[others] = Cells(texts.view(np.uint8), starts, starts + np.strings.str_len(texts)).ids(salt)[inverse]
    return ids


def hasher(array: Any, salt: int, respells: bool = False) -> Hasher:
    """Strings and integers, which are most slots, are hashed only in the rows that are asked for."""
    if respells and _is(_plain(array.type), _TEXTS):
        return _copier(_cells(_decoded(array)).typed_ids(salt))
    if types.is_dictionary(array.type) and len(array.dictionary) <= len(array):
        return _looked_up(ids_of(array.dictionary, salt), array.indices, salt)
    kind = (array := _decoded(array)).type
    if types.is_integer(kind) and (kind != pa.uint64() or not (_values(array) >> 63).any()):
        return functools.partial(
            kernels.hash_integers, _values(array).astype(np.int64, copy=False), _valid(array), salt
        )
    if types.is_floating(kind):
        return _copier(_float_ids(_values(array), _valid(array), salt))
    if types.is_boolean(kind):
        return _looked_up(Cells.of(["False", "True"]).ids(salt), array, salt)
    return functools.partial(kernels.hash_cells, *_cells(array), salt)


def _looked_up(known: np.ndarray, indices: Any, salt: int) -> Hasher:
    known, places = np.append(empty_id(salt), known), (_values(indices).astype(np.int64) + 1) * _valid(indices)
    return lambda first, ids: np.copyto(ids, known.take(places[first : first + len(ids)]))


def _copier(ready: np.ndarray) -> Hasher:
    return lambda first, ids: np.copyto(ids, ready[first : first + len(ids)])


def ids_of(array: Any, salt: int) -> np.ndarray:
    hasher(array, salt)(0, ids := np.empty(len(array), np.int64))
    return ids


def items(array: Any) -> tuple[Any, np.ndarray]:
    """The values of a column of lists, and how many each row has."""
    array = _decoded(array)
    lengths = array.value_lengths()
    return array.flatten(), _values(lengths).astype(np.int64) * _valid(lengths)


def bagger(array: Any, separator: str, salt: int) -> Bagger:
    """From lists, or from text with separators. A null or empty value is none."""
    if _is(_plain(array.type), _TEXTS):
        text, starts, ends = _cells(_decoded(array))
        return lambda first, last: Cells(text, starts[first:last], ends[first:last]).bags(separator, salt)
    flat, lengths = items(array) if is_list(array.type) else (array, np.ones(len(array), np.int64))
    fill, bounds = hasher(flat, salt), np.concatenate([[0], lengths.cumsum()])

    def bags(first: int, last: int) -> Bags:
        fill(bounds[first], ids := np.empty(bounds[last] - bounds[first], np.int64))
        if (is_kept := ids != empty_id(salt)).all():
            return Bags(ids, lengths[first:last])
        kept_before = np.concatenate([[0], is_kept.cumsum()])
        return Bags(ids[is_kept], np.diff(kept_before[bounds[first : last + 1] - bounds[first]]))

    return bags


def numbers_of(array: Any, decimal: str) -> np.ndarray:
    """NaN where one is missing, and infinity for text that is no number."""
    array = _decoded(array)
    if not _is(array.type, ("integer", "floating", "boolean")):
        return _cells(array).numbers(decimal if _is(array.type, _TEXTS) else ".")
    values = _values(array).astype(np.float64, copy=False)
    return np.where(_valid(array), values, np.nan) if array.null_count else values


def column_ids(column: Any, salt: int) -> np.ndarray:
    """Of an array of Arrow's or pandas'."""
    try:
        array = column if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise TableTypeError(f"hash_ids: the column's values are of several types ({error}). Make them one.") from None
    if not has_ids(array.type):
        fix = "Flatten the lists first." if is_list(array.type) else "Give strings, numbers, booleans or dates."
        raise TableTypeError(f"hash_ids: a column of {array.type} has no ids. {fix}")
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return np.concatenate([np.empty(0, np.int64), *(ids_of(chunk, salt) for chunk in chunks)])
