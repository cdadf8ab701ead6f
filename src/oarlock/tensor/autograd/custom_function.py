"""Custom `torch.autograd.Function`s, which `__torch_function__` does not see and which would lose their gradient.

`Function.apply` is patched. A Function that is given a DistTensor runs inside an adapter Function, so that autograd
sees the shards while the user's forward and backward see DistTensors.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, rules
from oarlock.comm.pairing import trail
from oarlock.errors import UnsupportedError
from oarlock.tensor import views
from oarlock.tensor.autograd.gradients import take_gradient, wrap_gradient
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dispatch.dispatcher import op_for
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.local import shard_of, spec_or_none
from oarlock.tensor.spec import Spec
from oarlock.tensor.stages.flow import current

Specs = Sequence[Spec | None]


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if any(type(value) is DistTensor for value in (*args, *kwargs.values())):
        context = () if _torch.autograd.has_setup_context(cls) else (None,)
        if kwargs or not context:
            bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
            bound.apply_defaults()
            if names := bound.kwargs.keys() & kwargs.keys():
                raise TypeError(f"{cls.__name__}.apply cannot pass {min(names)!r} by keyword only. Make it positional.")
            args = bound.args[len(context) :]
        return op_for(cls).enter(op_for(cls), args, {}) if rules.has_user_rule(cls) else _apply_adapted(cls, args)
    result = _torch.autograd.native_apply(cls)(*args, **kwargs)
    if type(result) is tuple and any(type(value) is DistTensor for value in result):
        return tuple(map(_bridge, result))
    return _bridge(result)


class _Context:
    """The user's `ctx`: the adapter's own, except that tensors go in and come out as DistTensors."""

    def __init__(self, ctx: Any, in_jvp: bool = False) -> None:
        vars(self).update(_ctx=ctx, _in_jvp=in_jvp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self._ctx.needs_input_grad[:-1]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        shells = self._ctx.oarlock_saved_for_jvp if self._in_jvp else self._ctx.oarlock_saved
        pairs = zip(self._ctx.saved_tensors, shells, strict=True)
        return tuple(local if saved is None else _with_shard(saved, local) for local, saved in pairs)

    def save_for_backward(self, *tensors: Any) -> None:
        self._ctx.oarlock_saved = _shells(tensors)
        self._ctx.save_for_backward(*map(shard_of, tensors))

    def save_for_forward(self, *tensors: Any) -> None:
        self._ctx.oarlock_saved_for_jvp = _shells(tensors)
        self._ctx.save_for_forward(*map(shard_of, tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._ctx.mark_non_differentiable(*map(shard_of, tensors))

    def mark_dirty(self, *tensors: Tensor) -> None:
        if any(isinstance(t, DistTensor) and t._link is not None for t in tensors):
            raise UnsupportedError(
                "mark_dirty: this view needed a reshard, so its base would miss the gradient. Clone it."
            )
        self._ctx.mark_dirty(*map(shard_of, tensors))


def _with_shard(tensor: DistTensor, local: Any) -> DistTensor:
    """Another wrapper for the same memory. It is kept empty in `ctx`, since autograd must hold the shard itself."""
    alias = wrap(local, tensor._spec)
    alias._made = tensor._made
    views.adopt(alias, tensor)
    return alias


def _shells(tensors: Sequence[Any]) -> list[DistTensor | None]:
    return [_with_shard(t, None) if isinstance(t, DistTensor) else None for t in tensors]


def _take_tangent(tangent: Any, of: Spec | None) -> Any:
    """Unlike a gradient, a tangent is laid out as its value is."""
    if of is None or tangent is None:
        return take_gradient(tangent, None)
    return reshard_to(tangent, of.layout)._local


def _tuple(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def _make_adapter(function: Any) -> Any:
    user = weakref.ref(function)

    def forward(ctx: Any, *locals_and_call: Any) -> tuple:
        call, function = locals_and_call[-1], user()
        assert function is not None
        ctx.oarlock_saved, ctx.oarlock_saved_for_jvp, ctx.oarlock_function = [], [], function
        ctx.oarlock_inputs = [spec_or_none(value) for value in call.args]
        ctx.oarlock_edges = [spec_or_none(value) for value in call.args if isinstance(value, Tensor)]
        if _torch.autograd.has_setup_context(function):
            call.result = function.forward(*call.args)
            function.setup_context(_Context(ctx), call.args, call.result)
        else:
            call.result = function.forward(_Context(ctx), *call.args)
        ctx.oarlock_outputs = [spec_or_none(value) for value in _tuple(call.result)]
        return tuple(map(shard_of, _tuple(call.result)))

    def backward(ctx: Any, *grads: Any) -> tuple:
        function = ctx.oarlock_function
        run = function.vjp if function.backward is torch.autograd.Function.backward else function.backward
        with _on_all_stages():
            given = _tuple(run(_Context(ctx), *_received(grads, ctx.oarlock_outputs)))
        count = len(ctx.oarlock_inputs)
        if len(given) < count or any(grad is not None for grad in given[count:]):
            raise RuntimeError(f"{function.__name__}.backward returned {len(given)} gradients for {count} inputs")
        # Autograd sums a gradient that was broadcast, but would do so by the shard's shape.
        given = tuple(
            grad.sum_to_size(spec.shape) if spec and isinstance(grad, Tensor) and grad.shape != spec.shape else grad
            for grad, spec in zip(given, ctx.oarlock_inputs, strict=False)
        )
        return (*_unwrapped(given, ctx.oarlock_inputs), None)

    def jvp(ctx: Any, *tangents: Any) -> tuple:
        pairs = zip(tangents[:-1], ctx.oarlock_inputs, strict=True)
        wrapped = [tangent if tangent is None or spec is None else wrap(tangent, spec) for tangent, spec in pairs]
        found = _tuple(ctx.oarlock_function.jvp(_Context(ctx, in_jvp=True), *wrapped))
        return tuple(map(_take_tangent, found, ctx.oarlock_outputs))

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    adapter = type(function.__name__, (torch.autograd.Function,), members)
    # Modules' backward hooks find the node by this name and hang themselves on it.
    node = _torch.autograd.node_class(adapter)
    node.register_hook = _translated_hook(node.register_hook)
    node.register_prehook = _translated_prehook(node.register_prehook)
    return adapter


def _wrapped(grads: Sequence[Any], specs: Specs) -> tuple:
    return tuple(map(wrap_gradient, grads, specs))


def _received(grads: Sequence[Any], specs: Specs) -> tuple:
    """No gradient passes through the placeholders of a pipeline's other stages, whose owners are given one."""
    return tuple(
        wrap_gradient(spec.meta() if grad is None and spec and spec.stage and spec.coordinate is None else grad, spec)
        for grad, spec in zip(grads, specs, strict=False)
    )


@contextlib.contextmanager
def _on_all_stages() -> Iterator[None]:
    """Unlike a tensor's hook, this code runs on every stage of a pipeline, so what it reads must go to all."""
    flow = current.flow
    outer, flow.common_pass = flow.common_pass, _torch.autograd.backward_id()
    try:
        yield
    finally:
        flow.common_pass = outer


def _unwrapped(grads: Sequence[Any] | None, specs: Specs) -> Any:
    return None if grads is None else tuple(map(take_gradient, grads, specs))


def _translated_hook(register: Callable[..., Any]) -> Callable[..., Any]:
    def register_hook(node: Any, hook: Callable[..., Any]) -> Any:
        ins, outs = node.oarlock_edges, node.oarlock_outputs
        for own in _torch.modules.backward_hooks_behind(hook):
            current.flow.hooking(own)

        def translated(given: Sequence[Any], got: Sequence[Any]) -> Any:
            given, got = _wrapped(given, ins), _received(got, outs)
            with _on_all_stages():
                grads = hook(given, got)
            if grads is not None and not {*map(id, grads)} <= {*map(id, (*given, *got))}:
                current.flow.hook_returned()
            return _unwrapped(grads, ins)

        return register(node, translated)

    return register_hook


def _translated_prehook(register: Callable[..., Any]) -> Callable[..., Any]:
    def register_prehook(node: Any, hook: Callable[..., Any]) -> Any:
        outs, run = node.oarlock_outputs, _on_all_stages()(hook)
        return register(node, lambda got: _unwrapped(run(_received(got, outs)), outs))

    return register_prehook


class _Arguments:
    """Carries the DistTensors past autograd, which must see only the shards."""

    result: Any

    def __init__(self, args: tuple) -> None:
        self.args = args


_adapters: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def _apply_adapted(function: type, args: tuple) -> Any:
    adapter = _adapters.get(function) or _adapters.setdefault(function, _make_adapter(function))
    call = _Arguments(args)
    for value in args:
        if isinstance(value, DistTensor) and value._spec.layout.has_partial and not views.has_aliases(value):
            views.adopt(value, value)  # autograd holds its shard too, so a write must not give it another
    locals_ = _torch.autograd.native_apply(adapter)(*map(shard_of, args), call)
    if torch.is_grad_enabled() and DistTensor in map(type, _tuple(call.result)):
        current.flow.applying(function)
    results = []
    for inner, local in zip(_tuple(call.result), locals_, strict=True):
        if not isinstance(inner, DistTensor):
            results.append(local)
        elif local is inner._local and any(inner is value for value in args):
            results.append(inner)  # marked dirty
        else:
            results.append(wrap(local, inner._spec))
            results[-1]._made = _made_by(function, inner, args)
            if views.has_aliases(inner) or local is not inner._local:
                views.adopt(results[-1], inner)
            if inner._link is not None:
                views.link(results[-1], inner, _retaker(function, local.requires_grad), not local.requires_grad)
    return tuple(results) if isinstance(call.result, tuple) else results[0]


def _made_by(function: type, result: DistTensor, args: tuple) -> int:
    """Backward may use any argument, whether or not forward did."""
    parents = [half for t in (result, *args) if type(t) is DistTensor for half in (t._made, t._writes.last)]
    return trail.note(function.__name__, 0, parents)


def _retaker(function: type, tracked: bool) -> Callable[[Tensor], Tensor]:
    """Refreshes a Function's result that is a view of a linked view. Its backward cannot be attached again."""

    def take(base: Tensor) -> Tensor:
        if tracked and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{function.__name__} returned a view, whose base has been changed in place. Have it return a clone()."
            )
        return base.view_as(base)

    return take


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: DistTensor) -> Tensor:
        ctx.spec = wrapper._spec
        return wrapper._local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return wrap_gradient(grad, ctx.spec)


def _bridge(value: Any) -> Any:
    """A Function that was given plain tensors returned a DistTensor, so autograd hung its node on the wrapper."""
    if type(value) is not DistTensor:
        return value
    with _torch.dispatch.no_dispatch():
        node = vars(_torch.tensors.TensorBase)["grad_fn"].__get__(value)
    if node is None:
        return value
    node.register_hook(lambda given, _: tuple(take_gradient(grad, None) for grad in given))
    return wrap(_torch.autograd.native_apply(_Unwrap)(value), value._spec)


_torch.patches.intercept_apply(_apply)
