"""Swap a model's tensors for fake ones, so that it runs unchanged, with no weights and in any layouts."""

import contextlib
import logging
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import _torch, comm
from oarlock.comm.world import FIRST_FAKE_RANK
from oarlock.errors import PlanError
from oarlock.layout import Layout, Mesh
from oarlock.parallel.dry_run.copies import Copies
from oarlock.tensor import DistTensor
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.local import shard_of, spec_of
from oarlock.tensor.operands import is_dense
from oarlock.tensor.spec import spec_for

_LONG = 2048


def fake_mesh(mesh: Mesh) -> Mesh:
    """A mesh of the same shape on which this process is the first rank, and no other exists."""
    ranks = torch.arange(len(mesh.ranks), device="cpu") + FIRST_FAKE_RANK
    ranks[0] = comm.rank()
    return Mesh(ranks.view(mesh.shape), mesh.names)


def require_traceable(name: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise PlanError(f"{name} takes an nn.Module, not a {type(model).__name__}. Wrap the function in a module.")
    sparse = sys.modules.get("oarlock.sparse.modules")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or _torch.modules.is_compiled(module):
            raise PlanError(
                f"{name}: {path or 'the model'} is compiled or scripted, which hides its calls. Pass it as it was "
                "before. A sharded model is compiled by ol.to_static(model, backend='inductor')."
            )
        if sparse and isinstance(module, sparse.Embedding | sparse.EmbeddingBag):
            raise PlanError(
                f"{name}: {path or 'the model'} reads a sparse table, which a dry run would change. "
                "Pass the dense part of the model, with the rows as its input."
            )
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise PlanError(f"{name}: {path} has no shape yet. Run the model once first.")


class FakeTensors(Copies):
    """Makes the substitutes: torch's fake tensors, or with `concrete` real ones, for code that reads their values."""

    def __init__(self, concrete: bool) -> None:
        super().__init__(lambda tensor: self._of_input(tensor) if is_dense(tensor) else tensor)
        self.concrete = concrete
        self._mode = _torch.compiler.fake_mode()
        self._drawn: dict[tuple, Tensor] = {}
        self.common: Mesh | None = None
        """If set, the tensors of all a pipeline's stages lie on this mesh, so that the run sees the whole model."""
        self._replaces = False
        """Whether the model's own layouts give way to a plan's."""

    @contextlib.contextmanager
    def swapped_into(self, model: nn.Module, layouts: Mapping[Tensor, Layout] | None) -> Iterator[None]:
        """In these layouts, or with None its own. Afterwards the model is as it was, whatever its forward assigned."""
        self._replaces = layouts is not None
        before = [(module, dict(vars(module))) for module in model.modules()]
        parameters, buffers = list(model.parameters()), list(model.buffers())
        # Torch logs each failure of a fake tensor as well as raising it.
        log = logging.getLogger(type(self._mode).__module__)
        was_disabled, log.disabled = log.disabled, True
        try:
            with _seeded({_device(t) for t in (*parameters, *buffers)}):
                for tensor in (*parameters, *buffers):
                    if id(tensor) not in self._made and is_dense(tensor):
                        self._made[id(tensor)] = self._of_state(tensor, (layouts or {}).get(tensor))
                for module, attributes in before:
                    vars(module).update({name: self.of(value) for name, value in attributes.items()})
                yield
        finally:
            log.disabled = was_disabled
            for module, attributes in before:
                vars(module).clear()
                vars(module).update(attributes)

    def made(self) -> list[Tensor]:
        return [value for value in self._made.values() if isinstance(value, Tensor) and is_dense(value)]

    def without_squares(self, inputs: list[Tensor]) -> contextlib.AbstractContextManager:
        """What a model makes from no weight is real, and a mask takes memory by the square of a sequence's length."""
        is_long = any(tensor.ndim > 1 and is_dense(tensor) and tensor.shape[1] > _LONG for tensor in inputs)
        return _FakeSquares(self._mode) if is_long and not self.concrete else contextlib.nullcontext()

    def _on_common(self, layout: Layout) -> Layout:
        common = self.common
        return replace(layout, mesh=common) if common is not None and common.names == layout.mesh.names else layout

    def _of_state(self, tensor: Tensor, layout: Layout | None) -> Tensor:
        is_float, is_parameter = tensor.is_floating_point() or tensor.is_complex(), isinstance(tensor, nn.Parameter)
        # A plan must not depend on weights that ranks may have drawn differently.
        drawn = self._replaces and is_parameter and is_float
        fake = self._substitute(tensor, layout, real=not is_float, blank=0, drawn=drawn)
        if is_parameter:
            _torch.tensors.mark_parameter(fake)
        return fake

    def _of_input(self, tensor: Tensor) -> Tensor:
        """It keeps its values where it has them, since masks and lengths choose a model's path."""
        return self._substitute(tensor, None, real=not (tensor.is_meta and tensor.is_floating_point()), blank=1)

    def _substitute(self, tensor: Any, layout: Layout | None, real: bool, blank: int, drawn: bool = False) -> Tensor:
        device, spec, values = _device(tensor), None, tensor
        if isinstance(tensor, DistTensor):
            old = spec_of(tensor)
            resting, used = self._on_common(old.layout), old.compute_layout and self._on_common(old.compute_layout)
            spec = None if self._replaces else spec_for(resting, old.dtype, device, old.strides, used)
            values = shard_of(tensor) if spec or old.layout.is_whole else None
        if layout is not None:
            spec = spec_for(layout, tensor.dtype, device)
        shape = tensor.shape if spec is None else spec.local_shape
        has_values = values is not None and not values.is_meta and not drawn
        if spec is not None and spec.coordinate is None:
            local = torch.empty(shape, dtype=tensor.dtype, device="meta")
        elif not self.concrete and not (real and (has_values or not tensor.is_floating_point())):
            with self._mode:
                local = torch.empty(shape, dtype=tensor.dtype, device=device)
        elif has_values:
            # The first rank's piece, near enough: values only choose a path.
            local = values.detach()[tuple(map(slice, shape))].clone()
        elif tensor.is_floating_point():
            local = self._random(shape, tensor.dtype, device, is_weight=isinstance(tensor, nn.Parameter))
        else:
            local = torch.full(shape, blank, dtype=tensor.dtype, device=device)
        local.requires_grad_(tensor.requires_grad)
        return local if spec is None else wrap(local, spec)

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, is_weight: bool) -> Tensor:
        """Matrices of one shape lie on the same memory, so that a model takes only as much as one of its layers."""
        key = (tuple(shape), dtype, device)
        if not is_weight or len(shape) < 2 or (first := self._drawn.get(key)) is None:
            drawn = torch.empty(shape, dtype=dtype, device="cpu").normal_(std=0.02).to(device)
            return self._drawn.setdefault(key, drawn).detach() if is_weight and len(shape) > 1 else drawn
        # A slice of a storage is another storage, by which a dry run tells tensors apart.
        return first.new_empty(0).set_(first.untyped_storage()[:], 0, shape, first.stride())


class _FakeSquares(torch.overrides.TorchFunctionMode):
    """Gives a fake result to a call that would broadcast or fill a real one of two long dimensions."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("empty", "full", "ones", "zeros") and args:
            shapes: list[Any] = [args[0] if isinstance(args[0], tuple | list) else args]
        else:
            real = [value for value in args if type(value) is Tensor and is_dense(value)]
            # What the caller gave may be as large, and keeps its values.
            shapes = [t.shape for t in real] * all(t.untyped_storage().nbytes() <= _LONG**2 for t in real)
        sides = [max((shape[dim] for shape in shapes if len(shape) > 1), default=0) for dim in (-2, -1)]
        # Where torch has no fused kernel, attention makes its own causal mask.
        is_square = name == "scaled_dot_product_attention" or (min(sides) > _LONG and not name.startswith("__get"))
        with self._mode if is_square else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _seeded(devices: set[torch.device]) -> Iterator[None]:
    """Every dry run, on every rank, draws the same numbers, and leaves the generators as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    generators = {torch.default_generator, *map(_torch.devices.default_generator, devices)}
    states = {generator: generator.get_state() for generator in generators}
    try:
        random.seed(0)
        np.random.seed(0)
        for generator in generators:
            generator.manual_seed(0)
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in states.items():
            generator.set_state(state)


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device
