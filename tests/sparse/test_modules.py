"""Embedding and EmbeddingBag, against torch's on a dense weight."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from oarlock import sparse
from tests.sparse.common import assert_same

DIM = 5


def new_table(**options):
    return sparse.Table(DIM, sparse.Adagrad(lr=0.1, initial_accumulator_value=1), initial_range=1, **options)


def assert_trains_like(ours, theirs, *leaves):
    """Both take what holds the rows and return a tensor. Ids are below 20."""
    table = new_table()
    weight = table.pull(torch.arange(20), create=False).requires_grad_()
    optimizer = torch.optim.Adagrad([weight], lr=0.1, initial_accumulator_value=1)
    torch.manual_seed(0)
    for _ in range(2):
        optimizer.zero_grad()
        got, want = ours(table), theirs(weight)
        torch.testing.assert_close(got, want)
        cotangent, grads = torch.randn_like(want), []
        for result in (got, want):
            result.backward(cotangent)
            grads.append([leaf.grad for leaf in leaves])
            for leaf in leaves:
                leaf.grad = None
        torch.testing.assert_close(*grads)
        optimizer.step()
    assert table.steps == 2
    torch.testing.assert_close(table.pull(torch.arange(20), create=False), weight.detach())
    return table


IDS = torch.tensor([[3, 0, 3, 7], [0, 0, 0, 0], [19, 7, 1, 0]])
OFFSETS = torch.tensor([0, 0, 3, 4, 8, 12])


def test_embedding_with_padding():
    table = assert_trains_like(
        lambda table: sparse.Embedding(table, padding_id=0)(IDS.T).mul_(2),
        lambda weight: weight[IDS.T] * (IDS.T != 0)[..., None] * 2,
    )
    assert table.export()["ids"].tolist() == [1, 3, 7, 19]


def test_slots_as_a_list_a_dict_or_jagged():
    jagged = torch.nested.nested_tensor_from_jagged(IDS.flatten(), OFFSETS)

    def ours(table):
        first, second = sparse.Embedding(table)([IDS, IDS[0]])
        named = sparse.Embedding(table)({"user": IDS[2], "history": jagged})
        assert torch.equal(named["history"].offsets(), OFFSETS)
        return torch.cat([first.flatten(0, 1), second, named["user"], named["history"].values()])

    assert_trains_like(ours, lambda weight: weight[torch.cat([IDS.flatten(), IDS[0], IDS[2], IDS.flatten()])])


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_every_form(mode, padding):
    flat = IDS.flatten()

    def ours(table):
        bag = sparse.EmbeddingBag(table, mode, padding)
        slots = bag({"a": IDS, "b": flat, "c": flat[:0]}, {"b": OFFSETS, "c": torch.zeros(2, dtype=torch.int32)})
        jagged = bag(torch.nested.nested_tensor_from_jagged(flat, OFFSETS))
        grid = bag(flat, OFFSETS.view(2, 3)), bag(IDS.view(3, 2, 2)), bag(IDS[:0])
        return torch.cat([*slots.values(), jagged, *(x.flatten(0, -2) for x in grid)])

    def theirs(weight):
        rows, ragged, pairs = (
            F.embedding_bag(ids, weight, offsets, mode=mode, padding_idx=padding)
            for ids, offsets in ((IDS, None), (flat, OFFSETS), (IDS.view(6, 2), None))
        )
        return torch.cat([rows, ragged, torch.zeros(2, DIM), ragged[:-1], ragged, pairs])

    assert_trains_like(ours, theirs)


@pytest.mark.parametrize("padding", [None, 0])
def test_weights_get_gradients(padding):
    flat, weights = IDS.flatten(), torch.linspace(-1, 2, 12).requires_grad_()
    assert_trains_like(
        lambda table: sparse.EmbeddingBag(table, padding_id=padding)(flat, OFFSETS, weights),
        lambda weight: F.embedding_bag(flat, weight, OFFSETS, None, 2, False, "sum", False, weights, False, padding),
        weights,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_table_used_twice_gets_one_update_under_checkpointing(reentrant):
    x = torch.ones(DIM, requires_grad=True)

    def model(rows):
        first = checkpoint(lambda x: rows(IDS) * x, x, use_reentrant=reentrant)
        return checkpoint(lambda y: rows(IDS.flip(0)) * y, first + rows(IDS), use_reentrant=reentrant)

    assert_trains_like(lambda table: model(sparse.Embedding(table)), lambda weight: model(weight.__getitem__), x)


def test_accumulate_makes_one_step_of_several_passes():
    whole, parts = new_table(), new_table()
    sparse.Embedding(whole)(IDS).square().sum().backward()
    with sparse.accumulate():
        for ids in IDS:
            sparse.Embedding(parts)(ids).square().sum().backward()
    assert_same(parts, whole, exact=False)
    assert parts.steps == 1


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference_mode", "frozen"])
def test_lookups_that_do_not_train_make_no_rows(how):
    model = torch.nn.ModuleList([sparse.Embedding(table := new_table(table_id=77)), sparse.EmbeddingBag(table)])
    model.train(how != "eval").requires_grad_(how != "frozen")
    with getattr(torch, how, torch.enable_grad)():
        rows, sums, pulled = model[0](IDS), model[1](IDS), table.pull(IDS)
        (slot,) = sparse.pull_sparse_v2([IDS], None, DIM, table_id=77, padding_id=-1)
    assert len(table) == 0 and rows.requires_grad == sums.requires_grad == (how == "eval")
    torch.testing.assert_close([rows.sum(1), rows, rows], [sums, pulled, slot])
    assert torch.equal(model.train().requires_grad_()[0](IDS), rows) and len(table) == 5


def test_a_failed_backward_updates_no_table():
    first, second, weight = new_table(), new_table(), torch.ones(DIM, requires_grad=True)
    with pytest.raises(sparse.TableError, match="NaN"):
        (sparse.Embedding(first)(IDS) + sparse.Embedding(second)(IDS) * torch.inf).sum().backward()
    early = weight * 2
    early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (sparse.Embedding(first)(IDS) * early).sum().backward()
    torch.autograd.grad((sparse.Embedding(first)(IDS) * weight).sum(), weight)
    torch.autograd.grad(sparse.EmbeddingBag(first)(IDS[:1, :1], None, weight[None, :1]).sum(), weight)
    assert torch.autograd.grad(sparse.Embedding(first)(IDS).sum(), list(first.parameters()))[0].numel() == 0
    assert first.steps == second.steps == 0
    sparse.Embedding(first)(IDS[0]).sum().backward()
    sparse.Embedding(second)(IDS[0]).sum().backward()
    assert_same(first, second)


def test_clicks_reach_the_accessor():
    labels, flat = torch.tensor([1, 0, 1]), IDS.flatten()
    jagged = torch.nested.nested_tensor_from_jagged(flat, torch.tensor([0, 4, 8, 12]))
    for kind, args in [
        (sparse.Embedding, [IDS]),
        (sparse.Embedding, [jagged]),
        (sparse.EmbeddingBag, [IDS]),
        (sparse.EmbeddingBag, [flat, torch.tensor([0, 4, 8])]),
    ]:
        table = new_table(accessor=sparse.CtrAccessor())
        out = kind(table)(*args, clicks=labels[:, None])
        (out.values() if out.is_nested else out).sum().backward()
        assert table.export()["show"].flatten().tolist() == [6, 1, 2, 2, 1]
        assert table.export()["click"].flatten().tolist() == [2, 1, 2, 2, 1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([IDS.float()], "must be integers"),
        ([IDS[0]], "need offsets"),
        ([IDS, OFFSETS], "go with flat ids"),
        ([IDS[0], torch.tensor([1, 2])], "start at 0"),
        ([IDS[0], torch.tensor([0, 3, 2])], "start at 0"),
        ([IDS[0], torch.tensor([0, 5])], "at most 4"),
        ([IDS, None, torch.ones(3)], r"has shape \[3\]"),
        ([[IDS, IDS], [None]], "list of 2 slots"),
    ],
)
def test_bad_bags_are_refused(args, message):
    with pytest.raises(sparse.TableError, match=message):
        sparse.EmbeddingBag(table := new_table())(*args)
    assert len(table) == 0


def test_a_table_is_an_ordinary_submodule():
    model, visited = torch.nn.Sequential(sparse.Embedding(table := new_table()), torch.nn.Linear(DIM, 1)), []
    model.apply(visited.append).to("cpu").zero_grad()
    assert table in visited and "Table(5, Adagrad(lr=0.1" in repr(model)
    assert not {name for name in vars(sparse.Table) if not name.startswith("_")} & set(dir(torch.nn.Module)) - {
        "extra_repr",
        "named_parameters",
    }
