"""The compiler: Dynamo, Inductor and fake tensors."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor

from oarlock._util.callsite import is_users

_C: Any = torch._C

FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_FUNCTION = fake_tensor.UnsupportedOperatorException
holds_fake = fake_tensor.is_fake
"""Unlike `is_fake`, it looks through the wrappers that export puts around a fake tensor."""
assert_async = torch._assert_async
"""An assertion on a tensor that a traced graph keeps, and checks when it runs."""


def hide_from_compiler(function: Any) -> None:
    """When compiled code falls back on calling `function`, let it and all that it calls run as they are, at no cost."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def fake_mode() -> Any:
    """Tensors made inside it have no data. They work outside it too, and mix with real ones."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A quick test that as many tensors have these ones' types, shapes, strides, devices and `requires_grad`."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def inductor(function: Callable[..., Any], inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., Any]:
    """Compile a function of tensors for these very shapes, without running it."""
    from torch._inductor import compile as compile_module
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode()
    examples = [mode.from_tensor(tensor.detach()) for tensor in inputs]
    with mode:
        module = make_fx(function)(*examples)
    return compile_module(module, [tensor.detach() for tensor in inputs], options)


def without_data(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain tensor that takes no memory, and must never be read. Dynamo does read a scalar, so that is a zero."""
    if not shape or 0 in shape or device.type == "meta":
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = _C._construct_storage_from_data_pointer(0, device, reach * dtype.itemsize)
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_recompile_limit(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


require_true = torch._check
"""In compiled code, it fixes a symbolic size that it compares with a number."""


_tellers: list[Callable[[], bool]] = []
_torch_is_compiling = torch.compiler.is_compiling


def is_compiling_for_libraries() -> bool:
    """Stands in for `torch.compiler.is_compiling` during a trace."""
    return _torch_is_compiling() or (any(told() for told in _tellers[:]) and is_users(sys._getframe(1)))


@contextlib.contextmanager
def telling_libraries(is_tracing: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile `torch.compiler.is_compiling()` also holds where `is_tracing()` does, so libraries read no values.

    Torch itself is not told, as its optimizers would then take other paths than in eager code.
    """
    _tellers.append(is_tracing)
    torch.compiler.is_compiling = is_compiling_for_libraries
    try:
        yield
    finally:
        _tellers.remove(is_tracing)
        if not _tellers:
            torch.compiler.is_compiling = _torch_is_compiling
