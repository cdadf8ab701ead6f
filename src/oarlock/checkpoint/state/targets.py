"""The tensors that a load will fill. All are checked, and their stored bytes too, before the first is written to."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from oarlock.checkpoint.format import reader, regions
from oarlock.checkpoint.format.reader import StoredTensor
from oarlock.checkpoint.state import shards
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor, views
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.local import become, is_linked, layout_of, shard_of, spec_of, strides_of
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for


@dataclass
class _Target:
    name: str
    stored: StoredTensor
    value: Tensor
    """The user's tensor, or the memory that will replace it if it is on the meta device."""
    tensor: Tensor
    """The same, as `shards.normalized` gives it."""
    others: list[tuple[str, StoredTensor]] = field(default_factory=list)
    """What is stored under the other names of a tied tensor."""

    def region(self) -> regions.Region | None:
        if isinstance(self.tensor, shards.Part):
            return self.tensor.own and self.tensor.own.region
        if not isinstance(self.tensor, DistTensor):
            return regions.whole(self.tensor.shape)
        spec = spec_of(self.tensor)
        return None if spec.coordinate is None else regions.held(spec.layout, spec.coordinate)


class Targets:
    def __init__(self) -> None:
        self._targets: dict[tuple, _Target] = {}
        self._meta: list[tuple[Tensor, tuple]] = []

    def __contains__(self, tensor: Tensor) -> bool:
        return shards.identity(tensor) in self._targets

    def add(self, value: Tensor, stored: StoredTensor, name: str) -> None:
        tensor = shards.normalized(value, name)
        if tuple(tensor.shape) != stored.shape or not _converts(stored.dtype, tensor.dtype):
            raise CheckpointError(
                f"{name} is saved as {shards.type_text(stored.dtype, stored.shape)}, which does not fit its "
                f"{'shape' if tuple(tensor.shape) != stored.shape else 'dtype'} here, "
                f"{shards.type_text(tensor.dtype, tensor.shape)}. Build it as it was when it was saved."
            )
        _require_writable(tensor, name)
        identity = shards.identity(value)
        if (target := self._targets.get(identity)) is None:
            real = shards.empty_like(value) if shards.is_meta(value) else value
            self._targets[identity] = _Target(
                name, stored, real, tensor if real is value else shards.normalized(real, name)
            )
        elif stored is not target.stored:
            target.others.append((name, stored))
        self.add_alias(value)

    def add_alias(self, tensor: Tensor) -> None:
        """If it is a meta tensor that is tied to a target, it gets the same memory."""
        if shards.is_meta(tensor):
            self._meta.append((tensor, shards.identity(tensor)))

    def verify(self) -> None:
        for target in self._targets.values():
            if (region := target.region()) is None:
                continue
            reader.verify(target.stored, region, target.name)
            for name, stored in target.others:
                reader.verify(stored, region, name)
                if not reader.are_equal(target.stored, stored, region):
                    raise CheckpointError(
                        f"{target.name} and {name} are one tensor here, but differ as saved. Untie them."
                    )

    @torch.no_grad()
    def fill(self) -> None:
        for target in self._targets.values():
            if _is_direct(target.tensor):
                _fill(target, target.tensor)
        for tensor, identity in {id(tensor): (tensor, identity) for tensor, identity in self._meta}.values():
            if identity in self._targets:
                become(tensor, self._targets[identity].value)

    @torch.no_grad()
    def fill_by_resharding(self) -> None:
        """Fill partial tensors, and views that are resharded copies. It may communicate, so it goes by name."""
        for target in sorted(self._targets.values(), key=lambda target: target.name):
            if not _is_direct(tensor := target.tensor):
                assert isinstance(tensor, DistTensor)
                layout = layout_of(tensor)
                reduced = empty_shard(spec_for(layout.reduced(), tensor.dtype, tensor.device))
                _fill(target, reduced)
                if not is_linked(tensor):
                    shard_of(tensor).copy_(resharder(layout.reduced(), layout)(shard_of(reduced)))
                    views.note_write(tensor)
                else:
                    views.assign(tensor, views.full_copy(reduced))


def empty_shard(spec: Spec) -> DistTensor:
    device = "meta" if spec.coordinate is None else spec.device
    order = sorted(range(len(spec.strides)), key=lambda dim: -spec.strides[dim])
    return wrap(torch.empty_permuted(spec.local_shape, order, dtype=spec.dtype, device=device), spec)


def _converts(saved: torch.dtype, wanted: torch.dtype) -> bool:
    """A float may be rounded, but an integer must not wrap around."""
    if saved == wanted or not torch.can_cast(saved, wanted):
        return saved == wanted
    if saved == torch.bool or wanted.is_floating_point or wanted.is_complex:
        return True
    return torch.iinfo(wanted).min <= torch.iinfo(saved).min and torch.iinfo(saved).max <= torch.iinfo(wanted).max


def _is_direct(tensor: Tensor) -> bool:
    return not isinstance(tensor, DistTensor) or (not is_linked(tensor) and not layout_of(tensor).has_partial)


def _require_writable(tensor: Tensor, name: str) -> None:
    if isinstance(tensor, shards.Part):
        return
    strides = strides_of(tensor)
    if any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True)) and tensor.numel():
        raise CheckpointError(f"{name} is expanded, so its elements share memory. Load into its contiguous() copy.")
    if isinstance(tensor, DistTensor):
        views.require_writable(name, tensor)


def _fill(target: _Target, tensor: Tensor) -> None:
    if (part := shards.local_shard(tensor)) is not None:
        with torch.inference_mode(part.local.is_inference()), torch.no_grad():
            reader.read(target.stored, part.region, part.local)
    if isinstance(tensor, DistTensor):
        views.note_write(tensor)
