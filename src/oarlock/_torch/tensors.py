"""Tensors: subclasses, storage, versions and views."""

from collections.abc import Callable
from typing import Any

import torch
import torch._prims_common
from torch import Tensor

from oarlock._torch.dispatch import has_function_modes, is_traced, unobserved

_C: Any = torch._C

TensorBase = _C.TensorBase
make_subclass: Callable[..., Any] = Tensor._make_subclass
is_zero_tensor: Callable[[Tensor], bool] = _C.TensorBase._is_zerotensor
"""Whether it is one of autograd's all-zero gradients, which have no memory."""
increment_versions: Callable[[Any], None] = _C._increment_version
shares_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
swap_contents: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl
flatten: Callable[[list[Tensor]], Tensor] = _C._nn.flatten_dense_tensors
unflatten: Callable[[Tensor, list[Tensor]], list[Tensor]] = _C._nn.unflatten_dense_tensors
lazy_flags: Callable[[Tensor], dict[str, bool]] = _C._get_tensor_metadata
"""Whichever of `is_conj()` and `is_neg()` hold. Those two give up the interpreter's lock, and this does not."""
DATA = vars(_C.TensorBase)["data"]
PRIVATE_METADATA = """_base _cdata _python_dispatch _has_symbolic_sizes_strides _use_count _is_zerotensor
_has_compatible_shallow_copy_type"""
"""Members of a tensor that a wrapper subclass answers for itself."""
PRIVATE_AUTOGRAD_STATE = "_version _is_view _backward_hooks _post_accumulate_grad_hooks"


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_python_method(func: Any) -> bool:
    """Whether it is one of the tensor methods that torch writes in Python."""
    return getattr(func, "__module__", None) == "torch._tensor"


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_no_grad_view(tensor: Tensor) -> bool:
    """Such a view can join no graph once its memory has been written to."""
    meta = torch._C._autograd
    return tensor._is_view() and meta._get_creation_meta(tensor) == meta.CreationMeta.NO_GRAD_MODE


def is_slice(tensor: Tensor) -> bool:
    """Whether it is a view of only a part of its base."""
    return tensor._base is not None and tensor.numel() < tensor._base.numel()


def suggests_channels_last(tensor: Tensor) -> bool:
    """How kernels choose their result's memory format."""
    return torch._prims_common.suggest_memory_format(tensor) is not torch.contiguous_format


def untracked_view(tensor: Tensor) -> Tensor:
    """The same memory and graph, with a version counter of its own. Autograd does not take it for a view."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def hollow_maker(dtype: torch.dtype, device: torch.device) -> Callable[[tuple[int, ...]], Tensor]:
    """Makes tensors of any shape with metadata and no data, for shells to be made from.

    Two calls pass both dispatch layers. `to_dlpack` fails because the data pointer throws, and `plain.data = shell`
    because the dispatch keys are those of another backend.
    """
    with torch.inference_mode(False), unobserved():
        scalar, meta = torch.empty((), dtype=dtype, device=device), torch.device("meta")
        _C._set_throw_on_mutable_data_ptr(scalar)

    def hollow(shape: tuple[int, ...]) -> Tensor:
        if not (is_traced() or has_function_modes() or torch.is_inference_mode_enabled()):
            return make_subclass(Tensor, scalar.expand(shape).data, device_for_backend_keys=meta)
        with torch.inference_mode(False), unobserved():
            return make_subclass(Tensor, scalar.expand(shape).data, device_for_backend_keys=meta)

    return hollow


def mark_parameter(tensor: Any) -> None:
    """How `nn.Parameter` makes an instance of a tensor subclass count as one."""
    tensor._is_param = True


def unmark_parameter(tensor: Tensor) -> None:
    vars(tensor).pop("_is_param", None)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class handles operators itself, so that its own storage need not hold its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def storage_id(tensor: Tensor) -> int:
    """Unlike a data pointer, it tells fake tensors' storages apart."""
    return tensor.untyped_storage()._cdata


def has_storage(tensor: Tensor) -> bool:
    return _C._has_storage(tensor) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def has_other_users(tensor: Tensor) -> bool:
    """Whether another tensor holds its storage. The storage's Python object counts as a user too."""
    return _C._storage_Use_Count(storage_id(tensor)) > 2


def memory_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


def generator_id(generator: Any) -> int:
    return generator._cdata


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
