"""A plan that is made from another size's template is the plan that the call would get in full."""

import math
import os
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import oarlock as ol
from oarlock.comm.world import FIRST_FAKE_RANK
from oarlock.layout import Layout, Mesh
from oarlock.tensor.dispatch import dispatcher, hooks, templates
from oarlock.tensor.dispatch.op_plan import OpPlan, make_plan
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.resharding.resharder import Resharder
from oarlock.tensor.spec import spec_for
from tests.oracle import assert_same, cotangent, job_mesh, seeded, spread
from tests.parallel.zero.common import slow

CASES = {
    "a b c, a b c": [torch.add, torch.mul, torch.max, F.mse_loss, lambda x, y: x.clone().add_(y)],
    "a b c, b 1": [torch.sub, lambda x, y: torch.where(x > 0, x, y), lambda x, y: x.clone().copy_(y)],
    "a b c d": [
        *(F.silu, torch.clone, torch.zeros_like, torch.tril, torch.sum, torch.Tensor.contiguous, torch.Tensor.float),
        lambda x: x.contiguous(memory_format=torch.channels_last) * 2,
        lambda x: (x.detach(), x.mT, x.permute(2, 0, 3, 1), x.transpose(1, 2), x.movedim(0, 2), x[0, 0].t()),
        lambda x: (x.mean(-1, keepdim=True), x.sum((0, 2)), x.amax(1), x.amin(2), x.logsumexp(0), x.mean(0)),
        lambda x: (
            x.argmax(1),
            x.argmin(),
            x.min(2),
            (x > 0).any(1),
            (x > 0).all(),
            torch.linalg.vector_norm(x, dim=1),
        ),
        lambda x: (x.var(1, correction=0), x.std(3, correction=0).detach(), x.cumsum(1), x.triu(1)),
        lambda x: (x.softmax(-1), x.log_softmax(1), F.pad(x, (0, 1)), F.pad(x, (0, 0, 2, 1), value=3.0)),
        lambda x: (F.layer_norm(x, x.shape[-1:]), F.rms_norm(x, x.shape[-2:])),
        lambda x: (x.flatten(0, 1), x.flatten(2), x.reshape(-1, x.shape[1]), x.reshape(len(x), -1, x.shape[2])),
        lambda x: (
            x.unsqueeze(2),
            x.squeeze(),
            x.flatten(1, 2).unflatten(1, (x.shape[2], -1)),
            x.clone().view(x.shape),
        ),
        lambda x: (x[..., : x.shape[-1] // 2 + 1], x[:, -1], x[:, :, None, :2], x[::2], x[:, -3:], x[:, [0, -1]]),
        lambda x: (x[:, :1].expand(x.shape) * 2, x[:, None].expand(-1, x.shape[3], -1, -1, -1)),
        lambda x: (x.chunk(2, -1), x.split(2, 1), x.unbind(2), x.select(1, 0), x.narrow(2, 0, 1)),
        lambda x: (x[:, torch.arange(x.shape[1])], x[torch.zeros(x.shape[3], 1).long(), :, torch.zeros(2).long()]),
    ],
    "a b c, a d c": [lambda x, y: (torch.cat([x, y], 1), torch.stack([y, y], 1)), lambda x, y: (x @ y.mT, x.bmm(y.mT))],
    "a b": [lambda x: torch.cat([x, x], -1) * 2, lambda x: torch.cat([x, x]).chunk(2)],
    "a b c, d c, d": [F.linear, lambda x, w, b: (x @ w.T, torch.addmm(b, x[0], w.T))],
    "a b c d, a b e d, c e": [lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask.detach())],
    "a 4 b c, a 2 b c": [lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)],
    "6 c, a b": [lambda weight, x: F.embedding(x.detach().abs().long() % 6, weight)],
    "a 6, a": [lambda x, y: (F.cross_entropy(x, y.detach().abs().long() % 6), F.nll_loss(x, (y > 0).long()))],
}
PROGRAMS = [(shapes, program) for shapes, programs in CASES.items() for program in programs]
ROUNDS = int(os.environ.get("RANDOM_PROGRAMS", 0)) // len(PROGRAMS) or 1
SIZES = (1, 2, 3, 4, 5, 6, 8, 9, 12, 18, 24)


def described(plan):
    if not isinstance(plan, OpPlan):
        return plan and plan(range(9))

    def route(how):
        full = Resharder(how.source, how.target, how.rank)
        assert (how.steps, how.transposed.steps) == (full.steps, full.transposed.steps)
        return how.source, how.target, how.steps, how.sum_group, how.key, how.transposed.steps

    reshards = [(i, slot, route(how)) for i, slot, how in plan.reshards]
    flags = {
        name: getattr(plan, name)
        for name in OpPlan.__slots__
        if name not in ("func", "reshards", "specs", "is_instance")
    }
    flags["_reductions"] = [how and route(how) for how in plan._reductions]
    return reshards, flags, plan.func is plan.op.func, None if plan.op.inplace else plan.specs


def operand_maker(term, mesh, choices, blocks=True):
    """One random choice of placements and strides, for any sizes."""
    ndim = len(term)
    options = [ol.Replicate()] * 2 + [ol.Shard(dim) for dim in range(ndim)] * 2 + [ol.Partial()]
    if blocks:
        options += [ol.Shard(choices.randrange(ndim), unit=2), ol.Shard(choices.randrange(ndim), groups=2)]
    placements = [choices.choice(options) for _ in range(mesh.ndim)]
    order, gap = (
        choices.sample(range(ndim), ndim) if choices.random() < 0.5 else range(ndim),
        choices.randrange(3 * ndim),
    )

    def make(sizes, is_spread):
        shape = [sizes.get(word) or int(word) for word in term]
        stored = seeded(*[shape[dim] + 2 * (dim == gap) for dim in order]).requires_grad_()
        if is_spread:
            stored = spread(stored, mesh, placements)
        tensor = stored.permute([list(order).index(dim) for dim in range(ndim)])
        return stored, tensor.narrow(gap, 0, shape[gap]) if gap < ndim else tensor

    return make


def run(program, makers, sizes, is_spread):
    stored, operands = zip(*(make(sizes, is_spread) for make in makers), strict=True)
    results = tree_leaves(program(*operands))
    if tracked := [t for t in results if t.requires_grad]:
        torch.autograd.backward(tracked, [cotangent(t, i) for i, t in enumerate(tracked)])
    return results, [t.grad for t in stored]


def call(func, *args, **kwargs):
    return func, args, kwargs


T = torch.Tensor
CALLS = {
    "abc abc": [
        *(partial(call, func) for func in (T.add, T.mul_, torch.max, torch._C._nn.mse_loss)),
        lambda x, y: call(torch.cat, [x, y], -1),
        lambda x, y: call(torch.stack, [x, y], 1),
    ],
    "abc bc": [partial(call, torch.mul), partial(call, T.copy_)],
    "abc dc d": [partial(call, F.linear)] * 3,
    "abc acd": [partial(call, torch.matmul)] * 2,
    "bc acd": [partial(call, torch.matmul)] * 2,
    "d bc cd": [partial(call, torch.addmm)] * 2,
    "abcd aecd": [lambda x, y: call(torch.cat, [x, y], 1)],
    "abcd abed abed ce": [partial(call, F.scaled_dot_product_attention)] * 2,
    "abcd": [
        *(partial(call, func) for func in (T.clone, T.contiguous, T.neg, T.double, T.squeeze, T.detach)),
        *(partial(call, func, dim=1) for func in (T.sum, T.mean, T.max, T.softmax, T.cumsum)),
        lambda x: call(T.contiguous, x, memory_format=torch.channels_last),
        lambda x: call(torch.layer_norm, x, x.shape[-1:]),
        lambda x: call(torch._C._nn.pad, x, (0, 1, 1, 0), "constant", 0.0),
        lambda x: call(T.reshape, x, -1, *x.shape[2:]),
        lambda x: call(T.reshape, x, x.shape[1], -1),
        lambda x: call(T.view, x, len(x), x.shape[2], -1, x.shape[3]),
        lambda x: call(T.view, x, *x.shape[:2], -1, 2),
        lambda x: call(T.expand, x, 3, -1, x.shape[1] if x.shape[1] > 1 else len(x), -1, -1),
        lambda x: call(T.__getitem__, x, (slice(-3, None), -1, None, slice(4))),
        lambda x: call(T.__getitem__, x, (slice(None), torch.zeros(len(x), 2, dtype=torch.int64))),
        lambda x: call(T.chunk, x, 2, -1),
    ],
}


def hollow_maker(term, mesh, choices, is_first):
    """As `operand_maker`, but with no data, and with any strides."""
    ndim = len(term)
    order, gap, stretched = choices.sample(range(ndim), ndim), *(choices.randrange(5 * ndim) for _ in range(2))
    options = [ol.Replicate(), ol.Partial(), *map(ol.Shard, range(ndim))]
    options += [ol.Shard(choices.randrange(ndim), *choices.sample([1, 2], 2))]
    placements, is_plain = choices.choices(options, k=mesh.ndim), not is_first and choices.random() < 0.25

    def make(sizes):
        shape, strides, reach = [sizes[letter] for letter in term], [0] * ndim, 1
        for dim in order:
            if dim != stretched:
                strides[dim], reach = reach, reach * (shape[dim] + (dim == gap))
        if is_plain:
            return torch.empty_strided(shape, strides)
        layout = Layout.parse(mesh, shape, placements)
        return wrap(torch.empty(0), spec_for(layout, torch.float32, torch.device("cpu"), tuple(strides)))

    return make


def test_an_instance_is_the_plan_that_would_be_made_in_full():
    """Only plans are made, so the other ranks need not exist."""
    ranks, choices, instances = np.array([0, *range(FIRST_FAKE_RANK, FIRST_FAKE_RANK + 5)]), random.Random(0), 0
    meshes = [Mesh(ranks[: math.prod(shape)].reshape(shape)) for shape in [(2,), (2,), (3,), (2, 2), (2, 3), (1, 2)]]
    calls = [(terms.split(), build) for terms, builds in CALLS.items() for build in builds]
    for terms, build in calls * 10 * ROUNDS:
        mesh, sizes = choices.choice(meshes), dict(zip("abcde", choices.choices(SIZES, k=5), strict=True))
        makers = [hollow_maker(term, mesh, choices, i == 0) for i, term in enumerate(terms)]
        for _ in range(5):
            sizes[choices.choice("abcde")] = choices.choice((*SIZES[1:], 7, 120, 601))
            try:
                func, args, kwargs = build(*(make(sizes) for make in makers))
            except ol.LayoutError:
                continue
            op = dispatcher.op_for(func)
            dispatcher._plans.clear()
            plan, operands = dispatcher.plan_of(op, args, kwargs)
            if plan is not None and getattr(plan, "is_instance", True):
                instances += 1
                assert described(plan) == described(make_plan(op, args, kwargs, operands)), (op.name, mesh, sizes)
                assert all(spec.form in (None, templates._form_of(spec)) for spec in getattr(plan, "specs", ()))
    assert instances > 300


@pytest.mark.ranks(3, *slow(4))
def test_instances_give_the_answers_of_one_process(world):
    """Each rank forgets other templates, so that ranks learn a form from different sizes. The third is an outsider."""
    mesh = ol.ProcessMesh([0, 1]) if world == 3 else job_mesh()
    instance, checked, own = templates._Template.instance, set(), random.Random(ol.rank())

    def compared(template, sizing, args, kwargs, operands):
        plan = instance(template, sizing, args, kwargs, operands)
        full = make_plan(plan.op, args, kwargs, operands)
        assert described(plan) == described(full), (plan.op.name, operands, sizing.shapes, template.site.choice)
        for spec in plan.specs:
            assert spec.form in (None, templates._form_of(spec))
        checked.add(plan.op.name)
        return plan

    templates._Template.instance = compared
    try:
        for seed in range(ROUNDS):
            choices = random.Random(seed * 8 + world)
            for shapes, program in PROGRAMS:
                makers = [operand_maker(term.split(), mesh, choices) for term in shapes.split(",")]
                sizes = dict(zip("abcde", choices.choices(SIZES[:8], k=5), strict=True))
                for _ in range(4):
                    sizes[choices.choice("abcd")] = choices.choice(SIZES)
                    dispatcher._plans.clear()
                    if own.random() < 0.15:
                        templates.forget()
                    try:
                        got = run(program, makers, sizes, True)
                    except ol.LayoutError as error:
                        assert "does not fit" in str(error)
                        continue
                    if ol.rank() in mesh.ranks:
                        assert_same(got, run(program, makers, sizes, False), f"{seed} {shapes} {sizes}")
    finally:
        templates._Template.instance = instance
    assert len(checked) > 20


@pytest.mark.ranks(2)
def test_the_direct_way_gives_the_fingerprints_of_the_general_one():
    def numbers(x):
        at = x.sum().detach().long() * 0 + 1
        scaled = [x * number for number in (2, 3, -1, -2, -1.0, 0.5, 0, torch.nan)]
        return scaled, x.clamp(-1, 2), x.clamp(-2, 3), x.add(x, alpha=2), x.add(x, alpha=3), x[:1], x[:at], 2 - x

    def fingerprints():
        choices, found = random.Random(0), []
        for shapes, program in [*PROGRAMS, ("a b", numbers)]:
            makers = [operand_maker(term.split(), job_mesh(), choices, False) for term in shapes.split(",")]
            operands = [make(dict(zip("abcde", (4, 4, 8, 12, 4), strict=True)), True)[1] for make in makers]
            for is_plain, tracks in ((False, True), (False, False), (True, True)):
                given = [*operands[:1], *(t.detach().full_tensor() if is_plain else t for t in operands[1:])]
                with torch.set_grad_enabled(tracks):
                    found += [t._made for t in tree_leaves(program(*given)) if ol.is_dist(t)]
        return found

    # An earlier test's pipeline has closed the direct way in this process.
    adapters, hooks.op_adapters[:] = hooks.op_adapters[:], []
    try:
        dispatcher.forget_plans()
        direct = fingerprints()
        assert sum(op.enter_eagerly is not op.enter for op in dispatcher._ops.values()) > 20
        for op in dispatcher._ops.values():
            op.enter_eagerly = op.enter
        assert fingerprints() == direct
    finally:
        hooks.op_adapters[:] = adapters
        dispatcher.forget_plans()
