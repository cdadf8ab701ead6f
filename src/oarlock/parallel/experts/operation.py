"""Make an experts module's forward one dispatched call, so that its sort by expert happens inside each rank.

On the shards, the module's own forward runs, in whichever implementation its config names.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import _torch, rules
from oarlock.parallel.experts.exchange import Exchange, has_no_values
from oarlock.parallel.experts.routed import Form, Routed, is_declared
from oarlock.parallel.experts.rule import ROUTING, ExpertFactors
from oarlock.tensor import DistTensor
from oarlock.tensor.dispatch.local_kernels import Kernel, Site

_running: ContextVar[tuple[Routed, Callable[..., Tensor]] | None] = ContextVar("experts", default=None)
"""The module and its own forward. They are no operands, so that all layers share their plans."""


def adopt(model: nn.Module) -> None:
    """Wrap the forward of its experts modules' classes. A call with no DistTensor runs as it did."""
    for kind in {type(module) for module in model.modules() if is_declared(module)}:
        # A subclass's own forward may do anything around its parent's, and is left as it is.
        for base in kind.__mro__:
            if _is_declaring(forward := vars(base).get("forward")):
                setattr(base, "forward", _dispatching(forward))  # noqa: B010


def _is_declaring(forward: Any) -> bool:
    """Whether it is the wrapper by which `transformers` picks one of its interchangeable implementations."""
    return inspect.isfunction(forward) and forward.__globals__.get("__name__") == "transformers.integrations.moe"


def _dispatching(own: Any) -> Callable[..., Tensor]:
    signature = inspect.signature(own)

    @functools.wraps(own)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        given = (*args, *kwargs.values(), *module.parameters())
        if not any(isinstance(value, DistTensor) for value in given) or _is_running(module):
            return own(module, *args, **kwargs)
        routing = signature.bind(module, *args, **kwargs).args[1:] if kwargs else args
        if len(args) + len(kwargs) != ROUTING or not _is_routing(routing) or (routed := Routed.of(module)) is None:
            return own(module, *args, **kwargs)
        token = _running.set((routed, own))
        try:
            operands = (*routing, *routed.tensors)
            return DistTensor.__torch_function__(_operation(routed.form), (DistTensor,), operands)
        finally:
            _running.reset(token)

    return forward


def _is_running(module: nn.Module) -> bool:
    return (running := _running.get()) is not None and running[0].module is module


def _is_routing(values: tuple) -> bool:
    if len(values) != ROUTING or not all(isinstance(value, Tensor) and value.ndim == 2 for value in values):
        return False
    tokens, index, gates = values
    return index.shape == gates.shape and tokens.shape[0] == index.shape[0] and index.numel() > 0


@functools.cache
def _operation(form: Form) -> Callable[..., Tensor]:
    def experts(tokens: Tensor, index: Tensor, gates: Tensor, *tensors: Tensor) -> Tensor:
        return _compute(form, tensors, tokens, index, gates)

    def rule(call: rules.Call) -> rules.Factors:
        return ExpertFactors({}, [], kernel=_kernel, empty_ok=True, form=form)

    rules.add_user_rule(experts, rule)
    return experts


def _kernel(site: Site) -> Kernel | None:
    if not site.axes(["exchange", "experts"]):
        return None
    exchange = Exchange(site.choice.inputs[ROUTING], site.axes(["exchange"]), site.coordinate)

    def kernel(tokens: Tensor, index: Tensor, gates: Tensor, *tensors: Tensor) -> Tensor:
        running = _running.get()
        assert running is not None
        return exchange(tokens, index, gates, functools.partial(_compute, running[0].form, tensors))

    return kernel


def _compute(
    form: Form, tensors: tuple[Tensor, ...], rows: Tensor, index: Tensor, gates: Tensor, numbers: Tensor | None = None
) -> Tensor:
    """Whatever a rank lacks, its result depends on every operand, so that it joins the collectives of backward."""
    if not tensors[0].numel():
        nothing = sum(tensor.flatten()[:0].sum() for tensor in (rows, gates, *tensors))
        return (rows.new_zeros(rows.shape) + nothing).to(rows.dtype)
    if not len(rows):
        padded = [F.pad(tensor, (0, 0, 0, 1)) for tensor in (rows, index, gates)]
        return _compute(form, tensors, padded[0], padded[1], padded[2], numbers)[:0]
    if (running := _running.get()) is None:  # the planner is counting its arithmetic
        return _imitate(form, tensors, rows, gates, lambda projected: projected[:, :: form.blocks * form.run])
    routed, own = running
    with routed.holding(tensors, numbers):
        if has_no_values(rows) or has_no_values(tensors[0]):
            return _imitate(form, tensors, rows, gates, routed.activate)
        return own(routed.module, rows, index, gates)


def _imitate(
    form: Form, tensors: tuple[Tensor, ...], tokens: Tensor, gates: Tensor, activate: Callable[[Tensor], Tensor]
) -> Tensor:
    """With no values to route by, the first expert takes every row. That computes and saves as much as any routing."""
    up, down = (stack[0] if form.is_transposed else stack[0].t() for stack in tensors[:2])
    with _torch.dispatch.no_autocast():
        rows = activate(tokens.repeat_interleave(gates.shape[1], 0).to(up.dtype) @ up).to(down.dtype) @ down
    # The real one undoes its sort in this way, which saves the rows once more.
    rows = torch.empty_like(rows).index_copy(0, torch.arange(len(rows), device=rows.device), rows)
    for tensor in tensors[2:]:
        rows = rows + tensor.flatten()[:0].sum().to(rows.dtype)
    return (rows.view(*gates.shape, -1) * gates.unsqueeze(-1)).sum(1).to(tokens.dtype)
