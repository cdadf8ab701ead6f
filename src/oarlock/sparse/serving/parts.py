"""The parts of a model that an export holds: tables and dense tensors, by their paths in the model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oarlock import _torch
from oarlock.sparse.errors import TableTypeError
from oarlock.sparse.reading.source import Binding, Source


def unwrapped(model: nn.Module) -> nn.Module:
    """A trainer's wrappers would put their own names before the ones that a server knows."""
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in _torch.modules.children_table(model):
        model = next(model.children())
    return model


def parts_of(model: Any) -> tuple[dict[str, Source], dict[str, Tensor]]:
    """The tables, and the dense parameters and buffers, under every name that they have."""
    if isinstance(model, Source):
        return {"table": model}, {}
    if isinstance(model, Mapping) and all(isinstance(k, str) and isinstance(v, Source) for k, v in model.items()):
        return dict(model), {}
    if not isinstance(model, nn.Module):
        raise TableTypeError(f"Give a model, a table, or a dict of tables by name; got a {type(model).__name__}.")
    model = unwrapped(model)
    tables = {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, Source)}
    tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    return tables, {name: tensor for name, tensor in tensors if tensor.numel()}


def bindings_of(model: nn.Module) -> dict[str, Binding]:
    """By the table's path. In an exported program they are all that is left of the tables.

    A table outside the model has no path, and comes under the name of its constant.
    """
    return {
        (path if name == "binding" else f"{path}.{name}".lstrip(".")): binding
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if (binding := Binding.read(value))
    }
