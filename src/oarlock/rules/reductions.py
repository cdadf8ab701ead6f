"""Operations that work along some dimensions, which they keep or reduce, and treat the others as a batch."""

import math

import torch

from oarlock.rules.call import Call
from oarlock.rules.elementwise import pointwise
from oarlock.rules.factors import Factors, Labels, all_but, broadcast
from oarlock.rules.table import rule_for


def _reduced(call: Call, dims: set[int]) -> list[Labels]:
    kept = all_but(call.x.ndim, dims)
    return [kept if t.ndim == call.x.ndim else [dim for dim in kept if dim is not None] for t in call.outputs]


@rule_for("sum nansum mean count_nonzero")
def total(call: Call) -> Factors | None:
    dims = call.dims("dim")
    if call.get("dim") in ((), []) and call.name == "count_nonzero":
        return None
    linear = [call.x] if call.name in ("sum", "mean") else []
    kernel = "mean" if call.name == "mean" else None
    inputs = {call.x: range(call.x.ndim)}
    if call.out.dtype in (torch.float16, torch.bfloat16):
        # One process adds in float32 and rounds once. Partial sums, each rounded, could overflow, or cancel wrongly.
        return Factors(inputs, _reduced(call, dims), merged=dims, kernel="wide_total", empty_ok=True)
    return Factors(inputs, _reduced(call, dims), summed=dims, linear=linear, kernel=kernel, empty_ok=True)


@rule_for("histc")
def histogram(call: Call) -> Factors | None:
    """With no range given, the values' own is taken. Counts in half precision would be rounded on each rank."""
    if call["min"] == call["max"] or call.x.itemsize < 4:
        return None
    return Factors({call.x: range(call.x.ndim)}, [[None]], summed=range(call.x.ndim))


@rule_for("amax amin all any prod linalg_vector_norm logsumexp special_logsumexp")
def repeatable(call: Call) -> Factors | None:
    """Those for which reducing each shard, and then the ranks' results, gives the same value."""
    if call.get("dim") in ((), []) and call.name in ("all", "any"):
        return None  # for these two an empty list means no dimension
    if call.get("ord", 1) <= 0 or math.isnan(call.get("ord", 1)):
        return reduction(call)
    dims = call.dims("dim")
    return Factors({call.x: range(call.x.ndim)}, _reduced(call, dims), merged=dims, kernel="reduce_twice")


@rule_for(
    """argmax argmin aminmax std var std_mean var_mean median nanmedian mode kthvalue nanmean norm frobenius_norm
    linalg_norm linalg_matrix_norm hash_tensor"""
)
def reduction(call: Call) -> Factors:
    dims = call.dims("dim")
    return Factors({call.x: all_but(call.x.ndim, dims)}, _reduced(call, dims))


@rule_for("max min")
def extreme(call: Call) -> Factors | None:
    if len(call.operands) == 2:
        return pointwise(call)
    return reduction(call) if len(call.outputs) == 2 else repeatable(call)


@rule_for("quantile nanquantile")
def quantile(call: Call) -> Factors:
    dims = call.dims("dim")
    kept = [dim for dim in all_but(call.x.ndim, dims) if dim is not None or call["keepdim"]]
    return Factors({call.x: all_but(call.x.ndim, dims)}, [[None] * (call.out.ndim - len(kept)) + kept])


@rule_for(
    """softmax log_softmax _softmax _log_softmax _safe_softmax special_softmax special_log_softmax cumsum cumprod cummax
    cummin logcumsumexp sort argsort topk glu flip roll rot90 diff _softmax_backward_data
    fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_hfft2 fft_ihfft2
    fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_hfftn fft_ihfftn fft_fftshift fft_ifftshift"""
)
def along(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dim", "dims"))
    return Factors({t: labels for t in call.operands if t.ndim == call.x.ndim}, [labels])


@rule_for("msort flipud")
def along_first(call: Call) -> Factors:
    return Factors({call.x: all_but(call.x.ndim, [0])}, [all_but(call.x.ndim, [0])])


@rule_for("fliplr")
def along_second(call: Call) -> Factors:
    return Factors({call.x: all_but(call.x.ndim, [1])}, [all_but(call.x.ndim, [1])])


@rule_for("renorm")
def renorm(call: Call) -> Factors:
    labels = [dim if dim in call.dims("dim") else None for dim in range(call.x.ndim)]
    return Factors({call.x: labels}, [labels])


@rule_for("cosine_similarity linalg_vecdot pairwise_distance linalg_cross")
def pairwise(call: Call) -> Factors | None:
    """Two operands that broadcast, then are combined along one dimension."""
    ndim = max(t.ndim for t in call.operands)
    if ndim == 0:
        return None
    shape = [max(t.shape[d] for t in call.operands if t.ndim >= -d) for d in range(-ndim, 0)]
    labels = all_but(ndim, [call.get("dim", -1) % ndim])
    result = labels if call.out.ndim == ndim else [dim for dim in labels if dim is not None]
    return Factors({t: broadcast(t.shape, shape, labels) for t in call.operands}, [result])


@rule_for("trapezoid trapz cumulative_trapezoid")
def trapezoid(call: Call) -> Factors | None:
    return reduction(call) if len(call.operands) == 1 else None
