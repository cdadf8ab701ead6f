"""Losses: a value for each element or row, then a sum or a mean over the whole batch, not over one rank's part."""

from collections.abc import Hashable

import torch
from torch import Tensor

from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, Labels, broadcast
from oarlock.rules.table import rule_for

NONE, MEAN = 0, 1
"""ATen's codes for `reduction`. The third is the sum."""


def _reduced(call: Call, inputs: dict[Tensor, Labels], batch: Labels) -> Factors:
    if call["reduction"] == NONE:
        return Factors(inputs, [batch])
    return Factors(inputs, [[]], summed=batch, kernel="weigh_mean" if call["reduction"] == MEAN else None)


@rule_for(
    """mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div poisson_nll_loss hinge_embedding_loss
    margin_ranking_loss binary_cross_entropy binary_cross_entropy_with_logits"""
)
def elementwise(call: Call) -> Factors:
    shape = torch.broadcast_shapes(*(t.shape for t in call.operands))
    return _reduced(call, {t: broadcast(t.shape, shape) for t in call.operands}, range(len(shape)))


@rule_for("cosine_embedding_loss triplet_margin_loss multilabel_margin_loss multi_margin_loss")
def rowwise(call: Call) -> Factors | None:
    rows = [t for t in call.operands if t is not call.get("weight")]
    if call.x.ndim != 2 or any(t.shape not in (call.x.shape, call.x.shape[:1]) for t in rows):
        return None
    if call.name == "triplet_margin_loss" and any(t.ndim != 2 for t in rows):
        return None
    return _reduced(call, {t: ["n", None][: t.ndim] for t in rows}, ["n"])


@rule_for("cross_entropy_loss nll_loss_nd nll_loss")
def cross_entropy(call: Call) -> Factors | None:
    logits, target = call["self"], call["target"]
    probabilities = target.shape == logits.shape and target.is_floating_point()
    batch: list[Hashable] = list(range(logits.ndim - 1))
    if not probabilities and target.ndim != len(batch):
        return None
    labels = list(batch)
    labels.insert(min(1, len(batch)), "classes" if call.name == "cross_entropy_loss" and not probabilities else None)
    inputs: dict[Tensor, Labels] = {logits: labels, target: labels if probabilities else batch}
    if call["reduction"] == NONE:
        return Factors(inputs, [batch], merged=["classes"], kernel="cross_entropy")
    return Factors(inputs, [[]], merged=["classes", *batch], kernel="cross_entropy")
