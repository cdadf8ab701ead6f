"""Stream a plain or gzipped text file as blocks of non-blank UTF-8 lines."""

import codecs
import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import webencodings
from yelp_encodings import internet

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.parts import SAMPLE_ROWS

BLOCK_BYTES = 1 << 20
LONGEST_LINE = 16 << 20
# A spreadsheet writes an empty row as its delimiters alone.
_BLANK = b' \t,;"\x01\x1a'
_MAY_BE_BLANK = np.isin(np.arange(256), list(_BLANK + b"\n"))
_OTHER_FORMATS = {
    b"PK\3\4": "a zip or Excel",
    b"PAR1": "a gzipped Parquet",
    b"ORC\n": "an ORC",
    b"Obj\1": "an Avro",
    b"ARROW1": "an Arrow",
    b"BZh9": "a bzip2",
    b"\xfd7zXZ": "an xz",
    b"(\xb5/\xfd": "a zstd",
}
# For a file without a UTF-16 mark. This codec reads UTF-8, and a piece that is not valid UTF-8 as Windows-1252.
_ENCODING = webencodings.Encoding("internet", internet.codec_map["internet"])
# "replace" for the five bytes that Windows-1252 leaves unassigned, and "strict" for UTF-8 and UTF-16.
_ERRORS = "oarlock.replace_unassigned"
codecs.register_error(
    _ERRORS, lambda error: (codecs.replace_errors if error.args[0] == "charmap" else codecs.strict_errors)(error)
)


class Place(NamedTuple):
    """The start of a line."""

    offset: int
    number: int


START = Place(0, 1)


class Lines(NamedTuple):
    text: bytes
    spans: np.ndarray  # for each line: its start and end in `text`, and its number in the file
    after: Place | None = None  # where reading could start again, if the file allows it

    def line(self, index: int) -> str:
        return self.text[self.spans[index, 0] : self.spans[index, 1]].decode()

    def part(self, which: Any) -> "Lines":
        return Lines(self.text, self.spans[which], self.after)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        if path.exists() and not path.is_file():
            raise ClickLogError(f"{path} is not a plain file. A click log is read more than once, so give a file.")
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = file.read(8)
            if kind := next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None):
                raise ClickLogError(f"{path} is {kind} file. Give Parquet, text, or text compressed with gzip.")
            file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ClickLogError(f"Cannot read {path}: {error}") from error


def _decoded(file: Any, start: int, stop: int | None, block_bytes: int) -> Iterator[tuple[str, int | None]]:
    """Text, each with the offset that follows it, where a later read could seek to that."""
    decoder, at_end = webencodings.IncrementalDecoder(_ENCODING, _ERRORS), False
    # Two bytes settle the decoder: UTF-16's mark yields no text. It must not see the three of UTF-8's mark, which in a
    # log joined from several sources speaks only for the first.
    file.seek(start)
    head = b"" if start else file.read(len(codecs.BOM_UTF8))
    is_wide = not decoder.decode(head[:2] or b"  ", final=True)
    rest = head[2:] if is_wide else head.removeprefix(codecs.BOM_UTF8)
    can_seek = not is_wide and not isinstance(file, gzip.GzipFile)
    while not at_end:
        more = file.read(block_bytes if stop is None else max(min(block_bytes, stop - file.tell()), 0))
        block, at_end = rest + more, not more
        whole_lines = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
        cut = len(block) if at_end or len(block) - whole_lines > LONGEST_LINE else whole_lines
        block, rest = block[:cut], block[cut:]
        # Line by line, so that a string's id does not depend on its neighbours. ASCII is much faster in one piece.
        pieces = [block] if at_end or block.isascii() else block.splitlines(keepends=True)
        yield "".join([decoder.decode(x, at_end) for x in pieces]), file.tell() - len(rest) if can_seek else None


def _split(text: bytes, first_number: int) -> tuple[Lines, int]:
    """The non-blank lines of a text that ends with a line break, and the number of all its lines."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    codes = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    spans = np.stack([starts, ends, first_number + np.arange(len(ends))], axis=1)
    blank = [i for i in np.flatnonzero(_MAY_BE_BLANK[codes[starts]]) if not text[starts[i] : ends[i]].strip(_BLANK)]
    return Lines(text, np.delete(spans, blank, axis=0)), len(ends)


def read_lines(path: Path, start: Place = START, stop: int | None = None, at_most: int = 1 << 62) -> Iterator[Lines]:
    """Those before the offset `stop`. No read takes more than `at_most` bytes."""
    number, rest = start.number, b""
    with _open(path) as file:
        for text, offset in _decoded(file, start.offset, stop, min(BLOCK_BYTES, at_most)):
            rest += text.encode()
            # A carriage return at the very end may be half of a CRLF.
            if cut := max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1:
                lines, count = _split(rest[:cut], number)
                number, rest = number + count, rest[cut:]
                yield lines if rest or offset is None else lines._replace(after=Place(offset, number))
            if len(rest) > LONGEST_LINE:
                raise ClickLogError(f"{path}, line {number}: longer than {LONGEST_LINE:,} bytes. Is this a click log?")
    if rest:
        yield _split(rest + b"\n", number)[0]


def sample(path: Path) -> Lines:
    """The first lines, from which the layout is inferred."""
    text, spans = b"", np.empty((0, 3), np.int64)
    for lines in read_lines(path, at_most=1 << 14):
        if len(more := lines.spans[: SAMPLE_ROWS - len(spans)]):
            spans = np.concatenate([spans, more + np.array([len(text), len(text), 0])])
            text += lines.text[: more[-1, 1] + 1]
        if len(spans) == SAMPLE_ROWS:
            break
    if b"\0" in text[:200]:
        raise ClickLogError(f"{path} is not text. Save it as UTF-8, or compress that with gzip.")
    return Lines(text, spans)
