"""A dense part on the GPU beside tables on the host, against the same program on the CPU."""

import copy

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock import rpc, sparse
from tests.comm.jobs import by_hand
from tests.gpu.common import hazards, never_waiting, succeeds
from tests.sparse import recipes
from tests.sparse.serving.common import Model, batch, train
from tests.sparse.serving.test_prefetch import KINDS, random_run
from tests.sparse.serving.test_torchrec import Features


@pytest.fixture(autouse=True)
def no_races():
    hazards()
    yield
    assert hazards() == []


def assert_close(got, want):
    torch.testing.assert_close(got, want, check_device=False)


def state(model):
    return model.users.table.export(), model.tags.table.export(), model.head.state_dict()


@pytest.mark.parametrize("ids_on", ["cuda", "cpu"])
def test_training_gives_the_cpus_result(ids_on):
    model = Model()
    got, want = train(copy.deepcopy(model).cuda(), device=ids_on), train(model)
    assert_close(state(got), state(want))
    for inputs in (batch(0), batch(3, longest=0), batch(5, ids=99)):
        results = []
        for each, device in ((got, ids_on), (want, "cpu")):
            *rest, weights = (x.to(device, copy=True) for x in inputs)
            (result := each(*rest, weights.requires_grad_())).sum().backward()
            results.append((result, weights.grad))
        assert results[0][0].is_cuda
        assert_close(*results)


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_clipping_scaling_and_accumulating(recipe):
    model = recipes.Net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=recipes.LR)
    got = recipes.follow(recipe, model, optimizer, lambda ids: model(ids.cuda()))
    assert_close(got, recipes.follow(recipe, recipes.Net(dense=True)))


def test_a_scaler_on_the_device_unscales_and_skips_for_tables_too():
    for fused in (False, True):
        rows = sparse.Embedding(sparse.Table(2, sparse.SGD(lr=1), initial_range=0))
        model, scaler = nn.Sequential(rows, nn.PReLU(init=1)).cuda(), torch.amp.GradScaler("cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=fused)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([4], device="cuda")).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert rows.table.pull([4]).tolist() == [[-3, -3]]


def test_clipping_with_list_operations():
    results = []
    for device in ("cuda", "cpu"):
        model = recipes.Net().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=recipes.LR)
        model(torch.tensor([4, 5], device=device)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=True)
        optimizer.step()
        results.append((norm, model.weights()))
    assert_close(*results)


def test_accumulate_holds_gradients_that_come_from_the_device():
    rows = sparse.Embedding(sparse.Table(2))
    with sparse.accumulate():
        for _ in range(2):
            rows(torch.tensor([1], device="cuda")).sum().backward()
    assert rows.table.steps == 1


def test_shows_and_clicks_pulls_and_pushes():
    def run(device):
        table = sparse.Table(2, accessor=sparse.CtrAccessor(embedx_threshold=1), table_id=43)
        ids, clicks = torch.tensor([[1, 2], [2, 0]], device=device), torch.tensor([1.0, 0.0], device=device)
        features = Features(["a"], ids.flatten(), torch.tensor([3, 1], device=device))
        with sparse.variables(click=clicks):
            (counted,) = sparse.pull_sparse_v2([ids], None, 4, 43, "DownpourCtrAccessor", "click")
            pooled = sparse.EmbeddingBag(table)(features, clicks=clicks)["a"]
            (counted.sum() + pooled.sum() + sparse.Embedding(table)(ids, clicks=clicks).sum()).backward()
        table.push(ids, torch.ones(2, 2, 2, device=device), clicks=clicks)
        assert table.pull(ids).device == pooled.device == counted.device == ids.device
        result = table.pull(ids), table.export()
        table.close()
        return result

    assert_close(run("cuda"), run("cpu"))


def test_only_distinct_rows_go_to_the_device():
    bags, ids = sparse.EmbeddingBag(sparse.Table(256)).cuda(), torch.arange(10).repeat(2, 500)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert bags(ids).is_cuda
    assert torch.cuda.max_memory_allocated() - before < ids.numel() * 256 * 4 / 10


@pytest.mark.parametrize("kind", ["adagrad", "evicting"])
def test_a_prefetch_changes_nothing(kind):
    assert_close(random_run(KINDS[kind](), 0, True, device="cuda"), random_run(KINDS[kind](), 0, False))


def test_with_ids_on_the_host_neither_a_prefetch_nor_a_lookup_waits_for_the_device():
    model, (_, recent, *_) = Model().cuda(), batch(5)
    with never_waiting():
        model.recent.prefetch(recent)
        model.recent.table.push([1, 2, 3], torch.ones(3, 3))
        got = model.recent(recent), model.users(recent)
    assert_close(got, (model.recent(recent.cuda()), model.users(recent.cuda())))


def test_serving_on_the_device(tmp_path):
    model, inputs = train(Model().cuda(), device="cuda"), [x.cuda() for x in batch(7, ids=99)]
    want = model(*inputs)
    sparse.export_weights(model, tmp_path / "weights")
    with sparse.open_weights(tmp_path / "weights") as weights:
        weights.load_into(served := Model().cuda())
        torch.testing.assert_close([served(*inputs), served(*batch(7, ids=99))], [want, want])


def where_and_doubled(x):
    return str(x.device), 2 * x


def test_rpc_carries_tensors_and_gradients_between_devices():
    def run(rank):
        rpc.init_rpc(f"w{rank}")
        if rank == 0:
            theirs = rpc.rpc_sync("w1", ol.device)
            x = torch.arange(6.0, device=ol.device()).view(2, 3).t().bfloat16()
            where, y = rpc.rpc_sync("w1", where_and_doubled, (x,))
            assert where == str(theirs) and theirs.type == "cuda" and y.device == x.device and torch.equal(y, 2 * x)
            assert rpc.rpc_sync("w1", where_and_doubled, (x.cpu(),))[0] == "cpu"
            assert rpc.remote("w1", torch.neg, (x,)).to_here().device == x.device
            layer = nn.Linear(2, 2).cuda()
            assert torch.equal(rpc.rpc_sync("w1", layer, (x.float(),)), layer(x.float()))
            with pytest.raises(rpc.RpcError, match="change would be lost"):
                rpc.rpc_sync("w1", lambda: x.add_(1))
            leaf = torch.ones(2, device=f"cuda:{torch.cuda.device_count() - 1}", requires_grad=True)
            with rpc.autograd.context() as context:
                rpc.autograd.backward(context, [rpc.rpc_sync("w1", where_and_doubled, (leaf,))[1].sum()])
                assert torch.equal(rpc.autograd.get_gradients(context)[leaf], torch.full_like(leaf, 2))
        rpc.shutdown()

    succeeds(by_hand(2, run))


@pytest.mark.slow
def test_trainers_on_a_mesh_share_a_table():
    def run(rank):
        want = recipes.follow(recipes.clipped_by_norm, recipes.Net(dense=True))
        servers, mesh = sparse.start_servers(0), ol.init_mesh(dp=2)
        model = ol.shard_layer(recipes.Net(servers=servers).to(ol.device()), mesh)

        def loss(ids):
            model.rows.prefetch(ids.chunk(2)[rank])
            return model(ol.shard_tensor(ids.to(ol.device()), mesh, [ol.Shard(0)]))

        assert_close(recipes.follow(recipes.clipped_by_norm, model, run=loss), want)
        assert hazards() == []

    succeeds(by_hand(2, run))
