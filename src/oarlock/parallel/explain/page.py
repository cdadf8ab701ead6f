"""A report as one HTML page."""

import functools
import linecache
from typing import Any

from oarlock.layout import Layout
from oarlock.parallel.explain.blocks import grid_of
from oarlock.parallel.explain.findings import FALLBACK, REPEATED, Findings, Message, Row, placed, shape_of, size
from oarlock.parallel.explain.markup import Markup, document, tag

_TOTALS = {"fallbacks": FALLBACK, "repeated work": REPEATED}
_WARNINGS = {FALLBACK: "Every rank gathers and runs all of a call in:", REPEATED: "Ranks repeat each other's work in:"}
_LEGEND = (
    "Bytes are this rank's, and a module's own. In the pictures, blocks of one colour are on the same ranks, "
    "grey is on all of them, and stripes mark a partial value, which is still to be reduced."
)


def render(findings: Findings) -> str:
    totals = [
        tag("div", tag("dt", name), tag("dd", value), class_=_TOTALS.get(name, "") * (value != "0"))
        for name, value in findings.totals().items()
    ]
    warnings = []
    for kind, text in _WARNINGS.items():
        rows = [(i, row) for i, row in enumerate(findings.rows) if row.warning == kind]
        links = [part for i, row in rows for part in (" ", tag("a", row.name or row.kind, href=f"#m{i}"))]
        warnings += [tag("p", tag("b", text), *links, class_=kind)] * bool(rows)
    head = tag("tr", *(tag("th", name) for name in ("Module", "Layouts", "Parameters", "Saved", "Collectives")))
    return document(
        findings.title,
        tag("dl", *totals),
        *warnings,
        *([] if findings.timeline is None else [findings.timeline.html()]),
        *(tag("p", tag("small", note)) for note in (_LEGEND, *findings.notes)),
        tag("table", tag("thead", head), tag("tbody", *(_row(*item) for item in enumerate(findings.rows)))),
    )


def _row(number: int, row: Row) -> Markup:
    tensors = [
        tag("div", _picture(t), f"{name} {shape_of(t)}", tag("code", placed(t)), class_="tensor")
        for name, t in row.tensors()
    ]
    return tag(
        "tr",
        tag("td", row.name, " ", tag("small", row.label)),
        tag("td", *tensors),
        *(tag("td", size(n) if n else "", class_="bytes") for n in (row.parameter_bytes, row.saved_bytes)),
        tag("td", *map(_message, row.messages())),
        id=f"m{number}",
        class_=row.warning,
    )


def _message(message: Message) -> Markup:
    parts = [tag("b", message.what), f" {message.why}"]
    if message.source:
        code = linecache.getline(message.origin.file, message.origin.line).strip()[:160]
        parts.append(tag("code", f"{message.source}: {code}", class_="source", title=message.origin.file))
    return tag("div", *parts, class_=message.warning)


def _picture(tensor: Any) -> Markup:
    return _blocks(tensor) if isinstance(tensor, Layout) else tag("span", class_="blocks", style="background:#8886")


@functools.lru_cache(maxsize=256)
def _blocks(layout: Layout) -> Markup:
    grid, ranks = grid_of(layout), layout.mesh.ranks
    cells = []
    for holders in (holders for row in grid.holders for holders in row):
        hue = (210 + 137 * ranks.index(holders[0])) % 360 if holders else 0
        colour = "#8886" if len(holders) == len(ranks) else f"hsl({hue} 60% 55%)"
        cells.append(tag("i", class_="partial" * layout.has_partial, style=f"background-color:{colour}"))
    rows, columns = (" ".join(f"{end - start}fr" for start, end in side) for side in (grid.rows, grid.columns))
    return tag("span", *cells, class_="blocks", style=f"grid-template:{rows}/{columns}")
