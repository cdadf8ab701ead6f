"""The loop that turns delimited text into labels, numbers and ids, and the hash that makes ids of strings."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import mix
from oarlock.sparse.errors import TableTypeError
from oarlock.sparse.logs.numbers import SPACES, UNKNOWN

# What a column holds, and what can be wrong with a line.
LABEL, NUMBER, STRING, IGNORED = range(4)
TOO_FEW, TOO_MANY, BAD_LABEL, BAD_NUMBER, BAD_QUOTE = range(1, 6)

_SPACE, _TAB, _QUOTE, _POINT, _MINUS, _PLUS, _ZERO, _E = b' \t".-+0e'
_LOWER = 0x20
_TRUE, _FALSE, _NA, _N_A, _NAN, _NULL = map(int.from_bytes, (b"true", b"false", b"na", b"n/a", b"nan", b"null"))
_SPACES = tuple(int.from_bytes(space.encode()) for space in SPACES)
_FNV_START, _FNV_PRIME = 0xCBF29CE484222325 - (1 << 64), 0x100000001B3


@register_jitable
def _code(text: Any, i: int) -> Any:
    """Signed, since numba makes a float of arithmetic that mixes signed and unsigned."""
    return np.int64(text[i])


@register_jitable
def _word(text: Any, start: int, end: int) -> int:
    """A short word in lower case, as a number."""
    word = 0
    for i in range(start, min(end, start + 7)):
        word = word << 8 | _code(text, i) | _LOWER
    return word


@register_jitable
def _is_digit(text: Any, i: int) -> bool:
    return 0 <= _code(text, i) - _ZERO <= 9


@register_jitable
def _starts_thousands(text: Any, first: int, mark: int, end: int) -> bool:
    """Whether three digits and no more follow `mark`, in a number whose digits begin at `first`."""
    if mark + 3 >= end or text[first] == _ZERO or not (mark - 3 <= first < mark or text[mark - 4] == text[mark]):
        return False
    is_whole = _is_digit(text, mark + 1) and _is_digit(text, mark + 2) and _is_digit(text, mark + 3)
    return mark > first and is_whole and not (mark + 4 < end and _is_digit(text, mark + 4))


@register_jitable
def _space_before_thousands(text: Any, i: int, end: int) -> int:
    """The length of the space at `i`, if three digits and no more follow it, and else 0."""
    code = 0
    for last in range(i, min(i + 3, end - 3)):
        code = code << 8 | _code(text, last)
        if code in _SPACES:
            is_whole = _is_digit(text, last + 1) and _is_digit(text, last + 2) and _is_digit(text, last + 3)
            return last + 1 - i if is_whole and not (last + 4 < end and _is_digit(text, last + 4)) else 0
    return 0


@register_jitable
def _number(text: Any, i: int, end: int, decimal: int, thousands: int) -> float:
    """NaN for anything but a decimal number. The marks are those of `numbers.marks`."""
    sign, value, digits, power = -1.0 if text[i] == _MINUS else 1.0, 0.0, 0, 0
    if text[i] == _MINUS or text[i] == _PLUS:
        i += 1
    first, after_point = i, False
    while i < end:
        digit = _code(text, i) - _ZERO
        if 0 <= digit <= 9:
            value, digits, power = 10 * value + digit, digits + 1, power - after_point
        elif after_point:
            break
        elif text[i] == decimal:
            after_point = True
        elif thousands == UNKNOWN and text[i] == _POINT:
            if i + 4 == end and _starts_thousands(text, first, i, end):
                break
            after_point = True
        elif text[i] != thousands or not _starts_thousands(text, first, i, end):
            space = _space_before_thousands(text, i, end)
            if not space or not digits or text[first] == _ZERO or i - first == digits > 3:
                break
            i += space - 1
        i += 1
    if i + 1 < end and text[i] | _LOWER == _E:
        direction, exponent = -1 if text[i + 1] == _MINUS else 1, 0
        i += 2 if i + 2 < end and (text[i + 1] == _MINUS or text[i + 1] == _PLUS) else 1
        while i < end and 0 <= _code(text, i) - _ZERO <= 9:
            exponent, i = min(10 * exponent + _code(text, i) - _ZERO, 999), i + 1
        power += direction * exponent
    if i < end or not digits:
        return np.nan
    return sign * (value if power == 0 else value / 10.0 ** float(-power))


@register_jitable
def _whole_number(text: Any, start: int, end: int, decimal: int) -> tuple[int, int, int]:
    """For an integer that was written as a float: where its mark is, where its digits end, and how many zeros follow.

    For any other text, the first is -1.
    """
    stop, power = end, 0
    if end - start > 4 and text[end - 3] == _PLUS and text[end - 4] | _LOWER == _E:
        if not (_is_digit(text, end - 2) and _is_digit(text, end - 1)):
            return -1, end, 0
        stop, power = end - 4, 10 * (_code(text, end - 2) - _ZERO) + _code(text, end - 1) - _ZERO
    first = mark = start + (text[start] == _MINUS)
    while mark < stop and _is_digit(text, mark):
        mark += 1
    if not first < mark < end or mark + 1 == end or (power and text[first] == _ZERO):
        return -1, end, 0
    is_point = text[mark] == _POINT and not (stop == end and _starts_thousands(text, first, mark, end))
    if mark < stop and text[mark] != decimal and not is_point:
        return -1, end, 0
    for i in range(mark + 1, stop):
        if not _is_digit(text, i) or (i > mark + power and text[i] != _ZERO):
            return -1, end, 0
    last = min(stop, mark + 1 + power)
    return mark, last, power - max(last - mark - 1, 0)


@register_jitable
def _points_between_thousands(text: Any, start: int, end: int) -> int:
    """How many an integer such as `1.382` has. Any other text has none, and nor has an IP address."""
    first, count, group, largest = start + (text[start] == _MINUS), 0, 0, 0
    for i in range(first, end):
        if _is_digit(text, i):
            group = 10 * group + _code(text, i) - _ZERO
            largest = max(largest, group)
        elif text[i] == _POINT and _starts_thousands(text, first, i, end):
            count, group = count + 1, 0
        else:
            return 0
    return 0 if count == 3 and largest < 256 else count


@register_jitable
def _hash_digits(text: Any, start: int, end: int, salt: int) -> int:
    """`_hash` of the text without its points."""
    value = salt ^ _FNV_START
    for i in range(start, end):
        if text[i] != _POINT:
            value = (value ^ _code(text, i)) * _FNV_PRIME
    return mix(value, 0)


@register_jitable
def _hash(text: Any, start: int, end: int, salt: int, is_quoted: bool, decimal: int) -> int:
    """FNV-1a from a salted start, then mixed. Within quotes, a doubled quote is one.

    `17.0` and `1e+05` count as `17` and `100000`: pandas writes the first in a column with a gap, and R the second.
    """
    value, mark, zeros = salt ^ _FNV_START, -1, 0
    if end - start > 2 and (text[end - 1] == _ZERO or text[end - 3] == _PLUS):
        mark, end, zeros = _whole_number(text, start, end, decimal)
    while start < end:
        if start != mark:
            value = (value ^ _code(text, start)) * _FNV_PRIME
        start += 2 if is_quoted and text[start] == _QUOTE else 1
    for _ in range(zeros):
        value = (value ^ _ZERO) * _FNV_PRIME
    return mix(value, 0)


@kernel("void(u1[::1], i8[::1], i8, i8[::1])")
def _hash_all(text: Any, ends: Any, salt: int, ids: Any) -> None:
    for i in range(len(ends)):
        ids[i] = _hash(text, ends[i - 1] if i else 0, ends[i], salt, False, _POINT)


@kernel("void(Array(u1, 1, 'C', True), i8[:, ::1], i8[::1], i8[:, ::1], f4[::1], f4[:, ::1], i8[:, ::1], i8[:, ::1])")
def parse(text: Any, spans: Any, marks: Any, columns: Any, labels: Any, numbers: Any, ids: Any, problems: Any) -> None:
    """Each of `columns` is (what it holds, its place in the output, its salt). A problem is (its kind, the column)."""
    delimiter, decimal, thousands = marks[0], marks[1], marks[2]
    for row in range(len(spans)):
        i, stop, column, problem = spans[row, 0], spans[row, 1], 0, 0
        while i <= stop and not problem:
            while i < stop and text[i] != delimiter and (text[i] == _SPACE or text[i] == _TAB):
                i += 1
            is_quoted = i < stop and text[i] == _QUOTE
            start = i = i + is_quoted
            if is_quoted:
                while i < stop and (text[i] != _QUOTE or text[i + 1] == _QUOTE):
                    i += 2 if text[i] == _QUOTE else 1
                end, i = i, i + 1
                while i < stop and text[i] == _SPACE:
                    i += 1
                if i > stop or (i < stop and text[i] != delimiter):
                    problem = BAD_QUOTE
                    break
                while start < end and (text[start] == _SPACE or text[start] == _TAB):
                    start += 1
            else:
                while i < stop and text[np.uint64(i)] != delimiter:
                    i += 1
                end = i
            while end > start and (text[end - 1] == _SPACE or text[end - 1] == _TAB):
                end -= 1
            i += 1
            if column >= len(columns):
                problem = TOO_MANY if end > start else 0
            elif columns[column, 0] == STRING:
                points = 0
                if decimal != _POINT and end - start > 4 and text[end - 4] == _POINT:
                    points = _points_between_thousands(text, start, end)
                if points:
                    ids[row, columns[column, 1]] = _hash_digits(text, start, end, columns[column, 2])
                    problem = BAD_NUMBER if points == 1 and thousands == UNKNOWN else 0
                else:
                    ids[row, columns[column, 1]] = _hash(text, start, end, columns[column, 2], is_quoted, decimal)
            elif columns[column, 0] != IGNORED:
                value = _number(text, start, end, decimal, thousands) if end > start else np.nan
                if columns[column, 0] == LABEL and value != 0 and value != 1 and end > start:
                    value = _number(text, start, end, _POINT, 0)  # `1.0` among decimal commas
                word = _word(text, start, end) if value != value else -1
                if columns[column, 0] == LABEL:
                    labels[row] = value == 1 or word == _TRUE
                    problem = 0 if labels[row] or value == 0 or word == _FALSE else BAD_LABEL
                elif abs(value) < 3.4e38:
                    numbers[row, columns[column, 1]] = value
                else:
                    numbers[row, columns[column, 1]] = 0
                    problem = 0 if word in (0, _NA, _N_A, _NAN, _NULL) else BAD_NUMBER
            column += not problem
        problems[row, 0], problems[row, 1] = TOO_FEW if not problem and column < len(columns) else problem, column


def _hashed(strings: list[str], salt: int) -> np.ndarray:
    encoded = [string.strip(" \t").encode() for string in strings]
    ids, ends = np.empty(len(encoded), np.int64), np.cumsum([len(item) for item in encoded], dtype=np.int64)
    _hash_all(np.frombuffer(bytearray().join(encoded), np.uint8), ends, salt, ids)
    return ids


def salt_of(column: str) -> int:
    return int(_hashed([column.strip().casefold()], 0)[0])


def hash_ids(strings: Iterable[str], column: str = "") -> Tensor:
    """The int64 ids that `ClickLog` gives these strings, the same in every process and on every machine.

    Args:
        strings: The cells' text. Spaces and tabs at either end are ignored, and `17.0` counts as `17`.
        column: The column's name, in any case. It salts the hash.

    >>> ol.sparse.hash_ids(["Oslo"], "city").equal(ol.sparse.hash_ids([" Oslo"], "City"))
    True
    """
    items = None if isinstance(strings, str) else list(strings)
    if items is None or not all(isinstance(item, str) for item in items):
        raise TableTypeError("hash_ids takes a list of strings. Integers are ids already.")
    return torch.from_numpy(_hashed(items, salt_of(column)))
