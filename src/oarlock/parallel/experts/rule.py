"""The sharding rule of an experts module's call, whose operands are tokens, index, gates, stacks and shared tensors.

Along one mesh dimension, the call can split:

| factor | tokens | stacks | result |
| --- | --- | --- | --- |
| "tokens" | split | whole | split |
| "exchange" | split | by expert | split, after two all-to-alls |
| "experts" | whole | by expert | partial |
| "inner" | whole | by inner width | partial |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from oarlock.layout import FANNED, SUM, Placement, Shard
from oarlock.parallel.experts.routed import Form
from oarlock.rules import Call, Factors
from oarlock.rules.factors import Option

ROUTING = 3
"""The operands that have a row for each token come first."""
_BY_EXPERT = Shard(0)


@dataclass(kw_only=True)
class ExpertFactors(Factors):
    """No labels can say that tokens and experts are split together, so the options are listed."""

    form: Form

    def options(self, call: Call, operand: Tensor, shard: Shard, parts: int) -> Iterator[Option]:
        position, count, down = call.position(operand) - ROUTING, len(self.form.stacks), call.operands[ROUTING + 1]
        if position < 0 and shard.dim == 0:
            yield from self.options_giving(call, 0, shard, parts)
        elif 0 <= position < count and shard.dim == 0:
            yield self._option(call, FANNED, [shard] * count, "experts")
        elif 0 <= position < count and self.form.splits_inside(down, parts):
            splits = self.form.inner_splits(down.itemsize)
            if (own := splits[position]) is not None and own.dim == shard.dim:
                yield self._option(call, FANNED, [split or SUM for split in splits], "inner")

    def options_giving(self, call: Call, result: int, shard: Shard, parts: int) -> Iterator[Option]:
        if shard.dim == 0:
            yield self._option(call, shard, [FANNED] * len(self.form.stacks), "tokens")
            yield self._option(call, shard, [_BY_EXPERT] * len(self.form.stacks), "exchange")

    def _option(self, call: Call, tokens: Placement, stacks: Sequence[Placement], factor: str) -> Option:
        shared = [FANNED] * (len(call.operands) - ROUTING - len(stacks))
        return Option((*[tokens] * ROUTING, *stacks, *shared), (SUM if tokens is FANNED else tokens,), factor)
