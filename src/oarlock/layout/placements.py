"""What the ranks along one mesh dimension hold of a tensor: a replica, a shard, or a partial value each."""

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
    """The result of Megatron's *f*: a replicated value that each rank uses differently, so its gradient is partial.

    It exists only between a reshard and the operation that asked for it, and in gradients. Users never see it.
    """


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """Every rank holds a partial value of the full shape, which is still to be reduced.

    Args:
        op: The reduction that gives the tensor's value: "sum", "avg", "max" or "min".

    Raises:
        LayoutError: `op` is none of those.
    """

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in _REDUCTIONS:
            raise LayoutError(f"Partial has no reduction {self.op!r}. Use one of {list(_REDUCTIONS)}.")

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Every rank holds a shard: dimension `dim` is read as `[groups, n, unit]`, and `n` is split as by `torch.chunk`.

    Args:
        dim: The tensor dimension to split.
        groups: The number of equal blocks that are each split alike, such as 3 for a fused query, key and value.
        unit: The number of neighbouring elements that stay on one rank, such as an attention head's width.

    Raises:
        LayoutError: An argument is not an integer, or `groups` or `unit` is below 1.

    Example:
        >>> x = ol.shard_tensor(torch.arange(8), ol.init_mesh(tp=2), [ol.Shard(0, groups=2)])
        >>> x.to_local().tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][ol.rank()]
        True
    """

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
        """Whether a dimension of `size` elements divides into whole groups and units."""
        return size % (self.groups * self.unit) == 0

    def span(self, size: int, parts: int, index: int) -> tuple[int, int]:
        """The start and length, in elements, of shard `index` of `parts` in each group of a dimension of `size`."""
        period = size // self.groups
        chunk = -(-period // (self.unit * parts)) * self.unit
        start = min(chunk * index, period)
        return start, min(chunk, period - start)

    def length(self, size: int, parts: int, index: int) -> int:
        """The elements in shard `index` of `parts`, of a dimension of `size`."""
        return self.groups * self.span(size, parts, index)[1]

    def canonical(self, size: int, parts: int) -> "Shard":
        """The normal form for `size` elements on `parts` ranks. Shards with equal ones give the same pieces."""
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
    """How the gradient of a value is placed. The transpose of the reshard a -> b is dual(b) -> dual(a)."""
    if isinstance(placement, Partial):
        return FANNED
    return SUM if isinstance(placement, Fanned) else placement
