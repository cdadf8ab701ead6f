"""Stand-ins for a model's tensors, with which it can run unchanged, with no weights and on any layouts."""

import contextlib
import copy
import logging
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import comm, internals
from oarlock.comm.world import IMAGINARY
from oarlock.errors import PlanError
from oarlock.layout import Layout, Mesh
from oarlock.tensor import DistTensor
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.spec import Spec, spec_of


def imagined(mesh: Mesh) -> Mesh:
    """A mesh of the same shape on which this process is the first rank, and no other exists."""
    ranks = torch.arange(len(mesh.ranks), device="cpu") + IMAGINARY
    ranks[0] = comm.rank()
    return Mesh(ranks.view(mesh.shape), mesh.names)


def require_traceable(name: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PlanError(f"{name} takes an nn.Module, not a {type(model).__name__}. Wrap the function in a module.")
    sparse = sys.modules.get("oarlock.sparse.modules")
    for path, module in model.named_modules():
        if sparse and isinstance(module, sparse.Embedding | sparse.EmbeddingBag):
            raise PlanError(
                f"{name}: {path or 'the model'} reads a sparse table, which a trial run would change. "
                "Pass the dense part of the model, with the rows as its input."
            )
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise PlanError(f"{name}: {path} has no shape yet. Run the model once first.")


class Doubles:
    """Makes the stand-ins. They are fake tensors, or with `concrete` real ones, for code that reads their values."""

    def __init__(self, concrete: bool) -> None:
        self.concrete = concrete
        self._mode = internals.fake_mode()
        self._made: dict[int, Any] = {}
        self._generator = torch.Generator().manual_seed(0)

    def of_state(self, tensor: Tensor, layout: Layout | None) -> Tensor:
        """For a parameter or buffer: in this layout, or with None in the one that it has."""
        if id(tensor) not in self._made:
            double = self._double(tensor, layout, real=not (tensor.is_floating_point() or tensor.is_complex()))
            if isinstance(tensor, nn.Parameter):
                internals.mark_parameter(double)
            self._made[id(tensor)] = double
        return self._made[id(tensor)]

    def of_input(self, tensor: Tensor, keep_layout: bool) -> Tensor:
        """It keeps its values where it has them, since masks and lengths choose a model's path."""
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return tensor
        if id(tensor) not in self._made:
            if isinstance(tensor, DistTensor) and not keep_layout:
                whole = tensor._spec.layout.is_whole and tensor._spec.coordinate is not None
                plain = tensor._local if whole else tensor._spec.meta().requires_grad_(tensor.requires_grad)
            else:
                plain = tensor
            valued = not (plain.is_meta and plain.is_floating_point())
            self._made[id(tensor)] = self._double(plain, None, valued, _device(tensor), blank=1)
        return self._made[id(tensor)]

    def _double(
        self, tensor: Any, layout: Layout | None, real: bool, device: torch.device | None = None, blank: int = 0
    ) -> Tensor:
        device, spec, values = device or _device(tensor), None, tensor
        if isinstance(tensor, DistTensor):
            old: Spec = tensor._spec
            spec = spec_of(old.layout, old.dtype, device, old.strides, old.working)
            values = tensor._local if layout is None or old.layout.is_whole else None
        if layout is not None:
            spec = spec_of(layout, tensor.dtype, device)
        shape = tensor.shape if spec is None else spec.local_shape
        if spec is not None and spec.coordinate is None:
            local = torch.empty(shape, dtype=tensor.dtype, device="meta")
        elif not (real or self.concrete):
            with self._mode:
                local = torch.empty(shape, dtype=tensor.dtype, device=device)
        elif values is not None and not values.is_meta:
            # The first rank's piece, near enough: values only choose a path.
            local = values.detach()[tuple(map(slice, shape))].clone()
        elif tensor.is_floating_point():
            local = torch.randn(shape, generator=self._generator, device="cpu").mul_(0.02).to(device, tensor.dtype)
        else:
            local = torch.full(shape, blank, dtype=tensor.dtype, device=device)
        local.requires_grad_(tensor.requires_grad)
        return local if spec is None else wrap(local, spec)

    @contextlib.contextmanager
    def inside(self, model: nn.Module, layouts: Mapping[Tensor, Layout]) -> Iterator[None]:
        """Afterwards the model is as it was, whatever its forward assigned, and so are torch's generators."""
        before = [(module, dict(vars(module))) for module in model.modules()]
        devices = {t.device for t in (*model.parameters(), *model.buffers()) if t.device.type == "cuda"}
        # Torch logs each failure of a fake tensor as well as raising it.
        log = logging.getLogger(type(self._mode).__module__)
        was_disabled, log.disabled = log.disabled, True
        try:
            for module, attributes in before:
                self._fit(module, attributes, layouts)
            with torch.random.fork_rng(devices=list(devices)):
                yield
        finally:
            log.disabled = was_disabled
            for module, attributes in before:
                vars(module).clear()
                vars(module).update(attributes)

    def _fit(self, module: nn.Module, attributes: dict[str, Any], layouts: Mapping[Tensor, Layout]) -> None:
        for name, value in attributes.items():
            if type(value) in (dict, OrderedDict, list, set):
                vars(module)[name] = copy.copy(value)
            elif type(value) in (Tensor, DistTensor) and value.layout is torch.strided:
                vars(module)[name] = self.of_input(value, keep_layout=not layouts)
        for table in internals.tensor_tables(module):
            for name, tensor in table.items():
                if tensor is None or tensor.layout is not torch.strided:
                    continue
                if layouts and isinstance(tensor, DistTensor) and tensor not in layouts:
                    table[name] = self.of_input(tensor, keep_layout=False)
                else:
                    table[name] = self.of_state(tensor, layouts.get(tensor))


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device
