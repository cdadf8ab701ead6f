"""`oarlock plan`: read the command line, and print the best ways to train a model on so many ranks."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from oarlock.errors import OarlockError, PlanError

HELP = """Predict the best ways to train MODEL on so many ranks, from its config alone.

MODEL is a folder, a config.json or a name on the hub. No weights are read, no GPU is needed, and none of its code runs.
"""
_MOST_RANKS = 1 << 17
_UNITS = {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate(["", *"kmgt"])
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_DIMS = ("pp", "dp_replicate", "dp", "ep", "cp", "tp")
_SETTINGS = ("zero", "microbatches", "recompute", "stages", "schedule")


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    ranks: Annotated[int, typer.Option(metavar="N", min=1, max=_MOST_RANKS, help="How many GPUs there are.")],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="Of each. A layout may fill 80%.")] = "80GB",
    batch: Annotated[int | None, typer.Option(metavar="B", min=1, max=1 << 24, help="Rows a step; else N.")] = None,
    length: Annotated[int | None, typer.Option(metavar="L", min=1, max=1 << 24, help="Tokens a row.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page too, with timelines.")] = None,
    layout: Annotated[
        list[str] | None, typer.Option(metavar="tp=8,pp=16,...", help="Price a layout of your own too.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=0, help="How many of the best to show.")] = 4,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="Of the weights; else the config's.")] = None,
    device: Annotated[str, typer.Option(metavar="gpu|cpu", help="What a rank is.")] = "gpu",
    ranks_per_host: Annotated[int, typer.Option(metavar="N", min=1, help="Those that share fast links.")] = 8,
    flops: Annotated[float | None, typer.Option(metavar="F", help="A rank's operations a second.")] = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="SIZE", help="To a rank a second, within a host.")] = None,
    network: Annotated[str | None, typer.Option(metavar="SIZE", help="The same, between hosts.")] = None,
) -> None:
    try:
        room, layouts = _size("--memory", memory), [_layout(text, ranks) for text in layout or ()]
        if device not in ("gpu", "cpu"):
            raise PlanError(f"--device is {device!r}. Give gpu or cpu.")
        if flops is not None and not 0 < flops < math.inf:
            raise PlanError(f"--flops is {flops}. Give a number above 0, such as 4e14.")
        links = {"bandwidth": bandwidth, "network": network}
        speeds: dict[str, Any] = {name: _size(f"--{name}", text) for name, text in links.items() if text is not None}
        speeds |= {} if flops is None else {"flops": flops}

        from oarlock.cli.plan_model import described
        from oarlock.parallel.auto.choosing.cluster import Cluster
        from oarlock.parallel.explain.advice import advise

        cluster = Cluster.usual(ranks_per_host, device == "gpu")._replace(**speeds)
        module, sample = described(model, min(batch or ranks, 2), length, dtype, cluster.is_accelerator)
        advice = advise(
            module, sample, batch or ranks, ranks, room, cluster, layouts, 0 if layouts and not top else max(top, 1)
        )
        typer.echo(str(advice))
        if html is not None:
            advice.to_html(html)
    except (OarlockError, OSError) as error:
        typer.echo(f"oarlock plan: {str(error).removeprefix('parallelize: ')}", err=True)
        raise typer.Exit(1) from None


def _size(option: str, text: str) -> int:
    found = re.fullmatch(r"(\d{1,20}\.?\d*(?:e\d\d?)?) ?([a-z]*)(?:/s)?", text.strip().lower())
    if not found or found[2] not in _UNITS or not (size := round(float(found[1]) * _UNITS[found[2]])):
        raise PlanError(f"{option} is {text!r}. Give a size such as 80GB or 512MiB.")
    return size


def _layout(text: str, ranks: int) -> dict[str, Any]:
    """The sizes and settings by name. "dp" takes the ranks that are left."""
    fields: dict[str, Any] = {}
    for item in filter(None, re.split(r"[,\s]+", text)):
        name, _, value = item.partition("=")
        if name not in (*_DIMS, *_SETTINGS) or name in fields:
            raise PlanError(f"--layout has {item!r}. Give name=value, once each, for {', '.join(_DIMS + _SETTINGS)}.")
        least, most = 0 if name in ("zero", "recompute") else 1, 3 if name == "zero" else 1 << 24
        if name != "schedule" and not (re.fullmatch(r"[0-9]{1,9}", value) and least <= int(value) <= most):
            raise PlanError(f"--layout has {item!r}. Give {name} a number from {least}{' to 3' * (name == 'zero')}.")
        fields[name] = value if name == "schedule" else int(value)
    fields.setdefault("dp", max(ranks // math.prod(fields.get(name, 1) for name in _DIMS), 1))
    if (used := math.prod(fields.get(name, 1) for name in _DIMS)) != ranks:
        raise PlanError(f"--layout {text} has {used} ranks, and --ranks is {ranks}. Make the sizes' product {ranks}.")
    if fields.get("pp", 1) == 1 and not fields.keys().isdisjoint(("stages", "schedule")):
        raise PlanError(f"--layout {text} has no pipeline. Give pp=2 or more, or leave out stages and schedule.")
    return fields
