"""Every change that oarlock makes to torch for the whole process, but for `backends` and `empty_buffers`."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.autograd.function
import torch.utils._foreach_utils
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.optim.optimizer import (
    _foreach_supported_types,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from oarlock._torch.tree import tensors_in


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and gradient clipping choose their list operations for this tensor subclass."""
    _foreach_supported_types.append(cls)
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def intercept_apply(apply: Callable[..., Any]) -> None:
    """Send every autograd Function's calls to `apply(cls, *args)`, aliases that are bound already included."""
    setattr(torch.autograd.function._SingleLevelFunction, "apply", classmethod(apply))  # noqa: B010


def before_ddp_forward(hook: Callable[[Any], None]) -> None:
    """Pass every DistributedDataParallel to `hook` when it is called, however and whenever it was made."""
    kind: Any = torch.nn.parallel.DistributedDataParallel
    native = kind._pre_forward

    def pre_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return native(self, *args, **kwargs)

    kind._pre_forward = pre_forward


def intercept_dtensor_method(name: str, replace_self: Callable[[Any], Tensor]) -> None:
    """Have this method of PyTorch's DTensor, which takes no arguments, run on `replace_self(tensor)`."""
    from torch.distributed.tensor import DTensor

    native = getattr(DTensor, name)
    setattr(DTensor, name, lambda self: native(replace_self(self)))


def before_backward_to_inputs(hook: Callable[[Any, Any], None]) -> None:
    """Call `hook(outputs, inputs)` before `autograd.grad`, and before a `backward` that names its inputs."""
    module: Any = torch.autograd
    native = module._engine_run_backward

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[3]:
            hook(outputs, args[3])
        return native(outputs, *args, **kwargs)

    module._engine_run_backward = run_backward


Wrap = Callable[..., Callable[..., Any]]
_TRANSFORMS = [
    ("vmap", "torch._functorch.apis", "vmap_impl"),
    ("torch.func.grad", "torch._functorch.eager_transforms", "grad_and_value_impl"),
    ("torch.func.vjp", "torch._functorch.eager_transforms", "_vjp_with_argnums"),
    ("torch.func.jvp", "torch._functorch.eager_transforms", "_jvp_with_argnums"),
    ("torch.cond", "torch._higher_order_ops.utils", "_hop_compile_and_call"),
]
"""The functions that the public ones look up at each call, so that one imported earlier is caught too."""


def _replace(owner: Any, name: str, wrap: Wrap) -> None:
    original = getattr(owner, name)
    wrapper = wrap(original)
    wrapper.__doc__ = original.__doc__
    setattr(owner, name, wrapper)


def intercept_transforms(wrap: Wrap) -> None:
    """Run `wrap(name, function)` in place of each function that takes a transform's operands."""
    for label, module, name in _TRANSFORMS:
        _replace(importlib.import_module(module), name, functools.partial(wrap, label))


def intercept_scripts(wrap: Wrap) -> None:
    """Run `wrap(call)` when a TorchScript function or method is called."""
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        _replace(kind, "__call__", wrap)


def intercept_gradcheck(wrap: Wrap) -> None:
    """Run `wrap(check)` for `gradcheck` and `gradgradcheck`. Its first argument, `func`, is the function to check."""
    _replace(importlib.import_module("torch.autograd.gradcheck"), "_gradcheck_helper", wrap)


def accept_node_stand_ins(real_node: Callable[[Any], Any]) -> None:
    """Let `register_multi_grad_hook` ask the engine about a `grad_fn` that only stands for a node."""
    _replace(torch._C, "_will_engine_execute_node", lambda ask: lambda node: ask(real_node(node)))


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


def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(target, value)` at `target.data = value`, if either is a meta tensor or a shell that poses as one.

    The setter asks one operator whether the two are compatible. It has no other hook for the value.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, value: Tensor) -> bool:
        # A call from Python only asks, and arrives with `__torch_function__` switched off.
        if torch._C._is_torch_function_enabled():
            check(target, value)
        with torch._C.DisableTorchFunction():
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, value)

    _aten.impl(operator, kernel, "AutogradMeta")


_aten = torch.library.Library("aten", "IMPL")
before_every_step = register_optimizer_step_pre_hook
"""Takes a hook `(optimizer, args, kwargs)` for all optimizers, and returns its handle."""
after_every_step = register_optimizer_step_post_hook
on_submodule_assigned = torch.nn.modules.module.register_module_module_registration_hook
"""Takes a hook `(module, name, child)` for all modules."""


def after_parameters_given(hook: Callable[[Any], None]) -> None:
    """Call `hook(optimizer)` when any optimizer has a new group, or has been copied or unpickled."""

    def wrap(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def then_hook(self: Any, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            hook(self)

        return then_hook

    for name in ("add_param_group", "__setstate__"):
        _replace(torch.optim.Optimizer, name, wrap)


def before_every_optimizer_load(adapt: Callable[[Any, Any], Any]) -> None:
    """Have every optimizer load `adapt(optimizer, state_dict)`."""
    load = torch.optim.Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> None:
        load(self, adapt(self, state_dict))

    setattr(torch.optim.Optimizer, "load_state_dict", load_state_dict)  # noqa: B010


def around_every_zero_grad(context: Callable[[Any], Any]) -> None:
    """Run every optimizer's `zero_grad` within `context(optimizer)`."""
    clear = torch.optim.Optimizer.zero_grad

    @functools.wraps(clear)
    def zero_grad(self: Any, set_to_none: bool = True) -> None:
        with context(self):
            clear(self, set_to_none)

    setattr(torch.optim.Optimizer, "zero_grad", zero_grad)  # noqa: B010


def after_every_scale(hook: Callable[[torch.amp.GradScaler, Tensor], None]) -> None:
    """Call `hook(scaler, tensor)` on each tensor that an enabled `GradScaler` has scaled."""
    multiply = torch.amp.GradScaler.scale

    @functools.wraps(multiply)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = multiply(self, outputs)
        if self.is_enabled():
            scaled = list(scaled) if isinstance(scaled, map) else scaled
            for tensor in tensors_in(scaled):
                hook(self, tensor)
        return scaled

    setattr(torch.amp.GradScaler, "scale", scale)  # noqa: B010


def also_unscale(more: Callable[[Any], Any]) -> None:
    """Have `GradScaler` check and unscale an optimizer's gradients `with more(optimizer) as cpu_tensors`, and those."""
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def _unscale_grads_(self: Any, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        with more(optimizer) as grads:
            found = unscale(self, optimizer, inv_scale, found_inf, allow_fp16)
        if grads:
            flag = found.setdefault(torch.device("cpu"), torch.zeros((), dtype=torch.float32, device="cpu"))
            torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, inv_scale.cpu())
        return found

    setattr(torch.amp.GradScaler, "_unscale_grads_", _unscale_grads_)  # noqa: B010


def around_dataset_iterators(wrap: Callable[[Any], Any]) -> None:
    """Have a DataLoader take each batch of an IterableDataset from `wrap(iterator)`."""
    kind: Any = torch.utils.data._utils.fetch._IterableDatasetFetcher
    native = kind.fetch

    def fetch(self: Any, indices: Any) -> Any:
        # Only meanwhile, since stateful loaders save the iterator that they find here.
        own, self.dataset_iter = self.dataset_iter, wrap(self.dataset_iter)
        try:
            return native(self, indices)
        finally:
            self.dataset_iter = own

    kind.fetch = fetch


def on_worker_info_read(hook: Callable[[str], None]) -> None:
    """Call `hook(name)` when a field of a DataLoader's `get_worker_info()` is read."""

    def read(self: Any, name: str) -> Any:
        hook(name)
        return object.__getattribute__(self, name)

    setattr(torch.utils.data._utils.worker.WorkerInfo, "__getattribute__", read)  # noqa: B010
