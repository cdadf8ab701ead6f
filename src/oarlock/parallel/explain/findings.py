"""What a report holds, and the phrases in which both the table and the page say it."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.layout import Layout, Mesh
from oarlock.parallel.dry_run.run import Event, Origin
from oarlock.parallel.explain.timeline import Timeline
from oarlock.parallel.planner.profile import Work

FALLBACK, REPEATED = "fallback", "repeated"


@dataclass
class Row:
    """One module, without its submodules. A tensor is given by its Layout, or by its shape if it is plain."""

    name: str
    kind: str
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    parameter_bytes: int = 0
    saved_bytes: int = 0
    events: list[Event] = field(default_factory=list)
    fallbacks: list[tuple[str, Origin]] = field(default_factory=list)
    repeated: tuple[Work, ...] = ()
    stage: int | None = None
    """That of a pipeline, if the module begins one."""

    @property
    def label(self) -> str:
        return self.kind if self.stage is None else f"{self.kind}, begins stage {self.stage}"

    @property
    def warning(self) -> str:
        return FALLBACK if self.fallbacks else REPEATED if self.repeated else ""

    def tensors(self) -> list[tuple[str, Any]]:
        return [*self.parameters.items(), *(("output", output) for output in self.outputs[:3])]

    def messages(self) -> list["Message"]:
        """Warnings first. Equal ones are listed once, with their count."""
        said = [
            Message(f"FALLBACK {name}", "gathers its operands", origin, FALLBACK) for name, origin in self.fallbacks
        ]
        for call in self.repeated:
            why = f"by every rank along {' x '.join(call.repeated)}"
            said.append(Message(f"REPEATED {call.origin.site.op}", why, call.origin, REPEATED))
        for traffic, origin in self.events:
            cause = "sums parameters' gradients" if origin is None else f"for {origin.site.op}"
            cause = "if the output is used" if traffic.phase == "output" else cause
            what = f"{traffic.op} {size(traffic.nbytes)}"
            said.append(Message(what, f"over {' x '.join(traffic.over)}, {traffic.phase}, {cause}", origin, ""))
        counts = Counter(m._replace(origin=m.origin and m.origin._replace(site=m.origin.site[:2])) for m in said)
        return [m._replace(what=f"{m.what} x {count}") if count > 1 else m for m, count in counts.items()]


class Message(NamedTuple):
    what: str
    why: str
    origin: Any
    warning: str
    """`FALLBACK`, `REPEATED`, or nothing."""

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.origin.file)}:{self.origin.line}" if self.origin and self.origin.file else ""


@dataclass
class Findings:
    rows: list[Row]
    meshes: list[Mesh]
    rank: int
    memory: int
    events: list[Event]
    fallbacks: list[tuple[str, Origin]]
    notes: list[str]
    repeated: float = 0.0
    """The share of this rank's arithmetic in products that other ranks do too."""
    timeline: Timeline | None = None

    @property
    def title(self) -> str:
        grids = [" x ".join(f"{name}={n}" for name, n in zip(m.names, m.shape, strict=True)) for m in self.meshes]
        where = f"on the mesh {' and '.join(grids)}" if grids else "with plain parameters"
        return f"{self.rows[0].kind} {where}: one step on rank {self.rank}"

    def totals(self) -> dict[str, str]:
        sent = sum(event.traffic.nbytes for event in self.events)
        return {
            "parameters": size(sum(row.parameter_bytes for row in self.rows)),
            "saved activations": size(sum(row.saved_bytes for row in self.rows)),
            "memory with gradients and Adam": size(self.memory),
            "collectives": f"{len(self.events)} ({size(sent)})",
            "fallbacks": str(len(self.fallbacks)),
            "repeated work": f"{self.repeated:.1%}" if self.repeated else "0",
        }


def size(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} B"


def shape_of(tensor: Any) -> str:
    return str(list(tensor.shape if isinstance(tensor, Layout) else tensor))


def placed(tensor: Any) -> str:
    return ", ".join(map(repr, tensor.placements)) if isinstance(tensor, Layout) else "plain"
