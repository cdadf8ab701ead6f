"""Remember the buffers that `Module.to_empty` left without values, and that no `state_dict` will fill.

Nothing in torch tells such memory from a value. A program may call `to_empty` before its first call of oarlock, so
every `import torch` runs `watch`. It loads nothing else, and only takes notes.
"""

import functools
import weakref
from typing import Any

from torch import Tensor, nn

_names: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    to_empty = nn.Module.to_empty

    @functools.wraps(to_empty)
    def noting(self: nn.Module, **options: Any) -> nn.Module:
        result = to_empty(self, **options)
        for module in self.modules() if options.get("recurse", True) else [self]:
            if names := {name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None}:
                _watch_assignments()
                _names[module] = names
        return result

    setattr(nn.Module, "to_empty", noting)  # noqa: B010


@functools.cache
def _watch_assignments() -> None:
    def assigned(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if _names:
            _names.get(module, set()).discard(name)

    nn.modules.module.register_module_buffer_registration_hook(assigned)


def is_any() -> bool:
    return any(_names.values())


def is_unset(module: nn.Module, name: str) -> bool:
    """Whether it has been neither assigned nor written to since."""
    if name not in _names.get(module, ()):
        return False
    buffer = module.get_buffer(name)
    return buffer.numel() > 0 and (buffer.is_inference() or buffer._version == 0)


def forget(model: nn.Module) -> None:
    for module in model.modules() if _names else ():
        _names.pop(module, None)
