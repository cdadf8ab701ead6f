"""Stream a text file, however it was compressed, encoded and ended, as blocks of UTF-8 lines that are not blank."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oarlock.sparse.errors import ClickLogError

BLOCK_BYTES = 1 << 20
LONGEST_LINE = 16 << 20
# A spreadsheet writes an empty row as its delimiters alone.
_BLANK = b' \t,;"\x1a'
_MAY_BE_BLANK = np.isin(np.arange(256), list(_BLANK + b"\n"))
_OTHER_FORMATS = {b"PK\3\4": "a zip or Excel", b"PAR1": "a Parquet", b"\xfd7zXZ": "an xz", b"(\xb5/\xfd": "a zstd"}


class Lines(NamedTuple):
    text: bytes
    spans: np.ndarray  # for each line: its start and end in `text`, and its number in the file

    def line(self, index: int) -> str:
        return self.text[self.spans[index, 0] : self.spans[index, 1]].decode()

    def part(self, which: Any) -> "Lines":
        return Lines(self.text, self.spans[which])


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        if path.exists() and not path.is_file():
            raise ClickLogError(f"{path} is not a plain file. A click log is read more than once, so give a file.")
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = file.read(8)
            if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None):
                raise ClickLogError(f"{path} is {kind} file. Give text, or text compressed with gzip.")
            file.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
            is_wide = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(file, "utf-16", newline="") if is_wide else file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ClickLogError(f"Cannot read {path}: {error}") from error


def _as_utf8(text: bytes) -> bytes:
    """Line by line, so that an id hashes alike whether its file came from Windows or not."""
    try:
        text.isascii() or text.decode()
    except UnicodeDecodeError:
        lines = text.splitlines(keepends=True)
        return b"".join(map(_as_utf8, lines)) if len(lines) > 1 else text.decode("cp1252", "replace").encode()
    return text


def _split(text: bytes, first_number: int) -> tuple[Lines, int]:
    """The lines of a text that ends one, and how many it had with the blank ones."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    text = _as_utf8(text)
    codes = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    spans = np.stack([starts, ends, first_number + np.arange(len(ends))], axis=1)
    blank = [i for i in np.flatnonzero(_MAY_BE_BLANK[codes[starts]]) if not text[starts[i] : ends[i]].strip(_BLANK)]
    return Lines(text, np.delete(spans, blank, axis=0)), len(ends)


def read_lines(path: Path) -> Iterator[Lines]:
    number, rest = 1, b""
    with _open(path) as file:
        while block := file.read(BLOCK_BYTES):
            rest += block.encode() if isinstance(block, str) else block
            # A carriage return at the very end may be half of a CRLF.
            if cut := max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1:
                lines, count = _split(rest[:cut], number)
                number, rest = number + count, rest[cut:]
                yield lines
            if len(rest) > LONGEST_LINE:
                raise ClickLogError(f"{path}, line {number}: longer than {LONGEST_LINE:,} bytes. Is this a click log?")
    if rest:
        yield _split(rest + b"\n", number)[0]
