"""The findings and exit status of a conversion, and its JSON report."""

import json
import re
from collections import Counter
from pathlib import Path

from oarlock.convert.project import Project
from oarlock.convert.reading.folders import SUFFIXES
from oarlock.convert.rules.loading import ConvertError

EXIT_STATUS = {"complete": 0, "marked": 1, "failed": 2}
REPORT_FORMAT = "oarlock convert report"


def status(project: Project) -> str:
    found = {result.status for result in project.results.values()}
    return next((kind for kind in ("failed", "marked") if kind in found), "complete")


def findings(project: Project) -> list[dict]:
    return [
        {"file": path.as_posix(), "cell": f.cell, "line": f.line, "kind": f.kind, "name": f.name, "reason": f.reason}
        for path, result in sorted(project.results.items())
        for f in sorted(result.findings, key=lambda finding: (finding.cell or 0, finding.line or 0))
    ]


def counts(project: Project) -> dict[str, int]:
    statuses = Counter(result.status for result in project.results.values())
    files = sum(kind not in ("folder", "unreadable") for _, kind in project.entries)
    by_status = {kind: statuses[kind] for kind in ("converted", "marked", "failed", "skipped")}
    return {"files": files, **by_status, "unchanged": max(files - sum(by_status.values()), 0)}


def as_json(project: Project) -> bytes:
    report = {
        "format": REPORT_FORMAT,
        "version": 1,
        "target": project.table.target,
        "status": status(project),
        "counts": counts(project),
        "files": [
            {"file": path.as_posix(), "status": result.status, "names_converted": result.converted}
            for path, result in sorted(project.results.items())
            if result.status != "unchanged"
        ],
        "findings": findings(project),
        "support": sorted(path.as_posix() for path in project.support),
    }
    return json.dumps(report, indent=2).encode() + b"\n"


def check_path(report: Path, project: Project, destination: Path | None, rules: Path | None) -> None:
    """A report may replace an earlier report, or the empty file that `mktemp` makes for it, and nothing else."""
    if report.is_dir() or (report.exists() and not report.is_file()):
        raise ConvertError(f"the report {report} is not a plain file; name one")
    paths = [report]
    if destination and report.is_relative_to(destination):
        paths.append(project.source / report.relative_to(destination))
    for other in paths:
        read = other.is_relative_to(project.source) or (rules and other == rules.resolve())
        if other.exists() and not _is_report(other) and (read or other.stat().st_size):
            raise ConvertError(f"the report would overwrite {report}; choose another name")
    if report.suffix.lower() in SUFFIXES:
        raise ConvertError(f"the report would overwrite source, or be taken for it, as {report}; choose another name")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(rb'\s*\{\s*"format":\s*"%s"' % REPORT_FORMAT.encode(), file.read(100)) is not None
