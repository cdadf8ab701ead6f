"""HTML pages with no script and no other file. Every piece of text passes through `tag`."""

import os
from html import escape
from pathlib import Path
from typing import Any

from oarlock.errors import OarlockError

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
h2 { font-size: 16px; margin: 26px 0 4px }
pre { font: 12px ui-monospace, monospace; white-space: pre-wrap; background: #8881; padding: 8px 14px }
tr.repeated, p.repeated, dl .repeated { background: #f9a82522 }
p.repeated { padding: 8px 14px; border-left: 4px solid #f9a825 }
figure { margin: 14px 0 }
.lane { display: grid; grid-template-columns: 44px 1fr; margin: 2px 0 }
.lane > div { position: relative; background: #8882 }
.step { position: absolute; height: 100%; overflow: hidden; box-shadow: inset -1px 0 #0005 }
.step, .key { color: #fff; font: 11px/18px system-ui, sans-serif; text-align: center }
.key { margin-left: 8px; padding: 2px 6px }
.F { background: #2f6fc4 }
.B { background: #27855a }
.W { background: #a4661b }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: Any, **attributes: str) -> Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items() if value)
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{opening}>{inner}</{name}>")


def document(title: str, *body: Markup) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n{tag('body', tag('h1', title), *body)}</html>\n"
    )


def write(path: str | os.PathLike, page: str) -> None:
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise OarlockError(f"cannot write {target}: {error.strerror}. Give a file in a writable folder.") from None
