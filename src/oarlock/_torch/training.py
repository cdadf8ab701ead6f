"""What `parallelize` and Muon change in torch's optimizers and modules."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import _muon

from oarlock._torch.patches.dynamo import outside_graphs
from oarlock._torch.patches.replacing import replace, require_lookup


def on_model_changed(hook: Callable[[torch.nn.Module], None]) -> None:
    """Call `hook` on any module that is given a parameter or a submodule."""
    hooks = torch.nn.modules.module
    for register in (hooks.register_module_parameter_registration_hook, hooks.register_module_module_registration_hook):
        register(outside_graphs(lambda module, *_: hook(module)))


def has_global_hooks() -> bool:
    """Whether there are forward hooks for all modules."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def on_module_copied(hook: Callable[[torch.nn.Module], None]) -> None:
    """Call `hook` on any module that has been given another's attributes, by a copy or by unpickling."""

    def wrap(restore: Callable[..., None]) -> Callable[..., None]:
        def __setstate__(self: torch.nn.Module, state: Any) -> None:
            restore(self, state)
            outside_graphs(hook)(self)

        return __setstate__

    replace(torch.nn.Module, "__setstate__", wrap)


def intercept_muon(update: Callable[..., None]) -> None:
    """Have Muon update each group by `update(native, params, grads, momenta, **options)`."""
    for name in ("_zeropower_via_newtonschulz", "_adjust_lr"):
        require_lookup(_muon, name, _muon._single_tensor_muon)
    replace(_muon, "_single_tensor_muon", lambda native: functools.partial(update, native), _muon.muon)


def orthogonalized(matrix: Tensor, options: dict[str, Any]) -> Tensor:
    return _muon._zeropower_via_newtonschulz(matrix, options["ns_coefficients"], options["ns_steps"], options["eps"])


def muon_rate(lr: Any, options: dict[str, Any], shape: torch.Size) -> Any:
    return _muon._adjust_lr(lr, options["adjust_lr_fn"], shape)
