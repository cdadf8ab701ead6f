"""Every change that oarlock makes to torch for the whole process, but for `backends` and `empty_buffers`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.autograd.function
import torch.utils._foreach_utils
from torch import Tensor
from torch.optim.optimizer import (
    _foreach_supported_types,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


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


def before_backward_to_inputs(hook: Callable[[Any, Any], None]) -> None:
    """Call `hook(outputs, inputs)` before `autograd.grad`, and before a `backward` that names its inputs."""
    module: Any = torch.autograd
    native = module._engine_run_backward

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[3]:
            hook(outputs, args[3])
        return native(outputs, *args, **kwargs)

    module._engine_run_backward = run_backward


def allow_in_weights_only_load(rebuild: Callable[..., Any]) -> None:
    """Let `torch.load` call this function under its default, `weights_only=True`."""
    torch.serialization.add_safe_globals([rebuild])


before_every_step = register_optimizer_step_pre_hook
"""Takes a hook `(optimizer, args, kwargs)` for all optimizers, and returns its handle."""
after_every_step = register_optimizer_step_post_hook
on_submodule_assigned = torch.nn.modules.module.register_module_module_registration_hook
"""Takes a hook `(module, name, child)` for all modules."""
