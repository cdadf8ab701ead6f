"""Tell from a file's numbers whether it writes decimals with a point or a comma. `1.382` alone could be either."""

import re
from collections.abc import Iterable

UNKNOWN = -1
"""For the mark between thousands: either mark may be the decimal one, and so a point before three digits is refused."""
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII).fullmatch
_DECIMAL = re.compile(r"[-+]?(?:\d*|\d{1,3}(?:[.,]\d{3})+)([.,])\d+(?:e[-+]?\d+)?", re.ASCII | re.IGNORECASE).fullmatch
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})+", re.ASCII).fullmatch
SPACES = " \u00a0\u2009\u202f"
"""Plain, non-breaking, thin and narrow: any may part thousands."""
_OTHER = {".": ",", ",": "."}


def _decimal_mark(cell: str) -> str | None:
    cell = re.sub(f"[{SPACES}]", "", cell)
    if match := _THOUSANDS(cell):
        return _OTHER[match[1]]
    return match[1] if (match := _DECIMAL(cell)) and not MAY_BE_THOUSANDS(cell) else None


def marks(cells: Iterable[str], delimiter: str, decimal: str | None) -> tuple[int, int]:
    """The codes of the decimal mark, and of that between thousands, which is 0 if there is none."""
    found = {decimal} if decimal else set(filter(None, map(_decimal_mark, cells)))
    if len(found) == 1:
        (mark,) = found
        return ord(mark), ord(_OTHER[mark])
    return (ord(","), UNKNOWN) if delimiter == ";" else (ord("."), 0)
