"""Read an experts module of the kind that `transformers` declares, and run it on one rank's pieces of its weights.

Such a module takes tokens, the experts chosen for each and their gates, and treats each token by itself. Its
projections are stacks with one matrix an expert, under fixed names, and its attributes say how they are arranged.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from oarlock import _torch
from oarlock.layout import Shard

_DECLARED = ("num_experts", "has_gate", "has_bias", "is_transposed")
_SETTINGS = (bool, int, float, str)
_ALIGNMENT = 16
"""The bytes that `grouped_mm` wants each row of a matrix to be a multiple of."""


class Form(NamedTuple):
    """All that the sharding rule needs to know of a module."""

    stacks: tuple[str, ...]
    """The names of the up and down projections, and then of their biases if they have any."""
    is_transposed: bool
    blocks: int
    """2 if the up projection holds the gate's columns and then its own, and otherwise 1."""
    run: int
    """2 if those columns alternate, and otherwise 1."""
    is_separable: bool
    """Whether pieces of the inner width can be computed apart, and their results added."""

    def inner_splits(self, itemsize: int) -> list[Shard | None]:
        """How each stack is split along the inner width. The last bias has none."""
        unit, (up, down) = max(_ALIGNMENT // itemsize, 1), (2, 1) if self.is_transposed else (1, 2)
        splits = [Shard(up, self.blocks, unit * self.run), Shard(down, 1, unit), Shard(1, self.blocks, unit * self.run)]
        return [*splits, None][: len(self.stacks)]

    def inner_width(self, down: Tensor) -> int:
        return down.shape[1 if self.is_transposed else 2]

    def splits_inside(self, down: Tensor, parts: int) -> bool:
        """Not in float16, where a term can overflow though the sum does not."""
        shard, width = self.inner_splits(down.itemsize)[1], self.inner_width(down)
        fits = shard is not None and shard.fits(width) and shard.length(width, parts, parts - 1) > 0
        return self.is_separable and down.dtype is not torch.float16 and fits


def is_declared(module: nn.Module) -> bool:
    return all(name in vars(module) for name in _DECLARED) and hasattr(module, "_apply_gate")


def _own_names(module: nn.Module) -> list[str]:
    tables = _torch.modules.tensor_tables(module)
    computed = list(getattr(module, "parametrizations", ())) if parametrize.is_parametrized(module) else []
    return [name for table in tables for name, tensor in table.items() if tensor is not None] + computed


def _parts(module: nn.Module) -> list[nn.Module]:
    """The activation and the like, which all experts share."""
    return [part for name, part in module.named_modules() if name and "parametrizations" not in name.split(".")]


def _is_users(hook: Any) -> bool:
    return not getattr(hook, "__module__", "").startswith("oarlock.")


class _Trial(NamedTuple):
    """What an activation was seen to do."""

    by_row: bool
    by_column: bool


_trials: weakref.WeakKeyDictionary[nn.Module, tuple[list, _Trial]] = weakref.WeakKeyDictionary()


class Routed:
    """A module for the length of one call. `tensors` are its stacks, and then whatever all experts share."""

    def __init__(self, module: Any, stacks: tuple[str, ...]) -> None:
        self.module = module
        self._places = [(module, name) for name in stacks]
        self._places += [(part, name) for part in _parts(module) for name in _own_names(part)]
        self.tensors: list[Tensor] = [getattr(owner, name) for owner, name in self._places]
        halves = 2 if module.has_gate else 1
        blocks = halves if getattr(module, "is_concatenated", True) else 1
        self.form = Form(stacks, bool(module.is_transposed), blocks, halves // blocks, False)

    @classmethod
    def of(cls, module: Any) -> "Routed | None":
        """None if it holds more than is declared, as a quantized one does, or if anything in it must see all rows."""
        if not is_declared(module):
            return None
        projections = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        stacks = (*projections, *(f"{name}_bias" for name in projections if module.has_bias))
        tables = _torch.modules.forward_hooks, _torch.modules.backward_hooks
        hooks = [hook for part in _parts(module) for table in tables for hook in table(part)]
        if set(_own_names(module)) != set(stacks) or any(map(_is_users, hooks)):
            return None
        found = cls(module, stacks)
        if any(len(stack) != module.num_experts for stack in found.tensors[: len(stacks)]):
            return None
        trial = found._trial()
        is_bare = len(found.tensors) == len(stacks) and not getattr(module, "has_post_expert_norm", False)
        found.form = found.form._replace(is_separable=is_bare and trial.by_column)
        return found if trial.by_row else None

    def activate(self, projected: Tensor) -> Tensor:
        return (self.module._apply_gate if self.module.has_gate else self.module.act_fn)(projected)

    def _trial(self) -> _Trial:
        """Made again if the module's activation, its mode or one of its settings has changed."""
        module, parts = self.module, _parts(self.module)
        gate = vars(module).get("_apply_gate", type(module)._apply_gate)
        # A method would hold its module, and so keep this entry alive for ever.
        functions = [getattr(function, "__func__", function) for function in (gate, vars(module).get("act_fn"))]
        settings = [value for each in (module, *parts) for value in vars(each).values() if type(value) in _SETTINGS]
        key = [*functions, *parts, *settings]
        if module not in _trials or _trials[module][0] != key:
            _trials[module] = key, self._try_activation()
        return _trials[module][1]

    def _try_activation(self) -> _Trial:
        """It is any Python, so it is run: on a few rows, and on uneven pieces of them and of their width."""
        form, count = self.form, len(self.form.stacks)
        width = form.inner_width(self.tensors[1])
        with _torch.dispatch.unobserved(), _torch.dispatch.no_autocast(), torch.no_grad():
            whole = torch.arange(5 * form.blocks * width * form.run, dtype=torch.float32, device="cpu").sin()
            whole = whole.view(5, form.blocks, width, form.run)

            def keeps_apart(dim: int, cut: int) -> bool | None:
                try:
                    pieces = [self.activate(piece.flatten(1).clone()) for piece in whole.tensor_split([cut], dim)]
                    together = self.activate(whole.flatten(1).clone())
                    return torch.allclose(torch.cat(pieces, min(dim, 1)), together, atol=1e-6, equal_nan=True)
                except Exception:  # it insists on its width, or on its device
                    return None

            shared = [
                whole.new_ones(t.shape, dtype=None if t.is_floating_point() else t.dtype) for t in self.tensors[count:]
            ]
            with self.holding([*self.tensors[:count], *shared]), torch.random.fork_rng(devices=[]):
                state = torch.get_rng_state()
                by_row, by_column = keeps_apart(0, 2) is not False, bool(keeps_apart(2, width // 3))
                # Ranks have different numbers of rows, so random draws would also put their generators out of step.
                return _Trial(by_row and torch.equal(state, torch.get_rng_state()), by_column)

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[Tensor], numbers: Tensor | None = None) -> Iterator[None]:
        """Have the module read these in place of its own. `numbers` say which experts they are, if not all."""
        module = self.module
        shadows: list[tuple[Any, str, Any]] = [(module, "num_experts", len(tensors[0]))]
        shadows += [(*place, tensor) for place, tensor in zip(self._places, tensors, strict=True)]
        if numbers is not None and getattr(module, "has_post_expert_norm", False):
            norm: Callable[..., Tensor] = module._apply_post_expert_norm
            shadows.append((module, "_apply_post_expert_norm", lambda rows, index: norm(rows, numbers[index])))
        before = {owner: (type(owner), dict(vars(owner))) for owner, *_ in shadows}
        try:
            for owner in filter(parametrize.is_parametrized, before):
                # A parametrization is a property of a subclass, which would win over an attribute.
                owner.__class__ = parametrize.type_before_parametrizations(owner)
            for owner, name, value in shadows:
                vars(owner)[name] = value
            yield
        finally:
            for owner, name, _ in shadows:
                kind, attributes = before[owner]
                owner.__class__ = kind
                vars(owner).pop(name, None)
                vars(owner).update({name: attributes[name]} if name in attributes else {})
