"""What the command prints: a summary table and a diff."""

import difflib
from collections.abc import Iterator
from pathlib import PurePath

from oarlock.convert.project import Project
from oarlock.convert.reporting import report


def printable(text: str) -> str:
    """A file's name may hold line ends, terminal escapes, or bytes that are no text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def summary(project: Project) -> Iterator[str]:
    """Rows are never wrapped or cut, so that editors can follow `file:line`."""
    rows = [("Where", "Kind", "Name", "Reason")]
    for found in report.findings(project):
        place = found["file"] + (f":cell {found['cell']}" if found["cell"] else "")
        place += f":{found['line']}" if found["line"] else ""
        rows.append((printable(place), found["kind"], printable(found["name"]), printable(found["reason"])))
    widths = [min(max(len(row[column]) for row in rows), 60) for column in range(3)]
    for row in rows if rows[1:] else ():
        yield "  ".join(text.ljust(width) for text, width in zip(row, [*widths, 0], strict=True))
    counts = report.counts(project)
    files = counts.pop("files")
    parts = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    counted = f"{files} file{'s' * (files != 1)}"
    yield f"{report.status(project).capitalize()}: {counted} to {project.table.target} ({parts or 'none'})"
    for path in sorted({path.parent for path in project.support}):
        yield f"Support package: {printable(path.as_posix())}"


def _diff(path: PurePath, old: bytes | None, new: bytes) -> Iterator[bytes]:
    name = printable(path.as_posix()).encode()
    before, after = (old or b"").splitlines(keepends=True), new.splitlines(keepends=True)
    names = b"/dev/null" if old is None else b"a/" + name, b"b/" + name
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, *names):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def diff(project: Project) -> Iterator[bytes]:
    """A unified diff of the changed files, read before they are overwritten. Support modules are left out."""
    for path, result in sorted(project.results.items()):
        if result.data is not None:
            yield from _diff(path, (project.root / path).read_bytes(), result.data)
