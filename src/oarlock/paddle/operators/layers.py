"""Normalisation, dropout and embeddings."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import Ints, Run
from oarlock.paddle.operators.convolution import Layout, channels_first, restored
from oarlock.paddle.table import op

_LOOKUP_SETTINGS = "remote_prefetch entry_config entry table_class table_names trainer_id slot grad_inplace epmap"


@op(
    "batch_norm sync_batch_norm(X, Mean, Variance, Scale, Bias, momentum=MomentumTensor|momentum,"
    " data_format=data_layout) -> Y",
    updates="mean variance",
)
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: Layout = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    run: Run,
) -> Tensor:
    x = channels_first(x, data_format)
    if use_global_stats or not (trainable_statistics or (run.training and not is_test)):
        return restored(F.batch_norm(x, mean, variance, scale, bias, eps=epsilon), data_format)
    # Paddle keeps the biased variance, where torch would keep the unbiased one.
    with torch.no_grad():
        seen_variance, seen_mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        mean.lerp_(seen_mean.to(mean.dtype), 1 - momentum)
        variance.lerp_(seen_variance.to(variance.dtype), 1 - momentum)
    return restored(F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon), data_format)


@op("layer_norm(X, Scale, Bias) -> Y")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Tensor:
    shape = x.shape[begin_norm_axis:]
    if len(shape) > 1:
        scale, bias = (None if factor is None else factor.reshape(shape) for factor in (scale, bias))
    return F.layer_norm(x, shape, scale, bias, epsilon)


@op(None, pir="rms_norm")
def rms_norm(x: Tensor, scale: Tensor | None = None, *, normalized_shape: Ints, epsilon: float = 1e-5) -> Tensor:
    return F.rms_norm(x, list(normalized_shape), scale, epsilon)


@op("group_norm(X, Scale, Bias, data_format=data_layout) -> Y")
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: Layout = "NCHW",
) -> Tensor:
    # torch's channels-last backward crashes when the weights need a gradient and the input does not.
    return restored(
        F.group_norm(channels_first(x, data_format).contiguous(), groups, scale, bias, epsilon), data_format
    )


@op("instance_norm(X, Scale, Bias) -> Y", ignores="momentum")
def instance_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: Literal["NCL", "NCHW", "NCDHW"] = "NCHW",
) -> Tensor:
    return group_norm(x, scale, bias, groups=x.shape[1], epsilon=epsilon)


@op("lrn")
def local_response_norm(
    x: Tensor, *, n: int = 5, k: float = 2.0, alpha: float = 1e-4, beta: float = 0.75, data_format: Layout = "NCHW"
) -> Tensor:
    return restored(F.local_response_norm(channels_first(x, data_format), n, alpha * n, beta, k), data_format)


@op("affine_channel(X, Scale, Bias)")
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, *, data_layout: Literal["NCHW", "NHWC"]) -> Tensor:
    shape = [-1, *[1] * (x.dim() - 2)] if data_layout == "NCHW" else [-1]
    return x * scale.reshape(shape) + bias.reshape(shape)


@op("dropout(X, Seed, dropout_prob, mode=dropout_implementation)", ignores="seed fix_seed")
def dropout(
    x: Tensor,
    seed_tensor: Any = None,
    p: float = 0.5,
    *,
    is_test: bool = False,
    mode: Literal["upscale_in_train", "downgrade_in_infer"] = "downgrade_in_infer",
    run: Run,
) -> Tensor:
    if run.training and not is_test:
        x = F.dropout(x, p)
    return x if mode == "upscale_in_train" else x * (1 - p)


@op("lookup_table_v2(Ids, W, sparse=is_sparse)", pir="embedding", ignores=f"{_LOOKUP_SETTINGS} height_sections")
def embedding(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int = -1,
    sparse: bool = False,
    is_distributed: Literal[False] = False,
    run: Run,
) -> Tensor:
    # Only the program's own optimizer gets a sparse gradient, since most of torch.optim takes none.
    sparse = sparse and run.stepping
    rows = F.embedding(ids, weight, sparse=sparse)
    if padding_idx == -1:
        return rows
    # Paddle masks the padding row's gradient only if that is dense.
    return torch.where((ids == padding_idx).unsqueeze(-1), rows - rows.detach() if sparse else 0, rows)


@op("lookup_table(Ids, W, sparse=is_sparse)", pir=None, ignores=f"{_LOOKUP_SETTINGS} height_sections")
def embedding_of_column(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int = -1,
    sparse: bool = False,
    is_distributed: Literal[False] = False,
    run: Run,
) -> Tensor:
    return embedding(ids.squeeze(-1), weight, padding_idx=padding_idx, sparse=sparse, run=run)


@op(
    "data_norm(X, BatchSize, BatchSum, BatchSquareSum) -> Y",
    pir=None,
    ignores="epsilon summary_decay_rate sync_stats",
    updates="count total squares",
)
def data_norm(
    x: Tensor,
    count: Tensor,
    total: Tensor,
    squares: Tensor,
    *,
    slot_dim: Literal[-1] = -1,
    enable_scale_and_shift: Literal[False] = False,
    data_layout: Literal["NCHW"] = "NCHW",
) -> Tensor:
    return (x - total / count) * (count / squares).sqrt()
