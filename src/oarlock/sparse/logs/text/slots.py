"""PaddleRec's logs: space-separated tokens, each `slot:id` or each `id:slot`, any number of them for a slot."""

import collections
import itertools
import math
import re
from collections.abc import Iterable

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.cells import Cells, salt_of
from oarlock.sparse.logs.kernels import LARGEST
from oarlock.sparse.logs.rows import Problems, Rows
from oarlock.sparse.logs.schema import LABEL_NAMES, Options, Schema, listed, shown
from oarlock.sparse.logs.text.lines import Lines

ORDERS = ("slot:id", "id:slot")
_IS_TOKENS = re.compile(r"\s*[^\s:,;]+:[^\s:,;]*(\s+[^\s:,;]+:[^\s:,;]*)*\s*").fullmatch
_IS_LABEL = re.compile(r"(\+?[01]|-1)(\.0*)?").fullmatch
_IS_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII).fullmatch
_IS_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*(e[-+]?\d+)?", re.IGNORECASE | re.ASCII).fullmatch


def _token_lines(sample: Lines) -> dict[int, list[tuple[str, str]]]:
    """By line number, the two sides of each token."""
    texts = {int(number): sample.line(i) for i, number in enumerate(sample.spans[:, 2])}
    return {n: [token.partition(":")[::2] for token in text.split()] for n, text in texts.items() if _IS_TOKENS(text)}


def fits(sample: Lines) -> bool:
    return 2 * len(_token_lines(sample)) >= len(sample.spans)


def _order(name: str, lines: list[list[tuple[str, str]]]) -> str:
    """Slots are the side that holds the label's name, or else that starts every line alike and has smaller values."""
    sides = [collections.Counter(token[side] for line in lines for token in line) for side in (0, 1)]
    firsts = [{line[0][side] for line in lines} for side in (0, 1)]
    has_label_name = [any(side[label] >= len(lines) / 2 for label in LABEL_NAMES) for side in sides]
    starts_with_names = [not any(map(_IS_NUMBER, first)) for first in firsts]
    is_constant = [len(first) == 1 for first in firsts]
    longest = [max(map(len, side)) for side in sides]
    is_small = [longest[i] < longest[1 - i] and len(sides[i]) <= len(sides[1 - i]) for i in (0, 1)]
    for evidence in (has_label_name, starts_with_names, is_constant, is_small):
        if evidence[0] != evidence[1]:
            return ORDERS[evidence.index(True)]
    raise ClickLogError(f"{name}: its tokens could be slot:id or id:slot. Say which, as in layout='slot:id'.")


def _natural(slot: str) -> tuple[int, str]:
    return len(slot) if slot.isdecimal() else 99, slot


def first_line(sample: Lines) -> int:
    """A title has fewer tokens with a colon than without."""
    words = (sample.line(i).split() for i in range(len(sample.spans)))
    is_row = (2 * sum(":" in word[1:-1] for word in line) >= len(line) for line in words)
    return int(next(itertools.compress(sample.spans[:, 2], is_row), 1))


class Slots:
    """Integer ids are kept as they are, as Paddle keeps them. Others are hashed with their slot."""

    def __init__(self, name: str, sample: Lines, options: Options, whole: Iterable[Lines]) -> None:
        """`whole` is the rows of all files, which are read if the slots are not given."""
        order, labels, dense, slots = options.layout, options.labels, options.dense, options.slots
        if not (lines := list(_token_lines(sample).values())):
            raise ClickLogError(f"{name}, line {sample.spans[0, 2]}: {shown(sample.line(0))} is not {order} tokens.")
        self._side = ORDERS.index(order or _order(name, lines))
        counts = [collections.Counter(token[self._side] for token in line) for line in lines]
        seen = set().union(*counts)
        if labels is None:
            first = collections.Counter(line[0][self._side] for line in lines).most_common(1)[0][0]
            labels = [next((wanted for wanted in LABEL_NAMES if wanted in seen), first)]
        if dense is None:
            dense = sorted((slot for slot in seen if slot.startswith("dense")), key=_natural)
        if unknown := [str(slot) for slot in (*labels, *dense) if str(slot) not in seen]:
            raise ClickLogError(f"{name} has no slot {listed(unknown)}. It has {listed(sorted(seen, key=_natural))}.")
        self._labels, self._dense_starts, start = list(map(str, labels)), {}, 0
        for slot in dict.fromkeys(map(str, dense)):
            width = collections.Counter(count[slot] for count in counts if count[slot]).most_common(1)[0][0]
            self._dense_starts[slot], start = (start, width), start + width
        if slots is None:
            slots = sorted(self._all_slots(whole) - {*self._labels, *self._dense_starts}, key=_natural)
        self.slots = list(dict.fromkeys(map(str, slots)))
        self._places = {slot: place for place, slot in enumerate(self.slots)}
        widths = {slot: width for slot, (_, width) in self._dense_starts.items() if width > 1}
        self.schema = Schema(self._labels, list(self._dense_starts), self.slots, widths, {}, is_flat=True)

    def _all_slots(self, whole: Iterable[Lines]) -> set[str]:
        """A model needs to know them at the start, and a rare one may first appear on the last line."""
        found: set[str] = set()
        for lines in whole:
            for i in range(len(lines.spans)):
                if _IS_TOKENS(text := lines.line(i)):
                    found.update(token.partition(":")[2 * self._side] for token in text.split())
        return found - {""}

    def _row(self, text: str, dense: np.ndarray, lengths: np.ndarray) -> tuple[list[float], list[int]]:
        values: dict[str, list[str]] = {}
        for token in text.split():
            left, colon, right = token.partition(":")
            slot, value = (right, left) if self._side else (left, right)
            if not (colon and slot) or ":" in right:
                raise ValueError(f"the token {shown(token)} is not {ORDERS[self._side]}")
            if value not in ("", "\\N"):
                values.setdefault(slot, []).append(value)
        for slot in self._labels:
            if len(label := values.get(slot, [])) != 1 or not _IS_LABEL(label[0]):
                raise ValueError(f"the label, slot {shown(slot)}, is {listed(label) or 'missing'}, not 0 or 1")
        for slot, (start, width) in self._dense_starts.items():
            numbers = [float(x) if _IS_NUMBER(x) and x.count(".") < 2 else math.nan for x in values.get(slot, [])]
            if len(numbers) not in (0, width) or not all(abs(number) < LARGEST for number in numbers):
                raise ValueError(f"{shown(slot)} is {listed(values[slot])}, not {width} finite numbers")
            dense[start : start + len(numbers)] = numbers
        ids = []
        for place in sorted(self._places[slot] for slot in values if slot in self._places):
            slot = self.slots[place]
            ids += [self._id(slot, value) for value in values[slot]]
            lengths[place] = len(values[slot])
        return [float(values[slot][0]) for slot in self._labels], ids

    @staticmethod
    def _id(slot: str, value: str) -> int:
        if _IS_INTEGER(value) and -(2**63) <= (number := int(value)) < 2**64:
            return number - 2**64 if number >= 2**63 else number
        if _IS_NUMBER(value) and ("." in value or "e" not in value.lower()):
            raise ValueError(f"{shown(value)} in slot {shown(slot)} is no 64-bit id. Is the slot dense?")
        return int(Cells.of([value]).ids(salt_of(slot))[0])

    def parse(self, lines: Lines) -> tuple[Rows, Problems]:
        count, ids, problems = len(lines.spans), [], {}
        labels = np.ones((count, len(self._labels)), np.float32)
        dense = np.zeros((count, len(self.schema.dense_names())), np.float32)
        lengths = np.zeros((count, len(self.slots)), np.int64)
        for i in range(count):
            try:
                labels[i], own = self._row(lines.line(i), dense[i], lengths[i])
                ids += own
            except ValueError as error:
                problems[i] = str(error)
        return Rows(labels, dense, np.array(ids, np.int64), lengths), problems
