"""A file's text, its syntax tree, and the edits to make. Text that no edit covers is kept byte for byte."""

import ast
import bisect
import io
import re
import tokenize
import warnings
from typing import Any, NamedTuple

MAX_SOURCE_BYTES = 4 << 20
MAX_DEPTH = 500
TOO_DEEP = f"the code nests more than {MAX_DEPTH} levels, or 200 brackets"

# Not str.splitlines, which also breaks at form feeds and other characters that end no line of Python.
NEWLINE = re.compile(r"\r\n|\r|\n")


class Unreadable(Exception):
    """A file cannot be converted at all, and is copied."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def decode(data: bytes) -> tuple[str, str]:
    """The text, and the encoding that gives these very bytes back."""
    try:
        lines = iter(data.splitlines(keepends=True)[:2])
        encoding, _ = tokenize.detect_encoding(lambda: next(lines, b""))
        text = data.decode(encoding)
        if text.encode(encoding) == data:
            return text, encoding
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unreadable(f"it cannot be decoded ({error}); save it as UTF-8, or declare its encoding") from None
    raise Unreadable(f"writing it back as {encoding} would change its bytes; save it as UTF-8")


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(NEWLINE.sub("\n", text) if "\r" in text else text)
    except SyntaxError as error:
        raise Unreadable(f"syntax error: {error.msg}", error.lineno) from None
    except (RecursionError, MemoryError):
        raise Unreadable(TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(f"syntax error: {error}") from None


def apply(text: str, edits: list[Edit]) -> str:
    """Insertions at one place keep the order in which they were made, and precede a replacement that starts there."""
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        if edit.start < done:
            raise Unreadable("two changes overlap, which is a fault in the converter")
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


def comments_in(fragment: str) -> list[str]:
    if "#" not in fragment:
        return []
    tokens = tokenize.generate_tokens(io.StringIO("(" + NEWLINE.sub("\n", fragment) + "\n)").readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


class Source:
    """`code` is the text as it is parsed: of the same length, with a notebook's magics blanked."""

    def __init__(self, text: str, code: str | None = None) -> None:
        self.text = text
        self.code = text if code is None else code
        self.starts = [0, *(match.end() for match in NEWLINE.finditer(text))]
        self.tree = parse(self.code)
        self.edits: list[Edit] = []

    def offset(self, line: int, column: int) -> int:
        """`ast` counts columns in bytes of UTF-8."""
        start = self.starts[line - 1]
        head = self.code[start : start + column]
        return start + (column if head.isascii() else len(head.encode()[:column].decode(errors="ignore")))

    def start(self, node: Any) -> int:
        return self.offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self.offset(node.end_lineno, node.end_col_offset)

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self.starts, offset)

    def line_start(self, offset: int) -> int:
        return self.starts[self.line(offset) - 1]

    def line_end(self, offset: int) -> int:
        match = NEWLINE.search(self.text, offset)
        return match.start() if match else len(self.text)

    def next_line(self, offset: int) -> int:
        match = NEWLINE.search(self.text, offset)
        return match.end() if match else len(self.text)

    def newline(self, offset: int) -> str:
        """The line end in use here, since a file may mix them."""
        match = NEWLINE.search(self.text, offset) or NEWLINE.search(self.text)
        return match.group() if match else "\n"

    def indent(self, offset: int) -> str:
        line = self.text[self.line_start(offset) : self.line_end(offset)]
        return line[: len(line) - len(line.lstrip(" \t\f"))].rpartition("\f")[2]

    def opens_line(self, offset: int) -> bool:
        """Whether a statement that starts here is the first of its logical line."""
        start = self.line_start(offset)
        above = self.code[self.line_start(start - 1) : start].strip() if start else ""
        return not self.code[start:offset].strip() and (not above.endswith("\\") or above.startswith("#"))

    def expression(self, start: int, end: int) -> ast.expr | None:
        """Parse a piece of a string, giving its nodes their places in the file."""
        try:
            (statement,) = parse(f"({self.code[start:end]}\n)").body
        except (Unreadable, ValueError):
            return None
        if not isinstance(statement, ast.Expr):
            return None
        lines, columns = self.line(start) - 1, len(self.code[self.line_start(start) : start].encode()) - 1
        node: Any
        for node in ast.walk(statement.value):
            if hasattr(node, "lineno"):
                node.col_offset += columns * (node.lineno == 1)
                node.end_col_offset += columns * (node.end_lineno == 1)
                node.lineno += lines
                node.end_lineno += lines
        return statement.value
