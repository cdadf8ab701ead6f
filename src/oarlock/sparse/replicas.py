"""Refuse to train a table without servers on ranks that would each change their own copy differently."""

import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import xxhash
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.sparse.engine.batch import Update

if TYPE_CHECKING:
    from oarlock.sparse.table import Table

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


_torch.patches.on_submodule_assigned(_note_wrapper)


def refuse(when: str, other_fix: str = "") -> NoReturn:
    raise UnsupportedError(
        f"{when} each rank would train its own copy of this table. Share it:"
        f" Table(..., servers=sparse.start_servers(0)), or with a number of ranks that only serve.{other_fix}"
    )


def check_forward() -> None:
    wrapper = _torch.distributed.active_ddp()
    if wrapper is not None and wrapper.process_group.size() > 1:
        refuse("Under DistributedDataParallel")


def check_backward() -> None:
    """A lookup outside the wrapped module is found only now, by the backward pass that they share."""
    for wrapper in list(_wrappers):
        if hasattr(wrapper, "reducer") and wrapper.process_group.size() > 1:
            nodes = (get_gradient_edge(p).node for p in wrapper.parameters() if p.requires_grad)
            if any(map(_torch.autograd.accumulates, nodes)):
                refuse("Under DistributedDataParallel")


def check_same(updates: Mapping["Table", Update], group: Any) -> None:
    """Tables that were made alike are copies of one, and must get the same gradient on all ranks of the group."""
    own: dict[str, list[Any]] = {}
    for table, update in updates.items():
        values = np.nan_to_num(update.values, posinf=0, neginf=0).astype(np.float64)
        # Weighted by place, so that the same gradients for other ids do not pass.
        weighted = values.ravel() @ np.cos(np.arange(values.size))
        digest = xxhash.xxh3_64_hexdigest(update.ids.tobytes()), float(np.linalg.norm(values)), float(weighted)
        own.setdefault(f"{table.dim} {table.spec.seed} {table.table_id}", []).append(digest)
    firsts: dict[tuple[str, int], Any] = {}
    for report in group.gather_json(own):
        for kind, digests in report.items():
            for number, (ids, norm, weighted) in enumerate(digests):
                first = firsts.setdefault((kind, number), (ids, norm, weighted))
                is_close = math.isclose(norm, first[1], rel_tol=1e-4) and abs(weighted - first[2]) <= 1e-4 * norm
                if ids != first[0] or not is_close:
                    refuse(
                        "The ranks' gradients differ, so",
                        " Or look up a DistTensor of ids. Tables that are meant to differ need different seeds.",
                    )
