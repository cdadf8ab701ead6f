"""Modules: their tables of parameters, buffers, children and hooks."""

import operator
from collections.abc import Callable
from typing import Any

import torch

TABLE_NAMES = ("_modules", "_parameters", "_buffers")
RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""What torch's modules call the method that initialises them. Attention and Transformer use the second."""


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, by name. Unlike `setattr`, writing here runs no hook."""
    return module._parameters, module._buffers


def children_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    """Whether `state_dict` holds this parameter or buffer."""
    return name not in module._non_persistent_buffers_set


def is_module_state(state: Any) -> bool:
    """Whether a module's `state_dict()` made this dict."""
    return isinstance(state, dict) and hasattr(state, "_metadata")


def adapts_loaded_state(module: torch.nn.Module) -> bool:
    """Whether a hook or an override may read or change a state before it is copied in.

    Those of torch's normalisation layers only follow old formats, and oarlock's own need no other memory.
    """
    kind = type(module)
    homes = [getattr(method, "__module__", "") for method in (kind._load_from_state_dict, kind.load_state_dict)]
    usual = ("torch.nn.modules.module", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "oarlock.")
    return bool(module._load_state_dict_pre_hooks) or not all(home.startswith(usual) for home in homes)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


hook_tables = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""Those that a call of the module goes through."""


def backward_hooks_behind(hook: Callable[..., Any]) -> list[Any]:
    """The program's hooks, if this is the one by which a module's call reaches them from a node. Else itself."""
    cells = [cell.cell_contents for cell in getattr(hook, "__closure__", None) or ()]
    found = [cell for cell in cells if isinstance(cell, torch.utils.hooks.BackwardHook)]
    return [*found[0].user_hooks, *found[0].user_pre_hooks] if found else [hook]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def drop_forward_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if unwanted(hook)]:
            del table[key]


def global_hooks() -> list[dict]:
    """The hooks that apply to every module."""
    found = vars(torch.nn.modules.module).items()
    return [value for name, value in found if name.startswith("_global_") and isinstance(value, dict)]


def module_contents(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that make up a module's parameters, buffers, children and `state_dict`."""
    parts = (*TABLE_NAMES, "_non_persistent_buffers_set")
    return {name: value for name, value in vars(module).items() if name in parts or "state_dict" in name}
