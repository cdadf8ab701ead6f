"""A report as plain text. No cell is wrapped or cut, so that names and lines can be searched for."""

import itertools

from oarlock.parallel.explain.findings import FALLBACK, REPEATED, Findings, placed, shape_of, size

_HEAD = ("module", "tensor", "layout", "parameters", "saved", "collectives")
_SIGNS = {FALLBACK: "!! ", REPEATED: "== ", "": ""}
_RIGHT = ("parameters", "saved")


def render(findings: Findings) -> str:
    lines: list[tuple[str, ...]] = [_HEAD]
    for row in findings.rows:
        messages = [f"{_SIGNS[m.warning]}{m.what} {m.why}{f' at {m.source}' * bool(m.source)}" for m in row.messages()]
        columns = (
            [f"{row.name} ({row.label})".lstrip()],
            [f"{name} {shape_of(tensor)}" for name, tensor in row.tensors()],
            [placed(tensor) for _, tensor in row.tensors()],
            *([size(nbytes)] if nbytes else [] for nbytes in (row.parameter_bytes, row.saved_bytes)),
            messages,
        )
        lines += [tuple(map(_printable, cells)) for cells in itertools.zip_longest(*columns, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in [*widths[:-1], len(_HEAD[-1])]))
    body = [
        "  ".join(
            cell.rjust(width) if name in _RIGHT else cell.ljust(width)
            for cell, width, name in zip(cells, widths, _HEAD, strict=True)
        ).rstrip()
        for cells in lines
    ]
    totals = "; ".join(f"{name}: {value}" for name, value in findings.totals().items() if value != "0")
    names = ", ".join(dict.fromkeys(name for name, _ in findings.fallbacks))
    warning = [f"!! FALLBACK: every rank gathers the operands of {names}, and runs all of it."] * bool(names)
    warning += ["== REPEATED: these ranks do the same products, so more of them would not save that time."] * any(
        row.repeated for row in findings.rows
    )
    ending = [totals, *map(_printable, warning), *findings.notes]
    timeline = [] if findings.timeline is None else ["", findings.timeline.text()]
    return "\n".join([_printable(findings.title), "", *body, "", *ending, *timeline])


def _printable(text: str) -> str:
    """A name must not be able to move the terminal's cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
