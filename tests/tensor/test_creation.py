import copy
import io
import pickle

import numpy as np
import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, job_mesh, leaf, seeded


@pytest.mark.ranks(2, 3)
def test_each_kind_of_data_is_split_as_torch_chunk_does(world):
    mesh, value = job_mesh(), torch.arange(8.0).view(2, 4)
    flipped = value.numpy()[::-1].astype(">f4")[::-1]
    for data in (value, value.numpy(), flipped, value.tolist()):
        for x in (ol.shard_tensor(data, mesh, [ol.Shard(0)]), ol.DistTensor(data, ol.DistAttr(mesh, ["tp", None]))):
            assert x.is_dist() and x.shape == (2, 4) and x.process_mesh == mesh and x.placements == [ol.Shard(0)]
            assert x.dist_attr.dims_mapping == [0, -1]
            assert_same(x.to_local(), value[ol.rank() : ol.rank() + 1])
            assert_same(x, value)
    assert ol.DistTensor(2.5, dist_attr=ol.DistAttr(mesh, [])).item() == 2.5
    assert ol.shard_tensor(np.int64(3), mesh, {}, dtype=torch.float16).dtype == torch.float16
    assert not any(map(ol.is_dist, (value, None, "text", [x])))


@pytest.mark.ranks(2)
def test_groups_and_units():
    x = ol.shard_tensor(torch.arange(18), job_mesh(), [ol.Shard(0, groups=3, unit=2)])
    assert x.to_local().tolist() == [[0, 1, 2, 3, 6, 7, 8, 9, 12, 13, 14, 15], [4, 5, 10, 11, 16, 17]][ol.rank()]


@pytest.mark.ranks(2)
def test_the_source_is_copied_and_leaves_stay_leaves():
    mesh, source = job_mesh(), leaf(4, 3)
    x = ol.shard_tensor(source, mesh, [ol.Replicate()])
    assert x.is_leaf and x.requires_grad
    x.detach().zero_()
    x.full_tensor().detach().add_(1)
    assert_same([source, x], [seeded(4, 3), torch.zeros_like(source)])
    assert isinstance(ol.shard_tensor(torch.nn.Parameter(source), mesh, {}), torch.nn.Parameter)
    ol.shard_tensor(source * 2, mesh, [ol.Shard(0)]).sum().backward()
    assert_same(source.grad, torch.full_like(source, 2))


@pytest.mark.ranks(2)
def test_data_that_differs_between_ranks_is_refused():
    with pytest.raises(ol.CommError, match=r"the data differs.*from_local"):
        ol.shard_tensor(seeded(4, seed=ol.rank()), job_mesh(), [ol.Shard(0)])
    with pytest.raises(ol.CommError, match=r"float64\[4\].* on rank 0, and float64\[5\].* on rank 1"):
        ol.shard_tensor(seeded(4 + ol.rank()), job_mesh(), [ol.Shard(0)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["sum", "avg", "max", "min"])
def test_from_local_terms_have_their_value_and_gradient(op, world):
    terms = leaf(world, 4)
    want = getattr(torch, {"avg": "mean", "max": "amax", "min": "amin"}.get(op, op))(terms, 0)
    want.square().sum().backward()
    own = terms[ol.rank()].detach().requires_grad_()
    x = ol.from_local(own, job_mesh(), [ol.Partial(op)])
    x.square().sum().backward()
    assert_same([x, own.grad], [want, terms.grad[ol.rank()]])


@pytest.mark.ranks(2, 4)
def test_from_local_infers_an_uneven_shape():
    mesh = job_mesh()
    for placements in ([ol.Shard(0)] * mesh.ndim, [ol.Shard(1), ol.Shard(0)][: mesh.ndim], {}):
        x = ol.shard_tensor(seeded(5, 1), mesh, placements)
        assert_same(ol.from_local(x.to_local(), mesh, placements), seeded(5, 1))


@pytest.mark.ranks(2)
def test_bad_input_raises_on_every_rank():
    mesh, rank = job_mesh(), ol.rank()
    with pytest.raises(ol.LayoutError, match=r"shapes \[\[1, 2\], \[3, 2\]\].*needs \[\[2, 2\], \[2, 2\]\]"):
        ol.from_local(torch.ones(1 + 2 * rank, 2), mesh, [ol.Shard(0)])
    with pytest.raises(ol.LayoutError, match="equal sizes along the other"):
        ol.from_local(torch.ones(2, 2 + rank), mesh, [ol.Shard(0)], shape=(4, 2))
    with pytest.raises(ol.LayoutError, match=r"float32.*rank 1 has torch.int64"):
        ol.from_local(torch.ones(2, dtype=[torch.float32, torch.int64][rank]), mesh, [ol.Shard(0)])
    with pytest.raises(ol.CommError, match="placements differs between ranks"):
        ol.shard_tensor(torch.ones(2, 2), mesh, [ol.Shard(rank)])
    with pytest.raises(ol.MeshError, match=r"names rank 5.*only 2 ranks.*oarlock run -n 6"):
        ol.ProcessMesh([0, 5])
    with pytest.raises(ol.MeshError, match="needs a multiple of 3 ranks"):
        ol.init_mesh(dp=-1, tp=3)
    with pytest.raises(ol.LayoutError, match="Give 2 entries"):
        ol.DistTensor(torch.ones(2, 2), ol.DistAttr(mesh, ["tp"]))
    with pytest.raises(ol.LayoutError, match="rectangular list"):
        ol.shard_tensor([[1], [1, 2]], mesh, {})
    x, y = ol.shard_tensor([1.0, 2.0], mesh, {}), ol.shard_tensor([1.0, 2.0], ol.ProcessMesh([1, 0]), {})
    with pytest.raises(ol.MeshError, match=r"add: operand 0 \(float32\[2\]\) lives on ranks \[0, 1\].*ol.reshard"):
        x + y
    assert_same(x + ol.reshard(y, x.process_mesh, x.placements), torch.tensor([2.0, 4.0]))


@pytest.mark.ranks(2)
def test_one_rank_alone_may_print_and_read_a_loss():
    x = ol.shard_tensor(torch.ones(4, 2), job_mesh(), [ol.Shard(0)])
    loss, terms, row = x.sum(), x.sum(0), x[3]
    x.mul_(2)
    if ol.rank() == 0:
        with ol.record() as log:
            assert repr(x).startswith("DistTensor(float32[4, 2], [Shard(0)] on ProcessMesh([0, 1], dim_names=['tp'])")
            assert "Partial('sum')" in f"{terms}" and "from its base" in str(row)
            assert (f"{loss:.1f}", f"{loss}", loss.item(), float(loss / 2)) == ("8.0", "8.0", 8.0, 4.0)
        assert not log.collectives


@pytest.mark.ranks(2)
def test_a_deep_copy_keeps_its_layout():
    x = torch.nn.Parameter(ol.shard_tensor(seeded(5, 2), job_mesh(), [ol.Shard(0)]))
    copied = copy.deepcopy(x)
    x.data.zero_()
    assert isinstance(copied, torch.nn.Parameter) and copied.requires_grad and copied.placements == x.placements
    assert_same(copied, seeded(5, 2))


@pytest.mark.ranks(2)
def test_a_tensor_is_pickled_plain_if_this_rank_holds_all_of_it_and_else_refused():
    mesh, value = job_mesh(), seeded(5, 2)
    x = torch.nn.Parameter(ol.shard_tensor(value, mesh, [ol.Replicate()]))
    x.note, file = "decayed", io.BytesIO()
    with ol.record() as log:
        torch.save([x, x, x.detach()[1], x * 2], file)
    first, tied, row, doubled = torch.load(io.BytesIO(file.getvalue()))
    assert type(first) is torch.nn.Parameter and first is tied and vars(first) == {"note": "decayed"}
    assert type(row) is type(doubled) is torch.Tensor and doubled.requires_grad and not log.collectives
    assert_same([first, row, doubled], [value, value[1], value * 2])
    elsewhere = [ol.shard_tensor(value, ol.ProcessMesh([0]), [ol.Replicate()])] * ol.rank()
    for part in (*(ol.shard_tensor(value, mesh, [p]) for p in (ol.Shard(0), ol.Partial())), *elsewhere):
        with pytest.raises(ol.UnsupportedError, match=r"would lose data.*ol\.save_state_dict"):
            pickle.dumps({"part": part})


def test_one_process_is_a_world_of_one():
    x = ol.shard_tensor(leaf(3, 2), ol.init_mesh(dp=-1, tp=1), [ol.Shard(0), ol.Shard(1)])
    (x @ x.T).softmax(0).square().sum().backward()
    plain = leaf(3, 2)
    (plain @ plain.T).softmax(0).square().sum().backward()
    assert_same(x.grad, plain.grad)
    with pytest.raises(ol.MeshError, match="oarlock run -n 2"):
        ol.shard_tensor(plain, ol.ProcessMesh([0, 1]), {})
