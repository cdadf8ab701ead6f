"""One microbatch under a schedule: its forward and its backward, and what its moves mean for the order of the rest.

Where a rank has one stage, a forward runs whole, and forwards run in one process's order. So Python's own state and the
generators are one process's. Where it has two, a forward pauses between them. The last rank's never does, and every
value is compared with that rank's idea of it. The generators are set to where one process would have them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.errors import UnsupportedError
from oarlock.layout import Mesh
from oarlock.parallel.pipeline import pausing
from oarlock.parallel.pipeline.changes import Assignment, Watch
from oarlock.parallel.pipeline.cutting import blocks_of
from oarlock.parallel.pipeline.pausing import Coroutine, States
from oarlock.tensor.dispatch.fingerprints import scan
from oarlock.tensor.local import shard_of, spec_of
from oarlock.tensor.replica_check import digest_of
from oarlock.tensor.resharding.grad_buckets import GradStore
from oarlock.tensor.stages.flow import Flow, current
from oarlock.tensor.stages.mesh import leaf_hooks
from oarlock.tensor.stages.moves import Move, last_write, line_of
from oarlock.tensor.stages.skipping import Skipper, State
from oarlock.tensor.stages.weight_grads import add_gradient


@dataclass
class Shared:
    """By the microbatches of one call."""

    loss_fn: Callable[[Any], Tensor]
    schedule: str | None
    """If none was asked for, the model's."""
    splits_backward: bool
    whole: Mesh | None = None
    """The pipeline's mesh, once a value has moved in it."""
    stages: int = 0
    second: int | None = None
    """This rank's second stage, if it has two."""
    learned: dict[Any, Any] = field(default_factory=dict)
    key: Any = None
    draws: tuple[int, ...] | None = None
    """If forwards pause: how many random numbers each draws after that."""
    next_states: States | None = None
    """Those of the generators at the end of the latest forward, which may not have got there yet."""
    lent: dict[tuple, tuple[Any, Any]] = field(default_factory=dict)
    """Weights that another stage uses too, each with its copy there."""
    skipper: Skipper = field(default_factory=Skipper)
    watch: Watch = field(default_factory=Watch)
    latest: int | None = None
    """The tag of the microbatch whose forward ran last."""
    waiting: list["Microbatch"] = field(default_factory=list)
    """Those that have begun, and whose backward has not ended."""
    is_disturbed: bool = False
    """Whether a part of a forward has changed what the blocks on this rank's other stage can read."""

    @property
    def ranks(self) -> int:
        return len(line_of(self.whole)) if self.whole else 0

    @property
    def place(self) -> int:
        return line_of(self.whole).index(comm.rank()) if self.whole and self.ranks else 0


def _surroundings(roots: Sequence[Any], in_backward: bool = False) -> State:
    from oarlock.parallel.pipeline.surroundings import Surroundings  # only a pipeline pays for loading `static`

    return Surroundings(roots, in_backward)


class _BackwardCode:
    """Functions of the program that one backward will call. Later forwards must leave what they read as it is."""

    def __init__(self, *functions: Any) -> None:
        self._functions = {id(function): function for function in functions}
        self._state: State | None = None
        self._changed: str | None = None

    def add(self, function: Any) -> None:
        self._functions[id(function)], self._state = function, None

    def mark(self) -> bool:
        """Whether there is anything to check."""
        if self._changed or not self._functions:
            return False
        self._state = self._state or _surroundings([*self._functions.values()], in_backward=True)
        self._state.mark()
        return True

    def check(self) -> None:
        self._changed = self._state.change() if self._state else None

    def refuse_change(self, reader: str) -> None:
        if self._changed:
            raise UnsupportedError(
                f"forward_backward: a later microbatch's forward has changed what {reader} can read ({self._changed}). "
                "Keep each microbatch's value for its backward: in ctx, in the hook's closure, or on a module."
            )


class Microbatch(Flow):
    is_scheduled = True

    def __init__(self, shared: Shared, data: Any, tag: int, on_thread: bool, is_first: bool) -> None:
        super().__init__()
        self.shared, self.data, self.tag, self.depth, self.is_first = shared, data, tag, 1, is_first
        self.defers_weights = shared.splits_backward
        self.coroutine = Coroutine() if on_thread else None
        self.loss: Any = None
        self.is_done = False
        self.goes_back = False
        """Whether its backward must follow its forward at once, as when it needs an earlier rank's first."""
        self.assignments: list[Assignment] = []
        """What its forward did to the models' attributes."""
        self.writes_unseen = False
        """Whether that wrote to a weight or a buffer through `.data`."""
        self.is_regular = True
        """Whether its values only went forward, to the stage that the program had reached."""
        self.draws: tuple[int, ...] | None = None
        self.owed: list[tuple[Tensor, Tensor, Tensor]] | None = None
        """Where the running step leaves the weights' gradients, unless they are to be added at once."""
        self._reach, self._may_pause, self._reads = 0, False, False
        self._at_second: States | None = None
        self._repeatable: set[int | None] = set()
        self._read: set[tuple[int, int]] = set()
        """The fingerprints of the operands of the calls that checkpointing may run again."""
        self._watched: list[State] = []
        self._backwards, self._hooks = _BackwardCode(), _BackwardCode(*leaf_hooks)
        shared.waiting.append(self)

    @property
    def pauses(self) -> bool:
        return self.shared.draws is not None

    def forward(self) -> None:
        """Until it ends or pauses. Once it has ended this does nothing, and so with `backward`."""
        if self.loss is not None:
            return
        watch, self.shared.latest = self.shared.watch, self.tag
        earlier = self.shared.waiting[: self.shared.waiting.index(self)]
        exposed = [code for each in earlier for code in (each._backwards, each._hooks) if code.mark()]
        watch.begin()
        self._run(self._forward)
        for code in exposed:
            code.check()
        self.assignments += watch.assignments()
        if writes := watch.writes(self.opened):
            self.goes_back, self.is_regular, self.writes_unseen = True, False, not all(writes)
            if self.shared.draws is not None:
                raise _changed("wrote to a weight or a buffer")

    def backward(self) -> None:
        if self.is_done:
            return
        self._backwards.refuse_change("a custom Function's backward")
        is_reordered = self.shared.ranks and not self.goes_back
        before = pausing.random_states() if is_reordered else None
        self._run(self._backward)
        if before is not None and not pausing.are_same(before, pausing.random_states()):
            raise UnsupportedError(
                "forward_backward: backward drew random numbers, and under a schedule they would not be one process's. "
                "Draw them in forward, or call backward() for each microbatch yourself."
            )

    def close(self) -> None:
        if self.coroutine is not None:
            self.coroutine.close()

    def _run(self, function: Callable[[], None]) -> None:
        call = functools.partial(self._as_current, function)
        call() if self.coroutine is None else self.coroutine.run(call)

    def _as_current(self, function: Callable[[], None]) -> None:
        outer, current.flow = current.flow, self
        try:
            # On a GPU's own thread, a backward pass from a plain loss would be no part of this flow.
            with torch.autograd.set_multithreading_enabled(False):
                function()
        finally:
            current.flow = outer

    def _forward(self) -> None:
        shared = self.shared
        if shared.next_states is not None:
            pausing.set_random_states(shared.next_states)
        self._watch(shared.second)
        loss, self.data = shared.loss_fn(self.data), None
        if not isinstance(loss, Tensor):
            raise TypeError(f"forward_backward: loss_fn returned a {type(loss).__name__}. Return the loss, a scalar.")
        if self._at_second is not None:
            self._check_watched()
            self._count_draws(self._at_second)
        elif shared.next_states is not None:
            shared.next_states = pausing.random_states()
        # The next forward would wait for the last stage, whose backward may wait for a value from the first.
        self.goes_back |= self._reads and self.functions > 0
        self.loss = loss

    def _watch(self, stage: int | None) -> None:
        """While a forward pauses, others run up to their second stage, or on from there."""
        shared = self.shared
        is_needed = shared.second is not None and shared.schedule != "1f1b" and not shared.is_disturbed
        self._watched = shared.skipper.states_on(stage) if stage is not None and is_needed else []
        for state in self._watched:
            state.mark()

    def _check_watched(self) -> None:
        if name := next(filter(None, (state.change() for state in self._watched)), None):
            self.is_regular, self.shared.is_disturbed = False, True
            if self.pauses:
                raise _changed(f"changed what a block on another stage can read ({name})")

    def _count_draws(self, before: States) -> None:
        if (draws := self.shared.draws) is None:
            self.draws = pausing.draws_between(before, pausing.random_states())
        elif not pausing.are_same(pausing.advanced(before, draws), pausing.random_states()):
            raise _changed("drew another count of random numbers")

    def _backward(self) -> None:
        self._may_pause = True
        self.loss.backward()
        self.loss, self.is_done = self.loss.detach(), True
        self._repeatable.clear()
        self._read.clear()
        self._backwards, self._hooks = _BackwardCode(), _BackwardCode()
        self.shared.waiting.remove(self)
        self.close()

    def calling(self, model: Any) -> None:
        self.shared.skipper.take(model, blocks_of, _surroundings)

    def applying(self, function: Any) -> None:
        super().applying(function)
        self._backwards.add(function.backward)

    def hooking(self, hook: Callable[..., Any]) -> None:
        self._hooks.add(hook)

    def hook_returned(self) -> None:
        self._hooks.refuse_change("a gradient hook")

    def entering(self, entrance: Any, training: bool) -> None:
        shared = self.shared
        if not self.is_first or shared.key is not None or shared.whole not in (None, entrance.mesh.whole):
            return
        shared.whole, shared.stages, shared.learned = entrance.mesh.whole, entrance.stages, entrance.learned
        shared.schedule = shared.schedule or entrance.schedule
        shared.key = getattr(shared.loss_fn, "__code__", type(shared.loss_fn)), training
        if shared.place < shared.ranks - 1 < shared.stages - 1:
            shared.second = shared.stages - 1 - shared.place
        if self.coroutine is not None and self.is_regular and shared.schedule != "1f1b":
            shared.draws = shared.learned.get(shared.key)

    def moving(self, move: Move, tracked: bool) -> None:
        shared, source, target = self.shared, move.source, move.target
        if self.is_first and shared.whole is None:
            shared.whole = move.whole
        is_between = source is not None and target is not None and move.whole == shared.whole
        # A reentrant checkpoint moves its values with no gradient, and then again in backward.
        self.goes_back |= source.place > target.place if is_between else tracked
        self._reads |= target is None
        if not is_between or not source.index < target.index >= self._reach:
            self.is_regular = False
            if shared.draws is not None:
                raise _changed("read a stage's values, or went back to an earlier stage")
            return
        self._reach = target.index
        if shared.second is not None and self._reach >= shared.second and self._at_second is None:
            self._at_second = pausing.random_states()
            self._check_watched()
            if shared.draws is not None and self.coroutine is not None:
                shared.next_states = pausing.advanced(self._at_second, shared.draws)
                self.coroutine.pause()
                pausing.set_random_states(self._at_second)
            self._watch(shared.place)

    def moving_back(self, move: Move) -> None:
        second, is_pausing = self.shared.second, self.shared.draws is not None
        if is_pausing and second and self._may_pause and self.coroutine and move.target and move.target.index < second:
            self._may_pause = False
            self.coroutine.pause()

    def lend(self, weight: Any, mesh: Any, move: Callable[[Any, Any], Any]) -> Any:
        """It travels once for all microbatches, and so does its gradient, unless a hook must see each whole."""
        if not all(isinstance(hook, GradStore) for hook in _torch.autograd.gradient_hooks(shard_of(weight))):
            return move(weight, mesh)
        key = id(weight), id(mesh), last_write(weight), weight.requires_grad, torch.is_inference_mode_enabled()
        if key not in self.shared.lent:
            with torch.no_grad():
                copy = move(weight, mesh)
            _torch.tensors.mark_parameter(copy.requires_grad_(weight.requires_grad))
            self.shared.lent[key] = weight, copy
        return self.shared.lent[key][1]

    def differentiating(self, inputs: list[Tensor]) -> None:
        if any(weight is tensor for weight, _ in self.shared.lent.values() for tensor in inputs):
            raise UnsupportedError(
                "forward_backward: loss_fn asks autograd.grad for a weight that two stages use, whose gradient is "
                "added up only at the end. Call backward() for each microbatch yourself."
            )

    def using_gradient(self) -> None:
        if self.loss is None and not self.is_first and _torch.autograd.backward_id() < 0:
            raise UnsupportedError(
                "forward_backward: loss_fn uses a parameter's .grad, but in a pipeline the earlier microbatches' "
                "backward may not have run yet. Use it after forward_backward, or call backward() for each yourself."
            )

    def repeatable(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
        """State that no module holds, such as a global, cannot be set back. A call's operands show it."""
        if self.loss is not None and (self.shared.latest == self.tag or not _torch.autograd.is_recomputing()):
            return
        parents: list[int] = []
        numbers: list[Any] = []
        plains: list[Tensor] = []
        operand = scan((*args, *kwargs.values()), parents, numbers, plains)
        if operand is None or (spec := spec_of(operand)).coordinate is None:
            return
        # Where a block was skipped in forward, its calls on the whole mesh are missing too.
        key = hash((name, *numbers, *map(digest_of, plains))) if spec.stage and (numbers or plains) else None
        operands = set(zip(parents[::2], parents[1::2], strict=True))
        if self.loss is None:
            self._repeatable.add(key)
            self._read |= operands
            return
        # What the region computes again has new fingerprints, so only those that a later forward read are wrong.
        new, later = operands - self._read, (each._read for each in self.shared.waiting if each.tag < self.tag)
        if (key is not None and key not in self._repeatable) or (new and not all(map(new.isdisjoint, later))):
            raise UnsupportedError(
                f"forward_backward: in a checkpointed region, {name} got other numbers or tensors than in forward. A "
                "later microbatch has changed state that the region reads: pass that as an argument."
            )

    def put_off(self, weight: Tensor, rows: Tensor, columns: Tensor) -> bool:
        if self.loss is None:  # a backward pass of loss_fn's own
            return False
        if self.owed is not None:
            self.owed.append((weight, rows, columns))
        elif weight.is_leaf and weight.grad is not None:
            add_gradient(weight, rows, columns)
        else:
            return False
        return True


def _changed(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"forward_backward: this microbatch {what}, unlike those of the call before, so its two stages on a rank "
        "cannot be interleaved with the others'. Cut the model into one stage a rank, or give schedule='1f1b'."
    )
