"""TorchRec's features: a look-alike against torch's modules, and real ones against TorchRec if it is installed."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from oarlock import sparse

KEYS = ["user", "item", "history"]


class Features:
    def __init__(self, keys, values, lengths, weights=None):
        self.keys, self.values, self.lengths = lambda: keys, lambda: values, lambda: lengths
        self.weights = lambda: weights


def features(kind, size=5, seed=0, weighted=False, **more):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(KEYS) * size,), generator=generator, dtype=torch.int32)
    values = torch.randint(10, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return kind(keys=KEYS, values=values, lengths=lengths, weights=weights, **more)


def table_of(weight):
    table = sparse.Table(weight.shape[1], sparse.SGD(lr=0.1))
    table.assign(range(len(weight)), weight)
    return table


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_anything_with_the_methods_is_taken(mode, weighted):
    dense, given = nn.EmbeddingBag(10, 3, mode=mode), features(Features, weighted=weighted)
    got = sparse.EmbeddingBag(table := table_of(dense.weight), mode)(given)
    want = dense(given.values(), (given.lengths().cumsum(0) - given.lengths()), given.weights()).view(3, 5, 3)
    torch.testing.assert_close(got, dict(zip(KEYS, want, strict=True)))
    rows = sparse.Embedding(table)(given)
    torch.testing.assert_close(torch.cat([rows[key].values() for key in KEYS]), dense.weight[given.values()])
    assert rows["item"].offsets().diff().tolist() == given.lengths()[5:10].tolist()


@pytest.mark.parametrize("module", [sparse.Embedding, sparse.EmbeddingBag])
def test_each_id_counts_its_own_samples_click(module):
    table = sparse.Table(2, accessor=sparse.CtrAccessor())
    given = Features(["a", "b"], torch.tensor([1, 2, 3, 3]), torch.tensor([2, 0, 1, 1]))
    results = module(table)(given, clicks=torch.tensor([1.0, 0.0])).values()
    sum((x.values() if x.is_nested else x).sum() for x in results).backward()
    assert [table.export()[name].flatten().tolist() for name in ("show", "click")] == [[1, 1, 2], [1, 1, 1]]


@pytest.mark.parametrize(
    ("keys", "lengths", "problem"),
    [
        (["a", "b"], [1, 1, 1], "3 bags for the keys"),
        (["a", "a"], [1, 2], "each key once"),
        (["a", "b"], [1, 1], "have 3 ids"),
        (["a", "b"], [4, -1], "have 3 ids"),
        (["a"], [4, -1], "offsets must start at 0 and rise"),
        (["b"], [1, 2], "lack the key 'a'"),
    ],
)
def test_bad_features_are_refused(keys, lengths, problem):
    bags = sparse.EmbeddingBagCollection({"a": sparse.EmbeddingBag(sparse.Table(2))})
    with pytest.raises(sparse.TableError, match=problem):
        bags(Features(keys, torch.arange(3), torch.tensor(lengths)))


@pytest.fixture(scope="module")
def torchrec():
    return pytest.importorskip("torchrec")


def collections(torchrec, weighted=False):
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(10, 4, "goods", feature_names=["history", "item"], pooling=pooling),
        torchrec.EmbeddingBagConfig(10, 2, "user"),
        torchrec.EmbeddingBagConfig(10, 3, "wide", feature_names=["item"]),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    bags = {name: sparse.EmbeddingBag(table_of(bag.weight), bag.mode) for name, bag in theirs.embedding_bags.items()}
    return sparse.EmbeddingBagCollection(bags, {c.name: c.feature_names for c in configs}, weighted), theirs


@pytest.mark.parametrize("weighted", [False, True])
def test_a_collection_trains_as_torchrecs(torchrec, weighted):
    ours, theirs = collections(torchrec, weighted)
    optimizer = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], lr=0.1)
    for seed, size in enumerate([5, 1, 4]):
        given = features(torchrec.KeyedJaggedTensor, size, seed, weighted=True)
        if seed == 2:
            given = torchrec.KeyedJaggedTensor(KEYS, given.values(), given.weights(), offsets=given.offsets())
        ours.prefetch(given)
        got, want = ours(given), theirs(given)
        assert (type(got), got.keys(), got.length_per_key()) == (type(want), want.keys(), want.length_per_key())
        torch.testing.assert_close(got.values(), want.values())
        optimizer.zero_grad()
        (got.values().sin().sum() + want.values().sin().sum()).backward()
        optimizer.step()
    for name, bag in theirs.embedding_bags.items():
        torch.testing.assert_close(ours.embedding_bags[name].table.export()["weight"], bag.weight)


def test_samples_may_share_bags(torchrec):
    ours, theirs = collections(torchrec)
    samples = torch.tensor([[0, 0, 0], [1, 0, 1], [0, 1, 2]])
    shared = {"stride_per_key_per_rank": [[1], [2], [3]], "inverse_indices": (KEYS, samples)}
    given = features(torchrec.KeyedJaggedTensor, 2, **shared)
    torch.testing.assert_close(ours(given).to_dict(), theirs(given).to_dict())
    with pytest.raises(sparse.TableError, match="one show for many"):
        sparse.EmbeddingBag(sparse.Table(2, accessor=sparse.CtrAccessor()))(given)


def test_one_table_takes_all_keys_or_one(torchrec):
    theirs = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(10, 4, "all", feature_names=KEYS)])
    table, given = table_of(theirs.embeddings["all"].weight), features(torchrec.KeyedJaggedTensor)
    rows, bags, wanted = sparse.Embedding(table), sparse.EmbeddingBag(table), theirs(given)
    for key, want in wanted.items():
        for got in (rows(given)[key], rows(given[key])):
            torch.testing.assert_close(got.to_dense(), want.to_dense())
        for got in (bags(given)[key], bags(given[key])):
            torch.testing.assert_close(got, torch.stack([bag.sum(0) for bag in want.to_dense()]))


@pytest.mark.parametrize("module", [sparse.Embedding, sparse.EmbeddingBag])
def test_ids_past_the_last_length_are_refused(module):
    given = Features(None, torch.arange(5), torch.tensor([1, 2]))
    del given.keys
    with pytest.raises(sparse.TableError, match=r"have 5 ids, but .* at \[3\]"):
        module(sparse.Table(2))(given)


class Flat(nn.Module):
    def __init__(self, bags, kind):
        super().__init__()
        self.bags, self.kind = bags, kind

    def forward(self, values, lengths):
        return self.bags(self.kind(KEYS, values, lengths=lengths.flatten())).values()


def test_a_collection_is_exported_at_any_batch_size(torchrec):
    (ours, theirs), kind = collections(torchrec), torchrec.KeyedJaggedTensor
    example, shapes = features(kind), [{0: torch.export.Dim.DYNAMIC}, {1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(
        Flat(ours, kind), (example.values(), example.lengths().view(3, -1)), dynamic_shapes=shapes
    )
    for given in (features(kind, size, seed=size) for size in (1, 2, 9)):
        got = program.module()(given.values(), given.lengths().view(3, -1))
        torch.testing.assert_close(got, theirs(given).values())


def test_the_guide_carries_a_trained_model_over(torchrec):
    build, *rest = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/torchrec.md").read_text(), re.S
    )
    exec(build, names := {})
    before = copy.deepcopy(names["model"])
    exec("\n".join(rest), names)
    inputs = torch.rand(2, 13), names["features"]
    assert isinstance(names["model"].sparse_arch.embedding_bag_collection, sparse.EmbeddingBagCollection)
    torch.testing.assert_close(names["model"](*inputs), before(*inputs))
