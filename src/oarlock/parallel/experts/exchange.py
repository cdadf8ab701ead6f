"""Send each token to the ranks that hold its experts, by an all-to-all of uneven pieces, and bring the results back."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm.intercept import active_interceptor
from oarlock.layout import Layout


def has_no_values(tensor: Tensor) -> bool:
    """As in a dry run, or on a rank outside the mesh. A static program's trace is not one of those: it runs later."""
    interceptor = active_interceptor()
    is_dry = interceptor is not None and interceptor.offline
    return tensor.is_meta or ((is_dry or _torch.compiler.is_fake(tensor)) and not _torch.dispatch.is_recorded())


def _swap(rows: Tensor, group: comm.Group, sent: list[int], received: list[int]) -> Tensor:
    with _torch.dispatch.outside_selective_checkpoint():
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        group.all_to_all_into(result.split(received), rows.split(sent))
    return result


class _Swap(torch.autograd.Function):
    """Its transpose is the same all-to-all, the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: comm.Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.route = group, sent, received
        return _swap(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.route
        return _swapped(grad, group, received, sent), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _swapped(tangent, *ctx.route)


_swapped = _torch.autograd.native_apply(_Swap)


class Exchange:
    """One rank's view of experts that are split as `stack` is. Tokens travel along `axes`.

    Along any other axis that splits the experts, the ranks have the same tokens. Each leaves out the choices that are
    another's, so the result is a partial sum.
    """

    def __init__(self, stack: Layout, axes: list[int], coordinate: tuple[int, ...]) -> None:
        mesh, rank = stack.mesh, comm.rank()
        ranks = mesh.submesh(axes, rank).ranks if axes else (rank,)
        held = [stack.indices(0, mesh.coordinate(member) or ()) for member in ranks]
        self._group = comm.group_of(ranks) if axes else None
        self._sizes, self._own = [len(numbers) for numbers in held], ranks.index(rank)
        # Sorted by slot, choices are in the order of the ranks. The last slot is for those that go to none of them.
        slots = np.full(stack.shape[0] + 1, sum(self._sizes))
        slots[np.concatenate(held)] = np.arange(sum(self._sizes))
        own = stack.indices(0, coordinate)
        self._host_tables = slots, own, np.tile(np.arange(len(own)), len(ranks))
        self._tables: dict[torch.device, list[Tensor]] = {}

    def _tables_on(self, device: torch.device) -> list[Tensor]:
        if device not in self._tables:
            with _torch.dispatch.unobserved(), torch.inference_mode(False):
                self._tables[device] = [_torch.devices.upload(table, device) for table in self._host_tables]
        return self._tables[device]

    def __call__(self, tokens: Tensor, index: Tensor, gates: Tensor, compute: Callable[..., Tensor]) -> Tensor:
        """`compute(rows, index, gates, numbers)` runs this rank's experts, whose numbers those are."""
        slot_of, numbers, arrivals = self._tables_on(tokens.device)
        slots = slot_of.index_select(0, index.reshape(-1))
        order = slots.argsort(stable=True)
        arriving, sent, received = self._count(slots)
        rows = tokens.index_select(0, order[: sum(sent)] // index.shape[1])
        if self._group is not None:
            rows = _swapped(rows, self._group, sent, received)
        runs = torch.searchsorted(arriving.cumsum(0), torch.arange(len(rows), device=rows.device), right=True)
        chosen = arrivals.index_select(0, runs).unsqueeze(1)
        # The gates are applied at home, so that a token's sum is rounded once, as in one process.
        rows = compute(rows, chosen, rows.new_ones(chosen.shape), numbers)
        if self._group is not None:
            rows = _swapped(rows, self._group, received, sent)
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
        if len(rows) < len(order):
            rows, places = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), places.clamp(max=len(rows))
        rows = rows.index_select(0, places).view(*index.shape, rows.shape[1])
        return (rows * gates.unsqueeze(-1)).sum(1).to(tokens.dtype)

    def _count(self, slots: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The rows that come for each expert from each rank, and the rows that go to and come from each rank."""
        sizes, own = self._sizes, self._sizes[self._own]
        arriving = leaving = slots.new_zeros(sum(sizes) + 1).scatter_add(0, slots, torch.ones_like(slots))[:-1]
        if self._group is not None:
            arriving = _swap(leaving, self._group, sizes, [own] * len(sizes))
        if has_no_values(slots):
            share, extra = divmod(len(slots), len(self._host_tables[0]) - 1)
            counts = [share + (slot < extra) for slot in range(sum(sizes))]
            counts += counts[sum(sizes[: self._own]) :][:own] * len(sizes)
            arriving = _torch.devices.upload(np.array(counts[sum(sizes) :], dtype=np.int64), slots.device)
        else:
            # The one wait for the device: the pieces of an all-to-all have sizes that the host must know.
            counts = torch.cat([leaving, arriving]).tolist()
        rest = iter(counts)
        totals = [sum(itertools.islice(rest, size)) for size in (*sizes, *[own] * len(sizes))]
        return arriving, totals[: len(sizes)], totals[len(sizes) :]
