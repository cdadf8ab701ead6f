"""Run another stage's operations at almost no cost.

Meta kernels are written in Python, and skip autocast. So a kind of call is tried once, to learn its results' dtypes and
which operands they depend on. After that, one empty autograd node stands for it. Such nodes pass no gradients on: they
only lead backward to the places where values moved, in the order that the stage's own ranks get there.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock.errors import UnsupportedError
from oarlock.tensor.generators import skip_draw
from oarlock.tensor.operands import placeholder

_tracks, _any_autocast, _META = torch.is_grad_enabled, _torch.dispatch.any_autocast, torch.device("meta")
_backward_id = _torch.autograd.backward_id


class Trial(NamedTuple):
    """A call on tensors that have no data."""

    result: Any
    sources: list[tuple[int, ...]]
    """For each tensor in the result, the operands to which it passes a gradient."""
    written: list[bool]
    """For each operand."""
    returns_view: bool
    draws: bool


class _Draws(_torch.dispatch.DispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def unsaved() -> Any:
    """What a placeholder saves is nothing to checkpointing, which would run the region again to get it."""
    if _torch.autograd.saving_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def conditions(operands: Sequence[Tensor], device: torch.device) -> Hashable:
    """What the outcome of a call depends on, besides its arguments."""
    lowered = _any_autocast() and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return _tracks() and tuple([operand.requires_grad for operand in operands]), lowered


def try_call(func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], device: torch.device) -> Trial:
    """Raises whatever the call does without values."""
    is_lowered = _any_autocast() and device.type != "meta"
    where, operands = device if is_lowered else _META, tensors_in((args, kwargs))
    fake = _torch.compiler.fake_mode() if is_lowered else contextlib.nullcontext()
    with _torch.dispatch.unobserved(), unsaved(), fake, warnings.catch_warnings(action="ignore"):
        blanks = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=where) for t in operands]
        if _tracks():  # no leaves, which a write would refuse
            pairs = zip(blanks, operands, strict=True)
            blanks = [blank.requires_grad_().clone() if t.requires_grad else blank for blank, t in pairs]
        nodes = {blank.grad_fn: i for i, blank in enumerate(blanks) if blank.grad_fn is not None}
        versions = list(map(_torch.tensors.version, blanks))
        args, kwargs = replace_tensors((args, {**kwargs, "device": where} if "device" in kwargs else kwargs), blanks)
        with _Draws() as draws:
            result = func(*args, **kwargs)
    results = tensors_in([result])
    aliases = any(_torch.tensors.shares_storage(t, blank) for t in results for blank in blanks)
    written = [_torch.tensors.version(blank) != version for blank, version in zip(blanks, versions, strict=True)]
    return Trial(result, [_reached(t.grad_fn, nodes) for t in results], written, aliases, draws.seen)


def _reached(root: Any, nodes: dict[Any, int]) -> tuple[int, ...]:
    seen = [root] * (root is not None)
    for node in seen:
        if node not in nodes:
            seen += [below for below, _ in node.next_functions if below is not None and below not in seen]
    return tuple(sorted(nodes[node] for node in seen if node in nodes))


class Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    sources: tuple[int, ...]


class _Elsewhere(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_META)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        reach_leaves(ctx, grad)
        return (None,) * len(ctx.needs_input_grad)


_elsewhere, _Node = _torch.autograd.native_apply(_Elsewhere), _torch.autograd.node_class(_Elsewhere)


def reach_leaves(node: Any, grad: Tensor | None) -> None:
    """Give the placeholders of leaves below this node a placeholder for a gradient, if their owners give them one.

    Autograd also runs the nodes that get none, as below a custom Function that gave None. So each tells the next.
    """
    if _tracks():
        raise UnsupportedError(
            "backward: create_graph=True does not work across the stages of a pipeline. Give those ranks to 'dp' or "
            "'tp'."
        )
    running = _backward_id()
    if grad is not None or getattr(node, "reached_in", None) == running:
        _reach_below(node, running)


def _reach_below(node: Any, running: int) -> None:
    for below, _ in node.next_functions:
        if below is None:
            continue
        if type(below) is _Node or hasattr(below, "move"):
            below.reached_in = running
        elif (leaf := getattr(below, "variable", None)) is None:
            if not hasattr(below, "oarlock_function"):  # a custom Function gives its own gradients, on every stage
                _reach_below(below, running)
        elif leaf.grad is None and leaf.is_meta and _torch.autograd.accumulates(below):
            dtype = leaf.grad_dtype or leaf.dtype
            leaf.grad = torch.empty_strided(leaf.shape, leaf.stride(), dtype=dtype, device=_META)


def retain_grad(result: Tensor) -> None:
    """The same for a result whose gradient its owners keep."""
    kept = weakref.ref(result)

    def reached(grad: Tensor | None) -> None:
        if (tensor := kept()) is not None:
            tensor.grad = torch.empty_like(tensor)

    if not result.is_leaf:
        result.register_hook(reached)


def make(form: Form, operands: Sequence[Tensor]) -> Tensor:
    if form.sources:
        return _elsewhere(form, *[operands[i] for i in form.sources])
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=_META)


def stand_in(trial: Trial, operands: Sequence[Tensor]) -> Any:
    """The result of a fresh call, on these placeholders."""
    pairs = zip(tensors_in([trial.result]), trial.sources, strict=True)
    made = [make(Form(t.shape, t.stride(), t.dtype, sources), operands) for t, sources in pairs]
    return replace_tensors(trial.result, made)


def on_meta(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For views and writes, whose history autograd must keep itself."""
    args, kwargs = map_tensors(lambda t: t if t.is_meta else placeholder(t), (args, kwargs))
    with unsaved():
        return func(*args, **({**kwargs, "device": _META} if "device" in kwargs else kwargs))


def _operands(args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs or any(isinstance(value, list | tuple) for value in args):
        return tensors_in((args, kwargs))
    return [value for value in args if isinstance(value, Tensor)]


def _write(func: Callable[..., Any], returns: bool, *args: Any, **kwargs: Any) -> Any:
    if _tracks() and any(operand.requires_grad for operand in _operands(args, kwargs)):
        return on_meta(func, *args, **kwargs)
    torch.autograd.graph.increment_version(args[0])
    return args[0] if returns else None


_learned: dict[Hashable, list[tuple[torch.dtype, tuple[int, ...]]]] = {}
"""By the kind of call, whatever its sizes: each result's dtype and sources."""


def kernel_for(op: Any, site: Any, device: torch.device) -> Callable[..., Any]:
    """What stands for the operation in one plan."""
    call, func = site.call, op.func
    if op.inplace:
        return functools.partial(_write, func, op.name != "__setitem__")
    if any(_torch.tensors.shares_storage(result, t) for result in call.outputs for t in call.operands):
        return func if len(call.operands) == 1 and "device" not in call.kwargs else functools.partial(on_meta, func)
    kind = op, *((t.dtype, t.ndim) for t in (*call.operands, *call.outputs))
    known: dict[Hashable, list[Form]] = {}
    is_single = isinstance(site.result, Tensor)
    draws = site.kernel == "draws" or (op.name == "scaled_dot_product_attention" and call["dropout_p"])

    def learn(key: Any, args: tuple, kwargs: dict[str, Any]) -> list[Form]:
        if not (key[1] or any(key[0] or ())):
            _learned[kind, key] = [(t.dtype, ()) for t in call.outputs]
        elif (kind, key) not in _learned:
            trial = try_call(func, args, kwargs, device)
            _learned[kind, key] = list(zip((t.dtype for t in tensors_in([trial.result])), trial.sources, strict=True))
        pairs = zip(call.outputs, _learned[kind, key], strict=True)
        return known.setdefault(key, [Form(t.shape, t.stride(), *learned) for t, learned in pairs])

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operands = _operands(args, kwargs)
        forms = known.get(key := conditions(operands, device)) or learn(key, args, kwargs)
        if draws:
            skip_draw(device)
        if is_single:
            return make(forms[0], operands)
        return replace_tensors(site.result, [make(form, operands) for form in forms])

    return kernel
