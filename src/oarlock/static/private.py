"""Every private name of torch that static programs rely on, beyond those in `oarlock.internals`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor
from torch._subclasses import fake_tensor

_C: Any = torch._C

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_FUNCTION = fake_tensor.UnsupportedOperatorException
below_autograd = _C._AutoDispatchBelowAutograd
no_autocast = _C._DisableAutocast
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten
hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
DATA = vars(_C.TensorBase)["data"]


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


def memory_id(tensor: Tensor) -> int:
    return _C._storage_id(tensor)


def generator_id(generator: Any) -> int:
    return generator._cdata


def saved_hooks(leaf: Tensor) -> list[dict]:
    return [hooks for hooks in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if hooks]


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A quick test that as many tensors have these ones' types, shapes, strides, devices and `requires_grad`."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def global_hooks() -> list[dict]:
    """The hooks that apply to every module."""
    found = vars(torch.nn.modules.module).items()
    return [value for name, value in found if name.startswith("_global_") and isinstance(value, dict)]


def module_contents(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that make up a module's parameters, buffers, children and `state_dict`."""
    parts = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
    return {name: value for name, value in vars(module).items() if name in parts or "state_dict" in name}


def inductor(function: Callable[..., Any], inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., Any]:
    """Compile a function of tensors for these very shapes, without running it."""
    from torch._inductor import compile as compile_module
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = FakeTensorMode()
    examples = [mode.from_tensor(tensor.detach()) for tensor in inputs]
    with mode:
        module = make_fx(function)(*examples)
    return compile_module(module, [tensor.detach() for tensor in inputs], options)


def scaler_restorer(scaler: torch.amp.GradScaler) -> Callable[[], None]:
    """Makes the scaler forget what it has done since now, such as having unscaled an optimizer's gradients."""
    attributes = dict(vars(scaler))
    states = attributes.get("_per_optimizer_states", {})
    before = {key: dict(state) for key, state in states.items()}

    def restore() -> None:
        vars(scaler).update(attributes)
        states.clear()
        states.update({key: dict(state) for key, state in before.items()})

    return restore
