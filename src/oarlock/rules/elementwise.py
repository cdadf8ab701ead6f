"""Operations in which each element of the result depends on the matching elements of the operands alone."""

import math
from numbers import Real

import torch

from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, broadcast

# Those that torch does not tag as pointwise: aliases, casts, constructors and composites.
_UNTAGGED = frozenset(
    """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip divide fix multiply negative subtract
    greater greater_equal less less_equal not_equal floor_divide true_divide rsub float_power isclose isreal isfinite
    heaviside complex polar conj real imag positive square copy fill zero detach alias data
    alias_copy detach_copy clone to _to_copy bfloat16 bool byte cdouble cfloat chalf char double float half int long
    short zeros_like ones_like full_like celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    log_sigmoid mish relu6 selu softplus softshrink threshold ldexp masked_fill polygamma
    special_digamma special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_gammainc
    special_gammaincc special_gammaln special_i0 special_log1p special_logit special_multigammaln special_ndtr
    special_polygamma special_psi special_round special_sinc special_xlogy
    reflected_sub reflected_div reflected_pow reflected_remainder reflected_floor_divide
    reflected_bitwise_left_shift reflected_bitwise_right_shift
    """.split()  # noqa: SIM905
)
_LINEAR = frozenset(["neg", "negative", "positive", "clone", "detach", "alias", "data"])
_ADDITIVE = frozenset(["add", "sub", "subtract"])
_SCALING = frozenset(["mul", "multiply", "div", "divide", "true_divide"])


def is_pointwise(name: str) -> bool:
    if name in _UNTAGGED:
        return True
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags} if packet else set()
    return (
        torch.Tag.pointwise in tags and not {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    )


def pointwise(call: Call) -> Factors | None:
    """May ask a number's type, and whether it is finite and not zero. Plans ignore the rest of its value."""
    shape = torch.broadcast_shapes(*(t.shape for t in call.operands))
    if any(result.shape != shape for result in call.outputs):
        return None
    inputs = {t: broadcast(t.shape, shape) for t in call.operands}
    return Factors(inputs, [range(len(shape))], linear=call.operands if _is_linear(call) else (), empty_ok=True)


def _is_linear(call: Call) -> bool:
    # A partial sum times a tensor is left out: were it to hold an infinity, terms of both signs would add up to NaN.
    if call.name in _ADDITIVE:
        return len(call.operands) == len(call.args) == 2 and _is_ordinary(call.kwargs.get("alpha", 1))
    if call.name in _SCALING:
        return len(call.args) == 2 and not call.kwargs and _is_ordinary(call.args[1])
    return call.name in _LINEAR


def _is_ordinary(value: object) -> bool:
    return isinstance(value, Real) and 0 < abs(float(value)) < math.inf
