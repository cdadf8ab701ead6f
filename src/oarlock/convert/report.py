"""Tell the user what happened: a diff, a summary table, and the JSON report."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath

from oarlock.convert.loading import ConvertError
from oarlock.convert.project import Project
from oarlock.convert.tree import SUFFIXES

EXIT_STATUS = {"complete": 0, "marked": 1, "failed": 2}
REPORT_FORMAT = "oarlock convert report"


def status(project: Project) -> str:
    found = {result.status for result in project.results.values()}
    return next((kind for kind in ("failed", "marked") if kind in found), "complete")


def _findings(project: Project) -> list[dict]:
    return [
        {"file": path.as_posix(), "cell": f.cell, "line": f.line, "kind": f.kind, "name": f.name, "reason": f.reason}
        for path, result in sorted(project.results.items())
        for f in sorted(result.findings, key=lambda finding: (finding.cell or 0, finding.line or 0))
    ]


def _counts(project: Project) -> dict[str, int]:
    statuses = Counter(result.status for result in project.results.values())
    files = sum(kind not in ("folder", "unreadable") for _, kind in project.entries)
    counts = {kind: statuses[kind] for kind in ("converted", "marked", "failed", "skipped")}
    return {"files": files, **counts, "unchanged": max(files - sum(counts.values()), 0)}


def as_json(project: Project) -> bytes:
    report = {
        "format": REPORT_FORMAT,
        "version": 1,
        "target": project.table.target,
        "status": status(project),
        "counts": _counts(project),
        "files": [
            {"file": path.as_posix(), "status": result.status, "names_converted": result.converted}
            for path, result in sorted(project.results.items())
            if result.status != "unchanged"
        ],
        "findings": _findings(project),
        "support": sorted(path.as_posix() for path in project.support),
    }
    return json.dumps(report, indent=2).encode() + b"\n"


def check_path(report: Path, project: Project, destination: Path | None, rules: Path | None) -> None:
    """A report may replace an earlier report, and nothing that is read or written."""
    if report.is_dir() or (report.exists() and not report.is_file()):
        raise ConvertError(f"the report {report} is not a plain file; name one")
    paths = [report]
    if destination and report.is_relative_to(destination):
        paths.append(project.source / report.relative_to(destination))
    for other in paths:
        read = other.is_relative_to(project.source) or (rules and other == rules.resolve()) or other.suffix in SUFFIXES
        if read and other.exists() and not _is_report(other):
            raise ConvertError(f"the report would overwrite {report}; choose another name")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return REPORT_FORMAT.encode() in file.read(50)


def printable(text: str) -> str:
    """A file's name may hold line ends, terminal escapes, or bytes that are no text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def summary(project: Project) -> Iterator[str]:
    """Rows are never wrapped or cut, so that editors can follow `file:line`."""
    rows = [("Where", "Kind", "Name", "Reason")]
    for found in _findings(project):
        place = found["file"] + (f":cell {found['cell']}" if found["cell"] else "")
        place += f":{found['line']}" if found["line"] else ""
        rows.append((printable(place), found["kind"], printable(found["name"]), printable(found["reason"])))
    widths = [min(max(len(row[column]) for row in rows), 60) for column in range(3)]
    for row in rows if rows[1:] else ():
        yield "  ".join(text.ljust(width) for text, width in zip(row, [*widths, 0], strict=True))
    counts = _counts(project)
    files = counts.pop("files")
    parts = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    counted = f"{files} file{'s' * (files != 1)}"
    yield f"{status(project).capitalize()}: {counted} to {project.table.target} ({parts or 'none'})"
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
