"""A table's settings, their JSON form, and the columns of a stored row."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.errors import TableError, TableTypeError
from oarlock.sparse.optimizers import OPTIMIZERS, Optimizer, check_number

MAX_DIM = 1 << 16
ROW_OVERHEAD_BYTES = 24  # what a row counts against `max_bytes`, beside its floats
# With an accessor, these end each row.
COUNTERS = ("show", "click", "slot", "unseen_days", "delta_score", "admitted")
SHOW, CLICK, SLOT, UNSEEN, DELTA, ADMITTED = range(-len(COUNTERS), 0)


def check_integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise TableError(f"{name} is {value!r}. Give an integer from {least} to {most}.")
    return operator.index(value)


def as_int64(name: str, value: Any) -> int:
    """An int64 as it is, and a uint64 by its bits."""
    number = check_integer(name, value, -(2**63), 2**64 - 1)
    return number - 2**64 if number >= 2**63 else number


def check_lazy(accessor: CtrAccessor | None, settings: dict[str, Any]) -> None:
    if accessor and not settings.get("lazy", True):
        raise TableError("Table: an accessor updates only the rows that are pushed. Leave out lazy=False.")


class Segment(NamedTuple):
    """Weights that the optimizer treats as one row, and the column where their state starts."""

    start: int
    stop: int
    state: int


class Layout(NamedTuple):
    columns: dict[str, slice]
    segments: list[Segment]
    blank: np.ndarray  # a new row, but for its random weights
    narrow: np.ndarray  # the columns that a row needs until it is admitted: the others are blank


@dataclasses.dataclass(frozen=True)
class Spec:
    dim: int
    optimizer: Optimizer
    accessor: CtrAccessor | None
    seed: int
    initial_range: float

    @staticmethod
    def checked(dim: Any, optimizer: Any, accessor: Any, seed: Any, initial_range: Any) -> "Spec":
        if type(optimizer) not in OPTIMIZERS.values():
            names = ", ".join(f"sparse.{name}(...)" for name in OPTIMIZERS)
            raise TableTypeError(f"Table: optimizer is {optimizer!r}. Give one of {names}.")
        if not isinstance(accessor, CtrAccessor | None):
            raise TableTypeError(f"Table: accessor is {accessor!r}. Give sparse.CtrAccessor(...), or None.")
        check_lazy(accessor, optimizer.settings())
        if initial_range is None:
            initial_range = accessor.initial_range if accessor else 0.01
        dim, seed = check_integer("Table: dim", dim, 1, MAX_DIM), as_int64("Table: seed", seed)
        spec = Spec(dim, optimizer, accessor, seed, check_number("Table", "initial_range", initial_range))
        if spec.max_rows == 0:
            raise TableError(f"CtrAccessor: max_bytes is less than one row, which takes {spec.row_bytes} bytes.")
        return spec

    def to_json(self) -> dict[str, Any]:
        return {
            "dim": self.dim,
            "optimizer": {"name": type(self.optimizer).__name__, **self.optimizer.settings()},
            "accessor": dataclasses.asdict(self.accessor) if self.accessor else None,
            "seed": self.seed,
            "initial_range": self.initial_range,
        }

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Spec":
        settings = dict(values["optimizer"])
        optimizer = OPTIMIZERS[settings.pop("name")](**settings)
        accessor = CtrAccessor(**values["accessor"]) if values["accessor"] else None
        return Spec.checked(values["dim"], optimizer, accessor, values["seed"], values["initial_range"])

    @property
    def paddle(self) -> bool:
        return self.accessor is not None and self.accessor.paddle_rules

    @functools.cached_property
    def layout(self) -> Layout:
        parts = [("embed_", 0, 1), ("embedx_", 1, self.dim)] if self.accessor else [("", 0, self.dim)]
        columns, segments, blank = {"weight": slice(0, self.dim)}, [], [0.0] * self.dim

        def add(name: str, width: int, first: float) -> None:
            columns[name] = slice(len(blank), len(blank) + width)
            blank.extend([first] * width)

        for prefix, start, stop in parts:
            if stop > start:
                segments.append(Segment(start, stop, len(blank)))
                for name, width, first in self.optimizer.columns(stop - start, self.paddle):
                    add(prefix + name, width, first)
        for name in COUNTERS if self.accessor else ():
            add(name, 1, 0.0)
        narrow = np.arange(len(blank), dtype=np.int32)
        if len(segments) > 1:
            narrow = narrow[np.r_[0, self.dim : segments[1].state, -len(COUNTERS) : 0]]
        return Layout(columns, segments, np.array(blank, np.float32), narrow)

    @property
    def width(self) -> int:
        return len(self.layout.blank)

    @property
    def row_bytes(self) -> int:
        return 4 * self.width + ROW_OVERHEAD_BYTES

    @property
    def max_rows(self) -> int | None:
        if self.accessor is None:
            return None
        by_bytes = self.accessor.max_bytes and self.accessor.max_bytes // self.row_bytes
        return min((cap for cap in (self.accessor.max_rows, by_bytes) if cap is not None), default=None)
