"""Guard the step of a user's own optimizer, which may hold aliases of its parameters, or run autograd.

While a parameter is swapped for its shard, neither an earlier alias of it nor an earlier graph leads to that shard.
"""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.parallel.stale_aliases import Aliases, Place
from oarlock.parallel.zero.step import ShardedStep, SwappedParameter
from oarlock.tensor import DistTensor
from oarlock.tensor.local import shard_of, write_counter
from oarlock.tensor.spec import Spec

_AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def is_custom(optimizer_class: type) -> bool:
    return not _torch.optim.without_step_hooks(optimizer_class).__module__.startswith("torch.optim.")


class GuardedStep(ShardedStep):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._modes = contextlib.ExitStack()
        self._writes: list[tuple[Any, int]] = []
        self._starts: list[Place] = []

    def start(self, splits: Iterable[tuple[DistTensor, Spec]]) -> None:
        # A parameter that the optimizer holds an alias of stays whole, which costs more and is always right.
        aliased = _held_aliases(self._optimizer)
        super().start((p, split) for p, split in splits if write_counter(p) not in aliased)
        if self._swapped:
            self._modes.enter_context(_NoEarlierGraphs({id(shard_of(each.own)) for each in self._swapped}))
        self._writes = [(c, c.writes) for each in self._swapped if (c := write_counter(each.own)) is not None]
        self._starts = [Place(each.parameter) for each in self._swapped]

    def end(self, stepped: bool, gather: bool = True) -> None:
        self._modes.close()
        writes, self._writes = self._writes, []
        missed = any(counter.writes != before for counter, before in writes)
        places = [place for pair in zip(self._swapped, self._starts, strict=False) for place in _places(*pair)]
        super().end(stepped, gather)
        # The shards are gone by now, but for those that the step has kept an alias of.
        aliases = Aliases()
        for parameter, place in places:
            aliases.watch(parameter, place)
        aliases.search()
        for parameter, _ in places:
            aliases.redirect(parameter)
        if missed:
            raise UnsupportedError(
                "shard_optimizer: at stages 1 and 2, step() wrote to a parameter through a view that was taken before "
                "it. Keep such views in the optimizer's state or attributes, or take them inside step()."
            )


def _places(swapped: SwappedParameter, start: Place) -> list[tuple[Tensor | None, Place]]:
    """The parameter's shard, and the one that it started the step with if `.data` has been assigned since."""
    parameter = swapped.parameter
    now = (parameter, Place(parameter))
    return [now] if write_counter(parameter) is swapped.value.counter else [now, (None, start)]


def _held_aliases(optimizer: Optimizer) -> set[Any]:
    """The write counters of the parameters that the optimizer holds a view or a `.data` of."""
    parameters = {id(p) for group in optimizer.param_groups for p in group["params"]}
    held = _torch.tree.tensors_in(vars(optimizer), objects=1)
    return {write_counter(t) for t in held if isinstance(t, DistTensor) and id(t) not in parameters} - {None}


class _NoEarlierGraphs(TorchFunctionMode):
    """Refuses to differentiate a graph that leads to a leaf which is swapped out. `leaves` has their ids."""

    def __init__(self, leaves: Collection[int]) -> None:
        super().__init__()
        self._leaves = leaves

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func in _AUTOGRAD and self._is_earlier(_torch.tree.tensors_in(args[0])):
            raise UnsupportedError(
                "shard_optimizer: at stages 1 and 2, step() cannot differentiate a graph that was built before it. "
                "Call backward() before step(), or in a closure that you pass to it, or use stage 3."
            )
        return func(*args, **(kwargs or {}))

    def _is_earlier(self, outputs: Iterable[Tensor]) -> bool:
        nodes = [shard_of(output).grad_fn for output in outputs]
        if None in nodes:  # such as a gradient from `create_graph`, whose shard has no history
            return True
        seen = set(nodes)
        while nodes:
            node = nodes.pop()
            if id(_torch.autograd.leaf_of(node)) in self._leaves:
                return True
            fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= fresh
            nodes += fresh
        return False
