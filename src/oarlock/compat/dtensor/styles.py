"""Tensor-parallel styles for `parallelize_module`: how a layer's parameters, inputs and outputs are sharded.

The methods with an underscore have PyTorch's names and arguments, because programs derive styles that replace them.
"""

import abc
from functools import partial
from typing import Any, ClassVar

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from oarlock.compat.dtensor.modules import distribute_module
from oarlock.compat.dtensor.tensors import DTensor, distribute_tensor
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.local import shard_of, spec_of


class ParallelStyle(abc.ABC):
    """The base class of what `parallelize_module` applies. Every rank applies the same style."""

    src_data_rank: int | None = 0
    _shown: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in self._shown)})"


def _placed(value: Any, mesh: Any, given: tuple, wanted: tuple) -> Any:
    """`value`, which is one rank's shard of `given` if it is plain, resharded to `wanted` if the two differ."""
    tensor: Any = value if isinstance(value, DTensor) else DTensor.from_local(value, mesh, given)
    return tensor if given == wanted else tensor.redistribute(placements=wanted)


def _local(tensor: Any) -> Any:
    """`to_local`, without a node of its own in the graph."""
    return shard_of(tensor) if isinstance(tensor, DistTensor) and spec_of(tensor).coordinate else tensor.to_local()


class _Split(ParallelStyle):
    """A linear layer or an embedding, split along one dimension of its weight."""

    _shown = ("input_layouts", "output_layouts", "use_local_output")
    _linear: ClassVar[dict[str, Placement]]
    _embedding: ClassVar[dict[str, Placement]]
    input_layouts: tuple
    output_layouts: tuple
    desired_input_layouts: tuple = (Replicate(),)
    use_local_output: bool

    @staticmethod
    def _prepare_input_fn(
        input_layouts: tuple, desired_input_layouts: tuple, mod: Any, inputs: Any, device_mesh: Any
    ) -> Any:
        return _placed(inputs[0], device_mesh, input_layouts, desired_input_layouts)

    @staticmethod
    def _prepare_output_fn(
        output_layouts: tuple, use_local_output: bool, mod: Any, outputs: Any, device_mesh: Any
    ) -> Any:
        if outputs.placements != output_layouts:
            outputs = outputs.redistribute(placements=output_layouts)
        return _local(outputs) if use_local_output else outputs

    def _partition_linear_fn(self, name: str, module: nn.Module, device_mesh: Any) -> None:
        self._partition(module, device_mesh, self._linear)

    def _partition_embedding_fn(self, name: str, module: nn.Module, device_mesh: Any) -> None:
        self._partition(module, device_mesh, self._embedding)

    def _partition(self, module: nn.Module, mesh: Any, placements: dict[str, Placement]) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if placement := placements.get(name, placements.get("*")):
                sharded = distribute_tensor(parameter, mesh, [placement], src_data_rank=self.src_data_rank)
                module.register_parameter(name, nn.Parameter(sharded, parameter.requires_grad))

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        if not isinstance(module, nn.Linear | nn.Embedding):
            raise UnsupportedError(
                f"{type(self).__name__} splits an nn.Linear or an nn.Embedding, and got a {type(module).__name__}. "
                "Name its layers in the plan, or use ol.shard_layer, which splits any parameter."
            )
        return distribute_module(
            module,
            device_mesh,
            self._partition_linear_fn if isinstance(module, nn.Linear) else self._partition_embedding_fn,
            partial(self._prepare_input_fn, self.input_layouts, self.desired_input_layouts),
            partial(self._prepare_output_fn, self.output_layouts, self.use_local_output),
        )


class ColwiseParallel(_Split):
    """Megatron's column-parallel layer: each rank computes some of the output's features.

    Every rank applies the same style.

    Args:
        input_layouts: How a plain input is placed. The default is `Replicate()`.
        output_layouts: What the output is resharded to. The default is `Shard(-1)`.
        use_local_output: Give plain local shards, not DTensors.
    """

    _linear: ClassVar = {"*": Shard(0)}
    _embedding: ClassVar = {"*": Shard(1)}

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts, self.output_layouts = (input_layouts or Replicate(),), (output_layouts or Shard(-1),)
        self.use_local_output = use_local_output


class RowwiseParallel(_Split):
    """Megatron's row-parallel layer: each rank has some input features, or some of the vocabulary.

    Every rank applies the same style.

    Args:
        input_layouts: How a plain input is placed. The default is `Shard(-1)`.
        output_layouts: What the output is resharded to. The default, `Replicate()`, is an all-reduce.
        use_local_output: Give plain local shards, not DTensors.
    """

    _linear: ClassVar = {"weight": Shard(1), "bias": Replicate()}
    _embedding: ClassVar = {"*": Shard(0)}

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts, self.output_layouts = (input_layouts or Shard(-1),), (output_layouts or Replicate(),)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        self.desired_input_layouts = (Shard(-1) if isinstance(module, nn.Linear) else Replicate(),)
        return super()._apply(module, device_mesh)


class SequenceParallel(ParallelStyle):
    """Each rank has all the parameters, as it made them, and a shard of the sequence.

    Every rank applies the same style.

    Args:
        sequence_dim: The input's dimension that is sharded.
        use_local_output: Give plain local shards, not DTensors.
    """

    _shown = ("sequence_dim", "use_local_output")

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_dim, self.sequence_sharding = sequence_dim, (Shard(sequence_dim),)
        self.use_local_output = use_local_output

    def _replicate_module_fn(self, name: str, module: nn.Module, device_mesh: Any) -> None:
        for key, parameter in list(module.named_parameters(recurse=False)):
            module.register_parameter(key, nn.Parameter(DTensor.from_local(parameter, device_mesh)))

    @staticmethod
    def _prepare_input_fn(sequence_sharding: tuple, mod: Any, inputs: Any, device_mesh: Any) -> Any:
        return _placed(inputs[0], device_mesh, getattr(inputs[0], "placements", sequence_sharding), sequence_sharding)

    @staticmethod
    def _prepare_output_fn(use_local_output: bool, mod: Any, outputs: Any, device_mesh: Any) -> Any:
        return _local(outputs) if use_local_output else outputs

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        before = partial(self._prepare_input_fn, self.sequence_sharding)
        after = partial(self._prepare_output_fn, self.use_local_output)
        return distribute_module(module, device_mesh, self._replicate_module_fn, before, after)


def _tupled(layouts: Any) -> Any:
    return (layouts,) if isinstance(layouts, Placement) else layouts


def _require_pairs(name: str, given: Any, wanted: Any) -> None:
    if given is not None and len(given) != len(wanted or ()):
        raise LayoutError(
            f"{name} has {len(given)} entries and desired_{name} {len(wanted or ())}. Give as many of each."
        )


def _prepared(value: Any, mesh: Any, given: Placement | None, wanted: Placement | None, local: bool) -> Any:
    if given is None:
        return value
    tensor = _placed(value, mesh, (given,), (wanted or given,))
    return _local(tensor) if local else tensor


def _all_prepared(name: str, values: Any, mesh: Any, given: Any, wanted: Any, local: bool) -> tuple:
    values = values if isinstance(values, tuple) else (values,)
    if len(values) != len(given):
        raise LayoutError(f"the module has {len(values)} {name}s, and {name}_layouts {len(given)}. Give one for each.")
    return tuple(_prepared(value, mesh, a, b, local) for value, a, b in zip(values, given, wanted, strict=True))


class PrepareModuleInput(ParallelStyle):
    """Reshard a module's inputs. Every rank applies the same style.

    Args:
        input_layouts: How each positional input is placed. None leaves one alone.
        desired_input_layouts: What each is resharded to.
        input_kwarg_layouts, desired_input_kwarg_layouts: The same, by keyword.
        use_local_output: Give plain local shards, not DTensors.
    """

    _shown = (
        "input_layouts",
        "desired_input_layouts",
        "input_kwarg_layouts",
        "desired_input_kwarg_layouts",
        "use_local_output",
    )

    def __init__(
        self,
        *,
        input_layouts: Any = None,
        desired_input_layouts: Any = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _tupled(input_layouts), _tupled(desired_input_layouts)
        _require_pairs("input_layouts", self.input_layouts, self.desired_input_layouts)
        _require_pairs("input_kwarg_layouts", input_kwarg_layouts, desired_input_kwarg_layouts)
        self.with_kwargs, self.use_local_output = input_kwarg_layouts is not None, use_local_output
        self.input_kwarg_layouts = input_kwarg_layouts or {}
        self.desired_input_kwarg_layouts = desired_input_kwarg_layouts or {}

    def _prepare_input_fn(self, inputs: Any, device_mesh: Any) -> Any:
        given, wanted = self.input_layouts, self.desired_input_layouts
        return (
            inputs
            if given is None
            else _all_prepared("input", inputs, device_mesh, given, wanted, self.use_local_output)
        )

    def _prepare_input_kwarg_fn(self, inputs: Any, kwarg_inputs: dict[str, Any], device_mesh: Any) -> Any:
        given, wanted = self.input_kwarg_layouts, self.desired_input_kwarg_layouts
        return self._prepare_input_fn(inputs, device_mesh), {
            name: _prepared(value, device_mesh, given.get(name), wanted.get(name), self.use_local_output)
            for name, value in kwarg_inputs.items()
        }

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        prepare: Any = self._prepare_input_kwarg_fn if self.with_kwargs else self._prepare_input_fn
        module.register_forward_pre_hook(lambda _, *inputs: prepare(*inputs, device_mesh), with_kwargs=self.with_kwargs)
        return module


class PrepareModuleOutput(ParallelStyle):
    """Reshard a module's outputs. Every rank applies the same style.

    Args:
        output_layouts: How each output is placed. None leaves one alone.
        desired_output_layouts: What each is resharded to.
        use_local_output: Give plain local shards, not DTensors.
    """

    _shown = ("output_layouts", "desired_output_layouts", "use_local_output")

    def __init__(self, *, output_layouts: Any, desired_output_layouts: Any, use_local_output: bool = True) -> None:
        self.output_layouts, self.desired_output_layouts = _tupled(output_layouts), _tupled(desired_output_layouts)
        _require_pairs("output_layouts", self.output_layouts, self.desired_output_layouts)
        self.use_local_output = use_local_output

    def _prepare_out_fn(self, outputs: Any, device_mesh: Any) -> Any:
        given, wanted = self.output_layouts, self.desired_output_layouts
        results = _all_prepared("output", outputs, device_mesh, given, wanted, self.use_local_output)
        return results[0] if len(results) == 1 else results

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        module.register_forward_hook(lambda _, __, outputs: self._prepare_out_fn(outputs, device_mesh))
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """Reshard a module's inputs and outputs. Every rank applies the same style.

    Args:
        input_layouts, desired_input_layouts: As for `PrepareModuleInput`.
        input_kwarg_layouts, desired_input_kwarg_layouts: Likewise.
        use_local_input: Its `use_local_output`.
        output_layouts, desired_output_layouts, use_local_output: As for `PrepareModuleOutput`.
    """

    _shown = ("prepare_module_input", "prepare_module_output")

    def __init__(
        self,
        *,
        input_layouts: Any = None,
        desired_input_layouts: Any = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: Any,
        desired_output_layouts: Any,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        return self.prepare_module_output._apply(self.prepare_module_input._apply(module, device_mesh), device_mesh)
