"""`ol.forward_backward`: run the microbatches in the order of a schedule, and end the step alike on all ranks."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.errors import CommError, LayoutError, UnsupportedError
from oarlock.parallel.pipeline import changes, pausing
from oarlock.parallel.pipeline.microbatch import Microbatch, Shared
from oarlock.parallel.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Step, orders, read_schedule
from oarlock.tensor.local import layout_of
from oarlock.tensor.ops.agreement import comparing_later
from oarlock.tensor.resharding.grad_buckets import accumulating
from oarlock.tensor.stages import mesh as stages
from oarlock.tensor.stages import messages
from oarlock.tensor.stages.flow import Flow, current
from oarlock.tensor.stages.moves import line_of, move, shared
from oarlock.tensor.stages.weight_grads import add_gradient

Batch = TypeVar("Batch")
_NAMES = {FORWARD: "the forward", BACKWARD: "the backward", WEIGHTS: "the weights' gradients"}


class _Tags:
    next = Flow.tag - 2
    """No two calls share one, so what a failed call left unread is never taken for another's."""


def forward_backward(
    loss_fn: Callable[[Batch], Tensor], microbatches: Iterable[Batch], schedule: str | None = None
) -> list[Tensor]:
    """Do what `for m in microbatches: loss_fn(m).backward()` does, and return the losses. Every rank calls it.

    The stages of a pipeline work on different microbatches at once. Data-parallel gradients are summed once, at the
    end, except at ZeRO stages 2 and 3, where a rank keeps only its part of them.

    Args:
        loss_fn: Takes a microbatch, and returns a scalar. Divide by their number here, for a mean.
        microbatches: Whole batches, the same on every rank. They may differ in shape.
        schedule: "1f1b", "interleaved" or "zero_bubble", which is the default. All give the same numbers.

    Returns:
        Each microbatch's loss, detached. Any rank may read them alone.

    Raises:
        LayoutError: The schedule is unknown.
        CommError: Ranks have different numbers of microbatches, or another rank has failed.

    Example:
        >>> model = ol.parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), ol.init_mesh(pp=2))
        >>> losses = ol.forward_backward(lambda x: model(x).mean() / 3, torch.ones(6, 4).chunk(3))
        >>> len(losses), model[1].bias.grad.item()
        (3, 1.0)
    """
    if current.flow.is_scheduled:
        raise UnsupportedError("forward_backward was called by its own loss_fn. Give one call all the microbatches.")
    if isinstance(microbatches, Tensor | dict) or not isinstance(microbatches, Iterable):
        raise LayoutError(
            f"forward_backward: microbatches is a {type(microbatches).__name__}. Give a list of batches, such as "
            "[batch] or x.chunk(4)."
        )
    batches = list(microbatches)
    first_tag = _agree(len(batches), schedule)
    schedule = None if schedule is None else read_schedule(schedule)
    return _Run(loss_fn, batches, schedule, first_tag).run() if batches else []


def _agree(count: int, schedule: Any) -> int:
    own = [count, repr(schedule), _Tags.next]
    counts, schedules, tags = zip(*_world().gather_json(own, "forward_backward"), strict=True)
    _Tags.next = min(tags) - 2 * (max(counts) + 1)
    for what, values in (("microbatches", counts), ("as the schedule", schedules)):
        if other := next((rank for rank, value in enumerate(values) if value != values[0]), None):
            raise CommError(
                f"forward_backward: rank 0 has {values[0]} {what}, and rank {other} has {values[other]}. Give every "
                "rank the same list of whole microbatches, and the same schedule."
            )
    return min(tags)


def _world() -> comm.Group:
    return comm.group_of(tuple(range(comm.world_size())))


class _Run:
    def __init__(
        self, loss_fn: Callable[[Any], Tensor], batches: list[Any], schedule: str | None, first_tag: int
    ) -> None:
        self.batches = batches
        self.tags = range(first_tag, first_tag - 2 * (len(batches) + 1), -1)
        self.shared = Shared(loss_fn, schedule, splits_backward=read_schedule(schedule) == "zero_bubble")
        self.started: list[Microbatch] = []
        self.owed: dict[tuple[int, int], list[Any]] = {}
        self.step: Step | None = None

    def run(self) -> list[Tensor]:
        with comparing_later(), self._naming_failures():
            with accumulating(), _torch.patches.noting_data(_note_data) if stages.known else contextlib.nullcontext():
                for step in self._steps():
                    self._take(step)
            self.step = None
            losses = self._finish()
        self.shared.skipper.compare()
        self._learn()
        return losses

    def _steps(self) -> Iterator[Step]:
        """Every order begins with the first forward, which shows what pipeline the model is."""
        state, count = self.shared, len(self.batches)
        yield Step(FORWARD, 0, _first_stage())
        if state.ranks:
            stages = state.ranks if state.draws is None else state.stages
            steps = orders(read_schedule(state.schedule), state.ranks, stages, count)[state.place][1:]
        else:
            steps = tuple(Step(kind, i, 0) for i in range(count) for kind in (FORWARD, BACKWARD))[1:]
        self.owed = {step[1:]: [] for step in steps if step.kind == WEIGHTS}
        for step in (*steps, None):
            last = self.step
            if last and last.kind == FORWARD and state.draws is None and self.started[-1].goes_back:
                yield from (Step(BACKWARD, i, last.stage) for i, each in enumerate(self.started) if not each.is_done)
            if step is not None:
                yield step

    def _take(self, step: Step) -> None:
        kind, i, _ = self.step = step
        if i == len(self.started):
            on_thread = self.shared.draws is not None if i else self._may_pause()
            self.started.append(Microbatch(self.shared, self.batches[i], self.tags[2 * i], on_thread, not i))
        microbatch = self.started[i]
        if kind == FORWARD:
            microbatch.forward()
            if microbatch.writes_unseen and not all(each.is_done for each in self.started[:i]):
                raise UnsupportedError(
                    "forward_backward: this microbatch used the .data of a weight or a buffer, which the one before it "
                    "did not, and still needs for its backward. Write between calls, or in every microbatch."
                )
        elif kind == BACKWARD:
            microbatch.owed = self.owed.get(step[1:])
            with changes.undone([each for later in self.started[i + 1 :] for each in later.assignments]):
                microbatch.backward()
            microbatch.owed = None
            for each in self.started[i : i + 2] if microbatch.is_done else ():
                each.assignments.clear()  # they hold the attributes' earlier values
        else:
            owed = self.owed.pop(step[1:])
            while owed:
                add_gradient(*owed.pop())

    def _may_pause(self) -> bool:
        has_two = any(stage.index != stage.place for stage in stages.known.values())
        return has_two and self.shared.schedule != "1f1b" and pausing.is_possible()

    def _finish(self) -> list[Tensor]:
        state, ending = self.shared, Flow()
        if state.next_states is not None:
            pausing.set_random_states(state.next_states)
        ending.tag, ending.depth = self.tags[-2], 1
        outer, current.flow = current.flow, ending
        try:
            for weight, copy in state.lent.values():
                if copy.grad is not None:
                    torch.autograd.backward(weight, move(copy.grad, layout_of(weight).mesh))
            losses = [shared(microbatch.loss) for microbatch in self.started]
        finally:
            current.flow = outer
        # A rank that has failed would not come to the collectives that follow.
        for group, others in _lines([state.whole] if state.whole else []):
            for rank in others:
                messages.send(group, None, rank, self.tags[-1], 0)
            for rank in others:
                messages.receive(group, Tensor, rank, self.tags[-1], 0)
        return losses

    def _learn(self) -> None:
        """A program's first call runs whole forwards, and shows whether later ones can pause theirs."""
        state = self.shared
        if state.whole is None or state.draws is not None or not 0 < state.ranks < state.stages:
            return
        counts = {each.draws if state.second else () for each in self.started}
        is_fit = len(counts) == 1 and None not in counts and all(each.is_regular for each in self.started)
        if all(comm.group_of(state.whole.ranks).gather_json(is_fit, "forward_backward")):
            state.learned[state.key] = counts.pop()

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.shared.learned.pop(self.shared.key, None)
            if self.step is None:
                where = "the end of the schedule"
            else:
                where = f"{_NAMES[self.step.kind]} of microbatch {self.step.microbatch}"
                where += f", on stage {self.step.stage}" * bool(stages.known)
            news = f"rank {comm.rank()} stopped in {where}: {type(error).__name__}: {str(error)[:2000]}"
            for group, others in _lines(stage.whole for stage in stages.known.values()):
                messages.send_error(group, news, others, self.tags)
            if isinstance(error, CommError):
                raise CommError(f"forward_backward stopped in {where}: {error}") from error
            error.add_note(f"forward_backward stopped in {where}.")
            raise
        finally:
            for microbatch in reversed(self.started):
                microbatch.close()
            self.shared.skipper.release(has_failed=sys.exception() is not None)


def _note_data(tensor: Tensor) -> None:
    if current.flow.is_scheduled:
        current.flow.opened.append(id(tensor))


def _first_stage() -> int:
    """This rank's, in the latest pipeline."""
    own = [stage.place for stage in stages.known.values() if stage.is_here]
    return own[-1] if own else 0


def _lines(meshes: Iterable[Any]) -> Iterator[tuple[comm.Group, list[int]]]:
    """For each of these pipelines, its group, and this rank's counterparts in the other stages."""
    for whole in dict.fromkeys(meshes):
        if line := line_of(whole):
            yield comm.group_of(whole.ranks), [rank for rank in line if rank != comm.rank()]
