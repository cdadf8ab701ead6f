"""Fetch a few rows of a large embedding from the ranks where they rest, so that it and its gradient are never whole."""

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
    """Stands in for the operation on the shards, and leaves the rows where a gathered table would have put them."""

    def __init__(self, site: Site, layouts: Sequence[Layout], resting: rules.Choice) -> None:
        self._func = build_kernel(replace(site, choice=resting)) or site.func
        self.gathers = {i: resharder(a, b) for i, (a, b) in enumerate(zip(layouts, resting.inputs, strict=True))}
        self._deliver = resharder(resting.outputs[0], site.choice.outputs[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs = [self.gathers[i](shard) for i, shard in enumerate(tensors_in((args, kwargs)))]
        args, kwargs = replace_tensors((args, kwargs), inputs)
        return self._deliver(self._func(*args, **kwargs))


def lookup_for(site: Site, layouts: Sequence[Layout]) -> Lookup | None:
    """None unless the call is an embedding that moves fewer bytes this way."""
    call = site.call
    if site.kernel != "embedding" or call.x.numel() < max(_LARGE_TABLE, 2 * call.out.numel()):
        return None
    factors, table = embedding(call), call.position(call.x)
    resting = None if factors is None else rules.solve(call, factors, layouts)
    if resting is None or find_route(layouts[table], resting.inputs[table]).steps:
        return None
    return Lookup(site, layouts, resting)
