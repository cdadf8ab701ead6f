"""How other packages look inside a DistTensor, whose fields are private to this one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor.dist_tensor import _STATE, DistTensor, counter_of, wrap
from oarlock.tensor.interop import is_dtensor
from oarlock.tensor.resharding import replica_grads
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec


def spec_of(tensor: Any) -> Spec:
    return tensor._spec


def spec_or_none(value: Any) -> Spec | None:
    return value._spec if isinstance(value, DistTensor) else None


def layout_of(tensor: Any) -> Layout:
    return tensor._spec.layout


def peers_of(value: Any) -> tuple[int, ...]:
    """The ranks that compare its fingerprints. A plain value has none."""
    return value._spec.peers if isinstance(value, DistTensor) else ()


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """Those that it has in one process."""
    return tensor._spec.strides if isinstance(tensor, DistTensor) else tensor.stride()


def shard_of(value: Any) -> Any:
    """The plain tensor that holds this rank's data and the autograd graph. Any other value is its own."""
    return value._local if isinstance(value, DistTensor) else value


def shard_reader(tensor: DistTensor) -> Callable[[], Tensor]:
    """`shard_of` with no Python frame, for a guard that checks every parameter at every call."""
    return functools.partial(getattr, tensor, "_local")


def attribute_names(tensor: Tensor) -> set[str]:
    """Those that the program has given it."""
    return vars(tensor).keys() - _STATE


def is_linked(tensor: Any) -> bool:
    """Whether it is a view that needed a reshard, and so holds a copy of its base's data: see `views.Link`."""
    return tensor._link is not None


def write_counter(tensor: Any) -> Any:
    """The `views.WriteCounter` that it shares with its views, or None if it has none."""
    return tensor._write_counter


def counter_of_whole(tensor: Any) -> Any:
    """The write counter of a parameter or a view, if it spans all the memory that is counted and no write is missed."""
    if tensor._partial_view or tensor._exposed or tensor._link is not None:
        return None
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return counter_of(tensor) if is_parameter else tensor._write_counter


def wrap_exposed(shard: Tensor, spec: Spec, counter: Any = None) -> DistTensor:
    """`wrap`, for a shard that may be written to unseen, as a gradient may. `counter` counts the writes seen."""
    tensor = wrap(shard, spec)
    tensor._write_counter, tensor._exposed = counter, True
    return tensor


def wrap_private(shard: Tensor, spec: Spec) -> DistTensor:
    """`wrap`, for a new shard that nothing else can reach. A tensor that is rebound to it is exposed no longer."""
    tensor = wrap(shard, spec)
    tensor._exposed = False
    return tensor


def wrap_borrowed(shard: Tensor, spec: Spec) -> DistTensor:
    """`wrap_exposed`, for a caller's tensor, which may be only a part of its storage."""
    tensor = wrap_exposed(shard, spec)
    tensor._partial_view = True
    return tensor


def swap_reshard_cache(tensor: Any, cache: dict | None = None) -> dict | None:
    """Returns the cache that it had. A trace sets that aside, so as neither to use real entries nor leave fake ones."""
    cache, tensor._reshards = tensor._reshards, cache
    return cache


def forget_grad_wrapper(tensor: Any) -> None:
    """Drop the DistTensor that `.grad` last returned, which keeps its shard alive."""
    tensor._grad_wrapper = None


def grad_store(tensor: Any) -> Any:
    """The `grad_buckets.GradStore` that keeps its gradient, or None if the shard's own `.grad` does."""
    return tensor._grad_store


def set_grad_store(tensor: Any, store: Any) -> None:
    tensor._grad_store = store


def reduced(tensor: Any) -> Any:
    """The same value with every partial value reduced, differentiable. A tensor that has none is returned as it is."""
    if not isinstance(tensor, DistTensor) or not (layout := tensor._spec.layout).has_partial:
        return tensor
    spec = tensor._spec.gradient
    return wrap(spec.conformed(resharder(layout, spec.layout)(tensor._local)), spec)


def become(tensor: Any, value: Any) -> None:
    """Give a leaf `value`'s contents in place, so that ties, and an optimizer made earlier, see them.

    This shards a parameter, or gives memory to a meta tensor of any kind. `value` must not be used afterwards.
    """
    if isinstance(tensor, DistTensor) and tensor.device.type == "meta" != value.device.type:
        tensor.data = value  # which keeps its layout and where its gradient is stored
        return
    was_sharded, is_sharded = isinstance(tensor, DistTensor), isinstance(value, DistTensor)
    is_parameter, grad = isinstance(tensor, torch.nn.Parameter), tensor.grad if is_sharded else None
    value = (value if is_sharded else value.detach()).requires_grad_(tensor.requires_grad)
    if was_sharded and tensor._grad_store is not None:
        tensor._grad_store.detach(tensor)
    hooks = [None, None] if is_dtensor(tensor) else retire_leaf(shard_of(tensor), shard_of(value))
    if is_sharded:
        if is_parameter:
            _torch.tensors.mark_parameter(value)
        value.grad = grad
        replica_grads.register(value)
    _torch.tensors.swap_contents(tensor, value)
    if is_sharded:
        attributes = tensor._attributes() if was_sharded else vars(tensor)
        tensor.__class__, tensor.__dict__ = DistTensor, {**attributes, **vars(value)}
        if not was_sharded and any(hooks):
            _show_hooks_whole_gradients(tensor, hooks)
    elif is_dtensor(tensor):
        _torch.dtensor.take_dtensor_fields(tensor, value)
    if not is_dtensor(tensor):
        _torch.autograd.give_hooks(shard_of(tensor), hooks)


def retire_leaf(old: Tensor, new: Tensor) -> list[Any]:
    """Pass a leaf's `grad_dtype` on to the one that replaces it, and return its tables of hooks."""
    if old.grad_dtype is not old.dtype:
        new.grad_dtype = old.grad_dtype
    hooks = _torch.autograd.take_hooks(old)
    if old.requires_grad and old.is_meta == new.is_meta:
        old.register_hook(_refuse_old_graph)
    return hooks


def _refuse_old_graph(grad: Tensor) -> None:
    raise UnsupportedError(
        "this graph, or a view of a parameter in it, was made before the parameter was sharded, and cannot reach it. "
        "Run forward again, and take views after shard_layer and shard_optimizer."
    )


def _show_hooks_whole_gradients(tensor: DistTensor, tables: list[Any]) -> None:
    """Put in each hook's place what registering it on `tensor` would give the shard."""
    tracked = tensor.requires_grad
    tensor.requires_grad_()  # torch takes no hook for a frozen tensor, though it keeps one
    for table, register in zip(tables, (tensor.register_hook, tensor.register_post_accumulate_grad_hook), strict=True):
        for key, hook in list((table or {}).items()):
            handle = register(hook)
            table[key] = handle.hooks_dict_ref().pop(handle.id)
    tensor.requires_grad_(tracked)
