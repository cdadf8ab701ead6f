"""Move a tensor between a pipeline's stages, or between one stage and all. Differentiable.

A shard goes as it is to the rank that stands at the same place in the other stage. A tensor on the whole mesh is on
every stage already, so only its gradient has to travel.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.comm.pairing import trail
from oarlock.comm.pairing.signature import digest, origin
from oarlock.errors import UnsupportedError
from oarlock.layout import REPLICATE, Layout, Mesh
from oarlock.tensor import views
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.spec import Spec, spec_for
from oarlock.tensor.stages import messages
from oarlock.tensor.stages.flow import changed_ways, current
from oarlock.tensor.stages.placeholders import reach_leaves

_ARRIVED = "_oarlock_arrived"
"""An attribute of a placeholder: the values that came for it in a checkpointed region, for its second pass."""


def layout_on(mesh: Mesh, layout: Layout) -> Layout:
    """The same placements, on a stage or on the whole mesh."""
    axis = mesh.axis("pp")
    placements = tuple(REPLICATE if i == axis else at for i, at in enumerate(layout.placements))
    return Layout(mesh, layout.shape, placements, tuple(i for i in layout.order if i != axis))


def line_of(whole: Mesh) -> tuple[int, ...]:
    """This rank and its counterparts in the other stages."""
    coordinate = whole.coordinate(comm.rank())
    return () if coordinate is None else whole.line(whole.axis("pp"), coordinate)


class Move:
    """One spec's way to another mesh, as this rank sees it. `source` and `target` are stages, or None for all."""

    def __init__(self, spec: Spec, mesh: Any) -> None:
        self.source: Any = spec.stage
        self.target: Any = mesh if hasattr(mesh, "whole") else None
        self.whole: Any = (spec.stage or mesh).whole
        line = line_of(self.whole)
        self._start, self._end = (line if at is None else line[at.place :][:1] for at in (self.source, self.target))
        self.travels = self.source is not None and (self.target is None or self.source.place != self.target.place)
        """Whether the value is sent. Its gradient may be, even if not."""
        layout, used = layout_on(mesh, spec.layout), spec.compute_layout
        strides = spec.placed(spec.layout).strides if self.travels else spec.strides
        self.spec = spec_for(layout, spec.dtype, spec.device, strides, used and layout_on(mesh, used))
        self.salt = digest(f"{layout.shape} {layout.placements} {layout.order} {spec.dtype}")
        self._shape = spec.local_shape if spec.coordinate is not None else self.spec.local_shape

    def carry(self, local: Tensor, fingerprint: int) -> Tensor:
        arrived = self._pass(local, self._start, self._end, current.flow.tag, fingerprint)
        if arrived is None:
            return self.placeholder()
        return self.spec.compact_copy(local) if arrived is local and self.travels else arrived.detach()

    def carry_back(self, grad: Tensor | None, fingerprint: int) -> Tensor | None:
        grad = grad.to_dense() if grad is not None and grad.is_sparse else grad
        return self._pass(grad, self._end, self._start, current.flow.tag - 1, fingerprint)

    def placeholder(self) -> Tensor:
        return self.spec.meta()

    def _pass(self, local: Tensor | None, start: tuple, end: tuple, tag: int, fingerprint: int) -> Tensor | None:
        rank = comm.rank()
        if rank in start:
            for other in end:
                if other not in start:
                    messages.send(comm.group_of(self.whole.ranks), local, other, tag, fingerprint)
            return local if rank in end else None
        if rank not in end:
            return None
        return messages.receive(comm.group_of(self.whole.ranks), self._blank, start[0], tag, fingerprint)

    def _blank(self) -> Tensor:
        return self.spec.blank(self._shape, self.spec.dtype, self.spec.device)


_move_of = functools.lru_cache(maxsize=1024)(Move)
world.on_change.append(_move_of.cache_clear)


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, move: Move, fingerprint: int) -> Tensor:
        ctx.move, ctx.fingerprint, ctx.is_placeholder = move, fingerprint, local.is_meta
        ctx.set_materialize_grads(False)
        return move.carry(local, fingerprint)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if ctx.is_placeholder or torch.is_grad_enabled():
            reach_leaves(ctx, grad)
        current.flow.moving_back(ctx.move)
        return ctx.move.carry_back(grad, ctx.fingerprint), None, None


_cross = _torch.autograd.native_apply(_Cross)


def move(x: Any, mesh: Any) -> DistTensor:
    """`x` on one stage or on the whole mesh. It may share memory with `x`, which may be plain."""
    whole, flow = getattr(mesh, "whole", mesh), current.flow
    if flow.plain_module:
        raise changed_ways(flow.plain_module, "read a value that all stages must fetch together")
    if type(x) is not DistTensor:
        x = reshard_to(x, Layout.replicated(whole, x.shape))
    if x._spec.stage is None and x._spec.layout.placements[axis := whole.axis("pp")] != REPLICATE:
        flow.moves += 1
        x = reshard_to(x, x._spec.layout.with_placement(axis, REPLICATE))
    if x._spec.stage is (None if mesh is whole else mesh):
        return x
    if _torch.dispatch.is_recorded():
        raise UnsupportedError("to_static cannot trace a pipeline. Run the model as it is, or give 'pp' one rank.")
    how, local = _move_of(x._spec, mesh), x._local
    tracked = local.requires_grad and torch.is_grad_enabled()
    state = origin.state
    fingerprint = hash((x._made, x._writes.last, state.fingerprint * state.is_inside, how.salt))
    flow.moves += how.travels or tracked
    if not how.travels and not tracked:
        arrived = how.carry(local, fingerprint)
    elif _torch.autograd.backward_id() >= 0 and _torch.autograd.is_checkpointing():
        arrived = _again(local, how).requires_grad_(tracked)
    else:
        arrived = _once(x, how, tracked, fingerprint)
        if how.travels and _torch.autograd.is_checkpointing():
            vars(local).setdefault(_ARRIVED, {})[how.target] = arrived.detach()
    result = wrap(arrived, how.spec)
    result._made = trail.note("a move between stages", 0, (x._made, x._writes.last))
    result._exposed = x._exposed and not how.travels
    return result


def _once(x: DistTensor, how: Move, tracked: bool, fingerprint: int) -> Tensor:
    """A mask or an encoder's output travels to each stage once, however many layers use it."""
    local, key, stamp = x._local, (how.target, tracked, torch.is_inference_mode_enabled()), views.stamp_of(x)
    entry = (x._reshards or {}).get(key)
    if entry is not None and entry[:2] == (stamp, _torch.tensors.version(entry[2])):
        return entry[2]
    current.flow.moving(how, tracked)
    arrived = _cross(local, how, fingerprint) if tracked else how.carry(local, fingerprint)
    if not (x._exposed or isinstance(x, torch.nn.Parameter) or (local.is_leaf and local.requires_grad)):
        views.watch(x, arrived, kept=True)
        x._reshards = {**(x._reshards or {}), key: (views.stamp_of(x), _torch.tensors.version(arrived), arrived)}
    return arrived


def _again(local: Tensor, how: Move) -> Tensor:
    """Only the ranks that saved something run a checkpointed region again, so nothing may travel."""
    if how.spec.coordinate is None:
        return how.placeholder()
    if not local.is_meta:
        return how.spec.compact_copy(local.detach()) if how.travels else local.detach()
    if (arrived := vars(local).get(_ARRIVED, {}).get(how.target)) is None:
        raise UnsupportedError(
            "checkpoint: this region needs values from another stage of the pipeline, and cannot be run again alone. "
            "Checkpoint each block by itself, as parallelize(recompute=True) does, and leave out those whose shapes "
            "depend on their values."
        )
    return arrived.detach()


def runs_everywhere() -> bool:
    """In backward, only a stage's own ranks run its tensors' hooks, and checkpointed regions that are not reentrant."""
    running = _torch.autograd.backward_id()
    return running < 0 or (current.flow.common_pass == running and not _torch.autograd.is_checkpointing())


def shared(value: Any) -> Any:
    """A stage's tensor on all stages. Any other value is returned as it is."""
    stage = value._spec.stage if type(value) is DistTensor else None
    return value if stage is None else move(value, stage.whole)


def copy_of(x: DistTensor, mesh: Mesh) -> DistTensor:
    """`move`, for a result that the program will take for `x` itself. A write to either makes the other unusable."""
    if (result := move(x, mesh)) is not x:
        own, theirs = x._own_writes(), result._own_writes()
        own.twins, theirs.twins = (*own.twins[-8:], theirs), (own,)
    return result


def outdate_copies(x: Any) -> None:
    """`x` is being written to, which all that `copy_of` has tied to it, over any number of stages, will miss."""
    found = [*x._writes.twins] if type(x) is DistTensor else []
    for writes in found:
        if writes is not x._writes and not writes.is_stale:
            writes.is_stale = True
            found += writes.twins


def last_write(x: DistTensor) -> int:
    """Changes with each write, alike on all stages."""
    return x._writes.last
