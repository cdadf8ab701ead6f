"""A report as one HTML page, with no script and no other file. Every piece of text passes through `_tag`."""

import functools
import linecache
from html import escape
from typing import Any

from oarlock.layout import Layout
from oarlock.parallel.explain.blocks import grid_of
from oarlock.parallel.explain.findings import Findings, Message, Row, placed, shape_of, size

_STYLE = """
:root { color-scheme: light dark; --line: #8883 }
:root { --dim: light-dark(#59636e, #9aa4af); --red: light-dark(#b3261e, #ff8a80) }
body { font: 14px/1.45 system-ui, sans-serif; margin: 24px }
h1 { font-size: 20px; margin: 0 0 14px }
dl { display: flex; flex-wrap: wrap; gap: 10px; margin: 0 0 14px }
dl div { border: 1px solid var(--line); border-radius: 8px; padding: 8px 14px }
dt, small { color: var(--dim); font-size: 12px }
dd { margin: 0; font-size: 18px; font-weight: 600 }
table { border-collapse: collapse; width: 100% }
th { position: sticky; top: 0; background: Canvas; text-align: left }
th, td { border-bottom: 1px solid var(--line); padding: 5px 10px; vertical-align: top }
td:first-child { overflow-wrap: break-word; max-width: 30vw }
th:nth-child(3), th:nth-child(4), .bytes { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
code { font: 12px ui-monospace, monospace }
.tensor { display: flex; gap: 8px; align-items: center; white-space: nowrap }
.source { display: block; color: var(--dim); overflow-wrap: anywhere }
tr.fallback, p.fallback, dl .fallback { background: #e5393522 }
p.fallback { padding: 8px 14px; border-left: 4px solid var(--red) }
.fallback > b, .fallback > dd { color: var(--red) }
.blocks { display: inline-grid; flex: none; width: 36px; height: 14px; border-radius: 2px; overflow: hidden }
.partial { background-image: repeating-linear-gradient(45deg, #fff9 0 2px, #0000 2px 5px) }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (
    "Bytes are this rank's, and a module's own. In the pictures, blocks of one colour are on the same ranks, "
    "grey is on all of them, and stripes mark a partial value, which is still to be reduced."
)


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: Any, **attributes: str) -> _Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items() if value)
    inner = "".join(child if isinstance(child, _Markup) else escape(str(child)) for child in children)
    return _Markup(f"<{name}{opening}>{inner}</{name}>")


def render(findings: Findings) -> str:
    totals = [
        _tag("div", _tag("dt", name), _tag("dd", value), class_="fallback" * (name == "fallbacks" and value != "0"))
        for name, value in findings.totals().items()
    ]
    falling = [(i, row) for i, row in enumerate(findings.rows) if row.fallbacks]
    links = [part for i, row in falling for part in (" ", _tag("a", row.name or row.kind, href=f"#m{i}"))]
    warning = _tag("p", _tag("b", "Every rank gathers and runs all of a call in:"), *links, class_="fallback")
    head = _tag("tr", *(_tag("th", name) for name in ("Module", "Layouts", "Parameters", "Saved", "Collectives")))
    body = _tag(
        "body",
        _tag("h1", findings.title),
        _tag("dl", *totals),
        *[warning] * bool(falling),
        *(_tag("p", _tag("small", note)) for note in (_LEGEND, *findings.notes)),
        _tag("table", _tag("thead", head), _tag("tbody", *(_row(*item) for item in enumerate(findings.rows)))),
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', findings.title)}<style>{_STYLE}</style></head>\n{body}</html>\n"
    )


def _row(number: int, row: Row) -> _Markup:
    tensors = [
        _tag("div", _picture(t), f"{name} {shape_of(t)}", _tag("code", placed(t)), class_="tensor")
        for name, t in row.tensors()
    ]
    return _tag(
        "tr",
        _tag("td", row.name, " ", _tag("small", row.kind)),
        _tag("td", *tensors),
        *(_tag("td", size(n) if n else "", class_="bytes") for n in (row.parameter_bytes, row.saved_bytes)),
        _tag("td", *map(_message, row.messages())),
        id=f"m{number}",
        class_="fallback" * bool(row.fallbacks),
    )


def _message(message: Message) -> _Markup:
    parts = [_tag("b", message.what), f" {message.why}"]
    if message.source:
        code = linecache.getline(message.origin.file, message.origin.line).strip()[:160]
        parts.append(_tag("code", f"{message.source}: {code}", class_="source", title=message.origin.file))
    return _tag("div", *parts, class_="fallback" * message.is_fallback)


def _picture(tensor: Any) -> _Markup:
    return _blocks(tensor) if isinstance(tensor, Layout) else _tag("span", class_="blocks", style="background:#8886")


@functools.lru_cache(maxsize=256)
def _blocks(layout: Layout) -> _Markup:
    grid, ranks = grid_of(layout), layout.mesh.ranks
    cells = []
    for holders in (holders for row in grid.holders for holders in row):
        hue = (210 + 137 * ranks.index(holders[0])) % 360 if holders else 0
        colour = "#8886" if len(holders) == len(ranks) else f"hsl({hue} 60% 55%)"
        cells.append(_tag("i", class_="partial" * layout.has_partial, style=f"background-color:{colour}"))
    rows, columns = (" ".join(f"{end - start}fr" for start, end in side) for side in (grid.rows, grid.columns))
    return _tag("span", *cells, class_="blocks", style=f"grid-template:{rows}/{columns}")
