"""Derive an operator's autograd kernel from its declaration."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.ops.declaration import Argument, Declaration

Kernel = Callable[..., Any]

# Autograd records a call only if an input requires a gradient. Ids never do, so this dummy input does.
with torch.inference_mode(False):
    _REQUIRES_GRAD = torch.empty(0, device="cpu", requires_grad=True)


def _flatten(arguments: Iterable[Argument], values: Mapping[str, Any]) -> list[Any]:
    return [x for a in arguments if a.is_tensor for x in (values[a.name] if a.is_list else [values[a.name]])]


def _unflatten(arguments: Iterable[Argument], lengths: Mapping[str, int], flat: Iterator[Any]) -> dict[str, Any]:
    return {
        a.name: [next(flat) for _ in range(lengths[a.name])] if a.is_list else next(flat)
        for a in arguments
        if a.is_tensor
    }


def _by_output(op: Declaration, result: Any) -> dict[str, Any]:
    results = [result] if len(op.returns) == 1 else result or []
    return {output.name: value for output, value in zip(op.returns, results, strict=True)}


def _lengths(op: Declaration, values: Mapping[str, Any]) -> dict[str, int]:
    lengths = {a.name: len(values[a.name]) for a in op.args if a.type == "Tensor[]"}
    return lengths | {output.name: lengths[op.infer[output.name].like] for output in op.returns if output.is_list}


def below_autograd(operator: Kernel, *args: Any) -> Any:
    with _torch.dispatch.below_autograd():
        return operator(*args)


def differentiable(op: Declaration, declared: Mapping[str, Declaration], operators: Mapping[str, Kernel]) -> Kernel:
    """The kernel of an operator that returns tensors."""
    rule = op.backward
    kept = [a for a in (*op.args, *op.returns) if rule and a.name in rule.args.values()]

    def forward(ctx: Any, values: dict[str, Any], *tensors: Any) -> tuple[torch.Tensor, ...]:
        outputs = _by_output(op, below_autograd(operators[op.name], *values.values()))
        ctx.attributes = {a.name: values[a.name] for a in op.args if not a.is_tensor}
        ctx.lengths = _lengths(op, values)
        ctx.save_for_backward(*_flatten(kept, values | outputs))
        return tuple(_flatten(op.returns, outputs))

    def backward(ctx: Any, *flat_gradients: torch.Tensor) -> tuple[Any, ...]:
        if rule is None:
            raise UnsupportedError(f"{op.name} has no backward. Detach its operands first.")
        for name, allowed in rule.only.items():
            if (value := ctx.attributes[name]) not in allowed:
                raise UnsupportedError(f"{op.name} has no backward for {name}={value!r}, only for {list(allowed)}.")
        known = ctx.attributes | _unflatten(kept, ctx.lengths, iter(ctx.saved_tensors))
        for name, gradient in _unflatten(op.returns, ctx.lengths, iter(flat_gradients)).items():
            known[f"{name}_grad"] = gradient
        result = operators[rule.op](*(known[source] for source in rule.args.values()))
        gradients = {a.name: [None] * ctx.lengths[a.name] if a.is_list else None for a in op.args if a.is_tensor}
        gradients.update(zip(rule.gives, _by_output(declared[rule.op], result).values(), strict=True))
        return None, None, *_flatten(op.args, gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name, (torch.autograd.Function,), methods)
    dummy = _REQUIRES_GRAD if rule and rule.always else None

    def kernel(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return below_autograd(operators[op.name], *args)
        values = op.named(*args)
        tensors = [dummy, *_flatten(op.args, values)]
        if not any(x is not None and x.requires_grad for x in tensors):
            return below_autograd(operators[op.name], *args)
        outputs = tuple(_unflatten(op.returns, _lengths(op, values), iter(function.apply(values, *tensors))).values())
        return outputs[0] if len(outputs) == 1 else outputs

    return kernel


def in_place(op: Declaration, writes: str, of: str, operators: Mapping[str, Kernel]) -> Kernel:
    """The kernel of an operator that overwrites an argument."""
    position = [argument.name for argument in op.args].index(writes)

    def kernel(*args: Any) -> None:
        target = args[position]
        if torch.is_grad_enabled() and target.grad_fn is not None:
            # The write must join the graph, or gradients would skip the communication.
            target.copy_(operators[of](*args))
        else:
            below_autograd(operators[op.name], *args)

    return kernel
