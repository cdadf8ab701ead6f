"""What the ranks along one mesh dimension hold of a tensor: a copy each, a piece each, or a term each."""

import math
import operator
from dataclasses import dataclass

from oarlock.errors import LayoutError

_REDUCTIONS = ("sum", "avg", "max", "min")


@dataclass(frozen=True, repr=False)
class Placement:
    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@dataclass(frozen=True, repr=False)
class Replicate(Placement):
    """Every rank holds the whole value."""


@dataclass(frozen=True, repr=False)
class Fanned(Placement):
    """A replicated value that each rank is about to use differently, so that its gradient is a pending sum.

    It exists only between a move and the operation that asked for it, and in gradients. Users never see it.
    """


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """Every rank holds a term of full shape. The value is their "sum", "avg", "max" or "min"."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in _REDUCTIONS:
            raise LayoutError(f"Partial has no reduction {self.op!r}. Use one of {list(_REDUCTIONS)}.")

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Read dimension `dim` as `[groups, n, unit]`, and split `n` as `torch.chunk` does."""

    dim: int
    groups: int = 1
    unit: int = 1

    def __post_init__(self) -> None:
        for name in ("dim", "groups", "unit"):
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, operator.index(value))
            except TypeError:
                raise LayoutError(f"Shard's {name} is {value!r}. Give an integer.") from None
        if self.groups < 1 or self.unit < 1:
            raise LayoutError(f"{self} cannot split anything. Give groups and unit of 1 or more.")

    def fits(self, size: int) -> bool:
        return size % (self.groups * self.unit) == 0

    def span(self, size: int, parts: int, index: int) -> tuple[int, int]:
        """The start and length, in elements, of piece `index` inside each group."""
        period = size // self.groups
        chunk = -(-period // (self.unit * parts)) * self.unit
        start = min(chunk * index, period)
        return start, min(chunk, period - start)

    def length(self, size: int, parts: int, index: int) -> int:
        return self.groups * self.span(size, parts, index)[1]

    def canonical(self, size: int, parts: int) -> "Shard":
        """The one spelling of this split: two Shards give the same pieces if their canonical forms are equal."""
        if self.groups == self.unit == 1 or size == 0:
            return Shard(self.dim)
        period, chunk = size // self.groups, self.span(size, parts, 0)[1]
        if chunk == -(-period // parts) and (chunk < period or parts == 1):
            return Shard(self.dim, self.groups)
        if chunk == period:
            return Shard(self.dim, 1, size)  # the first rank holds it all
        return Shard(self.dim, self.groups, math.gcd(chunk, period))

    def __repr__(self) -> str:
        extras = [f", {name}={value}" for name, value in (("groups", self.groups), ("unit", self.unit)) if value != 1]
        return f"Shard({self.dim}{''.join(extras)})"


REPLICATE, FANNED, SUM = Replicate(), Fanned(), Partial("sum")


def dual(placement: Placement) -> Placement:
    """How the gradient of a value is placed. The transpose of the move a -> b is the move dual(b) -> dual(a)."""
    if isinstance(placement, Partial):
        return FANNED
    return SUM if isinstance(placement, Fanned) else placement
