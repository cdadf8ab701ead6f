"""Collectives, translated by the legacy names that the operator registry declares."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import comm
from oarlock.errors import CommError
from oarlock.ops import registry
from oarlock.ops.declaration import Declaration, Legacy
from oarlock.paddle.interpreter.values import Ints, Run
from oarlock.paddle.table import op

_REDUCTIONS = ("sum", "max", "min", "prod", "avg")


def _group(ring_id: int, run: Run) -> list[int]:
    return list(run.rings.get(ring_id, range(comm.world_size())))


def _member(name: str, group: Sequence[int], index: int) -> int:
    """Paddle counts a root or a peer within its ring."""
    if not 0 <= index < len(group):
        raise CommError(f"{name} names member {index} of its ring, which has the ranks {group}. Start more ranks.")
    return group[index]


def _add(declaration: Declaration, legacy: Legacy) -> None:
    """Each function parameter below is read from the attribute that the registry names, or else from none."""
    partner = next((name for name in ("src", "dst") if name in legacy.attrs), None)
    sources = [
        legacy.inputs.get("x", "X|x"),
        f"ring_id={legacy.attrs['group']}",
        f"root={legacy.attrs.get(partner or '', '')}",
        f"reduce_type={legacy.attrs.get('reduction', '')}",
    ]

    @op(f"{legacy.name}({', '.join(sources)}) -> {', '.join(legacy.outputs.values())}")
    def collective(
        x: Tensor | None = None,
        *,
        ring_id: int = 0,
        root: int = 0,
        reduce_type: Literal[0, 1, 2, 3, 4] = 0,
        nranks: int | None = None,
        rank: int | None = None,
        use_model_parallel: bool = False,
        dynamic_shape: Literal[False] = False,
        run: Run,
    ) -> Tensor:
        group = _group(ring_id, run)
        if nranks not in (None, len(group)) or (rank is not None and _member(legacy.name, group, rank) != comm.rank()):
            raise CommError(
                f"{legacy.name} was saved for {'' if rank is None else f'member {rank} of '}{nranks} ranks, but runs on"
                f" rank {comm.rank()} of {group}. Start as many ranks as it was saved for, each with its own program."
            )
        values: dict[str, Any] = {"x": x, "group": group, "reduction": _REDUCTIONS[reduce_type], **legacy.fixed}
        if partner:
            values[partner] = _member(legacy.name, group, root)
        # Paddle gives a model-parallel sum the identity for its backward.
        target = registry["sum_partial"] if use_model_parallel and legacy.name == "c_allreduce_sum" else declaration
        return registry.operators[target.name](**{a.name: values[a.name] for a in target.args if a.name in values})


for _declaration, _legacy in registry.legacy.values():
    if "group" in _legacy.attrs:
        _add(_declaration, _legacy)


@op("recv_v2()", pir=None)
def receive(
    *, peer: int, out_shape: Ints, dtype: torch.dtype, ring_id: int = 0, dynamic_shape: Literal[False] = False, run: Run
) -> Tensor:
    group, like = _group(ring_id, run), torch.empty(out_shape, dtype=dtype, device=run.device)
    return registry.operators["recv"](like, group, _member("recv_v2", group, peer))


@op("c_sync_calc_stream c_sync_comm_stream c_wait_comm c_wait_compute", ignores="ring_id")
def synchronise(x: Any) -> Any:
    """Our collectives are complete when they return."""
    return x


@op("c_embedding(W, Ids)", ignores="vocab_size")
def embedding_of_shard(weight: Tensor, ids: Tensor, *, start_index: int = 0) -> Tensor:
    rows = ids - start_index
    elsewhere = (rows < 0) | (rows >= weight.shape[0])
    return F.embedding(rows.masked_fill(elsewhere, 0), weight).masked_fill(elsewhere.unsqueeze(-1), 0)
