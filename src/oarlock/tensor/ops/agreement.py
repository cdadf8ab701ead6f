"""Compare fingerprints where replicas can part without any collective: before backward, and before a step."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm.pairing import sketches
from oarlock.comm.pairing.signature import Fingerprinted, digest, origin
from oarlock.comm.pairing.trail import ancestry, explain, note
from oarlock.layout import Mesh
from oarlock.tensor.dispatch.fingerprints import fingerprint_of, scan
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.local import layout_of, peers_of, shard_of, spec_of
from oarlock.tensor.replica_check import compare, compare_backward, note_with_plains, require_same, summary_of
from oarlock.tensor.resharding import replica_grads
from oarlock.tensor.views import record_write

_STEP = digest("step")
_NOT_SETTINGS = ("params", "param_names")
_GRAD, _MADE, _WRITTEN, _CLEARED = map(attrgetter, ("grad", "_made", "_writes.last", "_writes.grad_cleared"))
_steps_of_stages: weakref.WeakKeyDictionary[Any, list[tuple[Any, int]]] = weakref.WeakKeyDictionary()
_UNSEEN_WRITE = (
    "Its to_local() was written to or used differently on each rank. Write alike on all replicas, or take it with "
    "to_local(grad_placements=[ol.Partial()]), so that backward adds the ranks' gradients up."
)
_SUB_MESH = (
    "The model is on a sub-mesh, so no gradient crosses the mesh's other dimensions. Call ol.shard_layer with the "
    "whole mesh, and split the batches with ol.shard_dataloader. For separate models, give each a ProcessMesh of its "
    "own ranks."
)


def _is_compared(value: Any) -> bool:
    return type(value) is DistTensor and bool(value._spec.peers) and value._spec.coordinate is not None


def _is_root(value: Any) -> bool:
    """All stages of a pipeline run its backward pass."""
    return _is_compared(value) or (type(value) is DistTensor and bool(value._spec.stage) and _is_peer(value))


def _is_peer(tensor: DistTensor) -> bool:
    return comm.rank() in tensor._spec.peers


class _Postponed:
    passes: dict[tuple[int, ...], list[int]] | None = None
    """The fingerprints of those that have yet to be compared, by the ranks that made them."""
    on_gpu: list[Any]
    """Their roots, if they are on one."""


@contextlib.contextmanager
def comparing_later() -> Iterator[None]:
    """Compare the block's backward passes at its end, all at once. Ranks may make them in any order, on any thread."""
    if _Postponed.passes is not None:
        yield
        return
    _Postponed.passes, _Postponed.on_gpu = passes, on_gpu = dict[tuple[int, ...], list[int]](), list[Any]()
    try:
        yield
    finally:
        _Postponed.passes, _Postponed.on_gpu = None, []
    for ranks in sorted(passes):
        compare_backward(ranks, "backward", note("backward", 0, sorted(passes[ranks])))
    replica_grads.after_backward(map(shard_of, on_gpu))
    for ranks in sorted(passes):
        _compare_sketches(ranks, (root for root in on_gpu if peers_of(root) == ranks))


@contextlib.contextmanager
def backward_from(outputs: list[Any], grads: Any, accumulates: bool) -> Iterator[int]:
    """Run a backward pass under the fingerprint of its roots, which covers the whole graph below them."""
    given = list(grads) if isinstance(grads, list | tuple) else [grads] * len(outputs)
    roots: dict[tuple[int, ...], list[Any]] = {}
    for output, grad in zip(outputs, given, strict=False):
        if _is_root(output):
            roots.setdefault(output._spec.peers, []).extend((output, grad))
    if not roots or _torch.dispatch.is_recorded():
        yield 0
        return
    fingerprints = {ranks: fingerprint_of("backward", values, ranks) for ranks, values in roots.items()}
    # The graph may reach other meshes, whose ranks know nothing of these roots.
    shared = next((found for ranks, found in fingerprints.items() if len(ranks) == comm.world_size()), 0)
    later = _Postponed.passes
    # Stages reach a pass within a pass at different times, and the outer one covers it.
    is_inner = _torch.autograd.backward_id() >= 0 and any(_is_root(t) and t._spec.stage for t in outputs)
    for ranks, fingerprint in fingerprints.items() if not is_inner else ():
        if later is not None:
            later.setdefault(ranks, []).append(fingerprint)
        elif accumulates or fingerprint != shared:
            compare_backward(ranks, "backward", fingerprint)
    # On a GPU's own thread the pass would carry no fingerprint, and race with the collectives of CPU tensors.
    with Fingerprinted(shared, is_inside=False), torch.autograd.set_multithreading_enabled(False):
        yield shared
        if accumulates and later is None:
            replica_grads.after_backward(map(shard_of, outputs))
        if (noted := origin.state.fingerprint) != shared and not is_inner:  # see `note_gradient`
            world = next(ranks for ranks in roots if len(ranks) == comm.world_size())
            compare(world, "backward", noted) if later is None else later[world].append(noted)
    if later is not None:
        _Postponed.on_gpu += [t for t in outputs if accumulates and _is_root(t) and t._spec.is_on_gpu]
    for ranks, values in roots.items() if accumulates and later is None and not is_inner else ():
        _compare_sketches(ranks, values[::2])


def _compare_sketches(ranks: tuple[int, ...], tensors: Iterable[Any]) -> None:
    if on_gpu := [t for t in tensors if t._spec.is_on_gpu]:
        comm.group_of(ranks).compare_sketches(on_gpu[0].device)
        sketches.forget()


def disagreement(group: comm.Group, tensors: Mapping[str, Tensor]) -> str | None:
    """Why the shards of one of these do not make up one value, as the same text on every member. All must ask."""
    held = [t for t in tensors.values() if _is_root(t) and spec_of(t).is_on_gpu]
    split = {name: t for name, t in tensors.items() if _is_compared(t) and not layout_of(t).is_whole}
    names = {name: f"{name}, on ranks {layout_of(t).mesh.process_ids}," for name, t in split.items()}
    own = {names[name]: fingerprint_of("saving", [t]) for name, t in split.items()}
    wanted, everyone = zip(*group.gather_json([sorted({peers_of(t) for t in held}), own]), strict=True)
    for ranks in sorted({tuple(ranks) for theirs in wanted for ranks in theirs}):
        if sum(list(ranks) in theirs for theirs in wanted) == len(ranks):
            _compare_sketches(ranks, (t for t in held if peers_of(t) == ranks))
    sketches.verify()
    for name in sorted({name for theirs in everyone for name in theirs}):
        holders = [i for i, theirs in enumerate(everyone) if name in theirs]
        if len({everyone[i][name] for i in holders}) > 1:
            trails = group.gather_json(ancestry(own.get(name, 0)))
            cause = explain([group.ranks[i] for i in holders], [trails[i] for i in holders])
            return f"{name} has shards that do not make up one value: {cause}"
    return None


def _before_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if _torch.dispatch.is_recorded():
        replica_grads.before_step(
            [p for group in optimizer.param_groups for p in filter(_is_compared, group["params"])]
        )
        return
    meshes: dict[tuple[int, ...], tuple[list[Any], list[Any]]] = {}
    for group in optimizer.param_groups:
        own = [value for name, value in group.items() if name not in _NOT_SETTINGS]
        ranks = None
        for parameter in filter(_is_compared, group["params"]):
            if parameter._spec.layout.mesh.ranks != ranks:
                parameters, settings = meshes.setdefault(ranks := parameter._spec.layout.mesh.ranks, ([], []))
                settings += own
            parameters.append(parameter)
    staged = _compare_stages(optimizer)
    for ranks, (parameters, settings) in meshes.items():
        _compare_step(optimizer, ranks, parameters, settings)
    _steps_of_stages[optimizer] = staged
    _record_stages(staged)
    # What torch's own optimizers do follows from what was just compared, so their list operations need no scan.
    kind = getattr(optimizer, "unsharded", type(optimizer))
    origin.state.is_stepping = bool(meshes or staged) and kind.__module__.startswith("torch.optim.")


def _compare_stages(optimizer: Any) -> list[tuple[Any, int]]:
    """Each parameter of a pipeline, with the step's fingerprint. State is left out, as only its owner need have it."""
    pipelines: dict[tuple[int, ...], tuple[list[Any], list[Any]]] = {}
    for group in optimizer.param_groups:
        staged = [p for p in group["params"] if type(p) is DistTensor and p._spec.stage is not None and _is_peer(p)]
        for ranks in dict.fromkeys(map(peers_of, staged)):
            parameters, settings = pipelines.setdefault(ranks, ([], []))
            parameters += [parameter for parameter in staged if parameter._spec.peers == ranks]
            settings += [value for name, value in group.items() if name not in _NOT_SETTINGS]
    found = []
    for ranks, (parameters, settings) in pipelines.items():
        cleared = hash(tuple(map(_CLEARED, parameters)))
        values = [*settings, cleared, *parameters, *map(_GRAD, parameters)]
        compare(ranks, "optimizer.step", fingerprint := fingerprint_of("the optimizer's step", values, ranks))
        found += [(parameter, fingerprint) for parameter in parameters]
    return found


def _record_stages(staged: Iterable[tuple[Any, int]]) -> None:
    for parameter, fingerprint in staged:
        record_write(parameter, fingerprint)


def _compare_step(optimizer: Any, ranks: tuple[int, ...], parameters: list[Any], settings: list[Any]) -> None:
    own = set(map(id, parameters))
    moments = [t for p, kept in optimizer.state.items() if id(p) in own and type(kept) is dict for t in kept.values()]
    operands = [t for t in (*parameters, *map(_GRAD, parameters), *moments) if type(t) is DistTensor]
    parents = [*map(_MADE, operands), *map(_WRITTEN, operands), *map(_CLEARED, parameters)]
    numbers: list[Any] = []
    plains: list[Tensor] = []
    scan(settings, parents, numbers, plains)
    counts = [t.item() for t in moments if type(t) is Tensor and t.is_cpu and not t.ndim]  # such as Adam's step
    salt = hash((_STEP, *(count for count in counts if count == count)))
    fingerprint = note_with_plains("the optimizer's step", salt, parents, numbers, plains, ranks)
    lent = [i for i, parameter in enumerate(parameters) if parameter._writes.is_lent]
    mesh = parameters[0].process_mesh
    if unseen := sorted({i for theirs in compare(ranks, "optimizer.step", fingerprint, lent) for i in theirs}):
        _compare_values(mesh, {i: parameters[i] for i in unseen}, _UNSEEN_WRITE)
    if mesh.parent is not None and len(mesh.parent.ranks) > len(ranks):
        _compare_sub_meshes(mesh, parameters, str(numbers))
    replica_grads.before_step(parameters)
    _compare_sketches(ranks, parameters[:1])
    for parameter in parameters:
        record_write(parameter, fingerprint)


def _checksums(parameters: dict[int, Any]) -> dict[str, Any]:
    tensors = {}
    for i, parameter in parameters.items():
        tensors[f"optimizer.step: parameter {i}"] = parameter
        tensors[f"optimizer.step: the gradient of parameter {i}"] = parameter.grad
    return {name: t for name, t in tensors.items() if t is not None}


def _compare_values(mesh: Mesh, parameters: dict[int, Any], fix: str) -> None:
    """For parameters whose shards the program has had in its hands, where dispatch sees nothing."""
    tensors = _checksums(parameters)
    for parameter in parameters.values():
        if parameter._writes.is_lent:
            parameter._writes.is_lent = False
    own = {name: summary_of(t._local) for name, t in tensors.items()}
    require_same(mesh, own, fix, {name: t._spec.layout for name, t in tensors.items()})


def _compare_sub_meshes(mesh: Mesh, parameters: list[Any], settings: str) -> None:
    """Sub-meshes that started from the same weights hold replicas, and must take the same step."""
    parent: Any = mesh.parent
    start = hash(tuple(parameter._made for parameter in parameters))
    if len(set(comm.group_of(parent.ranks).gather_json(start, "optimizer.step"))) > 1:
        return
    # The program may have averaged the gradients by hand, so only their values can tell.
    tensors = _checksums(dict(enumerate(parameters)))
    own = {name: summary_of(t._local) for name, t in tensors.items()} | {"optimizer.step: the settings": settings}
    require_same(parent, own, _SUB_MESH, {name: t._spec.layout.on_parent() for name, t in tensors.items()})


def _after_step(optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
    origin.state.is_stepping = False
    _record_stages(_steps_of_stages.pop(optimizer, ()))


_torch.patches.before_every_step(_before_step)
_torch.patches.after_every_step(_after_step)
