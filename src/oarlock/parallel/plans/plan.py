"""A model's layouts on a mesh, as data that can be read, edited, saved and given to `shard_layer`."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from oarlock.errors import OarlockError, PlanError
from oarlock.layout import Layout, Mesh, Placement
from oarlock.parallel.plans import files
from oarlock.parallel.plans.records import Prediction, Site


@dataclass(repr=False)
class Plan:
    """What `ol.plan` returns. Give every rank's `shard_layer` the same one. No edit to it changes an answer.

    Placements are lists with one entry for each mesh dimension.

    Attributes:
        mesh: The size of each mesh dimension, by name.
        parameters: Placements, by the names of `model.named_parameters()`.
        shapes: Each parameter's shape, by which another model is recognised.
        inputs: Placements, by the names of forward's arguments, with dots into containers.
        moves: The placements to reshard a call's operands to, where eager dispatch would choose others.
        prediction: The seconds, memory and collectives of one training step.
    """

    mesh: dict[str, int]
    parameters: dict[str, list[Placement]]
    shapes: dict[str, tuple[int, ...]]
    inputs: dict[str, list[Placement]] = field(default_factory=dict)
    moves: dict[Site, list[list[Placement]]] = field(default_factory=dict)
    prediction: Prediction | None = None

    def save(self, path: str | os.PathLike) -> None:
        """Write it to `path` as JSON, atomically, or raise `PlanError`. Any or all ranks may call it."""
        files.write(self, path)

    @staticmethod
    def load(path: str | os.PathLike) -> "Plan":
        """Read the file that `save` wrote to `path`, or raise `PlanError`. Any or all ranks may call it."""
        return Plan(*files.read(path))

    def __repr__(self) -> str:
        rows = {f"input {name}": placements for name, placements in self.inputs.items()}
        alike: dict[tuple[str, str], list[str]] = {}
        for name, placements in self.parameters.items():
            alike.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), str(placements)), []).append(name)
        patterns = [pattern for pattern, _ in alike]
        for (pattern, _), names in alike.items():
            labels = [pattern] if len(names) > 1 and patterns.count(pattern) == 1 else names
            rows |= dict.fromkeys(labels, self.parameters[names[0]])
        width = max(map(len, rows), default=0)
        lines = [f"Plan for {_describe(self.mesh)}, which overrides {len(self.moves)} calls"]
        lines += [f"  {name:<{width}}  {placements}" for name, placements in rows.items()]
        if (step := self.prediction) is not None:
            lines.append(
                f"Predicted for a step: {step.seconds:.3g} s, {step.memory:,} bytes a rank, "
                f"{len(step.collectives)} collectives ({sum(c.nbytes for c in step.collectives):,} bytes)"
            )
        return "\n".join(lines)


def sizes_of(mesh: Mesh) -> dict[str, int]:
    return dict(zip(mesh.names, mesh.shape, strict=True))


def _describe(sizes: dict[str, int]) -> str:
    return "the mesh " + " x ".join(f"{name}={size}" for name, size in sizes.items())


def layouts_of(plan: Plan, model: nn.Module, mesh: Mesh) -> dict[Tensor, Layout]:
    """Each parameter's layout, or an error that names the first difference from what the plan was made for."""
    again = "Call ol.plan with this model and mesh."
    if list(plan.mesh.items()) != list(sizes_of(mesh).items()):
        raise PlanError(f"the plan was made for {_describe(plan.mesh)}, not for {_describe(sizes_of(mesh))}. {again}")
    named = dict(model.named_parameters())
    if missing := [name for name in named if name not in plan.parameters]:
        raise PlanError(f"the plan is for another model: it lacks the parameter {_first_of(missing)}. {again}")
    if extra := [name for name in plan.parameters if name not in named]:
        raise PlanError(f"the plan is for another model: this one lacks the parameter {_first_of(extra)}. {again}")
    modules = dict(model.named_modules())
    if absent := [site.module for site in plan.moves if site.module not in modules]:
        raise PlanError(f"the plan is for another model: this one lacks the module {_first_of(absent)}. {again}")
    layouts: dict[Tensor, Layout] = {}
    for name, parameter in named.items():
        if list(shape := plan.shapes.get(name, parameter.shape)) != list(parameter.shape):
            raise PlanError(
                f"the plan is for another model: {name} has the shape {list(shape)} there, "
                f"and {list(parameter.shape)} here. {again}"
            )
        try:
            layouts[parameter] = Layout.parse(mesh, parameter.shape, plan.parameters[name])
        except OarlockError as error:
            raise PlanError(f"the plan's entry for {name}: {error}") from None
    return layouts


def _first_of(names: list[Any]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
