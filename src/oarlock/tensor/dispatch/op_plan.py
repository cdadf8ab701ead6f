"""Sharding propagation for one call: which operands are resharded, what is called, and the results' layouts.

A plan is worked out once, from what every rank knows.
"""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, comm, rules
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock.errors import LayoutError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch.fallback import retake
from oarlock.tensor.dispatch.hooks import PlacementHint, outside_kernel, plan_rewriters
from oarlock.tensor.dispatch.local_kernels import Site, build_kernel
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dispatch.reshard_cache import cached_reshard
from oarlock.tensor.dispatch.strides import with_real_strides
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.operands import common_mesh, placeholder
from oarlock.tensor.resharding.resharder import Resharder, resharder
from oarlock.tensor.spec import Spec, spec_for


class OpPlan:
    """Dispatch runs the usual cases itself, from `reshards`, `func` and one of the last three attributes."""

    __slots__ = (
        *("op", "outside", "func", "reshards", "reduces_target", "simple", "specs", "peers", "numbers"),
        *("fresh", "fresh_strides", "view", "is_instance", "kernel"),
        *("_runs_on", "_takes_operands", "_on_meta", "_reductions", "_bases", "_copies", "_single"),
    )

    def __init__(self, request: "PlanRequest", site: Site, compute_layouts: Mapping[int, Layout]) -> None:
        """`compute_layouts` has those of the results that get one, by position."""
        op, layouts = request.op, request.layouts
        device = next(t.device for t in request.operands if isinstance(t, DistTensor))
        call, choice = site.call, site.choice
        self.op, self.outside = op, site.coordinate is None
        if self.outside and call.kwargs.get("device") is not None:  # a placeholder cannot tell where a result went
            with _torch.dispatch.unobserved():
                device = torch.empty(0, device=call.kwargs["device"]).device
        self._runs_on, self._takes_operands, self.is_instance = device, False, False
        self.build(site)
        reshards = [resharder(a, b) for a, b in zip(layouts, choice.inputs, strict=True)]
        slots = {id(value): slot for slot, value in enumerate(call.args)}
        self.reshards = [
            (i, slots.get(id(call.operands[i]), -1), how) for i, how in enumerate(reshards) if not how.is_identity
        ]
        """For each operand to reshard: its place among the operands, among the arguments (or -1), and how."""
        self.reduces_target = op.inplace and layouts[0] != choice.inputs[0]
        self.simple = self._is_simple()

        self._reductions: list[Resharder | None] = []
        self.specs: list[Spec] = []
        for meta, layout in zip(call.outputs, choice.outputs, strict=True):
            # A scalar is reduced at once, so that one rank alone can read a loss.
            final = layout.reduced() if meta.ndim == 0 and not op.inplace else layout
            self._reductions.append(None if final == layout else resharder(layout, final))
            self.specs.append(spec_for(final, meta.dtype, device, meta.stride(), compute_layouts.get(len(self.specs))))
        self._bases = [
            next((i for i, t in enumerate(call.operands) if _torch.tensors.shares_storage(meta, t)), None)
            for meta in call.outputs
        ]
        self._copies = any(how.steps for how in (*reshards, *self._reductions) if how)
        self._single = isinstance(site.result, Tensor) and self._reductions == [None] and not op.inplace
        specs = [t._spec for t in request.operands if isinstance(t, DistTensor)]
        usual = all(spec.peers == specs[0].peers and not spec.leaves_ranks_out for spec in specs)
        self.peers = specs[0].peers if usual else None
        """Those that compare its fingerprint. None if its operands differ in that, or leave ranks out."""
        self.numbers: tuple | None = None
        """Those of its fingerprint, once known, if they are all in its key."""
        self.fresh: Spec | None = None
        """Once a first run has confirmed it: the spec of the only result, if that is no view."""
        self.fresh_strides: tuple[int, ...] = ()
        self.view: Spec | None = None
        """Likewise, if it is a view of the first operand that needs no reshard."""

    @property
    def layouts(self) -> list[Layout]:
        return [spec.layout for spec in self.specs]

    def build(self, site: Site) -> None:
        """Choose what is called on the shards."""
        kernel = outside_kernel(self.op, site, self._runs_on) if self.outside else build_kernel(site)
        self.func: Callable[..., Any] = kernel or self.op.func
        self.kernel: Any = None if kernel is None else site.kernel or kernel
        """What `func` is: None for the operation itself, or else its rule's kernel."""
        self._on_meta = self.outside and kernel is None

    def resized(self, shapes: Sequence[tuple[int, ...]] | None, specs: list[Spec]) -> "OpPlan":
        """The same plan, which has not run yet, for operands and results of other sizes: see `templates`."""
        plan = object.__new__(OpPlan)
        plan.op, plan.outside, plan.func, plan.peers = self.op, self.outside, self.func, self.peers
        plan.reduces_target, plan.simple, plan._runs_on = self.reduces_target, self.simple, self._runs_on
        plan._takes_operands, plan._on_meta, plan._single = self._takes_operands, self._on_meta, self._single
        plan._reductions, plan._bases, plan._copies = self._reductions, self._bases, self._copies
        plan.specs, plan.reshards, plan.is_instance = specs, self.reshards, True
        plan.kernel = self.kernel
        plan.numbers, plan.fresh, plan.fresh_strides, plan.view = None, None, (), None
        if shapes and self.reshards:
            plan.reshards = [(i, slot, how.resized(shapes[i])) for i, slot, how in self.reshards]
        return plan

    def _is_simple(self) -> bool:
        unusual = self._on_meta or self.reduces_target or self._takes_operands
        return not unusual and all(slot >= 0 for _, slot, _ in self.reshards)

    def replace_func(self, func: Callable[..., Any], resharded: Collection[int], takes_operands: bool = False) -> None:
        """Call `func` on the shards instead. It reshards the operands at these positions itself.

        With `takes_operands`, its first argument is the list of the call's own operands.
        """
        self.func, self.reshards = func, [entry for entry in self.reshards if entry[0] not in resharded]
        self.kernel, self._takes_operands = func, takes_operands
        self.simple = self._is_simple()

    def run(self, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> Any:
        """The general case."""
        inputs = [t._local if isinstance(t, DistTensor) else placeholder(t) if self._on_meta else t for t in operands]
        for i, _, how in self.reshards:
            # The target of a write must not be a cached reshard, which others may still read.
            inputs[i] = (
                how(inputs[i]) if self.reduces_target and i == 0 else cached_reshard(operands[i], inputs[i], how)
            )
        local_args, local_kwargs = replace_tensors((args, kwargs), inputs)
        if self._on_meta and "device" in kwargs:
            local_kwargs["device"] = "meta"
        if self._takes_operands:
            local_args = (operands, *local_args)
        result = self.func(*local_args, **local_kwargs)
        if not self.op.inplace:
            return self.finish(result, args, kwargs, operands)
        if self.reduces_target:
            self._store_reduced(operands[0], inputs[0])
        views.note_write(operands[0])
        return result if result is None else operands[0]

    def _store_reduced(self, target: DistTensor, summed: Tensor) -> None:
        """Store the result of a write to a partial value, which had to be reduced first."""
        spec, local = target._spec, target._local
        if summed is local and not self.outside:
            return
        in_graph = local.requires_grad and (local.is_leaf or local.retains_grad or not torch.is_grad_enabled())
        if not views.has_aliases(target) and not in_graph:
            views.rebind(target, wrap(spec.gradient.conformed(summed), spec.gradient))
        elif not self.outside:
            local.copy_(resharder(spec.layout.reduced(), spec.layout)(summed))

    def finish(self, result: Any, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> Any:
        tensors = []
        for position, local in enumerate([result] if isinstance(result, Tensor) else tensors_in([result])):
            spec, total, viewed = self._confirm(position, local), self._reductions[position], self._bases[position]
            if viewed is None and not self.outside:
                # Views are planned by the global strides, so a shard must lie in memory as they say.
                local = spec.conformed(local)
            tensor = wrap(local if total is None else total(local), spec)
            if viewed is not None and isinstance(base := operands[viewed], DistTensor):
                views.adopt(tensor, base)
                copied = self._copies or base._link is not None
                # Strides can make a copy on some ranks alone, and those must not then communicate alone.
                if copied or not _torch.tensors.shares_storage(local, base._local):
                    others = [None if t is base else t for t in operands]
                    views.link(tensor, base, retake(self.op, args, kwargs, others, position), writable=copied)
            tensors.append(tensor)
        if self._single and self._bases == [None]:
            self.fresh, self.fresh_strides = spec, local.stride()
        elif self._single and self._bases == [0] and not self._copies and isinstance(operands[0], DistTensor):
            self.view = spec
        return tensors[0] if isinstance(result, Tensor) else replace_tensors(result, tensors)

    def _confirm(self, position: int, local: Tensor) -> Spec:
        spec = self.specs[position]
        if local.shape != spec.local_shape:
            raise LayoutError(
                f"{self.op.name}: by its sharding rule, result {position} has the local shape {list(spec.local_shape)}"
                f" on rank {comm.rank()}, but it has {list(local.shape)}. Correct the rule, and run ol.check_rule."
            )
        device = spec.device if self.outside else local.device
        if local.dtype is not spec.dtype or device != spec.device:  # autocast, or a change of device
            spec = self.specs[position] = spec_for(spec.layout, local.dtype, device, spec.strides, spec.compute_layout)
        return spec


Shortcut = Callable[[list[Any]], Any]
"""Gives the result of a call that computes nothing, from its operands."""


class Reading(NamedTuple):
    """A call on meta tensors of the global shapes, and what its rule says of it."""

    call: rules.Call
    result: Any
    factors: rules.Factors


class PlanRequest(NamedTuple):
    """A call that has a rule, before its layouts are chosen."""

    op: Op
    reading: Reading
    operands: list[Any]
    layouts: list[Layout]
    hint: PlacementHint | None

    def solve(self, layouts: Sequence[Layout]) -> rules.Choice | None:
        """Sharding propagation: the cheapest layouts that the rule allows, for operands that start in these."""
        hinted = None if self.hint is None else self.hint.layouts(layouts)
        return rules.solve(self.reading.call, self.reading.factors, layouts, self.op.inplace, hinted)

    def site(self, choice: rules.Choice) -> Site:
        call, result, factors = self.reading
        return Site(self.op.func, call, result, factors.kernel, choice, self.layouts[0].mesh.coordinate(comm.rank()))


def make_plan(
    op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any], hint: PlacementHint | None = None
) -> OpPlan | Shortcut | None:
    """None if the call must take the fallback, which also raises whatever one process would."""
    if not isinstance(request := request_for(op, args, kwargs, operands, hint), PlanRequest):
        return request
    if (plan := rewritten(request)) is not NotImplemented:
        return plan
    choice = request.solve(request.layouts)
    return None if choice is None else OpPlan(request, request.site(choice), {})


def request_for(
    op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any], hint: PlacementHint | None = None
) -> PlanRequest | Shortcut | None:
    mesh = common_mesh(op.name, operands)
    if not isinstance(reading := read_call(op, args, kwargs, operands), Reading):
        return reading
    layouts = [
        Layout(mesh, at.shape, at.placements, at.order)
        for at in (t._spec.layout if isinstance(t, DistTensor) else Layout.replicated(mesh, t.shape) for t in operands)
    ]
    return PlanRequest(op, reading, operands, layouts, hint)


def rewritten(request: PlanRequest) -> Any:
    """What the first plan rewriter that acts returns, or NotImplemented."""
    return next(
        (plan for rewrite in plan_rewriters if (plan := rewrite(request)) is not NotImplemented), NotImplemented
    )


def read_call(op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> Reading | Shortcut | None:
    with _torch.dispatch.unobserved(), torch.inference_mode(False), torch.no_grad():
        metas = [meta_of(t) for t in operands]
        meta_args, meta_kwargs = replace_tensors((args, kwargs), metas)
        call = rules.Call(op.name, op.schemas, meta_args, meta_kwargs, metas)
        shape = metas[0].shape
        result = _infer(op, call)
        if result is NotImplemented:
            return lambda _: NotImplemented
        if not op.inplace and (same := [i for i, meta in enumerate(metas) if meta is result]):
            return lambda operands: operands[same[0]]
        result = with_real_strides(call, result)
        call.outputs = tensors_in([result])
        if not call.outputs or metas[0].shape != shape or op.rule is None:
            return None
        if op.user_rule and any(schema.is_mutable for schema in op.schemas):
            return None  # it might write to a resharded copy
        try:
            factors = op.rule(call)
        except rules.Unbound:
            return None
    if factors and factors.summed and not (factors.kernel or op.user_rule or op.inplace) and len(operands) > 1:
        factors = replace(factors, kernel="wide_terms")
    return None if factors is None else Reading(call, result, factors)


def meta_of(operand: Tensor) -> Tensor:
    return operand._spec.meta() if isinstance(operand, DistTensor) else _meta(operand)


def _meta(plain: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(plain.shape, plain.stride(), dtype=dtype or plain.dtype, device="meta")


def _infer(op: Op, call: rules.Call) -> Any:
    """The call's result on meta tensors of the global shapes, or None."""
    if op.user_rule and isinstance(op.rule, rules.Notation) and (shapes := op.rule.result_shapes(call)):
        results = [torch.empty(shape, dtype=call.x.dtype, device="meta") for shape in shapes]
        return results[0] if len(results) == 1 else tuple(results)
    kwargs = {**call.kwargs, "device": "meta"} if "device" in call.kwargs else call.kwargs
    attempts: list[tuple] = [(op.func, call.args, kwargs)]
    if op.name == "view":
        # Meta kernels do not always give a real kernel's strides, so they may refuse a view that one process allows.
        attempts.append((lambda x, *rest, **named: _view_anyway(op, x, rest, named), call.args, kwargs))
    if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")) and not op.inplace:
        # Autocast passes meta tensors by, so operands of mixed precision reach the kernel.
        uniform = map_tensors(lambda t: _meta(t, torch.float32) if t.is_floating_point() else t, (call.args, kwargs))
        attempts.append((op.func, *uniform))
    for func, args, named in attempts:
        try:
            with warnings.catch_warnings(action="ignore"):
                result = func(*args, **named)
        except Exception:
            continue
        return call.operands[0] if op.inplace and result is not NotImplemented else result
    return None


def _view_anyway(op: Op, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    view = op.func(x.contiguous(), *args, **kwargs)
    return view.new_empty(0).set_(x.untyped_storage(), 0, view.shape, view.stride())
