"""Losses and metrics."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.description import FeedError
from oarlock.paddle.interpreter.values import Known
from oarlock.paddle.table import op


def _surprise(log_probabilities: Tensor, label: Tensor, soft: bool, ignore_index: int, axis: int) -> Tensor:
    if soft:
        return -(label * log_probabilities).sum(axis, keepdim=True)
    if label.dim() < log_probabilities.dim():
        label = label.unsqueeze(axis)
    ignored = label == ignore_index
    return (-log_probabilities.gather(axis, label.long().masked_fill(ignored, 0))).masked_fill(ignored, 0)


@op(
    "softmax_with_cross_entropy(Logits, Label) -> Softmax, Loss",
    pir="cross_entropy_with_softmax",
    ignores="numeric_stable_mode",
)
def softmax_cross_entropy(
    x: Tensor,
    label: Tensor,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    logs = F.log_softmax(x, axis) if use_softmax else x.log()
    return logs.exp(), _surprise(logs, label, soft_label, ignore_index, axis)


@op("cross_entropy cross_entropy2(X, Label) -> Y", pir=None)
def cross_entropy(x: Tensor, label: Tensor, *, soft_label: bool = False, ignore_index: int = -100) -> Tensor:
    # The floor keeps a zero probability in another class from making the gradient NaN.
    return _surprise(x.clamp(min=torch.finfo(x.dtype).tiny).log(), label, soft_label, ignore_index, -1)


@op("sigmoid_cross_entropy_with_logits(X, Label, pos_weight)")
def sigmoid_cross_entropy(
    x: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    *,
    normalize: bool = False,
    ignore_index: int = -100,
    version: int,
) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(x, label, reduction="none")
    if weight is not None:
        # Paddle 2 weights only the logarithm's term of max(x, 0) - x * label + log(1 + exp(-|x|)).
        loss = loss + (weight - 1) * F.softplus(-x if version >= 3000000 else -x.abs())
    ignored = label.long() == ignore_index
    loss = loss.masked_fill(ignored, 0)
    return loss / (~ignored).sum().clamp(min=1) if normalize else loss


@op("bce_loss(X, Label)")
def binary_cross_entropy(x: Tensor, label: Tensor) -> Tensor:
    return F.binary_cross_entropy(x, label, reduction="none")


@op("log_loss(Predicted, Labels) -> Loss")
def log_loss(x: Tensor, label: Tensor, *, epsilon: float) -> Tensor:
    return -label * (x + epsilon).log() - (1 - label) * (1 - x + epsilon).log()


@op("huber_loss(X, Y)")
def huber_loss(x: Tensor, label: Tensor, *, delta: float) -> Tensor:
    return F.huber_loss(x, label, "none", delta)


@op("nll_loss(X, Label, Weight)")
def nll_loss(
    x: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Tensor:
    return F.nll_loss(x, label, weight, ignore_index=ignore_index, reduction=reduction)


@op("kldiv_loss(X, Target) -> Loss")
def kl_divergence(
    x: Tensor,
    target: Tensor,
    *,
    reduction: Literal["none", "mean", "sum", "batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    loss = F.kl_div(x, target if log_target else target.clamp(min=0), reduction="none", log_target=log_target)
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" else loss.sum() / (1 if reduction == "sum" else x.shape[0])


@op("label_smooth(X, PriorDist)")
def label_smooth(label: Tensor, prior: Tensor | None = None, *, epsilon: float = 0.0) -> Tensor:
    return (1 - epsilon) * label + epsilon * (1 / label.shape[-1] if prior is None else prior)


@op("accuracy(Out, Indices, Label) -> Accuracy, Correct, Total")
def accuracy(scores: Tensor, indices: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Known]:
    hits = (indices == label.reshape(-1, 1)).any(1)
    return hits.float().mean(), hits.sum(dtype=torch.int32), Known((hits.shape[0],), torch.int32, scalar=True)


def _window(counts: Tensor, new: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The histogram of the last `steps` batches, or with 0 of all, and `counts` after this batch.

    A window's `counts` are a histogram for each of its batches, then their sum, then how many batches there have been.
    """
    if not steps:
        return counts.flatten() + new, counts + new
    recent, seen = counts[:-1].reshape(steps + 1, len(new))[:-1], counts[-1:]
    recent = recent.index_copy(0, seen % steps, new[None])
    total = recent.sum(0)
    return total, torch.cat([recent.flatten(), total, seen + 1])


# Paddle computes the ROC's area whichever curve is named.
@op("auc(Predict, Label, StatPos, StatNeg) -> AUC, StatPosOut, StatNegOut", pir=None, ignores="curve")
def auc(
    scores: Tensor, label: Tensor, clicks: Tensor, misses: Tensor, *, num_thresholds: int = 4095, slide_steps: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    scores, label = scores.detach()[:, -1], label.flatten()
    # A bin that does not exist is refused without a wait for the device.
    bins = torch.where((scores >= 0) & (scores <= 1), (scores * num_thresholds).long(), num_thresholds + 1)
    try:
        new = [clicks.new_zeros(num_thresholds + 1).index_add(0, bins, x.long()) for x in (label > 0, label == 0)]
    except IndexError:
        raise FeedError("auc takes probabilities, and a prediction is NaN or outside 0 to 1.") from None
    (positive, clicks), (negative, misses) = _window(clicks, new[0], slide_steps), _window(misses, new[1], slide_steps)
    positive, negative = positive.double(), negative.double()
    pairs = (positive * (negative.cumsum(0) - negative / 2)).sum()
    return pairs / (positive.sum() * negative.sum()).clamp(min=1), clicks, misses
