"""`ol.parallelize`: check the arguments, choose what they leave open, and apply each kind of parallelism in order."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torch import nn

from oarlock import _torch, comm
from oarlock._util.progress import progress
from oarlock.errors import LayoutError, MeshError, PlanError, UnsupportedError
from oarlock.layout import Mesh
from oarlock.parallel.auto import forward, sequence_parallel
from oarlock.parallel.auto import recompute as recomputing
from oarlock.parallel.auto.choosing import Chooser
from oarlock.parallel.auto.recompute import Recompute
from oarlock.parallel.auto.roles import parallelism_of, require_roles, say
from oarlock.parallel.auto.weights import Weights
from oarlock.parallel.dry_run.run import Example
from oarlock.parallel.layers import require_plain_parameters
from oarlock.parallel.pipeline import placing
from oarlock.tensor.local import spec_or_none
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.sequence.flex import refuse_flex_attention

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: Mesh | None = None,
    *,
    example: Any = None,
    memory: float | None = None,
    zero: int | None = None,
    stages: int | Sequence[str | nn.Module] | None = None,
    recompute: Recompute | None = None,
) -> Model:
    """Spread `model` over the job's ranks, in place, and return it. Every rank calls it.

    Afterwards the model takes whole batches, the same on every rank, and gives one process's results. Any optimizer of
    its parameters follows the stage of ZeRO. Each rank's shards move to `ol.device()`. Parameters on the meta device
    stay there, for a load to fill. Parameters that are added later, as an adapter's are, are laid out at the next call.

    Args:
        model: The same module on every rank.
        mesh: Each dimension's name says what it splits: "dp" the batch, "tp" each layer's weights, "pp" the layers,
            "cp" the sequence, "ep" the experts, and "dp_replicate" the batch, without ZeRO. With none, one is chosen,
            and the first rank says which.
        example: One whole batch: a tensor, a tuple of arguments or a dict of keywords. It shows how layers are best
            split, and how large activations are. By default the model's `dummy_inputs`, or its first call, serves.
        memory: The most bytes on a rank for weights, gradients, Adam's state and the example's saved activations. By
            default, a share of the device's memory.
        zero: 0 shards nothing over "dp" and "cp", 1 the optimizer's state, 2 the gradients too, and 3 all parameters
            too. By default the lowest that fits, or 3 for a model on the meta device that "tp" does not split.
        stages: The modules that begin a pipeline's second stage and each later one, or how many stages to balance:
            one for each rank along "pp", or two, to interleave them.
        recompute: The blocks whose activations backward computes again: all or none, so many of them, or patterns
            over modules' names. By default, as few as fit.

    Raises:
        MeshError: A dimension's name is unknown, or the model is on another mesh already.
        PlanError: The model does not fit, and the message says what would; or it fails on `example`.
        LayoutError: There are more stages than layers, or "ep" finds no experts.
        UnsupportedError: The model is compiled.
        CommError: The ranks' models or arguments differ.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        >>> model = ol.parallelize(model, ol.init_mesh(tp=2), example=torch.ones(6, 4))
        >>> model[0].weight.placements, model[2].weight.placements
        ([Shard(0)], [Shard(1)])
    """
    _require_arguments(model, memory, zero)
    mesh, zero = _with_earlier(model, mesh, zero)
    weights = Weights(model, None if example is None else Example.of("parallelize", example, None))
    if (earlier := placing.cut_of(model)) is not None:
        if stages is not None:
            raise LayoutError("parallelize: the model is cut into stages already. Give stages to the first call.")
        stages = placing.starts_of(model)
    with progress("planning", first=comm.rank() == 0):
        choice = Chooser(weights, mesh, None if zero is None else int(zero), memory, stages, recompute).choose()
    mesh, cut = choice.parallelism.mesh, earlier or (choice.cut if choice.cut.starts else None)
    if stages is not None and stages != 1 and cut is None:
        raise LayoutError(f"parallelize: stages is {stages!r}, and the mesh has no 'pp'. Try init_mesh(pp=2, dp=-1).")
    weights.lay_out(choice.parallelism, placing.on_stages(choice.layouts, mesh, cut))
    if cut is not None:
        placing.install(model, mesh, cut, choice.schedule)
    if comm.world_size() > 1:
        sequence_parallel.install(model, mesh)
    recomputing.install(model, choice.recomputed)
    forward.install(model, choice.parallelism)
    if choice.is_news:
        say(mesh, str(choice))
    return model


def _require_arguments(model: Any, memory: Any, zero: Any) -> None:
    if not isinstance(model, nn.Module):
        raise LayoutError(f"parallelize takes an nn.Module, not a {type(model).__name__}.")
    require_plain_parameters("parallelize", model)
    if comm.world_size() > 1 and any(map(_torch.modules.is_compiled, model.modules())):
        raise UnsupportedError(
            "parallelize: the model is compiled already. Pass it as it was before, and call torch.compile on the "
            "result, or on its blocks."
        )
    if comm.world_size() > 1:
        refuse_flex_attention("parallelize", model)
    if memory is not None and (isinstance(memory, bool) or not isinstance(memory, Real) or math.isnan(memory)):
        raise PlanError(f"parallelize: memory is {memory!r}. Give a number of bytes, such as 16 * 2**30, or None.")
    if zero is not None and (isinstance(zero, bool) or not isinstance(zero, Integral) or zero not in range(4)):
        raise LayoutError(
            f"parallelize: zero is {zero!r}. Give 0 for no ZeRO, 1 to split the optimizer's state, 2 for the "
            "gradients too, 3 for the parameters too, or None to have it chosen."
        )


def _with_earlier(model: nn.Module, mesh: Mesh | None, zero: int | None) -> tuple[Mesh | None, int | None]:
    """The mesh and the stage, where a part of the model has been sharded already."""
    if mesh is not None:
        require_roles(mesh)
    for name, parameter in model.named_parameters():
        spec = spec_or_none(parameter)
        own = None if spec is None else spec.stage.whole if spec.stage else spec.layout.mesh
        if own is not None and own != (mesh := mesh or own):
            raise MeshError(
                f"parallelize: {name} is sharded already, over {own}, and the mesh is {mesh}. "
                "Give the same mesh, or build the model anew and load a checkpoint into it."
            )
    if mesh is not None:
        require_roles(mesh)
        require_in_job(mesh)
    if (earlier := parallelism_of(model)) is None:
        return mesh, zero
    if zero not in (None, earlier.zero):
        raise LayoutError(
            f"parallelize: the model is parallelized already, with zero={earlier.zero}. Give zero={zero} to the first "
            "call, which may be ol.from_pretrained."
        )
    return mesh or earlier.mesh, earlier.zero
