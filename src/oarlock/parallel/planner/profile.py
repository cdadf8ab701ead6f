"""A dry run that also counts work: each call's arithmetic and memory traffic, and each block's share of a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch.tree import tensors_in
from oarlock.comm.recording import Collective
from oarlock.layout import Partial, Shard
from oarlock.parallel.dry_run.run import DryRun, Example, Origin
from oarlock.parallel.planner.cost_model import share
from oarlock.parallel.planner.repeats import Repeats
from oarlock.parallel.planner.trace import Kinds
from oarlock.parallel.plans.records import Traffic
from oarlock.tensor import DistTensor
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.local import layout_of, shard_of
from oarlock.tensor.operands import is_dense

_ATTENTION, _EXPERTS = "scaled_dot_product_attention", "experts"
_DEFERRED = ("linear", "addmm")
"""The products whose weights' gradients a zero-bubble schedule puts off."""
_OBJECTS = 4


class Work(NamedTuple):
    """Of one call's forward, on the busiest rank."""

    origin: Origin
    parameters: tuple[str, ...]
    """Those that it reads."""
    flops: float
    nbytes: float
    """Of the activations that it reads and writes."""
    weight_bytes: float
    to_inputs: bool
    """Whether backward finds a gradient for an activation."""
    to_weights: bool
    repeated: tuple[str, ...]
    """The mesh dimensions along which every rank does all of its arithmetic."""


class Attention(NamedTuple):
    query_bytes: int
    """With those of the result."""
    key_bytes: int
    """With those of the values."""
    heads: int
    key_heads: int
    flops: float


@dataclass
class Part:
    """A block, or the code before, between or after blocks. Bytes are one rank's."""

    block: str | None
    work: list[Work] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    saved: int = 0
    """For backward, in proportion to the batch."""
    saved_fixed: int = 0
    """For backward, whatever the batch: such as what is computed from weights alone."""
    entering: int = 0
    """Of the activations that a block is given, and no earlier one was."""
    entering_saved: int = 0
    """So many of those are counted in `saved` too."""
    cached: int = 0
    """What a block leaves in its arguments, as in a KV cache. Recomputation cannot free it."""
    deferred: int = 0
    """What its weights' gradients need, if they are put off: each product's input, and the gradient of its result."""
    writes_arguments: bool = False
    attention: list[Attention] = field(default_factory=list)
    routed: list[int] = field(default_factory=list)
    """For each layer of experts, the bytes of the tokens that go to them."""


class Profile(DryRun):
    """With `fused`, attention is taken to keep only its operands and result, as an accelerator's kernels do.

    With `skips`, a block that is like an earlier one is not run. Its part is that one's, with its own parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        concrete: bool,
        blocks: Sequence[str] = (),
        fused: bool = False,
        skips: bool = False,
    ) -> None:
        super().__init__(model, example, concrete)
        self.parts = [Part(None)]
        self._blocks, self._fused, self._kinds = blocks, fused, Kinds()
        self._repeats = Repeats() if skips else None
        self._part_of_mark: list[Part] = []
        self._names: dict[int, str] = {}
        self._fixed: dict[int, Tensor] = {}
        """By storage. The tensors are held, so that no other takes a storage's number."""
        self._given: dict[int, tuple[Tensor, Part]] = {}
        self._deferred: dict[int, Tensor] = {}
        self._fused_saves: dict[int, int] = {}

    @property
    def work(self) -> list[Work]:
        return [call for part in self.parts for call in part.work]

    def _hook_modules(self) -> None:
        super()._hook_modules()
        self._names = {_storage(p): name for name, p in self.parameters.items() if is_dense(p)}
        self._fixed = {_storage(t): t for t in (*self.parameters.values(), *self.buffers.values()) if is_dense(t)}
        for name in self._blocks:
            self._hook_block(name, self.model.get_submodule(name))

    def _hook_block(self, name: str, block: nn.Module) -> None:
        versions: list[tuple[Tensor, int]] = []

        def enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            if self._phase == "forward":
                self._begin(part := Part(name))
                given = _shards_in((args, kwargs))
                uncopied = _shards_in((args, kwargs), 0) + [tensor for tensor in given if tensor.requires_grad]
                versions[:] = [(tensor, _torch.tensors.version(tensor)) for tensor in uncopied]
                part.entering = self._newly_given(given, part)

        def leave(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            if self._phase == "forward":
                part = self.parts[-1]
                part.writes_arguments = any(_torch.tensors.version(tensor) != then for tensor, then in versions)
                part.cached = self._newly_given(_shards_in((args, kwargs)), Part(None))
                self._begin(Part(None))

        if self._repeats is not None:
            vars(block)["forward"] = self._repeats.wrap(name, block)
        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(leave, with_kwargs=True)

    def _newly_given(self, tensors: list[Tensor], part: Part) -> int:
        new = {key: t for t in tensors if (key := _storage(t)) not in self._given and key not in self._fixed}
        self._given |= {key: (tensor, part) for key, tensor in new.items()}
        return sum(tensor.untyped_storage().nbytes() for tensor in new.values())

    def _begin(self, part: Part) -> None:
        self._part_of_mark += [self.parts[-1]] * (len(self.marks) - len(self._part_of_mark))
        self.parts.append(part)

    def _note(self, collective: Collective) -> None:
        super()._note(collective)
        if self._phase != "backward":
            self.parts[-1].traffic.append(self.events[-1].traffic)

    def watch(self, op: Op, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any], whole: bool) -> Any:
        if self._phase != "forward":
            return super().watch(op, args, kwargs, run, whole)
        tensors, mark, part = tensors_in((args, kwargs)), len(self.marks), self.parts[-1]
        kind = self._kinds.of(op, args, kwargs, tensors, whole)
        result = super().watch(op, args, kwargs, run, whole)
        operands, results = ([t for t in found if is_dense(t)] for found in (tensors, tensors_in([result])))
        is_handed_on = any(later.site.op != "reshard" for _, later in self.marks[mark + 1 :])
        if not results or is_handed_on:
            return result
        weights = [t for t in operands if _storage(t) in self._fixed]
        others = [t for t in operands if _storage(t) not in self._fixed]
        if not others:
            self._fixed |= {_storage(t): t for t in results}
        done, repeated = _division(results[0]) if kind.flops else (0.0, ())
        flops = kind.flops * done / (2 if op.name == _ATTENTION and kwargs.get("is_causal") else 1)
        moves = op.inplace or not (kind.is_view or any(results[0] is t for t in operands))
        is_tracked = any(t.requires_grad for t in results)
        part.work.append(
            Work(
                self.marks[mark][1],
                tuple(self._names[key] for t in weights if (key := _storage(t)) in self._names),
                flops,
                sum(map(_local_bytes, others + results)) * (moves and bool(others)),
                sum(map(_local_bytes, weights)) * (moves and op.name != "embedding"),
                is_tracked and any(t.requires_grad for t in others),
                is_tracked and any(t.requires_grad for t in weights),
                repeated,
            )
        )
        if op.name in _DEFERRED and part.work[-1].to_weights:
            new = {key: t for t in others + results if (key := _storage(t)) not in self._deferred}
            self._deferred |= new
            part.deferred += sum(map(_local_bytes, new.values()))
        if op.name == _ATTENTION and len(operands) > 2 and operands[0].ndim > 2:
            part.attention.append(attention := _attention(operands, results[0], flops))
            self._fused_saves |= {mark: attention.query_bytes + attention.key_bytes} if self._fused else {}
        if op.name == _EXPERTS and len(operands) > 2:
            part.routed.append(_local_bytes(operands[0]) * operands[1].shape[-1])
        return result

    def _find_saved(self, nodes: set[Any]) -> None:
        super()._find_saved(nodes)
        self._begin(Part(None))
        self.parts.pop()
        for saved in self.saved:
            part, nbytes = self._part_of_mark[saved.mark], saved.nbytes * saved.is_new
            if saved.mark in self._fused_saves:
                nbytes = min(nbytes, self._fused_saves[saved.mark])
                self._fused_saves[saved.mark] -= nbytes
            if saved.storage in self._fixed:
                part.saved_fixed += nbytes
                continue
            part.saved += nbytes
            if saved.storage in self._given and self._given[saved.storage][1] is part:
                part.entering_saved += nbytes
        self._fixed, self._given, self._deferred = {}, {}, {}
        if self._repeats is not None:
            models, named = self._repeats.models, {part.block: part for part in reversed(self.parts)}
            self.parts = [_like(named[models[p.block]], p.block) if p.block in models else p for p in self.parts]


def _like(model: Part, block: str) -> Part:
    def renamed(call: Work) -> Work:
        names = (f".{name}".replace(f".{model.block}.", f".{block}.", 1)[1:] for name in call.parameters)
        return call._replace(parameters=tuple(names)) if call.parameters else call

    return replace(model, block=block, work=list(map(renamed, model.work)))


def _division(result: Tensor) -> tuple[float, tuple[str, ...]]:
    """The busiest rank's share of the call that gave this result, and the dimensions that did not divide it."""
    if not isinstance(result, DistTensor):
        return 1.0, ()
    layout = layout_of(result)
    axes = list(zip(layout.mesh.names, layout.mesh.shape, layout.placements, strict=True))
    terms = math.prod(parts for _, parts, placement in axes if isinstance(placement, Partial))
    # A scalar is summed at once, so its layout does not tell.
    whole = [name for name, parts, p in axes if parts > 1 and not isinstance(p, Shard | Partial) and layout.shape]
    return share(layout) / terms, tuple(whole)


def _attention(operands: list[Tensor], result: Tensor, flops: float) -> Attention:
    """The operands may have been split only for the call, so the result tells how far."""
    query, key, value = operands[:3]
    part = _local_bytes(result) / max(result.numel() * result.element_size(), 1)
    queries, keys = (
        (one.numel() + other.numel()) * one.element_size() for one, other in ((query, result), (key, value))
    )
    heads = max(round(query.shape[-3] * part), 1)
    key_heads = max(round(key.shape[-3] * part), 1)
    return Attention(round(queries * part), keys * key_heads // key.shape[-3], heads, key_heads, flops)


def _shards_in(arguments: Any, objects: int = _OBJECTS) -> list[Tensor]:
    return [shard_of(tensor) for tensor in tensors_in(arguments, objects) if is_dense(tensor)]


def _storage(tensor: Tensor) -> int:
    return _torch.tensors.storage_id(shard_of(tensor))


def _local_bytes(tensor: Tensor) -> int:
    return (layout_of(tensor).largest if isinstance(tensor, DistTensor) else tensor.numel()) * tensor.element_size()
