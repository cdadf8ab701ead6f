"""Tell from a file's numbers whether it writes decimals with a point or a comma. `1.382` alone could be either."""

import re
from collections.abc import Iterable

from oarlock.sparse.logs.kernels import SPACES, UNKNOWN

MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII).fullmatch
_DECIMAL = re.compile(r"[-+]?(?:\d*|\d{1,3}(?:[.,]\d{3})+)([.,])\d+(?:e[-+]?\d+)?", re.ASCII | re.IGNORECASE).fullmatch
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})+", re.ASCII).fullmatch
_OTHER = {".": ",", ",": "."}


def _decimal_mark(cell: str) -> str | None:
    cell = re.sub(f"[{SPACES}]", "", cell)
    if match := _THOUSANDS(cell):
        return _OTHER[match[1]]
    return match[1] if (match := _DECIMAL(cell)) and not MAY_BE_THOUSANDS(cell) else None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that these numbers show, if they agree."""
    found = {_decimal_mark(cell) for cell in cells if "." in cell or "," in cell} - {None}
    return found.pop() if len(found) == 1 else None


def marks(decimal: str | None, delimiter: str) -> tuple[int, int]:
    """The codes of the decimal mark, and of that between thousands, which is 0 if there is none."""
    if decimal:
        return ord(decimal), ord(_OTHER[decimal])
    return (ord(","), UNKNOWN) if delimiter == ";" else (ord("."), 0)
