"""The DistTensor class: a wrapper subclass with the global shape and no data, around this rank's shard.

The shard is a plain tensor that carries the autograd graph. The modules above this one add the methods that need them:
`creation`, `interop`, `dispatch.dispatcher` and `autograd.gradients`.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm.pairing import signature, sketches, trail
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import FANNED, SUM, DistAttr, Layout, Mesh, Partial, Placement, Placements, Replicate, Shard
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.replica_check import require_same_gradient
from oarlock.tensor.resharding import lent_grads, replica_grads
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for
from oarlock.tensor.writes import ReadOnlyShard, WriteCounter

if TYPE_CHECKING:
    from oarlock.tensor.views import Link

_PICKLE_VERSION = 1
_STATE: tuple[str, ...] = ("_local", "_spec", "_write_counter", "_link", "_partial_view", "_exposed")
_STATE += ("_reshards", "_leaf_reshards", "_grad_wrapper", "_grad_store", "_sparse_grad", "_is_gradient")
_STATE += ("_made", "_writes", "_kept_stand_in")

users_shards: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The shards that the program can reach, by id. They must stay plain: see `dispatch.totals`."""

Method = TypeVar("Method", bound=Callable[..., Any])


def mesh_may_override(method: Method) -> Method:
    """If the tensor's mesh has a method `tensor_<name>(tensor, ...)`, that runs instead. It may call `__wrapped__`."""
    name = f"tensor_{method.__name__.strip('_')}"

    @functools.wraps(method)
    def call(self: "DistTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._spec.layout.mesh, name, method)(self, *args, **kwargs)

    return cast(Method, call)


class _ThroughLink:
    """`_local` of a linked view, which is refreshed from its base. Other tensors' own attribute hides this."""

    def __get__(self, tensor: Any, owner: type) -> Any:
        return self if tensor is None else tensor._link.current()


class Writes:
    """What a tensor and its aliases know of the writes to their memory."""

    last = 0
    """The fingerprint of the latest."""
    is_lent = False
    """Whether `to_local` has handed the shard out since an optimizer last compared its replicas."""
    grad_cleared = 0
    """How many backward passes its ranks had made when its gradient was last dropped."""
    twins: tuple = ()
    """Those of its copies on other stages of a pipeline."""
    is_stale = False
    """Whether such a copy has been written to."""


class DistTensor(Tensor):
    """One value sharded over a mesh. It has the global shape, and every call on it gives one process's answer.

    Programs are SPMD: every rank of the mesh makes the same calls, this constructor included.

    Args:
        data: The full value, as for `shard_tensor`.
        dist_attr: A `DistAttr`, with the mesh and the mesh dimension that splits each tensor dimension.

    >>> attr = ol.DistAttr(ol.init_mesh(dp=2), sharding_specs=["dp", None])
    >>> x = ol.DistTensor(torch.ones(4, 3), dist_attr=attr)
    >>> x.shape, x.to_local().shape, x.sum().item()
    (torch.Size([4, 3]), torch.Size([2, 3]), 12.0)
    """

    _spec: Spec
    _local: Any = _ThroughLink()
    _made = 0
    """The fingerprint of the call that returned it: see `dispatch.fingerprints`."""
    _writes = Writes()
    """This one stands for none, and is never changed."""
    _write_counter: "WriteCounter | None" = None
    _link: "Link | None" = None
    _reshards: dict | None = None
    """Its reshards, until it is written to: see `dispatch.reshard_cache`."""
    _leaf_reshards: dict | None = None
    """Those of a parameter that outlast writes."""
    _partial_view = False
    """Whether, in one process, its storage might hold more than its own elements."""
    _exposed = False
    """Whether its shard may be written to without dispatch seeing it, as a user's own tensor or a gradient may."""
    _is_gradient = False
    """Whether it is some tensor's `.grad`, whose layout autograd relies on."""
    _grad_wrapper: "DistTensor | None" = None
    _sparse_grad: Tensor | None = None
    """See `resharding.sparse_grads`."""
    _grad_store: Any = None
    """The `grad_buckets.GradStore` that keeps its gradient, if the shard does not."""
    _kept_stand_in: tuple[tuple, Tensor] | None = None
    """What Dynamo sees in its place: see `compiling`."""

    redistribute: ClassVar[Callable[..., "DistTensor"]]
    from_dtensor: ClassVar[Any]
    to_dtensor: ClassVar[Callable[..., Tensor]]

    def __init__(self, data: Any, dist_attr: DistAttr) -> None:
        pass

    def is_dist(self) -> bool:
        """True. `ol.is_dist` takes any object."""
        return True

    @property
    def process_mesh(self) -> Mesh:
        """The mesh that it is on."""
        return self._spec.layout.mesh

    @property
    @mesh_may_override
    def placements(self) -> list[Placement]:
        """One placement for each mesh dimension."""
        return list(self._spec.layout.placements)

    @property
    def dist_attr(self) -> DistAttr:
        """Its mesh and placements, told from the side of the tensor's dimensions."""
        return DistAttr.of(self._spec.layout)

    @property
    def device_mesh(self) -> Any:
        """`process_mesh` as PyTorch's DeviceMesh: see `ProcessMesh.to_device_mesh`."""
        mesh: Any = self._spec.layout.mesh
        return mesh.to_device_mesh("cpu" if self.device.type == "meta" else self.device.type)

    @mesh_may_override
    def to_local(self, grad_placements: Placements | None = None) -> Tensor:
        """This rank's part, sharing its memory and its graph. Empty on a rank outside the mesh.

        The gradient of a replicated tensor is taken to be the same on every rank. If each rank uses its copy
        differently, say so with `Partial()` in `grad_placements`, and backward adds the ranks' gradients up.
        """
        refuse_if_traced("to_local")
        layout, local = self._spec.layout, self._local
        if self._spec.coordinate is None:
            return _torch.autograd.native_apply(_EmptyShard)(local, self.device)
        _verify_before_read()
        if local.requires_grad and torch.is_grad_enabled() and set(layout.placements) & _NONLINEAR:
            raise UnsupportedError(f"to_local: the terms of {self.placements} have no gradient. Use detach() first.")
        if self._spec.has_replicas and self._spec.peers and local.is_leaf:
            self._own_writes().is_lent = True
        if self._link is None:
            counter_of(self).lend(local)
            note_users_shard(local)
            if local.is_leaf and local.requires_grad:
                lent_grads.lend(self, local)
        if grad_placements is None:
            local = local if local.is_leaf else self._with_gradient_check("to_local", local, layout)
            return local if self._link is None else ReadOnlyShard.of(local)
        asked = Layout.parse(layout.mesh, layout.shape, grad_placements).placements
        used = layout
        for axis, (own, grad) in enumerate(zip(layout.placements, asked, strict=True)):
            if isinstance(own, Replicate) and grad == SUM:
                used = used.with_placement(axis, FANNED)
            elif grad != layout.reduced().placements[axis] and (grad != own or isinstance(own, Shard)):
                raise LayoutError(
                    f"to_local: the gradient of {own} cannot be {grad}. Only Replicate() takes Partial()."
                )
        local = resharder(layout, used)(local)
        return local if self._link is None else ReadOnlyShard.of(local)

    @mesh_may_override
    def full_tensor(self, grad_placements: Placements | None = None) -> Tensor:
        """The whole value as a new plain tensor, differentiable. Every rank of the mesh must call it.

        A rank outside the mesh has no value to return, and gets this placeholder back. `grad_placements` is as in
        `to_local`.
        """
        refuse_if_traced("full_tensor")
        layout = self._spec.layout
        if self._spec.coordinate is None:
            return self
        with self._being_read("full_tensor"):
            full = self._local.clone() if layout.is_whole else resharder(layout, whole_of(layout))(self._local)
        _verify_before_read()
        if grad_placements is None:
            return self._with_gradient_check("full_tensor", full, whole_of(layout))
        return wrap(full, spec_for(whole_of(layout), self.dtype, self.device)).to_local(grad_placements)

    def _own_writes(self) -> Writes:
        if self._writes is DistTensor._writes:
            self._writes = Writes()
        return self._writes

    def _with_gradient_check(self, name: str, plain: Tensor, layout: Layout) -> Tensor:
        """Backward takes a replica's gradient for the whole one, so the replicas must be given the same."""
        tracked = plain.requires_grad and torch.is_grad_enabled() and not signature.origin.state.is_inside
        if not (tracked and self._spec.peers) or _torch.dispatch.is_recorded():
            return plain
        axes = [axis for axis, placement in enumerate(layout.placements) if isinstance(placement, Replicate)]
        if not axes or len(ranks := layout.mesh.submesh(axes, comm.rank()).ranks) == 1:
            return plain
        # The hook goes on an alias, so that it runs only if this result is used.
        alias = plain.view_as(plain) if plain is self._local else plain
        made = trail.note(name, 0, (self._made, self._writes.last))
        alias.register_hook(functools.partial(require_same_gradient, name, ranks, made, signature.site()))
        if self._spec.is_on_gpu:
            alias.register_hook(replica_grads.note_plain_backward)
        return alias

    def _being_read(self, name: str) -> signature.Fingerprinted:
        """For collectives on this tensor outside dispatch, so that they match only those on the same value."""
        state = signature.origin.state
        if state.is_inside or not self._spec.peers:
            return signature.Fingerprinted(state.fingerprint)
        return signature.Fingerprinted(trail.note(name, 0, (self._made, self._writes.last)))

    @property
    def _local_tensor(self) -> Tensor:
        """Private in DTensor, and much used all the same."""
        return self.to_local().detach()

    # The commonest questions are answered here, since `__torch_function__` takes several times as long.
    shape = property(lambda self: self._spec.shape)
    dtype = property(lambda self: self._spec.dtype)
    device = property(lambda self: self._spec.device)
    ndim = property(lambda self: len(self._spec.shape))
    is_sparse = property(lambda self: False)
    __dir__ = object.__dir__

    def size(self, dim: Any = None) -> Any:
        return self._spec.shape if dim is None else self._spec.shape[dim]

    def __len__(self) -> int:
        return len(self._spec.template)

    def dim(self) -> int:
        return len(self._spec.shape)

    @mesh_may_override
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Never communicates, so one rank alone may print."""
        if self._spec.coordinate is None:
            held = "none on this rank"
        elif self._link is not None and self._link.is_stale():
            held = "to be fetched from its base"
        else:
            held = repr(self._local).replace("\n", "\n" + " " * len("    local="))
        dtype = str(self.dtype).removeprefix("torch.")
        return f"DistTensor({dtype}{list(self.shape)}, {self.placements} on {self.process_mesh},\n    local={held})"

    @mesh_may_override
    def __format__(self, format_spec: str) -> str:
        readable = self._spec.layout.is_whole and self._spec.coordinate is not None
        if self.ndim == 0 and (format_spec or readable):
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)

    def __copy__(self) -> Tensor:
        copied = self.detach().requires_grad_(self.requires_grad)
        vars(copied).update(self._attributes())
        return copied

    def __deepcopy__(self, memo: dict) -> "DistTensor":
        local = self._local
        # As in torch, the copy of a parameter has memory of its own and no gradient.
        if isinstance(self, torch.nn.Parameter):
            copied = memo[id(self)] = wrap(local.detach().clone().requires_grad_(local.requires_grad), self._spec)
            if self._spec.dense_size is None:
                copied._spec = self._spec.placed(self._spec.layout)
        else:
            copied = memo[id(self)] = wrap(copy.deepcopy(local, memo), self._spec)
            copied._write_counter = copy.deepcopy(self._write_counter, memo)
            copied._partial_view, copied._exposed = self._partial_view, self._exposed
            if self._link is not None:
                self._link.tie_copy(copied, memo)
        copied._made = self._made
        if self._writes is not DistTensor._writes:
            copied._writes = copy.deepcopy(self._writes, memo)
        vars(copied).update(copy.deepcopy(self._attributes(), memo))
        return copied

    @mesh_may_override
    def __reduce_ex__(self, protocol: Any) -> tuple:
        """As a plain tensor. It never communicates, since one rank alone may be saving."""
        if not self._spec.layout.is_whole or self._spec.coordinate is None:
            raise UnsupportedError(
                f"torch.save and pickle would lose data: this rank does not hold all of a tensor of shape "
                f"{list(self.shape)}, which is {self.placements} on {self.process_mesh}. On every rank, call "
                "ol.save_state_dict or ol.save_pretrained(model, folder), or call full_tensor() and save its result. "
                "With Lightning, use Trainer(strategy=oarlock.lightning.Strategy())."
            )
        plain = self._local.detach().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update(self._attributes())
        _torch.tensors.unmark_parameter(plain)
        return plain.__reduce_ex__(protocol)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _STATE}


_NONLINEAR = {Partial("avg"), Partial("max"), Partial("min")}


def _verify_before_read() -> None:
    """The program may read a plain result at any time, unseen."""
    if sketches.unverified and not signature.origin.state.is_inside:
        sketches.verify()


class _EmptyShard(torch.autograd.Function):
    """An outside rank's empty part, from which backward still reaches the rest of the graph."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, device: torch.device) -> Tensor:
        ctx.shape = placeholder.shape
        return torch.empty(0, dtype=placeholder.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_empty(ctx.shape, device="meta"), None


def wrap(local: Tensor, spec: Spec) -> DistTensor:
    """A DistTensor around this shard, unchecked."""
    tensor = _torch.tensors.make_subclass(DistTensor, spec.template)
    tensor._local = local
    tensor._spec = spec
    return tensor


def note_users_shard(shard: Tensor) -> None:
    for tensor in (shard, _torch.tensors.base_of(shard)):
        users_shards[id(tensor)] = tensor


def counter_of(tensor: DistTensor) -> WriteCounter:
    if tensor._write_counter is None:
        tensor._write_counter = WriteCounter()
    return tensor._write_counter


def is_dist(value: object) -> bool:
    """Whether `value`, which may be any object, is a DistTensor. One rank alone may ask.

    >>> ol.is_dist(torch.ones(2))
    False
    """
    return isinstance(value, DistTensor)


def refuse_if_traced(name: str) -> None:
    """These follow plain tensors alone, and would take a shard for a constant."""
    if _torch.dispatch.in_jit_trace():
        raise UnsupportedError(
            f"{name}: torch.jit.trace cannot follow a DistTensor. Use ol.to_static, or trace with its full_tensor()."
        )
    if _torch.dispatch.in_transform():
        raise UnsupportedError(
            f"{name}: a DistTensor cannot be used inside vmap or a torch.func transform. Pass it as an argument of the "
            "outermost transformed function, or call full_tensor() on it outside."
        )


def whole_of(layout: Layout) -> Layout:
    return Layout.replicated(layout.mesh, layout.shape)


def _unpickle(version: int, *fields: Any) -> DistTensor:
    """Version 0.1 pickled each rank's part, as a call of this function."""
    if version != _PICKLE_VERSION:
        raise UnsupportedError(f"this DistTensor was saved in format {version}, which is newer. Upgrade oarlock.")
    local, grid, names, shape, placements, order, rank, attributes = fields
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Replicate, Shard, Partial)}
    placed = tuple(kinds[name](*values) for name, *values in placements)
    layout = Layout(ProcessMesh(grid, names), tuple(shape), placed, tuple(order))
    if rank != comm.rank() and not (layout.is_whole and {rank, comm.rank()} <= set(layout.mesh.ranks)):
        raise LayoutError(
            f"rank {comm.rank()} cannot load the part of a DistTensor that rank {rank} saved. "
            "Let each rank load its own file, or save full_tensor()."
        )
    tensor = wrap(local, spec_for(layout, local.dtype, local.device))
    vars(tensor).update({name: value for name, value in attributes.items() if name not in _STATE})
    return tensor


_torch.patches.allow_in_weights_only_load(_unpickle)
_torch.patches.allow_foreach(DistTensor)
_torch.patches.outrank_jagged(DistTensor)
