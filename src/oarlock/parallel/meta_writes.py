"""Compare the writes that a meta tensor had when its model was built with those that its initialisers make.

A shard that is not a plain copy, such as an empty one, starts with no history, so the parameter's is noted first.
"""

import weakref

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch import meta_history
from oarlock._torch.meta_history import History, Write
from oarlock.tensor import DistTensor
from oarlock.tensor.local import shard_of

_before_sharding: weakref.WeakKeyDictionary[nn.Module, dict[str, History]] = weakref.WeakKeyDictionary()
_UNSEEN = Write("=", (), True, "by `.data =`, or was not built under torch.device('meta')")
_STOCK = {f"torch.{name}" for name in _torch.modules.RESET_METHODS}


def note(model: nn.Module) -> None:
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.is_meta and not isinstance(parameter, DistTensor):
                _before_sharding.setdefault(module, {})[name] = meta_history.of(parameter)


def blank(like: Tensor) -> Tensor:
    """A plain meta tensor that nothing has written to."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device="meta")
    meta_history.give(tensor, (Write("new", (), False, ""),))
    return tensor


def fill_blank(tensor: Tensor, source: Tensor) -> None:
    if len(meta_history.of(tensor)) == 1:
        meta_history.give(tensor, meta_history.of(source))


def history(module: nn.Module, name: str, tensor: Tensor) -> History:
    writes = meta_history.of(shard_of(tensor))
    if isinstance(tensor, DistTensor) and not meta_history.is_registered(writes):
        later = [write for write in writes if not write.callers & {"reshard", "move_parameters"}]
        writes = (*_before_sharding.get(module, {}).get(name, ()), *later)
    if meta_history.is_registered(writes):
        return writes
    return (Write("new", (), False, "") if name in vars(module) else _UNSEEN, *writes)


def lost_write(built: History, repeated: History, transformer: type | None) -> str | None:
    """Where a tensor got a value that its initialisers would not give it.

    `transformer` is the class of the nearest `transformers` model above it.
    """
    had, gets = _values(built), _values(repeated)
    if had[-1] == gets[-1] or _is_overwritten(built, repeated, transformer):
        return None
    # Initialisers may go on from where the model was left, as an `init_weights` that nothing has called yet does.
    # Torch's modules call their own, unless they are handed a tensor.
    is_handed = not had[-1] and any(write.callers & _STOCK for write in repeated[1:2])
    return None if had[-1] in gets and gets[-1] not in had and not is_handed else built[-1].where


def origin(built: History, repeated: History, transformer: type | None) -> Write | None:
    """The write that gave a tensor its final value. Its copies have the same object."""
    if _is_overwritten(built, repeated, transformer) or _values(built)[-1] != _values(repeated)[-1]:
        return None
    return next((write for write in reversed(built) if write.name not in ("new", "moved")), None)


def _is_overwritten(built: History, repeated: History, transformer: type | None) -> bool:
    """In memory, the `post_init` of `transformers` would have run `_init_weights` after these writes."""
    return transformer in built[-1].unfinished and any(w.overwrites and "_init_weights" in w.callers for w in repeated)


def _values(writes: History) -> list[tuple[object, ...]]:
    """What makes up the tensor's value after each write."""
    values: list[tuple[object, ...]] = [()]
    for write in writes:
        if write.name not in ("new", "moved"):
            values.append((*(() if write.overwrites else values[-1]), (write.name, write.arguments)))
    return values
