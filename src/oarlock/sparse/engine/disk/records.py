"""Numba kernels over rows as they lie on disk: an id, a tag and the floats of a wide or a narrow row, as int32 words.

A *run* is records in the order of their ids' hashes. Its *directory*, in memory, has a line for each bucket of a few
records: the word where it starts, and a Bloom filter of its ids. A `form` is the salt of the hash, and the words of a
wide and of a narrow record.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import below, floats_at, ints_at, longs_at, mix, prefetch, top
from oarlock.sparse.engine.store import NARROW, copy_floats

HEADER = 3
_FORM = "UniTuple(i8, 3)"
_AHEAD = 3
_pread: Any = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


@register_jitable(forceinline=True)
def _id(record: Any) -> Any:
    return np.int64(ints_at(record)[0]) << 32 | np.int64(ints_at(record)[1]) & 0xFFFFFFFF


@register_jitable(forceinline=True)
def _words(record: Any, form: Any) -> int:
    return form[2] if ints_at(record)[2] & NARROW else form[1]


@register_jitable(forceinline=True)
def _filter_bits(hashed: int) -> int:
    """From the bits that choose neither the partition nor the bucket."""
    return 1 << (hashed >> 8 & 63) | 1 << (hashed >> 14 & 63) | 1 << (hashed >> 20 & 63) | 1 << (hashed >> 26 & 63)


@kernel("i8(i8[::1], i4[::1], f4[:, ::1], i4[::1], i4[::1])")
def encode(ids: Any, tags: Any, values: Any, narrow: Any, words: Any) -> int:
    at, width = 0, values.shape[1]
    for i in range(len(ids)):
        words[at], words[at + 1], words[at + 2] = ids[i] >> 32, ids[i], tags[i]
        floats = np.int64(words.ctypes.data) + 4 * (at + HEADER)
        if tags[i] & NARROW:
            for column in range(len(narrow)):
                floats_at(floats)[column] = values[i, narrow[column]]
        else:
            copy_floats(width, (floats, np.int64(values.ctypes.data) + 4 * width * i), ())
        at += HEADER + (len(narrow) if tags[i] & NARROW else width)
    return at


@kernel("void(i4[::1], i4[::1], f4[::1], i8[::1], i4[::1], f4[:, ::1])")
def decode(words: Any, narrow: Any, blank: Any, ids: Any, tags: Any, values: Any) -> None:
    record, width = np.int64(words.ctypes.data), len(blank)
    for i in range(len(ids)):
        ids[i], tags[i] = _id(record), ints_at(record)[2]
        floats, row = record + 4 * HEADER, np.int64(values.ctypes.data) + 4 * width * i
        copy_floats(width, (row, np.int64(blank.ctypes.data) if tags[i] & NARROW else floats), ())
        for column in range(len(narrow) if tags[i] & NARROW else 0):
            values[i, narrow[column]] = floats_at(floats)[column]
        record = floats + 4 * (len(narrow) if tags[i] & NARROW else width)


@kernel(f"i8(i4[::1], {_FORM}, i8, i8[:, ::1])")
def describe(words: Any, form: Any, buckets: int, directory: Any) -> int:
    """Add records to their buckets' filters, and their sizes to the lines after. Returns their number."""
    record, count = np.int64(words.ctypes.data), 0
    while record < np.int64(words.ctypes.data) + 4 * len(words):
        hashed, size = mix(_id(record), form[0]), _words(record, form)
        line = longs_at(np.int64(directory.ctypes.data) + 16 * below(hashed, buckets))
        line[1] |= _filter_bits(hashed)
        line[2] += size
        record, count = record + 4 * size, count + 1
    return count


@kernel(f"UniTuple(i8, 2)(i4[::1], i8[::1], {_FORM}, i8, i8, i4[::1])")
def merge(words: Any, bounds: Any, form: Any, start: int, stop: int, out: Any) -> tuple[int, int]:
    """Merge pieces of runs, oldest first, within a range of hashes. Returns the records and the words in `out`."""
    records, ends = np.int64(words.ctypes.data) + 4 * bounds[:-1], np.int64(words.ctypes.data) + 4 * bounds[1:]
    hashes, live = np.empty(len(ends), np.uint64), 0
    for run in range(len(ends)):
        if records[run] < ends[run]:
            records[live], ends[live], hashes[live] = records[run], ends[run], mix(_id(records[run]), form[0])
            live += 1
    count, at, last, is_first = 0, 0, np.uint64(0), True
    while live:
        best, least = 0, hashes[0]
        for run in range(1, live):
            best, least = run if hashes[run] <= least else best, min(hashes[run], least)
        record, size = records[best], _words(records[best], form)
        if (is_first or least != last) and start <= top(np.int64(least), 32) < stop:
            copy_floats(size, (np.int64(out.ctypes.data) + 4 * at, record), ())
            count, at = count + 1, at + size
        last, is_first, records[best] = least, False, record + 4 * size
        prefetch(record, 512)
        if records[best] < ends[best]:
            hashes[best] = mix(_id(records[best]), form[0])
        else:
            live -= 1
            for run in range(best, live):
                records[run], ends[run], hashes[run] = records[run + 1], ends[run + 1], hashes[run + 1]
    return count, at


@register_jitable(forceinline=True)
def _line(run: Any, hashed: int) -> int:
    return run[1] + 16 * (below(hashed, run[2]) >> run[3])


@kernel(f"b1(i8[:, :, ::1], i8[::1], {_FORM}, i4[::1], b1[::1], i4[::1], i8[:, ::1])")
def fetch(runs: Any, ids: Any, form: Any, bucket: Any, is_found: Any, out: Any, plan: Any) -> bool:
    """Copy the newest record of each id that has one to `out`. Returns whether every read succeeded.

    `runs` has for each partition, newest first: the file, the address of the directory or 0, its buckets and shift.
    Given a `plan`, nothing is read, and that gets the file, offset and bytes of each id's first read.
    """
    first, at = np.int64(bucket.ctypes.data), 0
    for i in range(len(ids)):
        hashed = mix(ids[min(i + _AHEAD, len(ids) - 1)], form[0])
        for level in range(runs.shape[1]):
            prefetch(_line(runs[hashed & (len(runs) - 1), level], hashed), 0)
        hashed, is_found[i] = mix(ids[i], form[0]), False
        bits = _filter_bits(hashed)
        for level in range(runs.shape[1]):
            run = runs[hashed & (len(runs) - 1), level]
            if not run[1]:
                break
            line = longs_at(_line(run, hashed))
            if line[1] & bits != bits:
                continue
            record, size = first, 4 * (line[2] - line[0])
            if len(plan):
                plan[i, 0], plan[i, 1], plan[i, 2] = run[0], 4 * line[0], size
                break
            if _pread(np.int32(run[0]), first, size, 4 * line[0]) != size:
                return False
            while record < first + size and _id(record) != ids[i]:
                record += 4 * _words(record, form)
            if record < first + size:
                copy_floats(_words(record, form), (np.int64(out.ctypes.data) + 4 * at, record), ())
                at, is_found[i] = at + _words(record, form), True
                break
    return True
