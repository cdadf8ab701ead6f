"""Conversions to and from PyTorch's DeviceMesh and DTensor, against the full tensor in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import oarlock as ol
from tests.pool import Pool


@pytest.fixture(scope="module")
def four():
    with Pool(4) as pool:
        yield pool


def test_every_layout_converts_both_ways_with_its_memory_and_gradient(four):
    def run():
        mesh = ol.init_mesh(dp=2, tp=2)
        full, weights = torch.randn(2, 5, 7, dtype=torch.float64)
        for placements in itertools.product([ol.Replicate(), ol.Shard(0), ol.Shard(1), ol.Partial()], repeat=2):
            ours = ol.shard_tensor(full, mesh, list(placements), requires_grad=True)
            theirs = ours.to_dtensor()
            back = ol.DistTensor.from_dtensor(theirs)
            assert (back.placements, back.process_mesh) == (list(placements), mesh)
            assert ours.to_local().data_ptr() == theirs.to_local().data_ptr() == back.to_local().data_ptr()
            assert_close(theirs.full_tensor(), full)
            ((theirs.full_tensor() * weights).sum() + back.square().sum()).backward()
            assert_close(ours.grad.full_tensor(), weights + 2 * full)

    four.run(run)


def test_a_fused_weight_and_a_split_inside_a_split_convert(four):
    def run():
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh, full = ol.init_mesh(dp=2, tp=2), torch.randn(12, 3)
        theirs = ol.shard_tensor(full, mesh, {"tp": ol.Shard(0, groups=3)}).to_dtensor()
        assert_close(theirs.full_tensor(), full)
        assert ol.DistTensor.from_dtensor(theirs).placements == [ol.Replicate(), ol.Shard(0, groups=3)]

        device_mesh = mesh.to_device_mesh()
        for rows in (8, 12, 10):
            layer = nn.Linear(3, rows)
            full = layer.weight.detach().clone()
            fully_shard(parallelize_module(layer, device_mesh["tp"], ColwiseParallel()), mesh=device_mesh["dp"])
            ours = ol.DistTensor.from_dtensor(layer.weight)
            assert_close(ours.full_tensor(), full)
            assert ours.to_dtensor().placements == layer.weight.placements

    four.run(run)


def test_meshes_convert_with_their_slices_and_leave_the_generator_alone(four):
    def run():
        from torch.distributed.device_mesh import init_device_mesh

        mesh = ol.init_mesh(dp=2, tp=2)
        assert mesh.to_device_mesh().mesh.tolist() == [[0, 1], [2, 3]]
        assert mesh.to_device_mesh() is mesh.to_device_mesh() and dist.get_backend() == "oarlock"
        assert dist.get_process_group_ranks(mesh["dp"].to_device_mesh().get_group()) == mesh["dp"].process_ids

        torch.seed()
        state, theirs = torch.get_rng_state(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        ours = ol.ProcessMesh.from_device_mesh(theirs["b"])
        assert torch.equal(state, torch.get_rng_state())
        assert (ours.dim_names, ours.process_ids) == (["b"], theirs["b"].mesh.tolist())
        assert ours.parent.to_device_mesh() is theirs

    four.run(run)


def test_what_the_other_side_cannot_express_is_refused(four):
    def run():
        from torch.distributed.tensor import DTensor, Partial

        mesh = ol.init_mesh(x=4)
        with pytest.raises(ol.LayoutError, match=r"no split like Shard\(0, unit=2\)"):
            ol.shard_tensor(torch.zeros(10), mesh, [ol.Shard(0, unit=2)]).to_dtensor()
        with pytest.raises(ol.LayoutError, match=r"no placement like Partial\(product\)"):
            ol.DistTensor.from_dtensor(DTensor.from_local(torch.ones(2), mesh.to_device_mesh(), [Partial("product")]))
        with pytest.raises(ol.MeshError, match="do not ascend"):
            ol.ProcessMesh([1, 0, 2, 3]).to_device_mesh()
        with pytest.raises(ol.LayoutError, match="not a Tensor"):
            ol.DistTensor.from_dtensor(torch.ones(2))

    four.run(run)
