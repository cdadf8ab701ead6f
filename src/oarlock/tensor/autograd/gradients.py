"""Autograd's API. The graph lives on the shards, so gradients are wrapped going out and resharded coming in."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from oarlock import _torch, comm
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.autograd.graph_nodes import ShardNode
from oarlock.tensor.dispatch.fingerprints import fingerprint_of, note_gradient, number_results
from oarlock.tensor.dispatch.op import WITHOUT_FINGERPRINT, Op, handles
from oarlock.tensor.dist_tensor import DistTensor, mesh_may_override, wrap
from oarlock.tensor.local import shard_of, spec_or_none
from oarlock.tensor.operands import common_mesh, placeholder
from oarlock.tensor.ops.agreement import backward_from
from oarlock.tensor.ops.assignment import refuse_copy_of_slice, tie_to_copy
from oarlock.tensor.replica_check import backward_passes
from oarlock.tensor.resharding import grad_buckets, sparse_grads
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for

_unfinished, _backward_id, _is_traced = grad_buckets.unfinished, _torch.autograd.backward_id, _torch.dispatch.is_traced


def wrap_gradient(local: Tensor | None, of: Spec | None, as_it_lies: bool = False) -> Any:
    """The gradient that autograd holds for a value, as the user sees it. `of` is None for a plain value."""
    if local is None or of is None:
        return local
    spec = of.gradient
    if local.is_sparse:
        if of.layout.is_whole:
            return local
        local = local.to_dense()
    if local.dtype is not spec.dtype:
        spec = spec_for(spec.layout, local.dtype, spec.device, spec.strides)
    local = resharder(of.layout.dual(), spec.layout)(local) if of.layout.has_partial else local
    # Autograd's own may be broadcast or transposed, and `contiguous()` would then not copy it.
    return wrap(local if as_it_lies else spec.conformed(local), spec)


def take_gradient(grad: Any, of: Spec | None) -> Any:
    """A user's gradient for a value, plain or in any layout, as autograd must hold it."""
    if not isinstance(grad, Tensor):
        return grad
    if of is None:
        return grad.full_tensor() if isinstance(grad, DistTensor) else grad
    if grad.shape != of.shape:
        raise LayoutError(f"a gradient of shape {list(grad.shape)} was given for a value of shape {list(of.shape)}.")
    if grad.is_sparse and not of.layout.is_whole:
        grad = grad.to_dense()
    mesh = of.layout.mesh
    if of.stage is None:  # other stages run no hooks
        note_gradient(grad, of.peers)
    if isinstance(grad, DistTensor):
        if (stage := of.stage or grad._spec.stage) and grad._spec.stage is not of.stage:
            grad = stage.move(grad, mesh)
        common_mesh("a value and its gradient", [wrap(grad._local, of), grad])
        at = grad._spec.layout
        return resharder(Layout(mesh, at.shape, at.placements, at.order), of.layout.dual())(grad._local)
    return (
        placeholder(grad)
        if of.coordinate is None
        else resharder(Layout.replicated(mesh, of.shape), of.layout.dual())(grad)
    )


def _sequence(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) and not isinstance(value, GradientEdge) else [value]


def _shards(values: list[Any]) -> list[Any]:
    if any(isinstance(value, GradientEdge) and isinstance(value.node, ShardNode) for value in values):
        raise UnsupportedError(
            "autograd: the GradientEdge of a DistTensor has only this rank's part of the gradient. Pass the tensor."
        )
    return [shard_of(value) for value in values]


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    outputs = _sequence(outputs)
    grads = [None] * len(outputs) if grads is None else _sequence(grads)
    if len(grads) != len(outputs):
        raise LayoutError(f"got {len(grads)} gradients for {len(outputs)} outputs. Give one for each.")
    for i, output in enumerate(outputs):
        # A shard's shape says nothing about whether the value is a scalar.
        if grads[i] is None and isinstance(output, DistTensor) and output.requires_grad:
            if output.shape.numel() != 1 or output.dtype.is_complex:
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            grads[i] = torch.ones(output.shape, dtype=output.dtype, device=output.device)
    return _shards(outputs), [take_gradient(g, spec_or_none(t)) for g, t in zip(grads, outputs)]  # noqa: B905


@handles(torch.autograd.backward)
def _backward(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    rest = dict(kwargs)
    outputs, grads = _roots(args[0], rest.pop("grad_tensors", None))
    if rest.get("inputs") is not None:
        rest["inputs"] = _shards(_sequence(rest["inputs"]))
    with (
        backward_from(_sequence(args[0]), kwargs.get("grad_tensors"), accumulates=True),
        views.explain_expired_copies(),
    ):
        torch.autograd.backward(outputs, grads, **rest)


@handles(torch.autograd.grad)
def _grad(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    rest, inputs = dict(kwargs), _sequence(args[1])
    if rest.get("is_grads_batched"):
        raise UnsupportedError("autograd.grad: is_grads_batched does not work on DistTensors. Loop over the batch.")
    outputs, grads = _roots(args[0], rest.pop("grad_outputs", None))
    with backward_from(_sequence(args[0]), kwargs.get("grad_outputs"), accumulates=False) as fingerprint:
        with views.explain_expired_copies():
            found = _local_gradients(outputs, inputs, grads, rest)
        wrapped = tuple(wrap_gradient(grad, spec_or_none(t)) for grad, t in zip(found, inputs, strict=True))
    number_results("grad", wrapped, fingerprint)
    return dict(zip(args[1], wrapped, strict=True)) if isinstance(args[1], dict) else wrapped


def _local_gradients(outputs: list[Any], inputs: list[Any], grads: list[Any], options: dict[str, Any]) -> Any:
    """Backward passes no gradient through the placeholders of a pipeline's other stages, so their owners are asked."""
    specs = [spec if spec and spec.stage else None for spec in map(spec_or_none, inputs)]
    if not any(specs):
        return torch.autograd.grad(outputs, _shards(inputs), grads, **options)
    found = torch.autograd.grad(outputs, _shards(inputs), grads, **{**options, "allow_unused": True})
    unused = [i for i, grad in enumerate(found) if grad is None and not _is_elsewhere(specs[i])]
    if _torch.autograd.backward_id() < 0:
        everyone = comm.group_of(next(filter(None, specs)).peers).gather_json(unused, "autograd.grad")
        unused = [i for theirs in everyone for i in theirs]
    if unused and not options.get("allow_unused"):
        raise RuntimeError(f"input {unused[0]} of autograd.grad was not used in the graph. Set allow_unused=True.")
    return [
        spec.meta() if spec and _is_elsewhere(spec) and i not in unused else grad
        for i, (spec, grad) in enumerate(zip(specs, found, strict=True))
    ]


def _is_elsewhere(spec: Spec | None) -> bool:
    return spec is not None and spec.stage is not None and spec.coordinate is None


WITHOUT_FINGERPRINT.update((_backward, _grad))


def _settle(self: DistTensor) -> None:
    if grad_buckets.unfinished or _torch.autograd.backward_id() >= 0:
        grad_buckets.flush(self._local)


def _made_by_backward(self: DistTensor) -> int:
    """Its gradient's fingerprint. Ranks compare each backward pass, so it need only say which of them were kept."""
    return hash((self._made, self._writes.grad_cleared))


@mesh_may_override
def _get_grad(self: DistTensor) -> Tensor | None:
    _settle(self)
    if (store := self._grad_store) is not None:
        store(self._local)  # a static program sets `.grad` without running hooks
        if store.grad is not None:
            store.grad._is_gradient = True
            store.grad._made = store.grad._made or _made_by_backward(self)
        return store.grad
    local, wrapper = self._local.grad, self._grad_wrapper
    if (sparse := self._sparse_grad) is not None:
        if local is None:
            return sparse
        self._sparse_grad = None
        local.add_(take_gradient(sparse, self._spec))
    if wrapper is not None and wrapper._local is local:
        return wrapper
    if local is not None and local.is_sparse:
        if self._spec.layout.is_whole:
            return local
        # A dense copy would not carry writes, such as clipping, back.
        local = self._local.grad = local.to_dense()
    wrapper = self._grad_wrapper = wrap_gradient(local, self._spec, as_it_lies=True)
    if wrapper is not None:
        wrapper._exposed = wrapper._is_gradient = True
        wrapper._made = _made_by_backward(self)
    return wrapper


@mesh_may_override
def _set_grad(self: DistTensor, grad: Any) -> None:
    _settle(self)
    store = self._grad_store
    held = self._local.grad if store is None else store.grad
    if grad is None and (held is not None or self._sparse_grad is not None) and not _torch.dispatch.is_recorded():
        self._own_writes().grad_cleared = backward_passes[self._spec.peers]
    self._sparse_grad = None
    if store is not None:
        self._local.grad = store.grad = None
    elif isinstance(grad, Tensor) and grad.is_sparse and grad.shape == self.shape:
        if self._spec.layout.is_whole:
            self._local.grad, self._grad_wrapper = grad, None
            return
        if sparse_grads.can_keep(self):
            self._sparse_grad, grad = grad, None
    if grad is None:
        self._local.grad = self._grad_wrapper = None
        return
    local = take_gradient(grad, self._spec if store is None else store.spec)
    as_it_is = isinstance(grad, DistTensor) and local is grad._local and grad._link is None
    if not as_it_is and (local is not grad or store is not None):
        refuse_copy_of_slice("grad", self, grad)
    if store is not None:
        store.grad = grad if as_it_is else wrap(store.spec.compact_copy(local), store.spec)
    elif as_it_is:
        self._local.grad, self._grad_wrapper = local, grad
        grad._exposed = grad._is_gradient = True
    elif local is grad:
        self._local.grad, self._grad_wrapper = local, None
    else:
        # A resharded gradient may be a slice of the user's, with strides that fused optimizers would misread.
        self._local.grad = torch.empty_like(self._local, dtype=local.dtype).copy_(local)
        self._grad_wrapper = None
        tie_to_copy(grad, self.grad)  # type: ignore[arg-type]
    if not as_it_is and self._spec.peers and not _torch.dispatch.is_recorded():
        views.record_write(self.grad, fingerprint_of("setting .grad", [grad]))  # type: ignore[arg-type]


def _is_usual(self: DistTensor) -> bool:
    """Whether its gradient is the shard's own `.grad`, with no term of it on its way."""
    if self._grad_store is not None or self._sparse_grad is not None or self._spec.has_own_grad:
        return False
    return not _unfinished and _backward_id() < 0


@functools.wraps(_get_grad.__wrapped__)  # type: ignore[attr-defined]
def _get_usual_grad(self: DistTensor) -> Tensor | None:
    """An optimizer asks five times a step for each parameter's."""
    if not _is_usual(self):
        return _get_grad(self)
    local, wrapper = self._local.grad, self._grad_wrapper
    if wrapper is not None and wrapper._local is local:
        return wrapper
    if local is None or local.is_sparse or local.dtype is not (spec := self._spec).dtype or not spec.is_reduced:
        return _get_grad(self)
    wrapper = self._grad_wrapper = wrap(local, spec.gradient)
    wrapper._exposed = wrapper._is_gradient = True
    wrapper._made = _made_by_backward(self)
    return wrapper


@functools.wraps(_set_grad.__wrapped__)  # type: ignore[attr-defined]
def _set_usual_grad(self: DistTensor, grad: Any) -> None:
    if grad is not None or not _is_usual(self) or _is_traced():
        _set_grad(self, grad)
        return
    if (local := self._local).grad is not None:
        self._own_writes().grad_cleared = backward_passes[self._spec.peers]
    local.grad = self._grad_wrapper = None


def _set_requires_grad(self: DistTensor, requires_grad: bool = True) -> Any:
    self._local.requires_grad_(requires_grad)
    return self


def _set_grad_dtype(self: DistTensor, dtype: torch.dtype | None) -> None:
    self._local.grad_dtype = dtype


def _detach_(self: DistTensor) -> DistTensor:
    self._local.detach_()
    self._reshards = self._leaf_reshards = None
    return self


@mesh_may_override
def _register_hook(self: DistTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    # A leaf keeps its hooks when it is placed anew.
    wrapper, first = weakref.ref(self) if self._local.is_leaf else lambda: None, self._spec

    def call(grad: Tensor) -> Any:
        spec = first if (tensor := wrapper()) is None else tensor._spec
        if _is_elsewhere(spec):
            return None
        given = wrap_gradient(grad, spec)
        stamp = None if given is None else views.stamp_of(given)
        result = hook(given)
        # It may have been given a copy, and have written to that.
        return take_gradient(given if result is None and stamp and stamp != views.stamp_of(given) else result, spec)

    return self._local.register_hook(call)


def _register_post_accumulate_grad_hook(self: DistTensor, hook: Callable[[Tensor], None]) -> Any:
    # The shard holds its hooks, so a strong reference back to the wrapper would never be freed.
    wrapper, spec = weakref.ref(self), self._spec

    def call(local: Tensor) -> None:
        if not _is_elsewhere(spec if (tensor := wrapper()) is None else tensor._spec):
            hook(wrap(local, spec) if tensor is None else tensor)

    return self._local.register_post_accumulate_grad_hook(call)


for _name, _member in {
    "grad": property(_get_usual_grad, _set_usual_grad, lambda self: _set_grad(self, None)),
    "_grad": property(_get_grad, _set_grad),
    "grad_dtype": property(lambda self: self._local.grad_dtype, _set_grad_dtype),
    "requires_grad": property(lambda self: self._local.requires_grad, _set_requires_grad),
    "requires_grad_": _set_requires_grad,
    "detach_": _detach_,
    "register_hook": _register_hook,
    "register_post_accumulate_grad_hook": _register_post_accumulate_grad_hook,
}.items():
    setattr(DistTensor, _name, _member)
