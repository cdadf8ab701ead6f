"""The heads of object detectors: box decoding, region pooling and suppression."""

import math
from typing import Literal

import torch
from torch import Tensor

from oarlock.paddle.interpreter.values import Floats, Ints
from oarlock.paddle.table import op


def _cells(width: int, height: int, like: Tensor) -> Tensor:
    """The (x, y) of each cell of a grid."""
    return torch.stack(
        torch.meshgrid(*(torch.arange(n, device=like.device) for n in (width, height)), indexing="xy"), -1
    )


@op("yolo_box(X, ImgSize) -> Boxes, Scores", ignores="iou_aware_factor")
def yolo_box(
    x: Tensor,
    image_sizes: Tensor,
    *,
    anchors: Ints,
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: Literal[False] = False,
) -> tuple[Tensor, Tensor]:
    batch, _, height, width = x.shape
    x = x.reshape(batch, -1, 5 + class_num, height, width).movedim(2, -1)
    grid, image = x.new_tensor([width, height]), image_sizes.flip(1).to(x.dtype).reshape(batch, 1, 1, 1, 2)
    centre = (_cells(width, height, x) + x[..., :2].sigmoid() * scale_x_y - (scale_x_y - 1) / 2) * image / grid
    size = x[..., 2:4].exp() * x.new_tensor(anchors).reshape(-1, 1, 1, 2) * image / (grid * downsample_ratio)
    low, high = centre - size / 2, centre + size / 2
    if clip_bbox:
        low, high = low.clamp(min=0), high.minimum(image - 1)
    confidence = x[..., 4:5].sigmoid()
    boxes, scores = torch.cat([low, high], -1), x[..., 5:].sigmoid() * confidence
    return boxes.masked_fill(confidence < conf_thresh, 0).flatten(1, 3), scores.masked_fill(
        confidence < conf_thresh, 0
    ).flatten(1, 3)


def _bin_weights(start: float, length: float, bins: int, samples: int, size: int, like: Tensor) -> Tensor:
    """How much each of `size` pixels counts in each bin, along one axis. Bilinear sampling factors by axis."""
    samples = samples if samples > 0 else math.ceil(length / bins)
    if samples <= 0:
        return like.new_zeros(bins, size)
    points = start + (torch.arange(bins * samples, device=like.device) + 0.5) * (length / bins / samples)
    weights = (1 - (points.clamp(0, size - 1).unsqueeze(1) - torch.arange(size, device=like.device)).abs()).clamp(min=0)
    inside = ((points >= -1) & (points <= size)).unsqueeze(1)
    return (weights * inside).reshape(bins, samples, size).mean(1).to(like.dtype)


@op("roi_align(X, ROIs, RoisNum)")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    counts: Ints,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    images = [image for image, count in enumerate(counts) for _ in range(count)]
    pooled = [x.new_zeros(0, x.shape[1], pooled_height, pooled_width)]
    least = -math.inf if aligned else 1.0
    for image, (left, top, right, bottom) in zip(images, (boxes * spatial_scale - 0.5 * aligned).tolist(), strict=True):
        rows = _bin_weights(top, max(bottom - top, least), pooled_height, sampling_ratio, x.shape[2], x)
        columns = _bin_weights(left, max(right - left, least), pooled_width, sampling_ratio, x.shape[3], x)
        pooled.append(rows @ x[image : image + 1] @ columns.t())
    return torch.cat(pooled)


def _survivors(boxes: Tensor, threshold: float, eta: float = 1.0, pixel: float = 0.0) -> list[int]:
    """Greedy suppression among boxes that are ordered best first. `pixel` is 1 if corners count whole pixels."""
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low + pixel).prod(1) * (high >= low).all(1)
    kept: list[int] = []
    worst = boxes.new_zeros(len(boxes))
    for index in range(len(boxes)):
        if worst[index] <= threshold:
            kept.append(index)
            sides = high.minimum(high[index]) - low.maximum(low[index])
            shared = (sides + pixel).prod(1) * (sides >= 0).all(1)
            worst = worst.maximum((shared / (areas + areas[index] - shared)).nan_to_num(0))
            threshold *= eta if eta < 1 and threshold > 0.5 else 1
    return kept


@op("nms(Boxes, threshold=iou_threshold) -> KeepBoxesIdxs")
def suppress(boxes: Tensor, *, threshold: float = 1.0) -> Tensor:
    return torch.tensor(_survivors(boxes, threshold), dtype=torch.int64, device=boxes.device)


@op("multiclass_nms3(BBoxes, Scores) -> Out, Index, NmsRoisNum")
def suppress_by_class(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of (class, score, box), the position of each box among all, and the number of rows for each image."""
    found, counts = [], []
    for image, by_class in enumerate(scores):
        picks = []
        for label, row in enumerate(by_class):
            if label != background_label:
                order = row.argsort(descending=True, stable=True)[: None if nms_top_k < 0 else nms_top_k]
                order = order[row[order] > score_threshold]
                order = order[_survivors(boxes[image, order], nms_threshold, nms_eta, 1 - normalized)]
                picks += [(label, -score, box) for score, box in zip(row[order].tolist(), order.tolist(), strict=True)]
        best = sorted(picks, key=lambda pick: pick[1])[: None if keep_top_k < 0 else keep_top_k]
        found += [(image, label, box) for label, _, box in sorted(best)]
        counts.append(len(best))
    images, labels, places = torch.tensor(found, dtype=torch.int64, device=boxes.device).reshape(-1, 3).unbind(1)
    rows = torch.cat(
        [torch.stack([labels.to(boxes.dtype), scores[images, labels, places]], 1), boxes[images, places]], 1
    )
    return rows, (images * boxes.shape[1] + places).int().unsqueeze(1), boxes.new_tensor(counts, dtype=torch.int32)


@op("prior_box(Input, Image) -> Boxes, Variances")
def prior_box(
    x: Tensor,
    image: Tensor,
    *,
    min_sizes: Floats,
    variances: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for index, size in enumerate(min_sizes):
        square, *others = [(size * ratio**0.5, size / ratio**0.5) for ratio in ratios]
        large = [((size * max_sizes[index]) ** 0.5,) * 2] if max_sizes else []
        sizes += [square, *large, *others] if min_max_aspect_ratios_order else [square, *others, *large]
    extent = x.new_tensor([image.shape[3], image.shape[2]])
    step = x.new_tensor([step_w, step_h]) if step_w and step_h else extent / x.new_tensor([x.shape[3], x.shape[2]])
    centres, halves = ((_cells(x.shape[3], x.shape[2], x) + offset) * step).unsqueeze(2), x.new_tensor(sizes) / 2
    boxes = torch.cat([(centres - halves) / extent, (centres + halves) / extent], -1)
    return boxes.clamp(0, 1) if clip else boxes, x.new_tensor(variances).expand(boxes.shape)


@op("box_coder(PriorBox, PriorBoxVar, TargetBox) -> OutputBox")
def decode_boxes(
    priors: Tensor,
    spreads: Tensor | None,
    deltas: Tensor,
    *,
    code_type: Literal["decode_center_size"],
    box_normalized: bool = True,
    axis: Literal[0, 1] = 0,
    variance: Floats = (),
) -> Tensor:
    priors, pixel = priors.unsqueeze(axis), 1 - box_normalized
    moves = deltas * (priors.new_tensor(variance or [1.0]) if spreads is None else spreads.unsqueeze(axis))
    sides = priors[..., 2:] - priors[..., :2] + pixel
    centres, halves = priors[..., :2] + (moves[..., :2] + 0.5) * sides, moves[..., 2:].exp() * sides / 2
    return torch.cat([centres - halves, centres + halves - pixel], -1)
