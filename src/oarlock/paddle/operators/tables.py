"""Operators that pull from a parameter server, translated to lookups in `oarlock.sparse` tables of the same id."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from oarlock.ops import registry
from oarlock.paddle.description import Description, walk
from oarlock.paddle.interpreter.values import Ints, Run, Tensors
from oarlock.paddle.table import op

_PULL = registry.legacy["pull_sparse_v2"][1]
_ATTRIBUTES = ", ".join(f"{ours}={theirs}" for ours, theirs in _PULL.attrs.items())
_IDS = f"{_PULL.inputs['ids']}, lod(Sequences)"


def annotate(description: Description) -> None:
    """Give these operators what Paddle reads from their variables: which slots have LoD, and the width of W."""
    for found in walk(description.ops):
        if found.type in (_PULL.name, "distributed_lookup_table"):
            ids, weights = (
                [description.variables.get(name) for name in found.inputs.get(slot, [])] for slot in ("Ids", "W")
            )
            found.attrs["sequences"] = [place for place, slot in enumerate(ids) if slot and slot.lod_level]
            found.inputs["Sequences"] = [slot.name for slot in ids if slot and slot.lod_level]
            if found.type != _PULL.name and weights and weights[0] and weights[0].shape:
                found.attrs["width"] = weights[0].shape[-1]


def _pull(ids: Tensors, lods: Tensors, sequences: Ints, label: Tensor | None, create: bool, **attributes: Any) -> Any:
    # A model without a table should not wait for numba to load.
    from oarlock.sparse.operators import pull_sequences

    offsets = dict(zip(sequences, lods, strict=True))
    return pull_sequences(ids, [offsets.get(place) for place in range(len(ids))], label, create, **attributes)


@op(f"{_PULL.name}({_IDS}, var(CtrLabelName), {_ATTRIBUTES}) -> {_PULL.outputs['out']}", pir=None, ignores="W")
def pull_sparse(
    ids: Tensors,
    lods: Tensors = (),
    label: Tensor | None = None,
    *,
    sequences: Ints = (),
    embedding_dim: int = 11,
    table_id: int = 0,
    accessor_class: str = "",
    ctrlabel_name: str = "",
    padding_id: int = 0,
    scale_sparse_grad: bool = True,
    input_names: Sequence[str] = (),
    is_distributed: bool = True,
    run: Run,
) -> list[Tensor]:
    return _pull(
        ids,
        lods,
        sequences,
        label,
        run.training,
        embedding_dim=embedding_dim,
        table_id=table_id,
        accessor_class=accessor_class,
        padding_id=padding_id,
        scale_sparse_grad=scale_sparse_grad,
        input_names=list(input_names),
    )


@op(f"distributed_lookup_table({_IDS}) -> Outputs", pir=None, ignores="W is_distributed")
def distributed_lookup_table(
    ids: Tensors,
    lods: Tensors = (),
    *,
    width: int,
    sequences: Ints = (),
    table_id: int = 0,
    padding_idx: int = -1,
    lookup_table_version: Literal["lookup_table", "lookup_table_v2"] = "lookup_table",
    dtype: Literal[5] = 5,
    is_test: bool = False,
    run: Run,
) -> list[Tensor]:
    """Backward does what Paddle's `distributed_push_sparse` does: it skips padding, and scales by the batch size."""
    if lookup_table_version == "lookup_table":
        ids = [torch.squeeze(slot, -1) for slot in ids]
    settings = {"embedding_dim": width, "table_id": table_id, "padding_id": padding_idx}
    create = run.training and not is_test
    return _pull(ids, lods, sequences, None, create, accessor_class="DownpourSparseValueAccessor", **settings)
