"""Say which rows make each batch, and each trainer's share of it, without reading any.

The order owes nothing to the number of trainers. To let each read its own files all the same, the log is cut into a
fixed number of streams, and a batch takes its next rows from each in turn. A trainer's rows of every batch then come
from the same few streams.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.sparse.logs.parts import Cursor, Part, Span
from oarlock.sparse.logs.rows import Held, Rows, joined

# The usual numbers of trainers divide these, and then no two read the same stream.
_SHUFFLED_STREAMS = (8, 4, 2, 1)


class Order(NamedTuple):
    batch_size: int
    start: int
    stop: int
    shuffle: bool
    seed: int
    streams: int | None
    buffer_rows: int

    @property
    def is_plain(self) -> bool:
        """Whether it is the files' own, for which rows need not be counted."""
        return not self.shuffle and self.streams in (None, 1)


def size(spans: Iterable[Span]) -> int:
    return sum(span.last - span.first for span in spans)


def bounds(total: int, index: int, count: int) -> tuple[int, int]:
    """One of `count` even shares."""
    return -(-total * index // count), -(-total * (index + 1) // count)


def between(spans: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    for source, first, last in spans if start < stop else ():
        if start < last - first > 0:
            yield Span(source, first + max(start, 0), min(last, first + stop))
        start, stop = start - (last - first), stop - (last - first)
        if stop <= 0:
            return


def read(spans: Iterable[Span]) -> list[Rows]:
    return [rows for source, first, last in spans for rows in source.rows(first, last)]


def _cut(spans: Iterator[Span], sizes: Iterable[int]) -> Iterator[list[Span]]:
    rest = None
    for room in sizes:
        group = []
        while room and (span := rest or next(spans, None)):
            end = min(span.last, span.first + room)
            group.append(Span(span.source, span.first, end))
            room, rest = room - (end - span.first), Span(span.source, end, span.last) if end < span.last else None
        if room and not group:
            return
        yield group


def _permutation(count: int, *key: int) -> np.ndarray:
    """NumPy keeps a bit generator's stream the same in all releases, but not a `Generator`'s."""
    return np.random.PCG64(np.random.SeedSequence(key[0], spawn_key=key[1:])).random_raw(count).argsort(kind="stable")


class _Shuffled:
    """A buffer of one stream's rows."""

    def __init__(self, spans: list[Span], key: tuple[int, ...]) -> None:
        self._spans, self._key = spans, key
        self._held: Held | None = None

    def rows(self, first: int, last: int) -> list[Rows]:
        if self._held is None:
            self._order, parts = _permutation(size(self._spans), *self._key), []
            while self._spans:  # each piece's file is closed as its span goes
                parts += read([self._spans.pop(0)])
            self._held = Held(joined(parts))
        rows = self._held.take(self._order[first:last])
        if last == len(self._order):
            self._held = Held(rows)  # frees the buffer before the next one fills
        return [rows]


def _stream(pieces: list[Span], start: int, stop: int, room: int, key: tuple[int, ...] | None) -> Iterator[Span]:
    # Two streams may read one piece, each at its own pace.
    own: Iterator[Any] = between(pieces, start, stop)
    spans = (Span(Cursor(at.part, at.piece), first, last) for at, first, last in own)
    if key is None:
        return spans
    buffers = enumerate(_cut(spans, itertools.repeat(room)))
    return (Span(_Shuffled(group, (*key, number)), 0, size(group)) for number, group in buffers)


def batches(parts: Sequence[Part], order: Order, epoch: int, skip: int) -> Iterator[list[Span]]:
    """The batches of an epoch, after the first `skip`."""
    if order.is_plain:
        spans = (span for part in parts for span in part.spans())
        start = order.start + skip * order.batch_size
        yield from _cut(between(spans, start, order.stop), itertools.repeat(order.batch_size))
        return
    whole = (Span(Cursor(part, piece), 0, count) for part in parts for piece, count in enumerate(part.counts()))
    pieces = list(between(whole, order.start, order.stop))
    if order.shuffle:
        pieces = [pieces[i] for i in _permutation(len(pieces), order.seed, epoch)]
    count = order.streams or next(count for count in _SHUFFLED_STREAMS if count <= max(len(pieces), 1))
    (full, rest), start, streams = divmod(size(pieces), order.batch_size), 0, []
    for index in range(count):
        each, last = (len(range(*bounds(total, index, count))) for total in (order.batch_size, rest))
        length, key = full * each + last, (order.seed, epoch, index) if order.shuffle else None
        stream = _stream(pieces, start, start + length, max(order.buffer_rows // count, 1), key)
        sizes = itertools.chain(itertools.repeat(each, max(full - skip, 0)), [last] if rest and skip <= full else [])
        streams.append(_cut(between(stream, skip * each, length), sizes))
        start += length
    for groups in zip(*streams, strict=True):
        yield [span for group in groups for span in group]
