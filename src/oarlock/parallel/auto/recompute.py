"""Recomputation (activation checkpointing) of chosen blocks, for a model that was not written with it in mind.

`torch.utils.checkpoint` runs a function twice, so whatever that writes is written twice, and the second run reads the
first one's writes. Here the second run gets copies of what the first one found: the block's attributes and buffers,
and arguments such as a KV cache. So it computes the same, and leaves no trace.
"""

import contextlib
import difflib
import fnmatch
import inspect
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oarlock import _torch
from oarlock._torch import training
from oarlock._torch.tree import tensors_in
from oarlock.errors import PlanError, UnsupportedError
from oarlock.parallel.auto.wrapping import ForwardWrapper
from oarlock.parallel.dry_run.copies import Copies
from oarlock.tensor import DistTensor, views
from oarlock.tensor.dispatch import hooks

Recompute = bool | int | str | Sequence[str]
"""All blocks or none, so many of them, or `fnmatch` patterns over the modules' names."""

_OBJECTS = 4
"""How deep an argument's own objects are copied: a cache may hold caches, which hold layers."""
_FEW = 1 << 16
"""The copy of a buffer of so many elements is kept even if the block left it alone, since a later one may not."""
_HOOK_TABLES = vars(nn.Module()).keys() - set(_torch.modules.TABLE_NAMES)


def modules_for(model: nn.Module, blocks: Sequence[str], recompute: Any) -> tuple[str, ...]:
    """The names of the modules that `recompute` asks for. Raises `PlanError` if it asks for what the model lacks."""
    if isinstance(recompute, Integral):
        count = len(blocks) if recompute is True else int(recompute)
        if recompute and not 0 < count <= len(blocks):
            raise PlanError(
                f"parallelize: recompute is {recompute}, and the model has {len(blocks)} blocks. Give a number from 0 "
                f"to {len(blocks)}, or patterns over the names of modules."
            )
        return spread(blocks, count)
    patterns = [recompute] if isinstance(recompute, str) else recompute
    if not isinstance(patterns, Collection) or not all(isinstance(pattern, str) for pattern in patterns):
        raise PlanError(
            f"parallelize: recompute is {recompute!r}. Give True, False, a number of blocks, patterns over the names "
            "of modules such as ['*.mlp'], or None to have it chosen."
        )
    names = [name for name, _ in model.named_modules() if name]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            near = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(pattern, names, 1, 0.4))
            raise PlanError(f"parallelize: recompute has {pattern!r}, which matches no module's name.{near}")
    return tuple(_outermost(model, "", patterns, False))


def spread(blocks: Sequence[str], count: int) -> tuple[str, ...]:
    """Evenly and from the first, so that each stage of a pipeline gets its share."""
    return tuple(blocks[i * len(blocks) // count] for i in range(count))


def _outermost(parent: nn.Module, prefix: str, patterns: Collection[str], inherited: bool) -> Iterator[str]:
    """A match that cannot be called, as a `ModuleList` cannot, stands for its children."""
    for key, module in parent.named_children():
        matches = inherited or any(fnmatch.fnmatchcase(prefix + key, pattern) for pattern in patterns)
        if matches and type(module).forward is not nn.Module.forward:
            yield prefix + key
        else:
            yield from _outermost(module, f"{prefix}{key}.", patterns, matches)


def install(model: nn.Module, names: Collection[str]) -> None:
    """Have these modules recomputed from now on, besides any that are already."""
    for name in names:
        module = model.get_submodule(name)
        if not is_recomputed(module):
            vars(module)["forward"] = Recomputed(module, name, vars(module).get("forward"))


def is_recomputed(module: nn.Module) -> bool:
    return isinstance(inspect.unwrap(module.forward, stop=lambda f: isinstance(f, Recomputed)), Recomputed)


def _rebind(module: nn.Module) -> None:
    """After `copy.copy`, the forward would still run on the original's attributes."""
    forward = vars(module).get("forward")
    if isinstance(forward, Recomputed) and vars(forward).get("module", module) is not module:
        vars(module)["forward"] = Recomputed(module, forward.name, forward.own)


training.on_module_copied(_rebind)


class Recomputed(ForwardWrapper):
    """A module's `forward`. The module's own hooks stay outside it, and run once."""

    def __init__(self, module: nn.Module, name: str, own: Callable[..., Any] | None) -> None:
        self.module, self.name, self.own = module, name, own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # From the tensors among its arguments, torch learns which devices' generators to set back.
        return checkpoint(_Call(self, args, kwargs), *tensors_in((args, kwargs)), use_reentrant=False)


class _Call:
    """One call of a block. It first runs on the real things, and ever after on copies of them as they were."""

    def __init__(self, forward: Recomputed, args: tuple, kwargs: dict[str, Any]) -> None:
        self.name, self.forward, self.modules = forward.name, forward.__wrapped__, list(forward.module.modules())
        self.hints = _hints_of(forward.module)
        self.first: tuple[tuple, dict[str, Any]] | None = args, kwargs
        self.generators = random.getstate(), np.random.get_state()
        self.stamps: dict[int, tuple[Tensor, Any]] = {}
        copies = Copies(lambda tensor: self.stamps.setdefault(id(tensor), (tensor, _stamp(tensor)))[0])
        self.arguments = copies.of((args, kwargs), _OBJECTS)
        self.attributes = [_copied(vars(module), copies) for module in self.modules]
        given = set(map(id, tensors_in((args, kwargs))))
        self.state = {
            key: tensor.clone()
            for key, (tensor, _) in self.stamps.items()
            if key not in given and not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        }
        """Buffers, a cache's counters and their like, as they were before the call. The rest is too large to copy."""

    def __call__(self, *tensors: Tensor) -> Any:
        if self.first is None:
            return self._again()
        (args, kwargs), self.first = self.first, None
        result = self._run(args, kwargs)
        for key, (tensor, stamp) in list(self.stamps.items()):
            if key in self.state and (tensor.numel() <= _FEW or _stamp(tensor) != stamp):
                del self.stamps[key]
            elif key in self.state:
                # It is cloned again for the second run, since batch norm's kernel writes without a sign.
                self.state[key] = tensor
        self._require_unchanged("it writes in place to a tensor that it is given")
        return result

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        # Dispatch follows hints inside a checkpoint only if they were given inside it, and so hold for both runs.
        hooks.enter(self, self.hints)
        try:
            return self.forward(*args, **kwargs)
        finally:
            hooks.leave(self)

    def _require_unchanged(self, cause: str) -> None:
        for tensor, stamp in self.stamps.values():
            if _stamp(tensor) != stamp:
                raise UnsupportedError(
                    f"{self.name} cannot be recomputed: {cause} ({tensor.dtype}, {list(tensor.shape)}). Write to a "
                    "copy, or leave the module out of `recompute`."
                )

    def _again(self) -> None:
        self._require_unchanged("a tensor that it read has since been written to")
        copies = Copies(lambda tensor: self.state[id(tensor)].clone() if id(tensor) in self.state else tensor)
        args, kwargs = copies.of(self.arguments, _OBJECTS)
        with _as_before(self.modules, [_copied(each, copies) for each in self.attributes], self.generators):
            self._run(args, kwargs)


def _hints_of(module: nn.Module) -> hooks.Hints:
    """The placement hints that the module's hooks have just given."""
    overrides = hooks.overridden.get(get_ident())
    return overrides.frames[-1].hints if overrides and overrides.frames and overrides.frames[-1].owner is module else {}


def _stamp(tensor: Tensor) -> Any:
    return views.stamp_of(tensor) if isinstance(tensor, DistTensor) else _torch.tensors.version(tensor)


def _copied(attributes: dict[str, Any], copies: Copies) -> dict[str, Any]:
    return {name: value if name in _HOOK_TABLES else copies.of(value) for name, value in attributes.items()}


@contextlib.contextmanager
def _as_before(modules: list[nn.Module], attributes: list[dict[str, Any]], generators: tuple) -> Iterator[None]:
    def put(attributes: list[dict[str, Any]], generators: tuple) -> None:
        for module, own in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(own)
        random.setstate(generators[0])
        np.random.set_state(generators[1])

    present = [dict(vars(module)) for module in modules], (random.getstate(), np.random.get_state())
    try:
        put(attributes, generators)
        yield
    finally:
        put(*present)
