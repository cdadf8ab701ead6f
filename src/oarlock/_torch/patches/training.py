"""Hooks into a training loop's parts: modules, DDP, optimizers, the gradient scaler and data loaders."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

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


class JoinWatcher(Protocol):
    def forward(self, syncs: bool, divisor: int) -> None:
        """DDP begins a pass. If it `syncs`, it will sum the gradients of the ranks that have input, and divide them."""

    def out_of_input(self) -> None:
        """From now on this rank only shadows the others' collectives."""

    def end(self) -> None:
        """The context has ended, in whatever way."""


def watch_joins(begin: Callable[[int], JoinWatcher]) -> None:
    """Call `begin(ranks)` on entering any enabled `Join`, as in `with ddp.join()`, and tell the result what follows."""
    from torch.distributed.algorithms.join import Join

    kind: Any = torch.nn.parallel.DistributedDataParallel
    require_lookup(Join, "notify_join_context", kind._pre_forward)
    enter, leave, notify = Join.__enter__, Join.__exit__, Join.notify_join_context
    watched: dict[Any, tuple[JoinWatcher, Any]] = {}

    def __enter__(self: Any) -> Any:
        if self._enable:
            ddp = next((joinable for joinable in self._joinables if isinstance(joinable, kind)), None)
            watched[self] = begin(self._process_group.size()), ddp
        return enter(self)

    def __exit__(self: Any, error: Any, *details: Any) -> Any:
        if self not in watched:
            return leave(self, error, *details)
        watcher, _ = watched.pop(self)
        try:
            if error is None:
                watcher.out_of_input()
            return leave(self, error, *details)
        finally:
            watcher.end()

    def notify_join_context(joinable: Any) -> Any:
        work = notify(joinable)
        for watcher, ddp in watched.values():
            if ddp is joinable:
                divisor = ddp.process_group.size()
                # A communication hook divides by the group's size, whatever `join` was told.
                if work and not ddp._divide_by_initial_world_size and not ddp._comm_hooks:
                    work.wait()
                    divisor = int(work.result()[0])
                watcher.forward(ddp.require_backward_grad_sync, divisor)
        return work

    for name, value in ("__enter__", __enter__), ("__exit__", __exit__):
        setattr(Join, name, functools.wraps(getattr(Join, name))(value))
    setattr(Join, "notify_join_context", staticmethod(functools.wraps(notify)(notify_join_context)))  # noqa: B010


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
            flag = torch.zeros((), dtype=torch.float32, device="cpu")
            torch._amp_foreach_non_finite_check_and_unscale_(grads, flag, inv_scale.cpu())
            # The devices' flags are summed for a fused optimizer, which skips its step only on a sum of exactly 1.
            if not found:
                found[flag.device] = flag
            elif flag.item():
                next(iter(found.values())).fill_(1)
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
