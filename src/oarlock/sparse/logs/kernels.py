"""The loops that turn text and Arrow's buffers into labels, numbers and ids. They share one hash."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import mix

# What a column holds, and what can be wrong with a line.
LABEL, NUMBER, STRING, IGNORED, SPAN = range(5)
TOO_FEW, TOO_MANY, BAD_LABEL, BAD_NUMBER, BAD_QUOTE, BAD_TOKEN = range(1, 7)
UNKNOWN = -1
"""For the mark between thousands: either mark may be the decimal one, and so a point before three digits is refused."""
SPACES = " \u00a0\u2009\u202f"
"""Plain, non-breaking, thin and narrow: any may part thousands."""
LARGEST = 3.4e38
"""What float32 holds."""

_TEXT, _INTEGERS = "Array(u1, 1, 'C', True)", "Array(i8, 1, 'C', True)"
_CTRL_A, _CTRL_B, _BACKSLASH, _N, _COLON, _HASH = b"\1\2\\N:#"
_LIMIT = divmod(2**64, 10**10)
_QID = int.from_bytes(b"qid")
_SPACE, _TAB, _QUOTE, _POINT, _MINUS, _PLUS, _ZERO, _E = b' \t".-+0e'
_LOWER = 0x20
_BLOCK = 256
_TRUE, _FALSE, _NA, _N_A, _NAN, _NULL = map(int.from_bytes, (b"true", b"false", b"na", b"n/a", b"nan", b"null"))
_SPACES = tuple(int.from_bytes(space.encode()) for space in SPACES)
_FNV_START, _FNV_PRIME = 0xCBF29CE484222325 - (1 << 64), 0x100000001B3


def _pointer(_: Any, array: Any) -> Any:
    """A pointer, valid while the array lives. Passing an array counts references, which outweighs a hash."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(types.uint8)(array), build


_bytes_of: Any = intrinsic(_pointer)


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
def _trimmed(text: Any, start: int, end: int) -> tuple[int, int]:
    """A cell without the spaces around it. Hive's `\\N` is an empty one."""
    while start < end and (text[start] == _SPACE or text[start] == _TAB):
        start += 1
    while end > start and (text[end - 1] == _SPACE or text[end - 1] == _TAB):
        end -= 1
    if end - start == 2 and text[start] == _BACKSLASH and text[start + 1] == _N:
        end = start
    return start, end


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
def _value(text: Any, start: int, end: int, decimal: int, thousands: int) -> float:
    """A cell's number: 1 or 0 for true or false, NaN if it is missing, and infinity for other text."""
    if start == end:
        return np.nan
    value = _number(text, start, end, decimal, thousands)
    if value == value:
        return value
    word = _word(text, start, end)
    if word in (_NA, _N_A, _NAN, _NULL):
        return np.nan
    return 1.0 if word == _TRUE else 0.0 if word == _FALSE else np.inf


@register_jitable
def _is_label(value: float) -> bool:
    return value == 0 or abs(value) == 1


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


@kernel(f"void({_TEXT}, {_INTEGERS}, {_INTEGERS}, i8, i8, i8[:])")
def hash_cells(buffer: Any, starts: Any, ends: Any, salt: int, first: int, ids: Any) -> None:
    """Fill `ids` from the cell `first` on."""
    text = _bytes_of(buffer)
    for i in range(len(ids)):
        start, end = _trimmed(text, starts[first + i], ends[first + i])
        ids[i] = _hash(text, start, end, salt, False, _POINT)


@kernel(f"void({_INTEGERS}, Array(b1, 1, 'C', True), i8, i8, i8[:])")
def hash_integers(values: Any, valid: Any, salt: int, first: int, ids: Any) -> None:
    """As `hash_cells` of their digits, of which a null has none.

    A block goes a place at a time, so that the loop is vectorized. So is dividing a limb of nine digits as a float,
    which the added half keeps exact.
    """
    limbs, hashes, is_begun = np.empty((3, _BLOCK), np.uint32), np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.uint32)
    unsigned, base = salt ^ _FNV_START, np.uint64(10**9)
    signed = (unsigned ^ _MINUS) * _FNV_PRIME
    for start in range(0, len(ids), _BLOCK):
        count, largest = min(_BLOCK, len(ids) - start), np.uint64(0)
        numbers, is_valid = values[first + start :], valid[first + start :]
        for i in range(count):
            number = numbers[i] * is_valid[i]
            size = np.uint64(0) - np.uint64(number) if number < 0 else np.uint64(number)
            limbs[0, i], limbs[1, i], limbs[2, i] = size % base, size // base % base, size // base // base
            hashes[i], is_begun[i], largest = signed if number < 0 else unsigned, 0, max(largest, size)
        places = 1
        while largest := largest // np.uint64(10):
            places += 1
        for place in range(places - 1, -1, -1):
            rests, unit = limbs[place // 9], np.uint32(10 ** (place % 9))
            inverse = 1.0 / unit
            for i in range(count):
                digit = np.int32((np.int32(rests[i]) + 0.5) * inverse)
                rests[i] -= np.uint32(digit) * unit
                is_begun[i] |= digit | (is_valid[i] & (place == 0))
                hashes[i] = (hashes[i] ^ (digit + _ZERO)) * _FNV_PRIME if is_begun[i] else hashes[i]
        for i in range(count):
            ids[start + i] = mix(hashes[i], 0)


@kernel(f"i8({_TEXT}, i8[:, :], i8, i8, i8[::1], i8[::1])")
def hash_lists(buffer: Any, cells: Any, separator: int, salt: int, ids: Any, lengths: Any) -> int:
    """Hash the values within each cell, which is (start, end, whether quoted), and count them.

    An empty value is none. Hive's Ctrl-B always parts them.
    """
    text, count = _bytes_of(buffer), 0
    for row in range(len(cells)):
        i, stop, before = cells[row, 0], cells[row, 1], count
        while i < stop:
            start = i
            while i < stop and text[i] != separator and text[i] != _CTRL_B:
                i += 1
            start, end = _trimmed(text, start, i)
            if start < end:
                ids[count], count = _hash(text, start, end, salt, cells[row, 2] != 0, _POINT), count + 1
            i += 1
        lengths[row] = count - before
    return count


@kernel(f"void({_TEXT}, {_INTEGERS}, {_INTEGERS}, i8, f8[::1])")
def read_numbers(buffer: Any, starts: Any, ends: Any, decimal: int, values: Any) -> None:
    text = _bytes_of(buffer)
    for i in range(len(values)):
        start, end = _trimmed(text, starts[i], ends[i])
        values[i] = _value(text, start, end, decimal, 0)


@kernel("i8(Array(f8, 1, 'C', True), f4[::1])")
def store_dense(values: Any, dense: Any) -> int:
    """A missing number is 0. Returns how many are too large."""
    count = 0
    for i in range(len(values)):
        dense[i], count = values[i] if abs(values[i]) < LARGEST else 0, count + (abs(values[i]) >= LARGEST)
    return count


@register_jitable
def _ends_with_quote(text: Any, i: int, stop: int, delimiter: int) -> bool:
    start = i
    while i < stop and text[i] != delimiter:
        i += 1
    return i > start + 1 and text[i - 1] == _QUOTE


@kernel(
    f"void({_TEXT}, i8[:, ::1], i8[::1], i8[:, ::1], f4[:, ::1], f4[:, ::1], i8[:, ::1], i8[:, :, ::1], i8[:, ::1])"
)
def parse_columns(
    buffer: Any, spans: Any, marks: Any, columns: Any, labels: Any, numbers: Any, ids: Any, lists: Any, problems: Any
) -> None:
    """Each of `columns` is (what it holds, its place in the output, its salt). A problem is (its kind, the column).

    `lists` gets each cell of a SPAN column, which is hashed later, as `hash_lists` takes it.
    """
    text, delimiter, decimal, thousands = _bytes_of(buffer), marks[0], marks[1], marks[2]
    for row in range(len(spans)):
        i, stop, column, problem = spans[row, 0], spans[row, 1], 0, 0
        while i <= stop and not problem:
            while i < stop and text[i] != delimiter and (text[i] == _SPACE or text[i] == _TAB):
                i += 1
            is_quoted = i < stop and text[i] == _QUOTE
            if is_quoted and delimiter == _CTRL_A:  # Hive quotes nothing, and Spark whole cells
                is_quoted = _ends_with_quote(text, i, stop, delimiter)
            start = i = i + is_quoted
            if is_quoted:
                while i < stop and (text[i] != _QUOTE or text[i + 1] == _QUOTE):
                    i += 2 if text[i] == _QUOTE else 1
                end, i = i, i + 1
                while i < stop and text[i] == _SPACE and delimiter != _SPACE:
                    i += 1
                if i > stop or (i < stop and text[i] != delimiter):
                    problem = BAD_QUOTE
                    break
            else:
                while i < stop and text[i] != delimiter:
                    i += 1
                end = i
            start, end = _trimmed(text, start, end)
            i += 1
            if column >= len(columns):
                problem = TOO_MANY if end > start else 0
                column += not problem
                continue
            kind, place, salt = columns[column, 0], columns[column, 1], columns[column, 2]
            if kind == STRING:
                points = 0
                if decimal != _POINT and end - start > 4 and text[end - 4] == _POINT:
                    points = _points_between_thousands(text, start, end)
                if points:
                    ids[row, place] = _hash_digits(text, start, end, salt)
                    problem = BAD_NUMBER if points == 1 and thousands == UNKNOWN else 0
                else:
                    ids[row, place] = _hash(text, start, end, salt, is_quoted, decimal)
            elif kind == SPAN:
                lists[row, place, 0], lists[row, place, 1], lists[row, place, 2] = start, end, is_quoted
            elif kind != IGNORED:
                value = _value(text, start, end, decimal, thousands)
                if kind == NUMBER:
                    numbers[row, place] = value if abs(value) < LARGEST else 0
                    problem = BAD_NUMBER if abs(value) >= LARGEST else 0
                else:
                    if not _is_label(value):
                        value = _value(text, start, end, _POINT, 0)  # `1.0` among decimal commas
                    labels[row, place] = value if _is_label(value) else 1
                    problem = 0 if _is_label(value) else BAD_LABEL
            column += not problem
        problems[row, 0], problems[row, 1] = TOO_FEW if not problem and column < len(columns) else problem, column


@register_jitable
def _exceeds_64_bits(text: Any, start: int) -> bool:
    """Of a number with twenty digits."""
    high = low = 0
    for i in range(start, start + 10):
        high, low = 10 * high + _code(text, i) - _ZERO, 10 * low + _code(text, i + 10) - _ZERO
    return (high, low) >= _LIMIT


@kernel(f"i8({_TEXT}, i8[:, ::1], f4[::1], i8[::1], f4[::1], i8[::1], i8[:, ::1])")
def parse_libsvm(buffer: Any, spans: Any, labels: Any, ids: Any, values: Any, lengths: Any, problems: Any) -> int:
    """Returns the number of ids. A problem is (its kind, where its token starts)."""
    text, count = _bytes_of(buffer), 0
    for row in range(len(spans)):
        i, stop, before, tokens, problem, start = spans[row, 0], spans[row, 1], count, 0, 0, 0
        while not problem:
            while i < stop and (text[i] == _SPACE or text[i] == _TAB):
                i += 1
            if i == stop or text[i] == _HASH:
                break
            start, colon, index = i, i, 0
            while i < stop and text[i] != _SPACE and text[i] != _TAB and text[i] != _HASH:
                colon, i = i if text[i] == _COLON else colon, i + 1
            value, tokens = _value(text, colon + 1 if tokens else start, i, _POINT, 0), tokens + 1
            if tokens == 1:
                labels[row], problem = (value, 0) if _is_label(value) else (1.0, BAD_LABEL)
            elif colon - start != 3 or _word(text, start, colon) != _QID:
                for j in range(start, colon):
                    index, problem = 10 * index + _code(text, j) - _ZERO, problem if _is_digit(text, j) else BAD_TOKEN
                is_long = colon - start > 20 or (colon - start == 20 and _exceeds_64_bits(text, start))
                if start == colon or colon + 1 == i or is_long or abs(value) >= LARGEST:
                    problem = BAD_TOKEN
                elif value != 0 and value == value:
                    ids[count], values[count], count = index, value, count + 1
        lengths[row], problems[row, 0], problems[row, 1] = count - before, problem, start
    return count
