"""ZeRO-3: fetch a few rows of a large embedding from their ranks, so that it and its gradient are never whole."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from oarlock import rules
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.layout import Layout, find_route
from oarlock.rules.layers import embedding
from oarlock.tensor.dispatch.local_kernels import Site, build_kernel
from oarlock.tensor.resharding.resharder import resharder

_LARGE_TABLE = 1 << 20
"""The elements from which not gathering a table saves more than the collective that it adds."""


class Lookup:
    """Looks rows up in the shards, and leaves the rows where a gathered table would have put them."""

    def __init__(self, site: Site, layouts: Sequence[Layout], sharded: rules.Choice) -> None:
        self._func = build_kernel(replace(site, choice=sharded)) or site.func
        self._reshards = {i: resharder(a, b) for i, (a, b) in enumerate(zip(layouts, sharded.inputs, strict=True))}
        self._reshard_result = resharder(sharded.outputs[0], site.choice.outputs[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs = [self._reshards[i](shard) for i, shard in enumerate(tensors_in((args, kwargs)))]
        args, kwargs = replace_tensors((args, kwargs), inputs)
        return self._reshard_result(self._func(*args, **kwargs))


def lookup_for(site: Site, layouts: Sequence[Layout]) -> Lookup | None:
    """None unless the call is an embedding that moves fewer bytes this way."""
    call = site.call
    if site.kernel != "embedding" or call.x.numel() < max(_LARGE_TABLE, 2 * call.out.numel()):
        return None
    factors, table = embedding(call), call.position(call.x)
    sharded = None if factors is None else rules.solve(call, factors, layouts)
    if sharded is None or find_route(layouts[table], sharded.inputs[table]).steps:
        return None
    return Lookup(site, layouts, sharded)
