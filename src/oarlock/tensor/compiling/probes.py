"""Find out, without running it, whether a step of a graph is one kernel on the shards, and by which plan."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.tensor.dispatch.dispatcher import op_for, plan_of
from oarlock.tensor.dispatch.op import HANDLERS, Op
from oarlock.tensor.dispatch.op_plan import OpPlan
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.spec import Spec, spec_for

QUERIES = {"size", "shape", "dim", "ndim", "numel", "stride", "dtype", "device", "is_floating_point", "is_complex"}
_ONLY_IN_PLACE = {"t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze"}
"""Their handler acts on the forms that write."""
_LOCAL_KERNELS = (None, "wide_terms", "reshape", "expand", "contiguous", "split")
"""Those that neither communicate nor draw."""


class NotLocal(Exception):
    """The step must go through dispatch."""


class _NoDraws(_torch.dispatch.DispatchMode):
    """A function of torch may draw a plain tensor before it uses a probe, and would draw again when it runs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotLocal
        return func(*args, **(kwargs or {}))


class Probe(Tensor):
    """Stands for a DistTensor, which may not have been computed yet."""

    spec: Spec
    calls: list["Call"]
    """Where the calls on it are noted."""

    @staticmethod
    def of(spec: Spec, calls: list["Call"]) -> "Probe":
        probe = _torch.tensors.make_subclass(Probe, spec.template)
        probe.spec, probe.calls = spec, calls
        return probe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        op, kwargs = op_for(func), kwargs or {}
        if op.name in QUERIES:
            return func(*_hollow(args), **kwargs)
        if op.composite and not op.user_rule and (func not in HANDLERS or func in (F.softmax, F.log_softmax)):
            with _NoDraws():
                return _torch.dispatch.redispatch(func, (Probe,), args, kwargs)
        if op.name in ("to", "type_as"):
            return _cast(args, kwargs)
        if op.name == "dropout" and len(args) == 3 and (args[1] == 0 or (not args[2] and 0 <= args[1] <= 1)):
            return args[0]
        if op.name == "scaled_dot_product_attention":
            is_local = not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        else:
            is_local = only_computes(op)
        if not is_local or "out" in kwargs:
            raise NotLocal
        return _plan(op, args, kwargs)


@dataclass
class Call:
    plan: OpPlan
    args: tuple
    kwargs: dict[str, Any]
    operands: list[Tensor]
    results: list[Probe]
    is_view: bool

    def take_dtypes(self, examples: list[Tensor]) -> None:
        """A plan knows nothing of autocast, and Dynamo does."""
        if len(examples) != len(self.results) or (self.plan.kernel == "wide_terms" and examples[0].dtype is torch.half):
            raise NotLocal
        for probe, example in zip(self.results, examples, strict=True):
            if (spec := probe.spec).dtype is not example.dtype:
                probe.spec = spec_for(spec.layout, example.dtype, spec.device, spec.strides)


def reason_to_skip(spec: Spec) -> str | None:
    if spec.stage is not None or spec.leaves_ranks_out or spec.coordinate is None:
        return "a pipeline, or a mesh that leaves ranks out, runs eagerly"
    if not getattr(spec.layout.mesh, "compares_ranks", True):
        return "a converted program's DTensors run eagerly. OARLOCK_KEEP_DTENSOR=1 keeps PyTorch's, which compile"
    return None


def only_computes(op: Op) -> bool:
    """Whether it goes straight to its rule, and neither writes nor draws."""
    has_handler = op.func in HANDLERS or (op.name in HANDLERS and op.name not in _ONLY_IN_PLACE)
    return op.rule is not None and not (op.inplace or op.composite or op.user_rule or has_handler)


def _hollow(value: Any) -> Any:
    return map_tensors(lambda t: wrap(None, t.spec) if type(t) is Probe else t, value)  # type: ignore[arg-type]


def _cast(args: tuple, kwargs: dict[str, Any]) -> Any:
    tensor, dtype = args[0], args[0].dtype
    for value in (*args[1:], *kwargs.values()):
        if isinstance(value, Tensor) and value.device == tensor.device:
            dtype = value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif not isinstance(value, torch.device) or value != tensor.device:
            raise NotLocal
    if type(tensor) is not Probe:
        raise NotLocal
    return tensor if dtype is tensor.dtype else _plan(op_for(Tensor.to), (tensor,), {"dtype": dtype})


def _plan(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    operands = tensors_in((args, kwargs))
    probes = [t for t in operands if isinstance(t, Probe)]
    # ZeRO's weights are gathered inside their kernels. On an empty shard, torch may build another graph.
    if any(t.spec.compute_layout is not None or t.spec.layout.has_empty_shard for t in probes):
        raise NotLocal
    if any(reason_to_skip(t.spec) for t in probes):  # Dynamo's guards do not tell one mesh from another
        raise NotLocal
    plan, hollows = plan_of(op, *_hollow((args, kwargs)))
    if plan is None or len(hollows) != len(operands):
        raise NotLocal
    if not isinstance(plan, OpPlan):
        return plan(operands)
    is_view = set(plan._bases) == {0} and type(operands[0]) is Probe and not plan.reshards
    layouts = [*plan.layouts, *[how.target for _, _, how in plan.reshards]]
    if (
        plan.kernel not in _LOCAL_KERNELS
        or plan.peers is None
        or not (is_view or set(plan._bases) == {None})
        or any(plan._reductions)
        or any(layout.has_empty_shard for layout in layouts)
        or any(spec.compute_layout is not None for spec in plan.specs)
    ):
        raise NotLocal
    results = [Probe.of(spec, probes[0].calls) for spec in plan.specs]
    probes[0].calls.append(Call(plan, args, kwargs, operands, results, is_view))
    return results[0] if len(results) == 1 else tuple(results)
