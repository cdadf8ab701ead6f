"""The records that a plan holds: the sites of calls, and the prediction for a step."""

from dataclasses import dataclass
from typing import NamedTuple


class Site(NamedTuple):
    """The `call`-th operation named `op`, from 0, in the own code of the module named `module`."""

    module: str
    op: str
    call: int


class Traffic(NamedTuple):
    """One collective. `op` and `nbytes` are as `ol.record` gives them on the mesh's first rank."""

    op: str
    nbytes: int
    over: tuple[str, ...]
    """The mesh dimensions that it spans."""
    phase: str
    """One of "forward", "output" for reducing a partial output at its first use, and "backward"."""


@dataclass
class Prediction:
    """For one training step on the example. Editing the plan does not update it: `ol.explain` gives a fresh one."""

    seconds: float
    memory: int
    collectives: list[Traffic]
