"""Remember buffers that were on the meta device when their model was sharded, and that no `state_dict` holds.

`to_empty` gives them memory and no value, and nothing in torch tells that from a value. A load asks here.
"""

import weakref

from torch import Tensor, nn

from oarlock import _torch

_names: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def note(model: nn.Module) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta and not _torch.modules.is_persistent(module, name):
                _names.setdefault(module, set()).add(name)


def is_any() -> bool:
    return any(_names.values())


def may_be_garbage(module: nn.Module, name: str) -> bool:
    """Whether it has been neither assigned nor written to since."""
    return is_any() and name in _names.get(module, ()) and _torch.tensors.version(module.get_buffer(name)) == 0


def forget(model: nn.Module) -> None:
    for module in model.modules() if _names else ():
        _names.pop(module, None)


def _assigned(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if _names and buffer is not None and not buffer.is_meta:
        _names.get(module, set()).discard(name)


_torch.patches.on_buffer_assigned(_assigned)
