"""Tensors whose values come later: one that records the operators applied to it, and one that fetches at first use."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock._torch import tree
from oarlock._torch.dispatch import no_dispatch, unobserved


class Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, value_of: Any, device: torch.device) -> Any:
        """On `device`, with `value_of(tensor)` in each tensor's place."""
        args, kwargs = tree.map_tensors(value_of, (self.args, self.kwargs))
        return self.operator(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))

    @property
    def is_copy(self) -> bool:
        return self.operator in (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class Deferred(Tensor):
    """It counts as contiguous, and as on the CPU. A leaf has a `source`, and any other tensor a `call`."""

    source: Any = None
    call: Call | None = None
    position = 0
    """Among the call's results."""
    result: Tensor
    """What the call gives for contiguous meta operands, which for a view says where it lies in them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(source: Any, shape: Any, dtype: torch.dtype) -> "Deferred":
        tensor: Any = Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.source = source
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator._schema.is_mutable:
            raise NotImplementedError(f"{operator} writes in place, which cannot be deferred")
        call, meta = Call(operator, args, kwargs or {}), torch.device("meta")
        results = call.run(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=meta), meta)
        made = []
        for position, result in enumerate(tree.tensors_in(results)):
            made.append(tensor := Deferred.of(None, result.shape, result.dtype))
            tensor.call, tensor.position, tensor.result = call, position, result
        return tree.replace_tensors(results, made)


_KNOWN = {"dtype", "device", "layout", "ndim", "dim", "itemsize", "element_size", "is_floating_point", "is_complex"}
_KNOWN |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "requires_grad", "grad_fn"}
_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "__len__"}
_SAME = {"detach", "cpu", "contiguous"}


class OnDemand(Tensor):
    """Stands for a plain, contiguous tensor on the CPU. Whatever needs its elements runs on `value()` instead."""

    is_sized = True
    """Whether its own shape is that of `value()`."""

    @classmethod
    def hollow(cls, shape: Any, dtype: torch.dtype) -> Any:
        with torch.inference_mode(False), unobserved():
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def value(self) -> Tensor:
        """The same tensor at each call."""
        raise NotImplementedError

    def has_value(self) -> bool:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, own = getattr(func, "__name__", ""), args[0] if args and isinstance(args[0], OnDemand) else None
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if own is not None and not own.has_value():
            if name in _KNOWN or (name in _SIZES and own.is_sized):
                with no_dispatch():
                    return func(*args, **(kwargs or {}))
            if name in _SAME:
                return own
        result = cls.__torch_dispatch__(func, types, args, kwargs)
        return own if own is not None and name.endswith("_") and result is own.value() else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree.map_tensors(lambda x: x.value() if isinstance(x, OnDemand) else x, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)
