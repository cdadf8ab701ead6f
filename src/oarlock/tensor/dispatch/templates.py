"""Share plans between calls that differ only in their sizes, so that a new sequence length is not planned afresh.

A call's *form* holds all that its plan follows from: placements, which splits are even, which sizes are equal or 1, and
the order of the strides. The first call of a form is planned in full. If the solver's choice owed nothing to its costs,
that plan is the template for the others. An instance equals the plan that would have been made in full, so it does
not matter which call came first on a rank. Only the operations in the tables below are known to allow this.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, rules
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.layout import Layout
from oarlock.layout.layout import EVEN, UNEVEN
from oarlock.tensor.dispatch.hooks import PlacementHint
from oarlock.tensor.dispatch.local_kernels import SUIT_ANY_SIZE, Site
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest, Shortcut, make_plan, meta_of, request_for, rewritten
from oarlock.tensor.spec import Spec

MAX_TEMPLATES = 2048
Shape = tuple[int, ...]
Traits = tuple[Sequence[int], Hashable] | None
"""Sizes that a result may have besides the operands', and what must be exactly the same. None if it has no form."""

_templates: dict[tuple, "_Template | Shortcut | None"] = {}
forget = _templates.clear
exact_calls: list[Callable[[str, Sequence[Layout]], bool]] = []
"""Each tells, by an operation's name and its operands' placements, whether a plan rewriter may go by exact sizes."""


def _plainly(args: tuple, shapes: list[Shape]) -> Traits:
    return (), None


def _normalizing(args: tuple, shapes: list[Shape]) -> Traits:
    return (args[1], None) if len(args) > 1 and isinstance(args[1], list | tuple) else None


def _padding(args: tuple, shapes: list[Shape]) -> Traits:
    if len(args) < 3 or args[2] != "constant" or not all(type(n) is int and n >= 0 for n in args[1]):
        return None
    return [*map(sum, zip(reversed(shapes[0]), args[1][::2], args[1][1::2], strict=False))], None


def _indexing(args: tuple, shapes: list[Shape]) -> Traits:
    items = args[1] if type(args[1]) is tuple else (args[1],)
    keep_sizes = all(isinstance(item, Tensor) or item is None or item is ... or item == slice(None) for item in items)
    return ((), None) if keep_sizes else None


_COPY_SIZES: dict[str, Callable[[tuple, list[Shape]], Traits]] = {
    name: traits
    for names, traits in {
        """linear matmul mm bmm addmm baddbmm sum mean amax amin all any argmax argmin max min logsumexp var std
        linalg_vector_norm softmax log_softmax cumsum tril triu contiguous native_dropout mse_loss l1_loss""": _plainly,
        "layer_norm rms_norm": _normalizing,
        "pad": _padding,
        "__getitem__": _indexing,
        "cat concat concatenate": lambda args, shapes: ([*map(sum, zip(*shapes, strict=False))], None),
        "stack": lambda args, shapes: ([len(shapes)], None),
        "embedding": lambda args, shapes: ((), shapes[0]) if args else None,
        "cross_entropy_loss nll_loss_nd": lambda args, shapes: ((), shapes[0][:2][-1:]) if args else None,
        "scaled_dot_product_attention": lambda args, shapes: ((), tuple([shape[:-2] for shape in shapes])),
    }.items()
    for name in names.split()
}
"""With the pointwise ones. Their results are dense, and their meta kernels, which are slow, need not run again."""
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_VIEWS = {*_RESHAPES, "expand", "__getitem__", "permute", "transpose", "t", "T", "mT", "movedim", "detach"}
_VIEWS |= {"split", "split_with_sizes", "chunk", "unbind", "select", "narrow"}
"""Their meta kernels are quick, so each call runs its own, and its results' sizes are a part of its form."""


def plan_for(
    key: tuple, op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any], hint: PlacementHint | None
) -> OpPlan | Shortcut | None:
    """What `make_plan` gives. `key` is dispatch's for the call."""
    sizing = None
    if hint is None and not op.user_rule:
        if op.name in _VIEWS and len(operands) == 1 and not op.inplace:
            sizing = _size_view(key, op, args, kwargs, operands[0])
        elif traits := _plainly if op.rule is rules.pointwise else _COPY_SIZES.get(op.name):
            sizing = _size_call(key, args, traits)
    if sizing is None:
        return make_plan(op, args, kwargs, operands, hint)
    template = _templates.get(sizing.form)
    if isinstance(template, _Template):
        return template.instance(sizing, args, kwargs, operands)
    if template is not None:
        return template
    if sizing.form in _templates:
        return make_plan(op, args, kwargs, operands)
    return _first_of_form(sizing, request_for(op, args, kwargs, operands))


class _Sizing(NamedTuple):
    form: tuple
    shapes: list[Shape]
    """The operands'."""
    sizes: list[int]
    view: tuple[Tensor, Any, list[Tensor]] | None = None
    """For a view: the operand as a meta tensor, what the call returned for it, and the tensors in that."""


def _size_call(key: tuple, args: tuple, traits_of: Callable[[tuple, list[Shape]], Traits]) -> _Sizing | None:
    form, shapes, sizes = list(key), [], [1]
    for place, item in enumerate(key):
        if type(item) is Spec:
            shape, own = item.layout.shape, item.form or _form_of(item)
        elif type(item) is tuple and type(item[0]) is torch.Size:
            shape, order = tuple(item[0]), _stride_order(item[0], item[1])
            own = None if order is None else (item[2], order)
        else:
            continue
        if own is None:
            return None
        form[place] = own
        shapes.append(shape)
        sizes += shape
    if 0 in sizes or (traits := traits_of(args, shapes)) is None:
        return None
    sizes += traits[0]
    return _Sizing((*form, traits[1], *map(sizes.index, sizes)), shapes, sizes)


def _size_view(key: tuple, op: Op, args: tuple, kwargs: dict[str, Any], operand: Any) -> _Sizing | None:
    spec: Spec = operand._spec
    if not args or args[0] is not operand or (own := spec.form or _form_of(spec)) is None:
        return None
    try:
        if _torch.dispatch.is_traced() or _torch.dispatch.has_function_modes():
            with _torch.dispatch.unobserved():
                result = op.func(meta := spec.meta(), *args[1:], **kwargs)
        else:
            result = op.func(meta := spec.meta(), *args[1:], **kwargs)
    except Exception:
        return None
    outputs, shape = [result] if type(result) is Tensor else tensors_in([result]), spec.layout.shape
    sizes, form = [1, *shape], [op, own, result is meta]
    for output in outputs:
        sizes += output.shape
        form += output.ndim, _torch.tensors.shares_storage(output, meta)
    if 0 in sizes or not outputs or outputs[0].dtype is not spec.dtype:
        return None
    if op.name in _RESHAPES:
        if spec.layout.order:
            if (kept := _kept_splits(spec.layout, result.shape)) is None:
                return None
            form.append(kept)
    elif op.name == "__getitem__":
        # A rule asks only whether a slice takes all, which the sizes say.
        form += [int if type(i) is int else i[::3] if type(i) is tuple and i[0] is slice else i for i in key[3:]]
    elif op.name != "expand":
        form += key[3:]
    return _Sizing((*form, *map(sizes.index, sizes)), [shape], sizes, (meta, result, outputs))


def _kept_splits(layout: Layout, new: Shape) -> Shape | None:
    """Where a reshape takes each split dimension, if each rank can reshape its own shard to a plain Shard of it."""
    old, found = layout.shape, []
    for dim, split in enumerate(layout.splits):
        if not split:
            continue
        outer, parts, reach = math.prod(old[:dim]), 1, 1
        for axis, shard in split:
            parts *= layout.mesh.shape[axis]
            if shard.groups > 1 or (shard.unit > 1 and len(split) > 1) or old[dim] % (parts * shard.unit):
                parts = 0
                break
        for place, size in enumerate(new):
            if size > 1 and reach == outer:
                stays = size == old[dim] and (parts or layout.evenness(dim) == UNEVEN)
                if not (stays or (parts > 1 and size % parts == 0)) or old[dim] == split[0][1].unit:
                    return None
                found.append(place)
                break
            reach *= size
        else:
            return None
    return tuple(found)


def _form_of(spec: Spec) -> tuple | None:
    layout = spec.layout
    if spec.compute_layout is None and (order := _stride_order(layout.shape, spec.strides)) is not None:
        spec.form = spec.kind, order, *[layout.evenness(dim) for dim, split in enumerate(layout.splits) if split]
    return spec.form


def _stride_order(shape: Shape, strides: Shape) -> Hashable:
    """All that kernels go by when they lay out a result: the strides' order, ties and gaps. None for an overlap."""
    reach = 1
    for dim in range(len(shape) - 1, -1, -1):
        if strides[dim] != reach:
            break
        reach *= shape[dim]
    else:
        return len(shape)
    order, reach, last = [], 1, 0
    for stride, is_long, dim in sorted(zip(strides, [size > 1 for size in shape], itertools.count())):
        order.append((dim, stride == last, stride >= reach, stride > reach))
        last = stride
        if is_long and stride:
            if stride < reach:
                return None
            reach = stride * shape[dim]
    return tuple(order)


class _Result(NamedTuple):
    """A dense result, by places in a call's `sizes`."""

    shape: list[int]
    inner: list[int]
    """Its sizes above 1, from the innermost in memory."""
    strides: list[int]
    """How many of those each stride is the product of."""


def _read_result(result: Tensor, sizes: list[int]) -> _Result | None:
    long = sorted((stride, size) for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1)
    reaches = list(itertools.accumulate((size for _, size in long), mul, initial=1))
    is_dense = [stride for stride, _ in long] == reaches[:-1] and set(result.stride()) <= set(reaches)
    if not is_dense or not set(result.shape) <= set(sizes):
        return None
    inner = [sizes.index(size) for _, size in long]
    return _Result([*map(sizes.index, result.shape)], inner, [*map(reaches.index, result.stride())])


class _Template:
    def __init__(self, plan: OpPlan, site: Site, results: list[_Result]) -> None:
        # A copy, as running a plan changes it.
        self.plan, self.site, self.results = plan.resized(None, plan.specs[:]), site, results
        forms = [_form_of(spec) for spec in plan.specs]
        self.forms = [form if form and max(form[2:], default=EVEN) <= EVEN else None for form in forms]
        """Those of the results, unless they hold a size."""
        has_kernel = plan.func is not plan.op.func
        self.needs_site = has_kernel and (plan.outside or site.kernel not in SUIT_ANY_SIZE)

    def instance(self, sizing: _Sizing, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> OpPlan:
        specs = []
        if sizing.view:
            for like, meta in zip(self.plan.specs, sizing.view[2], strict=True):
                specs.append(like.resized(tuple(meta.shape), meta.stride()))
        else:
            size = sizing.sizes.__getitem__
            for like, form, (shape, inner, strides) in zip(self.plan.specs, self.forms, self.results, strict=False):
                reaches = [*itertools.accumulate(map(size, inner), mul, initial=1)]
                specs.append(spec := like.resized(tuple(map(size, shape)), tuple(map(reaches.__getitem__, strides))))
                spec.form = spec.form or form
        plan = self.plan.resized(sizing.shapes, specs)
        if self.needs_site:
            plan.build(self._site(sizing, specs, args, kwargs, operands))
        return plan

    def _site(
        self, sizing: _Sizing, specs: list[Spec], args: tuple, kwargs: dict[str, Any], operands: list[Any]
    ) -> Site:
        op, first = self.plan.op, self.site
        if sizing.view:
            meta, result, outputs = sizing.view
            metas, args = [meta], (meta, *args[1:])
        else:
            with _torch.dispatch.unobserved(), torch.inference_mode(False):
                metas = [meta_of(t) for t in operands]
                outputs = metas[:1] if op.inplace else [spec.meta() for spec in specs]
            (args, kwargs), result = replace_tensors((args, kwargs), metas), replace_tensors(first.result, outputs)
        choice = rules.Choice(
            tuple(map(Layout.resized, first.choice.inputs, sizing.shapes)),
            tuple([at.resized(tuple(t.shape)) for at, t in zip(first.choice.outputs, outputs, strict=True)]),
            first.choice.factors,
        )
        call = rules.Call(op.name, op.schemas, args, kwargs, metas, outputs)
        return Site(op.func, call, result, first.kernel, choice, first.coordinate)


def _first_of_form(sizing: _Sizing, request: PlanRequest | Shortcut | None) -> OpPlan | Shortcut | None:
    plan: Any
    template: Any = None
    if not isinstance(request, PlanRequest):
        if request is None:  # perhaps an error, which autocast may lift
            return None
        plan = template = request
    elif (plan := rewritten(request)) is NotImplemented:
        plan = None
        if (choice := request.solve(request.layouts)) is not None:
            plan = OpPlan(request, site := request.site(choice), {})
            template = _template(sizing, request, plan, site)
    if len(_templates) >= MAX_TEMPLATES:
        _templates.pop(next(iter(_templates)), None)
    _templates[sizing.form] = template
    return plan


def _template(sizing: _Sizing, request: PlanRequest, plan: OpPlan, site: Site) -> _Template | None:
    call, _, factors = request.reading
    if any(is_exact(request.op.name, request.layouts) for is_exact in exact_calls):
        return None
    if not rules.is_best_at_any_size(call, factors, request.layouts, site.choice):
        return None
    if sizing.view or request.op.inplace:
        return _Template(plan, site, [])
    results = [found for output in call.outputs if (found := _read_result(output, sizing.sizes))]
    aliases = any(_torch.tensors.shares_storage(output, t) for output in call.outputs for t in call.operands)
    return None if aliases or len(results) < len(call.outputs) else _Template(plan, site, results)
