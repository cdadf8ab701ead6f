"""Hooks into a training loop's parts: modules, DDP, optimizers, the gradient scaler and data loaders."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oarlock._torch.patches.dynamo import outside_graphs
from oarlock._torch.patches.replacing import replace, require_lookup
from oarlock._torch.tree import tensors_in

before_every_step = register_optimizer_step_pre_hook
"""Takes a hook `(optimizer, args, kwargs)` for all optimizers, and returns its handle."""
after_every_step = register_optimizer_step_post_hook


def on_submodule_assigned(hook: Callable[..., None]) -> None:
    """Takes a hook `(module, name, child)` for all modules."""
    torch.nn.modules.module.register_module_module_registration_hook(outside_graphs(hook))


def before_ddp_forward(hook: Callable[[Any], None]) -> None:
    """Pass every DistributedDataParallel to `hook` when it is called, however and whenever it was made."""
    kind: Any = torch.nn.parallel.DistributedDataParallel
    require_lookup(kind, "_pre_forward", kind.forward)
    native = kind._pre_forward

    def pre_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return native(self, *args, **kwargs)

    kind._pre_forward = pre_forward


def after_parameters_given(hook: Callable[[Any], None]) -> None:
    """Call `hook(optimizer)` when any optimizer has a new group, or has been copied or unpickled."""

    def wrap(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def then_hook(self: Any, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            hook(self)

        return then_hook

    for name in ("add_param_group", "__setstate__"):
        replace(torch.optim.Optimizer, name, wrap)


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
    require_lookup(torch.amp.GradScaler, "_unscale_grads_", torch.amp.GradScaler.unscale_)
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
    loading = torch.utils.data.dataloader._SingleProcessDataLoaderIter._next_data
    require_lookup(kind, "fetch", loading, torch.utils.data._utils.worker._worker_loop)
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
