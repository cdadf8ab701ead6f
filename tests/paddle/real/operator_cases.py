"""Small static programs over Paddle's public API. Runs in Paddle's environment.

A case is a function whose parameter names choose its inputs from INPUTS; -1 is the batch size.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import nn as static_nn

P = paddle
INPUTS = {  # name: (shape, dtype, low, high)
    "x": ((-1, 4, 6), "float32", -3, 3),
    "y": ((-1, 4, 6), "float32", -3, 3),
    "pos": ((-1, 4, 6), "float32", 0.05, 0.95),
    "mat": ((-1, 6), "float32", -2, 2),
    "vec": ((6,), "float32", -2, 2),
    "img": ((-1, 4, 9, 8), "float32", -2, 2),
    "hwc": ((-1, 9, 8, 4), "float32", -2, 2),
    "free": ((-1, 4, -1, -1), "float32", -2, 2),
    "vol": ((-1, 2, 5, 6, 7), "float32", -2, 2),
    "grid": ((-1, 3, 5, 2), "float32", -1.2, 1.2),
    "i": ((-1, 4), "int64", -9, 9),
    "j": ((-1, 4), "int64", 1, 4),
    "ids": ((-1, 4), "int64", 0, 6),
    "seq": ((-1, -1), "int64", 0, 6),
    "label": ((-1, 1), "int64", 0, 6),
    "pick": ((3,), "int64", 0, 2),
    "length": ((-1,), "int64", 1, 5),
    "rows": ((-1, 6), "float32", -2, 2),  # fed with LoD
}
ACTIVATIONS = "relu relu6 elu celu selu gelu silu swish mish sigmoid hardsigmoid hardswish hardtanh hardshrink"
ACTIVATIONS += " softshrink tanhshrink softplus softsign log_sigmoid leaky_relu thresholded_relu softmax log_softmax"
UNARY = "abs sin cos tan sinh cosh tanh atan asinh exp expm1 erf floor ceil round trunc sign square neg frac stanh"
POSITIVE = "sqrt rsqrt log log2 log10 log1p reciprocal asin acos atanh erfinv logit lgamma digamma"
BINARY = "add subtract multiply divide maximum minimum fmax fmin atan2 remainder heaviside"
COMPARE = "equal not_equal less_than less_equal greater_than greater_equal"


def each(module, names, *args, **kwargs):
    return [getattr(module, name)(*args, **kwargs) for name in names.split()]


def const(value, dtype="float32"):
    return paddle.assign(np.array(value, dtype))


def evaluated(layer):
    layer.eval()
    return layer


def flat(nested):
    return paddle.utils.flatten(nested)


def assigned(x, index, value):
    return paddle.static.setitem(x + 0, index, value)


def resized(x, mode, **options):
    sizes = [{"size": [5, 13]}, {"scale_factor": 2}, {"scale_factor": [1.7, 0.6]}, {"size": [1, 8]}]
    return [F.interpolate(x, mode=mode, **size, **options) for size in sizes]


def loop(mat):
    def body(step, total):
        return step + 1, static_nn.cond(step % 2 == 0, lambda: total * 1.5, lambda: P.tanh(total) + mat)

    return static_nn.while_loop(lambda step, total: step < P.shape(mat)[0], body, [P.zeros([], shape_type(mat)), mat])


def shape_type(x):
    return P.shape(x).dtype


def collected(mat):
    array = P.tensor.create_array("float32")

    def body(step, value, array):
        P.tensor.array_write(value, step, array)
        return step + 1, value * 2, array

    _, _, array = static_nn.while_loop(lambda step, *_: step < 3, body, [P.zeros([1], "int64"), mat, array])
    last = P.tensor.array_read(array, P.full([1], 2, "int64"))
    return last, P.tensor.array_length(array), P.concat(array, 1), P.stack(array, 0)


def boxes(mat):
    corner = P.abs(mat[:, :2]) * 2
    return P.concat([corner, corner + P.abs(mat[:, 2:4]) * 2 + 0.5], 1)


def class_suppression(x):
    """Detectors add this operator by name: Paddle has no function for it."""
    corners = P.concat([P.abs(x[..., :2]), P.abs(x[..., :2]) + P.abs(x[..., 2:4]) + 1], -1)
    scores = F.sigmoid(x[..., 3:].transpose([0, 2, 1]))
    settings = {"score_threshold": 0.3, "nms_top_k": 3, "keep_top_k": 4, "nms_threshold": 0.2, "normalized": False}
    settings |= {"nms_eta": 1.0, "background_label": 1}
    if paddle.framework.in_pir_mode():
        return paddle._C_ops.multiclass_nms3(corners, scores, None, *settings.values())
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
    kinds = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {slot: helper.create_variable_for_type_inference(dtype) for slot, dtype in kinds.items()}
    helper.append_op(
        type="multiclass_nms3", inputs={"BBoxes": corners, "Scores": scores}, outputs=outputs, attrs=settings
    )
    return list(outputs.values())


CASES = {
    "activations": lambda x: each(F, ACTIVATIONS, x * 2.5),
    "activation_options": lambda x: [
        *(F.gelu(x, True), F.leaky_relu(x, 0.3), F.elu(x, 0.5), F.celu(x, 0.7), F.selu(x, 1.2, 0.8)),
        *(F.hardsigmoid(x, 0.3, 0.4), F.hardtanh(x, -0.5, 2.0), F.softplus(x, 2.0, 3.0), F.softshrink(x, 1.0)),
        *(F.softmax(x, 1), F.log_softmax(x, 0), F.glu(x), F.thresholded_relu(x, 0.3), F.hardshrink(x, 1.0)),
    ],
    "prelu": lambda img, hwc: [nn.PReLU()(img), nn.PReLU(4)(img), nn.PReLU(4, data_format="NHWC")(hwc)],
    "maxout": lambda img, hwc: [F.maxout(img, 2), F.maxout(hwc, 2, 3)],
    "unary": lambda x, pos: [*each(P, UNARY, x / 2.1), *each(P, POSITIVE, pos), P.acosh(pos + 1)],
    "round_halves": lambda i: P.round(i.astype("float32") / 2),
    "finite": lambda i, j: each(P, "isnan isinf isfinite", i.astype("float32") / (j - 1).astype("float32")),
    "binary": lambda x, y, pos, vec: [*each(P, BINARY, x, y), vec - x, x / vec, pos**x, P.lerp(x, y, pos)],
    "integers": lambda i, j: [i + j, i * j, i % j, i // j, i % -j, i // -j, i * 3 - 1, P.abs(i), i**2, i / j],
    "integer_divide": lambda i, j: P.divide(i, j),
    "integer_scale": lambda i: [P.scale(i, 2.0, 1.0), P.scale(i + 2**40, 1.0), P.clip(i, -2, 3)],
    "scalars": lambda x, pos: [2 - x, x / 3, 2 / pos, pos**0.3, P.scale(x, 2.0, 1.5, False), P.clip(x, -1, 0.5)],
    "tensor_scalars": lambda x, pos: [P.scale(x, pos.mean()), P.clip(x, max=pos.mean()), P.clip(x, min=0.0)],
    "compare": lambda i, j: [*each(P, COMPARE, i, j), P.where(i > j, i, j), P.equal_all(i, j)],
    "logic": lambda i, j: [
        *each(P, "logical_and logical_or logical_xor", i > 0, j > 1),
        *each(P, "bitwise_and bitwise_or bitwise_xor", i, j),
        *(P.logical_not(i > 0), P.bitwise_not(i), P.all(i > -5, 1), P.any(i > 5), P.any(i > 0, 0, True)),
    ],
    "isclose": lambda x, y: [P.isclose(x, y, 0.1, 0.5), P.allclose(x, y)],
    "cast": lambda x, i: [x.astype("int32"), i.astype("bool"), i.astype("float64"), (x > 0).astype("float32")],
    "matmul": lambda x, y, mat, vec: [
        *(P.matmul(x, y, False, True), P.matmul(x, y, True), P.matmul(x, vec), P.matmul(vec, vec, True, True)),
        *(P.bmm(x, y.transpose([0, 2, 1])), P.mv(mat, vec), P.dot(mat, mat), P.add_n([x, y, x])),
        *(P.einsum("bik,bjk->bij", x, y), P.addmm(vec.unsqueeze(0), mat, P.matmul(mat, mat, True), 0.5, 2.0)),
    ],
    "linear": lambda x, mat: [nn.Linear(6, 3)(x), nn.Linear(6, 3, bias_attr=False)(x), nn.Bilinear(6, 6, 3)(mat, mat)],
    "fc": lambda x: [static_nn.fc(x, 3, activation="relu"), static_nn.fc(x, 3, num_flatten_dims=2)],
    "reduce": lambda x: [
        out
        for options in ({}, {"axis": 1}, {"axis": [0, -1], "keepdim": True}, {"keepdim": True})
        for out in each(P, "sum mean max min prod amax amin logsumexp", x / 2, **options)
    ],
    "reduce_types": lambda i, x: [i.astype("int32").sum(1), (i > 0).sum(), x.sum(dtype="float64"), i.max(0)],
    "moments": lambda x: [x.var(1), x.std(), x.var([1, 2], unbiased=False, keepdim=True)],
    "norms": lambda x, y: [
        *(P.norm(x), P.norm(x, 1, 1), P.norm(x, 3, -1, True), P.norm(x, np.inf, 2), P.norm(x, "fro", [1, 2])),
        *(F.normalize(x, axis=-1), F.cosine_similarity(x, y), P.dist(x, y), nn.clip.clip_by_norm(x, 2.0)),
    ],
    "order": lambda x: [
        *(x.argmax(), x.argmax(1), x.argmin(-1, True, "int32"), x.argsort(1), x.sort(-1, descending=True)),
        *(*x.topk(2), *x.topk(3, 1, largest=False), P.searchsorted(x.sort(), x)),
    ],
    "scan": lambda x, i: [x.cumsum(), x.cumsum(1), P.cumprod(x, -1), i.astype("int32").cumsum(-1)],
    "create": lambda x: [
        *(P.full([2, 3], 1.5), P.full([], 2**40 + 1, "int64"), P.ones([2], "bool"), P.full([1], -np.inf), P.eye(3, 4)),
        *(P.zeros_like(x), P.full_like(x, 7, "int32"), P.arange(2, 11, 3), P.arange(0, 1, 0.25, "float32")),
        *(P.linspace(0, 1, 5), const([[1.5, 2], [3, 4]]), const([1, 2], "int64"), const([True, False], "bool")),
        *(P.full([2], x.mean()), P.full_like(x, np.inf), x.clone()),
    ],
    "one_hot": lambda ids, length: [F.one_hot(ids, 7), F.sequence_mask(length, 6), F.sequence_mask(length)],
    "triangles": lambda x, vec: [P.tril(x), P.triu(x, 1), P.diag(vec, 1), P.diagonal(x, 1, 1, 2)],
    "sizes": lambda free: [
        *(P.shape(free), P.numel(free), P.arange(P.shape(free)[2]), P.zeros([P.shape(free)[0], 2])),
        free.reshape([P.shape(free)[0], -1, P.shape(free)[2] * P.shape(free)[3]]),
        *(free[:, :, : P.shape(free)[2] // 2], P.ones(P.shape(free)[1:]), free / P.shape(free)[3].astype("float32")),
        free.mean([2, 3], keepdim=True).expand(P.shape(free)),
        free.tile([1, 1, P.shape(free)[0] - 1, 1]),
    ],
    "views": lambda x: [
        *(x.reshape([0, 2, -1]), x.transpose([2, 0, 1]), x.unsqueeze([0, -1]), x.unsqueeze([2, 1]), x.flatten()),
        *(x[:, :1].squeeze(1), x.squeeze(1), x[:, :1, :1].squeeze([1, -1]), x.flatten(1), x.sum().flatten()),
    ],
    "join": lambda x, y: [
        *(P.concat([x, y], -1), P.stack([x, y], 1), *P.split(x, 2, 1), *P.split(x, [1, -1, 2], 2)),
        *(*P.unstack(x, 1), *P.unbind(x, 1), *P.chunk(x, 3, -1), *P.meshgrid(x[0, 0], y[0, :, 0])),
    ],
    "slices": lambda x: [x[0], x[:, -1], x[..., 1:-1], x[:, None, 2:99], x[:, ::2], x[:, ::-1, 4:0:-2], x[1, 2, 3]],
    "repeat": lambda x, vec: [
        *(vec.expand([2, -1]), vec.tile([2, 3]), x.tile([2]), vec.expand_as(x) + x, x[:, :1].broadcast_to([-1, 3, 6])),
        *(x.flip([0, 2]), x.roll(2), x.roll([1, -2], [1, 2]), x.repeat_interleave(2, 1)),
    ],
    "gather": lambda x, mat, pick, ids: [
        *(P.gather(x, pick), P.gather(x, pick, 2), P.gather(x, pick[0], 1), P.index_select(x, pick, 1)),
        *(P.gather_nd(x, P.stack([pick, pick + 1], 1)), P.index_sample(mat, ids), P.take_along_axis(mat, ids, 1)),
    ],
    "tensor_index": lambda x, pick: [x[pick], x[:, pick], x[pick, pick]],
    "scatter": lambda vec, mat, pick, label: [
        *(P.scatter(mat, pick[:1], vec[None]), P.scatter(mat, pick, vec.tile([3, 1]), overwrite=False)),
        *(P.scatter_nd_add(mat, pick.unsqueeze(1), vec.tile([3, 1])), P.put_along_axis(mat, label, mat[:, :1] * 2, 1)),
        P.put_along_axis(mat, label, mat[:, :1] * 2, 1, "add"),
    ],
    "masks": lambda x: [P.masked_select(x, x > 0), P.nonzero(x > 2), P.masked_fill(x, x > 1, -1e4)],
    "set_value": lambda x, vec: [
        *(assigned(x, (slice(None), 1), 3.0), assigned(x, (0, slice(1, 3)), vec), assigned(x, x > 0, 0.0)),
        assigned(x, (..., slice(0, 6, 2)), x[..., :3]),
    ],
    "pad": lambda x, img, hwc: [
        *(F.pad(img, [1, 2, 0, 3], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular")),
        *(F.pad(x, [0, 0, 1, 2, 3, 0], value=2.0), F.pad(hwc, [1, 2, 0, 3], "reflect", data_format="NHWC")),
    ],
    "conv": lambda x, img, hwc, vol: [
        *(nn.Conv2D(4, 6, 3, 2, 1)(img), nn.Conv2D(4, 4, 3, groups=4)(img), nn.Conv2D(4, 6, (1, 3), groups=2)(img)),
        *(nn.Conv2D(4, 3, 4, 2, "SAME")(img), nn.Conv2D(4, 3, 3, 1, "VALID", 2)(img), nn.Conv1D(4, 3, 3, 1, 1)(x)),
        *(nn.Conv2D(4, 3, 3, padding=[1, 0, 2, 1])(img), nn.Conv2D(4, 3, 3, data_format="NHWC")(hwc)),
        *(nn.Conv3D(2, 3, 3, 2, 1)(vol), nn.Conv2D(4, 3, 3, 1, "SAME", 2)(img)),
    ],
    "conv_transpose": lambda x, img, vol: [
        *(nn.Conv2DTranspose(4, 3, 3, 2, 1, 1)(img), nn.Conv2DTranspose(4, 4, 2, 2, groups=4)(img)),
        *(nn.Conv2DTranspose(4, 3, 3, 2)(img, [20, 18]), nn.Conv2DTranspose(4, 2, 3, 2, [1, 0, 2, 1])(img)),
        *(nn.Conv1DTranspose(4, 3, 3, 2)(x), nn.Conv3DTranspose(2, 3, 2, 2)(vol)),
        nn.Conv2DTranspose(4, 3, 3, 2, "SAME")(img),
    ],
    "pool": lambda img: [
        out
        for size, stride, padding in [(2, 2, 0), (3, 2, 1), (3, 2, "SAME"), (3, 1, [1, 0, 2, 1]), (3, 1, 2)]
        for ceil in (False, True)
        for out in (
            F.max_pool2d(img, size, stride, padding, ceil_mode=ceil),
            F.avg_pool2d(img, size, stride, padding, ceil),
            F.avg_pool2d(img, size, stride, padding, ceil, exclusive=False),
        )
    ],
    "pool_kinds": lambda x, img, hwc, vol: [
        *(F.adaptive_avg_pool2d(img, 1), F.adaptive_avg_pool2d(img, [4, 3]), F.adaptive_max_pool2d(img, [4, 3])),
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1), F.adaptive_avg_pool1d(x, 4), F.max_pool3d(vol, 2)),
        *(F.avg_pool3d(vol, 3, 2, 1), F.adaptive_avg_pool3d(vol, 2), F.max_pool2d(hwc, 2, data_format="NHWC")),
        *F.max_pool2d(img, 3, 2, 1, return_mask=True),
    ],
    "normalise": lambda x, mat, img, hwc: [
        *(evaluated(nn.BatchNorm2D(4))(img), evaluated(nn.BatchNorm1D(6))(mat), nn.LayerNorm([4, 6])(x)),
        *(evaluated(nn.BatchNorm2D(4, data_format="NHWC"))(hwc), F.layer_norm(x, 6), nn.GroupNorm(2, 4)(img)),
        *(nn.GroupNorm(2, 4, data_format="NHWC")(hwc), nn.InstanceNorm2D(4)(img), F.local_response_norm(img, 3, 0.1)),
    ],
    "dropout": lambda x: [
        F.dropout(x, 0.3, training=False, mode=m) for m in ("upscale_in_train", "downscale_in_infer")
    ],
    "nearest": lambda img: resized(img, "nearest"),
    "bilinear": lambda img: [*resized(img, "bilinear"), *resized(img, "bilinear", align_corners=True)],
    "bilinear_asymmetric": lambda img: resized(img, "bilinear", align_mode=1),
    "bicubic": lambda img: [*resized(img, "bicubic"), *resized(img, "bicubic", align_corners=True)],
    "resize_kinds": lambda x, hwc, vol, free, img: [
        *(F.interpolate(x, [9], mode="linear", data_format="NCW"), F.interpolate(hwc, [4, 5], data_format="NHWC")),
        F.interpolate(vol, scale_factor=2, mode="trilinear", data_format="NCDHW"),
        F.interpolate(img, P.shape(free)[2:], mode="bilinear"),
        F.interpolate(img, [P.shape(free)[2] * 2, 3]),
    ],
    "rearrange": lambda img, hwc: [
        *(F.pixel_shuffle(img, 2), F.pixel_shuffle(hwc, 2, "NHWC"), F.pixel_unshuffle(img[:, :, 1:], 2)),
        *(F.channel_shuffle(img, 2), F.unfold(img, 3, 2, [1, 0, 2, 1]), F.temporal_shift(P.concat([img, -img]), 2)),
    ],
    "sample": lambda img, grid, mat: [
        *(F.grid_sample(img, grid), F.grid_sample(img, grid, "nearest", "border", False)),
        F.affine_grid(mat[:2].reshape([2, 2, 3]), [2, 1, 3, 4], False),
    ],
    "roi_align": lambda img, mat: [
        P.vision.ops.roi_align(img[:2], boxes(mat)[:2], const([1, 1], "int32"), 3, 0.9, ratio, aligned)
        for ratio, aligned in [(-1, True), (2, False)]
    ],
    "yolo_box": lambda img: [
        out
        for clip in (True, False)
        for out in P.vision.ops.yolo_box(
            P.concat([img, -img, img * 2, img / 2], 1)[:2, :, :8],
            const([[64, 48], [32, 80]], "int32"),
            *([10, 13, 16, 30], 3, 0.4, 8, clip),
            scale_x_y=1.1,
        )
    ],
    "embedding": lambda ids, seq: [nn.Embedding(6, 3, padding_idx=2)(ids), nn.Embedding(6, 3, sparse=True)(seq)],
    "lstm": lambda x: flat([nn.LSTM(6, 5, 2, "bidirect")(x), nn.LSTM(6, 5, time_major=True)(x[:2])]),
    "gru": lambda x: flat([nn.GRU(6, 5, 2)(x), nn.SimpleRNN(6, 5)(x), nn.SimpleRNN(6, 5, activation="relu")(x)]),
    "rnn_lengths": lambda x, length: flat(
        [kind(6, 5, 2, "bidirect")(x, sequence_length=length) for kind in (nn.LSTM, nn.GRU)]
    ),
    "cells": lambda mat: flat([nn.LSTMCell(6, 5)(mat), nn.GRUCell(6, 5)(mat)]),
    "cell_loop": lambda x: flat(nn.RNN(nn.GRUCell(6, 5))(x)),
    "cross_entropy": lambda mat, label, vec: [
        *(F.cross_entropy(mat, label), F.cross_entropy(mat, label, ignore_index=2, reduction="none")),
        *(F.cross_entropy(mat, F.softmax(-mat), soft_label=True), F.cross_entropy(mat, label, P.abs(vec))),
        *(F.cross_entropy(F.softmax(mat), label, use_softmax=False), F.nll_loss(mat, label[:, 0], P.abs(vec))),
        *F.softmax_with_cross_entropy(mat, label, return_softmax=True),
        *(F.label_smooth(F.one_hot(label, 6)), P.metric.accuracy(mat, label, 2)),
    ],
    "losses": lambda x, y, pos: [
        *(F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, delta=0.7), F.kl_div(x, pos, "batchmean")),
        *(F.binary_cross_entropy(F.sigmoid(x), pos), F.binary_cross_entropy_with_logits(x, pos, reduction="none")),
        *(F.log_loss(pos[:, 0, :1], pos[:, 1, :1]), F.square_error_cost(x, y), F.kl_div(x, pos, "none")),
        F.binary_cross_entropy_with_logits(x, pos, pos_weight=pos + 1),
    ],
    "branch": lambda x, y: [
        *static_nn.cond(P.shape(x)[0] > 2, lambda: (x + y, x.sum()), lambda: (x * y, y.sum())),
        static_nn.cond(x.sum() > y.sum(), lambda: F.relu(x), lambda: y),
        static_nn.switch_case(P.shape(x)[0], {2: lambda: x, 3: lambda: x * 2}, lambda: x * 3),
    ],
    "loop": loop,
    "backward_slices": lambda x: [
        P.strided_slice(x, [2], [start], [end], [-2]) for start, end in [(5, -1), (-1, 0), (4, -5), (99, -99)]
    ],
    "statistics": lambda x, i: [
        *(P.median(x, 1), P.nansum(x, 1), P.nanmean(x), P.count_nonzero(i, 1), P.logcumsumexp(x, 1), *P.cummax(x, 1)),
        *(*P.cummin(x, 2), *P.kthvalue(x, 2), P.diff(x), P.nan_to_num(x), P.logaddexp(x, -x)),
    ],
    "algebra": lambda x, mat, vec: [
        *(P.outer(vec, vec), P.inner(vec, vec), P.kron(mat, mat), P.trace(x, 1, 1, 2), P.tensordot(vec, vec, 1)),
        *(P.cross(x[..., :3], x[..., 3:], -1), P.cdist(x, x * 2), F.pairwise_distance(mat, -mat), P.t(mat)),
        P.inverse(P.matmul(x, x, False, True) + 9 * P.eye(4)),
    ],
    "unique": lambda ids: [*P.unique(ids, True, True, True), P.bincount(ids.flatten(), minlength=7)],
    "more_views": lambda x, vec, pick: [
        *(P.moveaxis(x, 0, 2), P.rot90(x, 1, [1, 2]), P.crop(x, [-1, 2, 3], [0, 1, 2]), P.diag_embed(x)),
        *(P.repeat_interleave(vec[:3], pick + 1), P.index_add(vec, pick, 0, vec[:3]), P.take(x, pick)),
        *(P.shard_index(pick.unsqueeze(1), 4, 2, 0), P.bucketize(x, vec.sort()), P.diagflat(vec)),
    ],
    "more_layers": lambda x, img: [
        *(F.fold(P.stack([x[0], x[1]]), [3, 4], 2), nn.Pad1D(2, "replicate")(x), nn.ZeroPad2D(1)(img)),
        *(F.max_unpool2d(*F.max_pool2d(img, 2, return_mask=True), 2),),
        *(F.dropout2d(img, training=False), F.adaptive_max_pool1d(x, 2)),
    ],
    "more_losses": lambda x, y, pos: [
        *(F.margin_ranking_loss(x, y, P.sign(x * y)), F.sigmoid_focal_loss(x, pos), F.triplet_margin_loss(x, y, pos)),
        F.soft_margin_loss(x, P.sign(y)),
    ],
    "suppression": lambda mat: P.vision.ops.nms(boxes(mat), 0.1),
    "class_suppression": class_suppression,
    "priors": lambda img, grid: [
        out
        for ordered in (False, True)
        for out in P.vision.ops.prior_box(
            grid.transpose([0, 3, 1, 2]),
            img,
            [2.0, 3.0],
            [4.0, 5.0],
            [2.0],
            flip=True,
            clip=ordered,
            min_max_aspect_ratios_order=ordered,
        )
    ],
    "box_coder": lambda mat: [
        P.vision.ops.box_coder(
            boxes(mat), variance, P.stack([mat[:, :4], mat[:, 2:]]), "decode_center_size", normalized
        )
        for variance, normalized in [([0.1, 0.1, 0.2, 0.2], True), (P.abs(mat[:, 1:5]), False)]
    ],
    "beam_paths": lambda ids: F.gather_tree(P.stack([ids, ids + 7, ids * 2]), P.stack([ids, ids + 1, ids * 3]) % 4),
    "arrays": collected,
}

if paddle.__version__ < "3":
    CASES |= {
        "sequence_pool": lambda rows: [
            static_nn.sequence_pool(P.tanh(rows), kind, pad_value=0.5)
            for kind in ("sum", "average", "sqrt", "max", "first", "last")
        ],
        "sequences": lambda rows: [
            static_nn.sequence_reverse(rows),
            *(*static_nn.sequence_pad(rows, const([0.5])), static_nn.sequence_conv(rows, 3, 3)),
            static_nn.sequence_expand_as(static_nn.sequence_pool(rows, "sum"), rows),
            static_nn.sequence_expand(static_nn.sequence_pool(rows, "sum"), rows, 0),
            static_nn.sequence_pool(static_nn.sequence_concat([rows, rows * 2]), "last"),
        ],
        "sequence_softmax": lambda rows: static_nn.sequence_softmax(static_nn.fc(rows, 1)),
        "sequence_unpad": lambda x, length: static_nn.sequence_pool(static_nn.sequence_unpad(x, length), "sum"),
        "click_features": lambda mat, label: [
            *(static_nn.continuous_value_model(P.abs(mat), P.abs(mat[:, :2]), use) for use in (True, False)),
            *(static_nn.data_norm(mat), static_nn.embedding(label, [6, 3], padding_idx=1)),
        ],
    }
else:
    CASES |= {
        "attention": lambda img: [F.scaled_dot_product_attention(img, img * 2, -img, is_causal=True, training=False)],
        "gated": lambda x, y: [P.incubate.nn.functional.swiglu(x, y), P.incubate.nn.functional.swiglu(x)],
    }
