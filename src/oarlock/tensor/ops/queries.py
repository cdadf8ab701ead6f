"""Calls that ask about a DistTensor, or read its value out into Python, rather than compute a new one."""

from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors
from oarlock.comm.pairing import sketches
from oarlock.errors import UnsupportedError
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dispatch.fallback import outside_error, run_whole
from oarlock.tensor.dispatch.op import WITHOUT_FINGERPRINT, Op, handles
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.ops.arrays import tie


@handles(
    """numel nelement size dim ndimension ndim shape dtype device layout element_size itemsize nbytes
    is_signed result_type is_same_size get_device is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_ipu
    is_maia is_vulkan is_mkldnn is_sparse is_sparse_csr is_quantized is_nested name is_distributed""",
    _torch.tensors.PRIVATE_METADATA,
)
def _of_wrapper(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    with _torch.dispatch.no_dispatch():
        return op.func(*args, **kwargs)


@handles("is_complex is_floating_point")
def _of_dtype(op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
    return getattr((args[0] if args else kwargs["input"])._spec.dtype, op.name)


@handles("stride is_contiguous storage_offset", Tensor.dim_order)
def _of_strides(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    with _torch.dispatch.unobserved():
        return op.func(args[0]._spec.meta(), *args[1:], **kwargs)


@handles(
    """is_leaf retains_grad retain_grad output_nr is_conj is_neg is_inference is_pinned
    record_stream""",
    _torch.tensors.PRIVATE_AUTOGRAD_STATE,
    Tensor.is_shared,
)
def _of_shard(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(lambda t: t._local if isinstance(t, DistTensor) else t, (args, kwargs))
    return op.func(*args, **kwargs)


def _value(name: str, tensor: DistTensor) -> Tensor:
    if tensor._spec.coordinate is None:
        raise outside_error(name, tensor.process_mesh)
    value = tensor._local if tensor._spec.layout.is_whole else tensor.full_tensor()
    sketches.verify()
    return value


@handles("item tolist is_nonzero __bool__ __nonzero__ __int__ __long__ __float__ __complex__ __index__")
def _read(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if observer := hooks.observer():
        return observer.watch(op, args, kwargs, lambda: op.func(_value(op.name, args[0]), *args[1:], **kwargs), True)
    return op.func(_value(op.name, args[0]), *args[1:], **kwargs)


@handles("numpy")
def _numpy(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    return tie(_read(op, args, kwargs), args[0])


@handles("equal allclose")
def _compare(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    return run_whole(op, args, kwargs)


@handles("data_ptr const_data_ptr untyped_storage is_set_to", Tensor.storage, Tensor.__dlpack__, Tensor.share_memory_)
def _raw_memory(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    def memory(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DistTensor):
            return tensor
        if not tensor._spec.layout.is_whole or tensor._link is not None:
            raise UnsupportedError(
                f"{op.name}: no rank's memory holds all of a DistTensor placed as {tensor.placements}. "
                "Use full_tensor() for the whole value, or to_local() for this rank's part. To save a model, call "
                "ol.save_pretrained(model, folder) on every rank."
            )
        return _value(op.name, tensor)

    local_args, kwargs = map_tensors(memory, (args, kwargs))
    result = op.func(*local_args, **kwargs)
    return args[0] if result is local_args[0] else result


@handles("set")
def _set(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Only as `torch.nn.utils.parametrize` calls it, where it does what assigning to `.data` does."""
    target, source = args if len(args) == 2 and not kwargs else (None, None)
    is_leaf = isinstance(target, DistTensor) and target.is_leaf and not torch.is_grad_enabled()
    if is_leaf and target is not None and isinstance(source, Tensor) and source.dtype is target.dtype:
        if source is not target:
            target.data = source.detach()
        return target
    raise UnsupportedError("set_: a DistTensor cannot share storage with another tensor. Use copy_, or full_tensor().")


WITHOUT_FINGERPRINT.update((_of_wrapper, _of_dtype, _of_strides, _of_shard, _read, _numpy, _raw_memory))
READS = (_read, _numpy)
