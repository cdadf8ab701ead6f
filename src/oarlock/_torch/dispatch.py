"""The dispatcher: operators and their schemas, dispatch modes, and the switches that turn its layers off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._python_dispatch
from torch import Tensor

from oarlock._torch import versions

_C: Any = torch._C

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
redispatch = versions.redispatch
no_dispatch = _C.DisableTorchFunctionSubclass
no_function_modes = _C.DisableTorchFunction
is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
in_jit_trace: Callable[[], bool] = _C._is_tracing
has_function_modes: Callable[[], bool] = _C._is_torch_function_mode_enabled
parse_to: Callable[..., tuple] = _C._nn._parse_to
safe_softmax = torch._safe_softmax
"""Gives zeros, not NaN, for a row that is masked throughout."""
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
"""The fused kernel, which also returns the log of each row's sum. Its operands have four dimensions and one width."""
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
foreach_norm = torch._foreach_norm
dispatch_modes: Callable[[], list[Any]] = torch.utils._python_dispatch._get_current_dispatch_mode_stack
is_traced: Callable[[], int] = _C._len_torch_dispatch_stack
FUNCTION_PREFIX = "_VariableFunctionsClass."
"""How the `__qualname__` of a function such as `torch.add` starts."""
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
below_autograd = _C._AutoDispatchBelowAutograd
no_autocast = _C._DisableAutocast
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled


def is_withheld(tensor: Tensor) -> bool:
    """Whether a trace is under way, and has yet to give this tensor its value."""
    return any(hasattr(mode, "withholds") and mode.withholds(tensor) for mode in dispatch_modes())


def is_exporting() -> bool:
    """Whether `torch.export` traces this thread. Torch's answer is for all, and on 2.11 true under `compile` too."""
    return torch.compiler._is_exporting_flag and (torch.compiler.is_dynamo_compiling() or bool(is_traced()))


def is_make_fx(mode: Any) -> bool:
    return getattr(mode, "_mode_key", None) == _C._TorchDispatchModeKey.PROXY


def is_stock_mode(mode: Any) -> bool:
    """Whether torch or oarlock made this mode, or the one that it derives from."""
    kinds = [kind for kind in type(mode).__mro__ if kind not in (DispatchMode, torch.overrides.TorchFunctionMode)]
    return any(kind.__module__.partition(".")[0] in ("torch", "oarlock") for kind in kinds)


def has_users_function_mode() -> bool:
    return has_function_modes() and not all(map(is_stock_mode, torch.overrides._get_current_function_mode_stack()))


@contextlib.contextmanager
def outside_selective_checkpoint() -> Iterator[None]:
    """Selective checkpointing keeps operations' results by their count, and skips them in its second pass."""
    top = torch.utils._python_dispatch._get_current_dispatch_mode()
    if not any(kind.__module__ == "torch.utils.checkpoint" for kind in type(top).__mro__):
        yield
        return
    with torch.utils._python_dispatch._pop_mode_temporarily(), outside_selective_checkpoint():
        yield


def schemas(func: Any) -> list[Any]:
    if isinstance(func, OpOverloadPacket):
        return [getattr(func, overload)._schema for overload in func.overloads()]
    return [func._schema] if isinstance(func, OpOverload) else []


def qualified_name(op: Any) -> str:
    """Such as "aten::add", for an operator or any overload of it."""
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name


def operator_of(func: Any) -> Any:
    """What reaches `__torch_function__` when `func` is called, which differs for a `torch.library.custom_op`."""
    return getattr(func, "_opoverload", func)


def recorder() -> Any:
    """The mode by which `to_static` is tracing, or None."""
    return next((mode for mode in dispatch_modes() if hasattr(mode, "withholds")), None)


def is_recorded() -> bool:
    """Whether `to_static` is tracing."""
    return bool(is_traced()) and recorder() is not None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide bookkeeping from whatever is tracing or counting the user's operations."""
    with no_function_modes(), torch.utils._python_dispatch._disable_current_modes():
        yield


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Undo, inside `__torch_dispatch__`, what the dispatcher switched off on its way down."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, torch.is_inference_mode_enabled()),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        _C._EnableTorchFunction(),
    ):
        yield


def schema(op: Any) -> Any:
    return op._schema


def kernel(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op


def is_dispatched(op: Any) -> bool:
    """False for TorchScript's helpers, which share ATen's namespace and include file access."""
    return _C._dispatch_has_kernel(op.name())


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether its only kernel is one that calls other operators."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU")
    found = [is_dispatched(op) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys]
    return found == [True, False, False]


def decompose(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the very composite kernel that eager calls run."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
