"""Specialise a model to its present weights, for inference on the CPU.

Each convolution or matrix product absorbs the bias, batch normalisation, residual sum and activation that follow it,
and keeps its weight in oneDNN's blocked layout. A trainable model cannot, since nothing tells when a weight changes.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock.paddle import table
from oarlock.paddle.interpreter.steps import Call, Operand, Scope, Step, release_early
from oarlock.paddle.interpreter.values import Run, kind_of

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "swish", "silu": "swish", "hardswish": "hardswish"}
_PACKED_SHAPES = 4
_ONEDNN: Any = torch.ops.mkldnn


@dataclass(eq=False)
class _Kernel:
    """A convolution if it has a `geometry` (padding, strides, dilations, groups), and otherwise a linear layer."""

    weight: Tensor
    bias: Tensor
    geometry: tuple[Any, ...] | None = None
    activation: str = "none"
    algorithm: str = ""
    packed: dict[Any, Tensor] = field(default_factory=dict)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        # The best layout of a convolution's weight depends on the size of its input.
        key = tuple(x.shape) if self.geometry else None
        if (weight := self.packed.get(key)) is None:
            if len(self.packed) >= _PACKED_SHAPES:
                self.packed.clear()
            weight = self.packed[key] = (
                _ONEDNN._reorder_convolution_weight(self.weight, *self.geometry, key)
                if self.geometry
                else _ONEDNN._reorder_linear_weight(self.weight, None)
            )
        finish: tuple[Any, ...] = ("none", [], "") if residual is not None else (self.activation, [], self.algorithm)
        if not self.geometry:
            return _ONEDNN._linear_pointwise(x, weight, self.bias, *finish)
        x = x.contiguous(memory_format=torch.channels_last)
        out = _ONEDNN._convolution_pointwise(x, weight, self.bias, *self.geometry, *finish)
        if residual is None:
            return out
        out = out.add_(residual) if residual.shape == out.shape else out + residual
        return out.relu_() if self.activation == "relu" else out


def _runs(step: Step, name: str) -> bool:
    return isinstance(step, Call) and step.function is table.PIR[name].function


def _operands(call: Call) -> dict[str, str]:
    return {operand.parameter: operand.names[0] for operand in call.operands}


class _Freezer:
    def __init__(self, steps: list[Step], constants: Scope, keep: set[str], fixed: set[str]) -> None:
        self.constants, self.fixed = constants, fixed
        reads = Counter([*keep, *(name for step in steps for name in step.reads)])
        self.only_reader = {name: step for step in steps for name in step.reads if reads[name] == 1 and name in fixed}
        self.ready: set[str] = set(fixed) - {name for step in steps for name in step.writes}

    def floats(self, name: str | None) -> Tensor | None:
        value = self.constants.get(name or "")
        return value if isinstance(value, Tensor) and value.dtype == torch.float32 and value.numel() else None

    def kernel(self, step: Step) -> _Kernel | None:
        if not isinstance(step, Call):
            return None
        operands, settings = _operands(step), step.constants
        weight = self.floats(operands.get("weight", operands.get("y")))
        if weight is None or len(operands) != 2:
            return None
        if _runs(step, "matmul") and weight.dim() == 2 and not settings.get("transpose_x"):
            weight = (weight if settings.get("transpose_y") else weight.t()).contiguous()
            return _Kernel(weight, weight.new_zeros(len(weight)))
        plain = settings.get("padding_algorithm") == "EXPLICIT" and settings.get("data_format") == "NCHW"
        if _runs(step, "conv2d") and plain and weight.dim() == 4 and len(settings["paddings"]) == 2:
            geometry = (settings["paddings"], settings["strides"], settings["dilations"], settings.get("groups", 1))
            return _Kernel(weight, weight.new_zeros(len(weight)), geometry)
        return None

    def absorb_affine(self, kernel: _Kernel, step: Call, value: str) -> bool:
        """Fold a bias or a batch normalisation of `value` into the weights."""
        operands, settings, channels = _operands(step), step.constants, len(kernel.bias)
        if _runs(step, "add") and operands["x"] == value and (bias := self.floats(operands["y"])) is not None:
            per_channel = [(-1, (1, channels, 1, 1)), (1, (channels,))] if kernel.geometry else [(-1, (channels,))]
            if (settings.get("axis", -1), bias.shape) in per_channel:
                kernel.bias = kernel.bias + bias.reshape(-1)
                return True
        if _runs(step, "batch_norm") and kernel.geometry and settings.get("data_format") == "NCHW":
            mean, variance, scale, shift = (self.floats(operands.get(n)) for n in ("mean", "variance", "scale", "bias"))
            if (
                settings.get("trainable_statistics")
                or mean is None
                or variance is None
                or scale is None
                or shift is None
            ):
                return False
            factor = scale / (variance + settings.get("epsilon", 1e-5)).sqrt()
            kernel.weight, kernel.bias = kernel.weight * factor.view(-1, 1, 1, 1), (kernel.bias - mean) * factor + shift
            return True
        return False

    def fuse(self, first: Call, kernel: _Kernel) -> tuple[Call, list[Step]]:
        """The fused step, and the steps after `first` that it replaces."""
        chain, inputs = [first], {"x": _operands(first)["x"]}
        while isinstance(step := self.only_reader.get(value := chain[-1].writes[0]), Call):
            if len(step.writes) != 1 or step.writes[0] not in self.fixed:
                break
            others = [name for name in step.reads if name != value]
            activation = next((known for name, known in _ACTIVATIONS.items() if _runs(step, name)), None)
            if activation and (activation == "relu" or "residual" not in inputs):
                kernel.activation = activation
                kernel.algorithm = ("tanh" if step.constants.get("approximate") else "none") * (activation == "gelu")
                chain.append(step)
                break
            if "residual" in inputs:
                break
            if not self.absorb_affine(kernel, step, value):
                is_sum = _runs(step, "add") and step.constants.get("axis", -1) == -1
                if not (kernel.geometry and is_sum and others[0] in self.ready):
                    break
                inputs["residual"] = others[0]
            chain.append(step)
        operands = [Operand(parameter, (name,), kind_of(Tensor)) for parameter, name in inputs.items()]
        return Call(first.name, kernel, {}, operands, chain[-1].outputs), list(chain[1:])


def freeze(steps: Sequence[Step], constants: Scope, inputs: set[str], keep: set[str]) -> tuple[list[Step], Scope]:
    """Steps for the same outputs in evaluation mode, and the constants that they still need."""
    writes = Counter([*constants, *inputs, *(name for step in steps for name in step.writes)])
    fixed = {name for name, count in writes.items() if count == 1}
    scope, remaining = dict(constants), []
    for step in steps:
        # Steps that take the run draw random numbers or communicate.
        pure = isinstance(step, Call) and not step.takes_run and step.writes and fixed.issuperset(step.writes)
        if pure and all(name in scope and name in fixed for name in step.reads):
            step(scope, Run(torch.device("cpu")))
        else:
            remaining.append(dataclasses.replace(step))
    freezer = _Freezer(remaining, {name: scope[name] for name in fixed & scope.keys()}, keep, fixed)
    frozen: list[Step] = []
    absorbed: set[Step] = set()
    for step in remaining:
        if step in absorbed:
            continue
        if torch.backends.mkldnn.is_available() and isinstance(step, Call) and (kernel := freezer.kernel(step)):
            step, replaced = freezer.fuse(step, kernel)
            absorbed.update(replaced)
        freezer.ready.update(fixed.intersection(step.writes))
        frozen.append(step)
    release_early(frozen, keep)
    needed = keep.union(name for step in frozen for name in step.reads)
    return frozen, {name: value for name, value in scope.items() if name in needed}
