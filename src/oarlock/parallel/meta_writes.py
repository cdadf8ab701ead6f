"""Count the writes that a meta tensor had when its model was built, which is all that is left of them.

Sharding replaces a parameter's version counter, so the count is noted first. `materialize` asks for it.
"""

import weakref

from torch import Tensor, nn

from oarlock import _torch
from oarlock.tensor import DistTensor

_counts: weakref.WeakKeyDictionary[nn.Module, dict[str, int]] = weakref.WeakKeyDictionary()


def note(model: nn.Module) -> None:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.is_meta and not isinstance(parameter, DistTensor):
                _counts.setdefault(module, {})[name] = _torch.tensors.version(parameter)


def count(module: nn.Module, name: str, tensor: Tensor) -> int:
    """0 for a copy, which has forgotten."""
    return _counts.get(module, {}).get(name, 0) if isinstance(tensor, DistTensor) else _torch.tensors.version(tensor)
