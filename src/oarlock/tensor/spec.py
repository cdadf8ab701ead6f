"""What dispatch knows of a distributed tensor besides its data. Equal specs are one object, and hash quickly."""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.layout import REPLICATE, Layout


class Kind:
    """The specs that differ only in their sizes, strides and compute layouts."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.specs: weakref.WeakValueDictionary[tuple, Spec] = weakref.WeakValueDictionary()
        self.hollow = _torch.tensors.hollow_maker(dtype, device)


class Spec:
    """`strides` are those that the tensor would have in one process. They decide what is a view and what a copy.

    A rank outside the mesh has no `coordinate`. It holds a meta tensor of the global shape instead of a shard, so that
    it builds the same autograd graph as the others, and reaches any reshard between meshes in backward.

    A tensor with a `compute_layout` is only stored in `layout`, and a plan rewriter reshards it for each use.
    """

    __slots__ = (
        *("kind", "dtype", "device", "coordinate", "is_reduced", "stage", "peers", "leaves_ranks_out"),
        *("has_replicas", "is_on_gpu", "replicas_may_differ", "has_own_grad"),
        *("layout", "strides", "compute_layout", "shape", "local_shape", "is_contiguous", "dense_size", "template"),
        *("form", "__dict__", "__weakref__"),
    )

    def __init__(
        self,
        kind: Kind,
        layout: Layout,
        dtype: torch.dtype,
        device: torch.device,
        strides: tuple[int, ...],
        compute_layout: Layout | None,
    ) -> None:
        self.kind, self.dtype, self.device = kind, dtype, device
        self.coordinate = layout.mesh.coordinate(comm.rank())
        self.is_reduced = self.coordinate is not None and not layout.has_partial
        """Whether this rank's shard holds final values."""
        mesh, job = layout.mesh, set(range(comm.world_size()))
        whole = getattr(mesh, "whole", None) or mesh
        self.stage: Any = None if whole is mesh else mesh
        """Its mesh, if that is one stage of a pipeline. The ranks of all stages then compare fingerprints."""
        spanned = set((whole.parent or whole).ranks)
        self.peers = whole.ranks if len(job) > 1 and spanned <= job and getattr(mesh, "compares_ranks", True) else ()
        """The ranks that compare its fingerprints. If there are none, it gets none."""
        self.leaves_ranks_out = bool(self.peers) and spanned != job
        self.has_replicas = any(n > 1 and p == REPLICATE for n, p in zip(mesh.shape, layout.placements, strict=True))
        self.is_on_gpu = device.type not in ("cpu", "meta")
        self.replicas_may_differ = bool(self.is_on_gpu and self.has_replicas and self.peers and self.coordinate)
        """In their last bits, as a GPU's atomic adds make them."""
        self.has_own_grad = hasattr(mesh, "tensor_get_grad") or hasattr(mesh, "tensor_set_grad")
        """Whether its mesh overrides `.grad`."""
        self._set_sizes(layout, strides, compute_layout)

    def _set_sizes(self, layout: Layout, strides: tuple[int, ...], compute_layout: Layout | None) -> None:
        self.layout, self.strides, self.compute_layout = layout, strides, compute_layout
        self.shape = torch.Size(layout.shape)
        self.local_shape = layout.shape if self.coordinate is None else layout.local_shape(self.coordinate)
        self.is_contiguous = strides == contiguous_strides(layout.shape)
        self.dense_size = None
        """The bytes that it covers, if its strides leave no gap and no overlap."""
        if self.is_contiguous or _is_dense(layout.shape, strides):
            self.dense_size = self.shape.numel() * self.dtype.itemsize
        self.template = self.kind.hollow(layout.shape)
        self.form: tuple | None = None
        """Kept here by `dispatch.templates`."""

    def resized(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Spec":
        """The same placements of a shape with as many dimensions, and no compute layout."""
        if (spec := self.kind.specs.get(key := (shape, strides, None))) is None:
            spec = object.__new__(Spec)
            spec.kind, spec.dtype, spec.device, spec.coordinate = self.kind, self.dtype, self.device, self.coordinate
            spec.is_reduced, spec.stage, spec.peers = self.is_reduced, self.stage, self.peers
            spec.leaves_ranks_out, spec.has_replicas = self.leaves_ranks_out, self.has_replicas
            spec.is_on_gpu, spec.replicas_may_differ = self.is_on_gpu, self.replicas_may_differ
            spec.has_own_grad = self.has_own_grad
            spec._set_sizes(self.layout.resized(shape), strides, None)
            spec = self.kind.specs.setdefault(key, spec)
        return spec

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def placed(self, layout: Layout) -> "Spec":
        """Of a copy in another layout. Like `clone`, it keeps the order of the strides."""
        with _torch.dispatch.unobserved():
            return spec_for(layout, self.dtype, self.device, torch.empty_like(self.meta()).stride())

    @cached_property
    def _memory_order(self) -> list[int]:
        return sorted(range(len(self.strides)), key=lambda dim: -self.strides[dim])

    def is_dense(self, shard: Tensor) -> bool:
        """Whether a shard has no gaps, and its dimensions are ordered in memory as the global tensor's are."""
        return _is_ordered(shard, self._memory_order)

    def is_compact(self, shard: Tensor) -> bool:
        """Whether it is dense, and keeps no other memory alive."""
        return self.is_dense(shard) and shard.untyped_storage().nbytes() == shard.nbytes

    def blank(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory for a dense shard, with no values yet."""
        return torch.empty_permuted(shape, self._memory_order, dtype=dtype, device=device)

    def compact_copy(self, shard: Tensor) -> Tensor:
        if _torch.compiler.is_fake(shard):  # a factory would give it real memory
            strides = self.blank(shard.shape, shard.dtype, torch.device("meta")).stride()
            return shard.new_empty_strided(shard.shape, strides).copy_(shard)
        return self.blank(shard.shape, shard.dtype, shard.device).copy_(shard)

    def conformed(self, shard: Tensor) -> Tensor:
        """The shard, or a differentiable copy if it is not dense as the global tensor is."""
        if self.is_contiguous and shard.is_contiguous():
            return shard
        return shard if self.is_dense(shard) or self.dense_size is None else self.compact_copy(shard)

    @cached_property
    def gradient(self) -> "Spec":
        return self.placed(self.layout.reduced())


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return True


def _is_ordered(shard: Tensor, order: list[int]) -> bool:
    reach, shape, strides = 1, shard.shape, shard.stride()
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != reach:
            return 0 in shape
        reach *= shape[dim]
    return True


_kinds: weakref.WeakValueDictionary[tuple, Kind] = weakref.WeakValueDictionary()


def spec_for(
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    strides: tuple[int, ...] | None = None,
    compute_layout: Layout | None = None,
) -> Spec:
    if strides is None:
        strides = contiguous_strides(layout.shape)
    mesh, job = layout.mesh, world.current()
    shared = (mesh, mesh.parent, layout.placements, layout.order, dtype, device, job.rank, job.size)
    kind = _kinds.get(shared) or _kinds.setdefault(shared, Kind(dtype, device))
    specs, key = kind.specs, (layout.shape, strides, compute_layout)
    return specs.get(key) or specs.setdefault(key, Spec(kind, layout, dtype, device, strides, compute_layout))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])
