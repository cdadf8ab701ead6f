"""Operators that pull from a parameter server, translated to lookups in `oarlock.sparse` tables of the same id."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from oarlock.ops import registry
from oarlock.paddle.description import Description, FeedError, shown, walk
from oarlock.paddle.interpreter.values import Ints, Run, Tensors
from oarlock.paddle.operators.sequences import sequence_of_each_row
from oarlock.paddle.table import op

_PULL = registry.legacy["pull_sparse_v2"][1]
_ATTRIBUTES = ", ".join(f"{ours}={theirs}" for ours, theirs in _PULL.attrs.items())
_IDS = f"{_PULL.inputs['ids']}, lod(Sequences)"


def annotate(description: Description, is_training: bool) -> None:
    """Give these operators what Paddle reads from the program: which inputs have LoD, W's width, and if it has cvm."""
    ops, variables = list(walk(description.ops)), description.variables
    pulls = [found for found in ops if found.type in (_PULL.name, "distributed_lookup_table")]
    features = [found for found in ops if found.type == "cvm" and not description.pir]
    for found in pulls:
        ids, weights = ([variables.get(name) for name in found.inputs.get(slot, [])] for slot in ("Ids", "W"))
        found.attrs["sequences"] = [place for place, slot in enumerate(ids) if slot and slot.lod_level]
        found.inputs["Sequences"] = [slot.name for slot in ids if slot and slot.lod_level]
        if found.type != _PULL.name and weights and weights[0] and weights[0].shape:
            found.attrs |= {"width": weights[0].shape[-1], "has_cvm": bool(features)}
    for found in features if pulls or is_training else ():
        found.attrs["feeds_table"] = bool(pulls)
        found.inputs["Sequences"] = [x for x in found.inputs.get("X", []) if x in variables and variables[x].lod_level]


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


class _Counted(torch.autograd.Function):
    """Rows that begin with a show and a click. In place of a gradient for those, a push carries `counts` to add."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.cat([ctx.saved_tensors[0].to(grad.dtype), grad[..., 2:]], -1), None


def _with_counts(rows: Tensor, counts: Tensor, offsets: Tensor | None) -> Tensor:
    """`counts` has a show and a click for each sample, or one pair for all."""
    samples = len(rows) if offsets is None else len(offsets) - 1
    if len(counts) not in (1, samples):
        raise FeedError(f"There are shows and clicks for {len(counts)} samples, but ids for {samples}.")
    counts = counts.detach().expand(samples, 2)
    if offsets is not None:
        counts = counts[sequence_of_each_row(offsets, len(rows))]
    return _Counted.apply(rows, counts.reshape(len(rows), *[1] * (rows.dim() - 2), 2).expand(*rows.shape[:-1], 2))


def _counts(shows: Tensor | None, clicks: Tensor | None, names: Sequence[str], run: Run) -> Tensor | None:
    if names:
        shows, clicks = run.counts.get(names[0], shows), run.counts.get(names[1], clicks)
    if shows is not None and clicks is not None:
        if len({shows.numel(), clicks.numel()} - {1}) > 1:
            raise FeedError(f"There are {shows.numel()} shows, but {clicks.numel()} clicks. Give one for each sample.")
        return torch.stack(torch.broadcast_tensors(shows.flatten().float(), clicks.flatten().float()), 1)
    if names and run.training:
        missing = ", ".join(f"{shown(name)}=" for name, x in zip(names, (shows, clicks), strict=True) if x is None)
        raise FeedError(
            f"The table counts shows and clicks that the model was saved without. To train, give {missing}."
        )
    return None


@op(f"distributed_lookup_table({_IDS}, Shows, Clicks) -> Outputs", pir=None, ignores="W is_distributed")
def distributed_lookup_table(
    ids: Tensors,
    lods: Tensors = (),
    shows: Tensor | None = None,
    clicks: Tensor | None = None,
    *,
    width: int,
    sequences: Ints = (),
    slots: Ints = (),
    counted_by: Sequence[str] = (),
    has_cvm: bool = False,
    table_id: int = 0,
    padding_idx: int = -1,
    lookup_table_version: Literal["lookup_table", "lookup_table_v2"] = "lookup_table",
    dtype: Literal[5] = 5,
    is_test: bool = False,
    run: Run,
) -> list[Tensor]:
    """Backward does what Paddle's `distributed_push_sparse` does: it skips padding, and scales by the batch size."""
    from oarlock.sparse.process.names import find_table

    if lookup_table_version == "lookup_table":
        ids = [torch.squeeze(slot, -1) for slot in ids]
    table, offsets = find_table(table_id), dict(zip(sequences, lods, strict=True))
    sizes = [len(offsets[place]) - 1 if place in offsets else len(slot) for place, slot in enumerate(ids)]
    is_counted = table.accessor is not None and width == table.dim + 2
    counts = None
    # With cvm in the program, its gradient brings the counts.
    if table.accessor and torch.is_grad_enabled() and not (is_counted and has_cvm):
        counts = _counts(shows, clicks, counted_by, run)
        if counts is None and is_counted:
            counts = torch.eye(1, 2, device=run.device)  # a show, and no click
    hidden = 2 if counts is not None and width == table.dim else 0
    pulled = _pull(
        ids,
        lods,
        sequences,
        None,
        run.training and not is_test,
        embedding_dim=width + hidden,
        table_id=table_id,
        accessor_class="DownpourCtrAccessor",
        padding_id=padding_idx,
        # Paddle scales nothing if the slots differ in their number of samples.
        scale_sparse_grad=all(size == sizes[0] for size in sizes),
        input_names=list(map(str, slots)),
    )
    if counts is None:
        return pulled
    return [_with_counts(rows, counts, offsets.get(place))[..., hidden:] for place, rows in enumerate(pulled)]


@op("cvm(X, CVM, lod(Sequences)) -> Y")
def click_features(
    x: Tensor,
    counts: Tensor,
    offsets: Tensor | None = None,
    *,
    use_cvm: bool = True,
    feeds_table: bool = False,
    run: Run,
) -> Tensor:
    """Paddle's gradient of the first two columns is `counts`, which only a table or its own optimizer should get."""
    if x.requires_grad and (feeds_table or run.stepping):
        x = _with_counts(x, counts.reshape(-1, 2), offsets)
    shows, clicks = x[:, :1].log1p(), x[:, 1:2].log1p()
    return torch.cat([shows, clicks - shows, x[:, 2:]], 1) if use_cvm else x[:, 2:]
