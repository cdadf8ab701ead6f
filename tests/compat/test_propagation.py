"""Converted calls make DistTensors, which must show a program what PyTorch's DTensors would."""

import os
import random

import pytest
import torch
import torch.distributed.tensor as theirs
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from oarlock import compat
from tests.pool import Pool

STEPS = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "scale": lambda x, y: x * 0.5 + 1,
    "matmul": lambda x, y: x @ y,
    "linear": lambda x, y: F.linear(x, y, y[0]),
    "addmm": lambda x, y: torch.addmm(y, x, y),
    "einsum": lambda x, y: torch.einsum("ij,kj->ik", x, y),
    "transpose": lambda x, y: x.t(),
    "tanh": lambda x, y: x.tanh(),
    "softmax": lambda x, y: x.softmax(0),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[1:]),
    "sum": lambda x, y: x.sum(0, keepdim=True).expand(x.shape),
    "mean": lambda x, y: x.mean(1, keepdim=True) + y,
    "amax": lambda x, y: x.amax(0) * y,
    "norm": lambda x, y: y / (x.norm() + 1),
    "cat": lambda x, y: torch.cat([x, y])[1 : len(x) + 1],
    "chunk": lambda x, y: torch.cat(x.chunk(2, 1)[::-1], 1),
    "reshape": lambda x, y: x.reshape(-1).view(x.shape),
    "cumsum": lambda x, y: x.cumsum(0),
    "where": lambda x, y: torch.where(y > 0, x, y),
    "roll": lambda x, y: x.roll(1, 1),
    "loss": lambda x, y: F.mse_loss(x, y, reduction="sum") * y,
}


@pytest.fixture(scope="module")
def two():
    with Pool(2) as pool:
        yield pool


def test_random_programs_have_dtensors_placements_and_parts_and_one_processs_gradients(two):
    def run(count):
        mesh, compared = compat.init_device_mesh("cpu", (2,)), 0
        for seed in range(count):
            choose = random.Random(seed)
            size, names = choose.choice([4, 5]), choose.choices(list(STEPS), k=3)
            placements = choose.choices([compat.Replicate(), compat.Shard(0), compat.Shard(1)], k=2)
            *plain, weights = torch.randn(3, size, size, dtype=torch.float64)
            ours, others = (
                [library.distribute_tensor(t.clone(), mesh, [p]) for t, p in zip(plain, placements, strict=True)]
                for library in (compat, theirs)
            )
            x, expected, other = (pair[0].requires_grad_() for pair in (ours, plain, others))
            for name in names:
                where = f"seed {seed}: {name} in {names} of {placements}"
                x, expected = STEPS[name](x, ours[1]), STEPS[name](expected, plain[1])
                assert_close(x.full_tensor(), expected, msg=where)
                try:
                    other = STEPS[name](other, others[1])
                except RuntimeError:  # DTensor has no such call
                    break
                assert x.placements == other.placements, where
                assert_close(x.to_local(), other.to_local(), msg=where)
                compared += 1
            (x.full_tensor() * weights).sum().backward()
            (expected * weights).sum().backward()
            assert_close(ours[0].grad.full_tensor(), plain[0].grad, msg=where)
        assert compared > 2 * count

    two.run(run, (int(os.environ.get("RANDOM_PROGRAMS", 40)),), timeout=3000)


def test_a_split_pair_of_layers_runs_on_oarlock_with_one_sum_each_way(two):
    def run():
        plan = {"0": compat.ColwiseParallel(), "1": compat.RowwiseParallel()}
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
        compat.parallelize_module(model, compat.init_device_mesh("cpu", (2,)), plan)
        with ol.record() as log:
            model(torch.ones(3, 4, requires_grad=True)).sum().backward()
        assert [collective.op for collective in log.collectives] == ["all_reduce", "all_reduce"]
        assert all(map(ol.is_dist, model.parameters())) and not log.fallbacks

    two.run(run)


def test_a_partial_value_is_read_whole_or_refused(two):
    def run():
        mesh, full = compat.init_device_mesh("cpu", (2,), mesh_dim_names=("x",)), torch.arange(1.0, 7.0)
        for library in (compat, theirs):
            rows = library.distribute_tensor(full, mesh, [compat.Shard(0)])
            for reduce in (torch.mean, torch.max, torch.min, torch.norm, torch.prod):
                assert reduce(rows).item() == float(reduce(rows)) == pytest.approx(reduce(full).item())
            for read in (lambda x: x.item(), float, int, bool):
                with pytest.raises(ol.UnsupportedError, match="full_tensor"):
                    read(rows.sum())
            assert rows.sum().full_tensor().item() == 21

    two.run(run)


def test_an_averaged_loss_and_its_gradient_are_one_processs(two):
    def run():
        mesh = compat.init_device_mesh("cpu", (2,))
        elementwise = F.mse_loss, F.l1_loss, F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy
        for size in (4, 5):
            torch.manual_seed(0)
            x, y, labels = torch.rand(size, 3), torch.rand(size, 3), torch.tensor([-100, 0, 1, 2, 1][:size])
            cases = [(loss, y) for loss in (*elementwise, lambda a, b: (a * b).mean())]
            for loss, target in [*cases, (F.cross_entropy, labels), (F.nll_loss, labels)]:
                plain = x.clone().requires_grad_()
                rows, targets = (compat.distribute_tensor(t, mesh, [compat.Shard(0)]) for t in (plain, target))
                found, expected = loss(rows, targets), loss(plain, target)
                compat.all_reduce(by_hand := found.to_local().detach().clone())
                assert (found.item(), by_hand.item() / 2) == pytest.approx((expected.item(),) * 2, rel=1e-5), loss
                found.backward()
                expected.backward()
                assert_close(rows.grad.full_tensor(), plain.grad)

    two.run(run)


def test_a_gradient_that_dtensor_leaves_partial_has_no_part_to_sum_by_hand(two):
    def run():
        mesh = compat.init_device_mesh("cpu", (2,))
        rows = compat.distribute_tensor(torch.ones(4, 2), mesh, [compat.Shard(0)]).requires_grad_()
        for use in (lambda w: rows * w, lambda w: rows @ w[None].t(), lambda w: (rows * 1).mul_(w.abs())):
            weight, hooked = compat.ones(2, device_mesh=mesh, requires_grad=True), []
            weight.register_hook(hooked.append)
            use(weight).square().sum().backward()
            grad, (returned,) = weight.grad, torch.autograd.grad(use(weight).square().sum(), weight)
            for partial in (grad, grad.data, grad.view(1, 2) / 2, returned, hooked[0]):
                assert partial.placements == (compat.Partial(),)
                with pytest.raises(ol.UnsupportedError, match="count it twice"):
                    partial.to_local()
            whole = grad.full_tensor()
            assert_close(grad.abs().to_local(), whole)
            weight.grad = grad.redistribute(mesh, [compat.Replicate()])
            assert_close(weight.grad.to_local(), whole)
            assert rows.grad.to_local().shape == (2, 2)

    two.run(run)


def test_the_gradients_of_split_layers_have_parts_where_dtensors_are_complete(two):
    def run():
        from torch.distributed.tensor import parallel

        mesh, found = compat.init_device_mesh("cpu", (2,)), []
        for library in (compat, parallel):
            torch.manual_seed(0)
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
            styles = library.ColwiseParallel, library.RowwiseParallel
            library.parallelize_module(model, mesh, {str(i): styles[i % 2]() for i in range(4)})
            model(torch.ones(3, 4, requires_grad=True)).square().sum().backward()
            found.append([p.grad.to_local() for p in model.parameters()])
        assert_close(*found)

    two.run(run)


def test_tensors_on_oarlocks_own_meshes_keep_their_meaning_beside_converted_ones(two):
    def run():
        compat.ones(2, device_mesh=compat.init_device_mesh("cpu", (2,)))
        rows = ol.shard_tensor(torch.ones(4), ol.init_mesh(x=2), [ol.Shard(0)])
        assert (rows.sum().item(), rows.sum().placements) == (4, [ol.Replicate()])

    two.run(run)


def test_pytorchs_dtensor_can_be_kept():
    def run():
        ones = compat.ones(2, device_mesh=compat.init_device_mesh("cpu", (2,)), placements=[compat.Shard(0)])
        assert type(ones) is theirs.DTensor and torch.distributed.get_backend() == "oarlock"

    with Pool(2, {"OARLOCK_KEEP_DTENSOR": "1"}) as pool:
        pool.run(run)


def test_what_cannot_be_the_same_is_refused(two, tmp_path):
    def run():
        import torch.distributed.checkpoint as their_checkpoints

        mesh = compat.init_device_mesh("cpu", (2,))
        their_checkpoints.save({"x": torch.ones(1)}, checkpoint_id=tmp_path / "theirs")
        for message, call in {
            "in PyTorch's format": lambda: compat.checkpoint.load({"x": None}, checkpoint_id=tmp_path / "theirs"),
            "without pickle": lambda: compat.checkpoint.save({"x": object()}, checkpoint_id=tmp_path / "ours"),
            "is a URL": lambda: compat.checkpoint.save({"x": 1}, checkpoint_id="memory://folder"),
            "never call this class's methods": lambda: type("Own", (compat.checkpoint.DefaultSavePlanner,), {}),
            "not for 'mpi'": lambda: compat.new_group(backend="mpi"),
            "got a DistTensor": lambda: compat.all_reduce(compat.ones(2, device_mesh=mesh)),
            "got a DTensor": lambda: compat.all_reduce(theirs.ones(2, device_mesh=mesh)),
            "always complete": lambda: compat.DTensor.from_local(
                torch.ones(1), mesh, grad_placements=[compat.Partial()]
            ),
        }.items():
            with pytest.raises(ol.OarlockError, match=message):
                call()
        assert not (tmp_path / "ours" / ".metadata").exists()

    two.run(run)
