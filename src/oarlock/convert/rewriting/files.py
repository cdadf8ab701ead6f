"""Convert one file's bytes. A file that cannot be converted gives a finding, never an exception."""

import functools
import keyword
import re
from dataclasses import dataclass, field
from pathlib import PurePath

from oarlock.convert.reading.source import Source, Unreadable, apply, decode
from oarlock.convert.rewriting.engine import Context, convert
from oarlock.convert.rewriting.marks import MARK, Finding
from oarlock.convert.rewriting.notebooks import convert_notebook
from oarlock.convert.rules.table import Table


@dataclass
class Result:
    """`data` is the new content, or None if the file stays as it is."""

    path: PurePath
    data: bytes | None = None
    findings: list[Finding] = field(default_factory=list)
    converted: int = 0
    support: set[str] = field(default_factory=set)

    @property
    def status(self) -> str:
        kinds = {finding.kind for finding in self.findings}
        plain = "unchanged" if self.data is None else "converted"
        return next((kind for kind in ("failed", "marked", "skipped") if kind in kinds), plain)


def failure(path: PurePath, reason: str, line: int | None = None) -> Result:
    return Result(path, findings=[Finding("failed", line, "", reason)])


@functools.cache
def _as_name(word: bytes) -> re.Pattern[bytes]:
    """In code, no word but a keyword follows a name. This passes over "distributed under", in most licences."""
    return re.compile(word + rb"\b(?! +(?!(?:%s)\b)\w)" % "|".join(keyword.kwlist).encode())


def mentions(data: bytes, table: Table) -> bool:
    return any(all(_as_name(word).search(data) for word in words) for words in table.mentions) or MARK.encode() in data


def convert_file(path: PurePath, data: bytes, table: Table, context: Context) -> Result:
    try:
        if path.suffix.lower() == ".ipynb":
            new, outcome = convert_notebook(data, table, context)
        else:
            text, encoding = decode(data)
            source = Source(text)
            outcome = convert(source, table, context)
            new = apply(text, source.edits).encode(encoding)
    except Unreadable as error:
        return failure(path, str(error), error.line)
    except Exception as error:
        # One odd file must not cost the user the rest of a large project.
        return failure(path, f"a fault in the converter ({type(error).__name__}: {error})")
    return Result(path, None if new == data else new, outcome.findings, outcome.converted, outcome.support)
