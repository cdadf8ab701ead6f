"""Catch the calls that would pass a tensor subclass by, or treat it worse than a plain tensor."""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._higher_order_ops.utils
import torch.utils._foreach_utils
from torch import Tensor
from torch._functorch import apis, eager_transforms
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nested._internal.nested_tensor import NestedTensor
from torch.optim.optimizer import _default_to_fused_or_foreach, _foreach_supported_types

from oarlock._torch import versions
from oarlock._torch.dispatch import unobserved
from oarlock._torch.patches.replacing import Wrap, replace, require, require_lookup

_aten = torch.library.Library("aten", "IMPL")


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and gradient clipping choose their list operations for this tensor subclass."""
    _foreach_supported_types.append(cls)
    torch.utils._foreach_utils._foreach_supported_types.append(cls)
    for caller in (_default_to_fused_or_foreach, torch.utils._foreach_utils._has_foreach_support):
        require_lookup(sys.modules[caller.__module__], "_foreach_supported_types", caller)


def intercept_dtensor_method(name: str, replace_self: Callable[[Any], Tensor]) -> None:
    """Have this method of PyTorch's DTensor, which takes no arguments, run on `replace_self(tensor)`."""
    from torch.distributed.tensor import DTensor

    native = getattr(DTensor, name)
    setattr(DTensor, name, lambda self: native(replace_self(self)))


def before_backward_to_inputs(hook: Callable[[Any, Any], None]) -> None:
    """Call `hook(outputs, inputs)` before `autograd.grad`, and before a `backward` that names its inputs."""
    module: Any = torch.autograd
    require_lookup(module, "_engine_run_backward", module.grad, module.backward)
    native = module._engine_run_backward

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[3]:
            hook(outputs, args[3])
        return native(outputs, *args, **kwargs)

    module._engine_run_backward = run_backward


def intercept_transforms(wrap: Wrap) -> None:
    """Run `wrap(name, function)` in place of each function that takes a transform's operands.

    They are the ones that the public functions look up at each call, so that one imported earlier is caught too.
    """
    replace(apis, "vmap_impl", functools.partial(wrap, "vmap"), torch.vmap)
    for label, name, *callers in [
        ("torch.func.grad", "grad_and_value_impl", eager_transforms.grad_impl, torch.func.grad_and_value),
        ("torch.func.vjp", "_vjp_with_argnums", torch.func.vjp, torch.func.jacrev),
        ("torch.func.jvp", "_jvp_with_argnums", torch.func.jvp, torch.func.jacfwd),
    ]:
        replace(eager_transforms, name, functools.partial(wrap, label), *callers)
    wrap_cond = functools.partial(wrap, "torch.cond")
    if not versions.route_cond(wrap_cond):
        replace(torch._higher_order_ops.utils, "_hop_compile_and_call", wrap_cond, torch.cond)


def intercept_scripts(wrap: Wrap) -> None:
    """Run `wrap(call)` when a TorchScript function or method is called."""
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        replace(kind, "__call__", wrap)


def intercept_gradcheck(wrap: Wrap) -> None:
    """Run `wrap(check)` for `gradcheck` and `gradgradcheck`. Its first argument, `func`, is the function to check."""
    replace(importlib.import_module("torch.autograd.gradcheck"), "_gradcheck_helper", wrap, torch.autograd.gradcheck)


def accept_node_stand_ins(real_node: Callable[[Any], Any]) -> None:
    """Let `register_multi_grad_hook` ask the engine about a `grad_fn` that only stands for a node."""
    caller = torch.autograd.graph.register_multi_grad_hook
    replace(torch._C, "_will_engine_execute_node", lambda ask: lambda node: ask(real_node(node)), caller)


def intercept_encoder(encode: Callable[..., Tensor | None]) -> None:
    """Offer each call of `nn.TransformerEncoder` to `encode(module, src, mask, padding)`, which may pass with None."""
    original: Any = torch.nn.TransformerEncoder.forward

    def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
        output = encode(self, src, mask, src_key_padding_mask)
        return original(self, src, mask, src_key_padding_mask, is_causal) if output is None else output

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's globals.
    wrapper = types.FunctionType(
        forward.__code__, original.__globals__, None, forward.__defaults__, forward.__closure__
    )
    setattr(torch.nn.TransformerEncoder, "forward", functools.wraps(original)(wrapper))  # noqa: B010


def outrank_jagged(cls: type[Tensor]) -> None:
    """Have jagged tensors leave a call to this subclass. They would pass it on below autograd, with no gradient."""
    original: Any = vars(NestedTensor)["__torch_function__"].__func__

    def torch_function(own: type, func: Any, kinds: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return NotImplemented if cls in kinds else original(own, func, kinds, args, kwargs)

    setattr(NestedTensor, "__torch_function__", classmethod(torch_function))  # noqa: B010


def allow_in_weights_only_load(rebuild: Callable[..., Any]) -> None:
    """Let `torch.load` call this function under its default, `weights_only=True`."""
    torch.serialization.add_safe_globals([rebuild])


def noting_data(note: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """For `.data`, through which a write counts no version."""
    return noting_uses("data", note)


@contextlib.contextmanager
def noting_uses(name: str, note: Callable[[Tensor], None]) -> Iterator[None]:
    """Call `note(tensor)` before this attribute of a plain tensor is read, set or deleted."""
    own, earlier = vars(torch._C.TensorBase)[name], vars(Tensor).get(name)
    inner = earlier or own

    def get(tensor: Tensor) -> Tensor:
        note(tensor)
        return inner.__get__(tensor)

    def put(tensor: Tensor, value: Tensor) -> None:
        note(tensor)
        inner.__set__(tensor, value)

    def delete(tensor: Tensor) -> None:
        note(tensor)
        inner.__delete__(tensor)

    setattr(Tensor, name, property(get, put, delete))
    try:
        yield
    finally:
        delattr(Tensor, name) if earlier is None else setattr(Tensor, name, earlier)


def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(target, value)` at `target.data = value`, if either is a meta tensor or a shell that poses as one.

    The setter asks one operator whether the two are compatible. It has no other hook for the value.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    asked: list[bool] = []

    def kernel(target: Tensor, value: Tensor) -> bool:
        # A call from Python only asks, and arrives with `__torch_function__` switched off.
        if not asked:
            asked.append(True)
        elif torch._C._is_torch_function_enabled():
            check(target, value)
        with torch._C.DisableTorchFunction():
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, value)

    _aten.impl(operator, kernel, "AutogradMeta")
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), unobserved():
        torch.empty(0, device="meta").data = torch.empty(0, device="meta")
    require(bool(asked), "assigning to Tensor.data")
