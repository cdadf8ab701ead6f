"""PyTorch's process groups, made on the "oarlock" backend whichever backend the program names.

They stay PyTorch's kind because programs hand them to DistributedDataParallel, `fully_shard` and other libraries.
"""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock import comm
from oarlock.comm.settings import settings
from oarlock.comm.world import is_following
from oarlock.errors import UnsupportedError

_named: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The backend that the program asked for, by group. It may branch on the answer, or print it."""


def _ours(call: str, backend: str | None) -> str:
    engines = {part.rpartition(":")[2].strip() for part in str(backend or "gloo").lower().split(",")}
    if not engines <= {"gloo", "nccl", "oarlock", "undefined"}:
        raise UnsupportedError(
            f"{call}: oarlock stands in for the backends 'gloo' and 'nccl', and not for {backend!r}. Name one of those."
        )
    return "oarlock"


def _for_subgroup(call: str, backend: str | None) -> str | None:
    """A job that another library began stays on its backends."""
    return _ours(call, backend) if is_following() else backend


def _note(group: Any, backend: str | None) -> Any:
    if backend and isinstance(group, dist.ProcessGroup):
        _named[group] = backend
    return group


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: torch.device | int | None = None,
    _ranks: list[int] | None = None,
) -> None:
    """Start PyTorch's default group on the "oarlock" backend, and make it oarlock's world until it is destroyed.

    `pg_options` and `device_id` tune how NCCL connects, and are ignored.
    """
    ours = _ours("init_process_group", backend)
    dist.init_process_group(ours, init_method, timeout, world_size, rank, store, group_name, _ranks=_ranks)
    settings.nccl = backend is None or "gloo" not in backend.lower() or "nccl" in backend.lower()
    _note(dist.group.WORLD, backend or "undefined")
    dist.group.WORLD.lead()  # type: ignore[union-attr]
    # As with Gloo, all ranks have met on return, so the one that holds the store may then end first.
    with comm.unrecorded():
        comm.barrier()


def new_group(
    ranks: Any = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: torch.device | None = None,
    sort_ranks: bool = True,
) -> Any:
    ours = _for_subgroup("new_group", backend)
    return _note(
        dist.new_group(ranks, timeout, ours, None, use_local_synchronization, group_desc, None, sort_ranks), backend
    )


def new_subgroups(
    group_size: int | None = None,
    group: Any = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    ours = _for_subgroup("new_subgroups", backend)
    own, every = dist.new_subgroups(group_size, group, timeout, ours, None, group_desc)
    return _note(own, backend), every


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Any,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    ours = _for_subgroup("new_subgroups_by_enumeration", backend)
    own, every = dist.new_subgroups_by_enumeration(ranks_per_subgroup_list, timeout, ours, None, group_desc)
    return _note(own, backend), every


def get_backend(group: Any = None) -> Any:
    """The backend that the program named. `torch.distributed.get_backend` says "oarlock"."""
    actual = dist.get_backend(group)
    named = _named.get(group or dist.group.WORLD) or _named.get(dist.group.WORLD)
    return dist.Backend(named) if named and actual == "oarlock" else actual


def get_backend_config(group: Any = None) -> str:
    return str(dist.BackendConfig(get_backend(group)))
