"""pull_sparse_v2 and push_sparse_v2, eagerly and in static programs, against pushes worked out by hand."""

import inspect

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock import sparse
from oarlock.ops import registry
from oarlock.ops.infer import output_lods
from tests.sparse.common import assert_same

CTR = {"accessor_class": "DownpourCtrAccessor", "ctrlabel_name": "click", "input_names": ["101", "102"]}
USERS, ITEMS, LABELS = torch.tensor([[4], [0], [4]]), torch.tensor([[5, 6], [4, 0], [-1, 5]]), torch.tensor([1, 0, 0])


def tables(dim, counted=False):
    """The table that the operators find, and a twin for the oracle."""
    accessor = sparse.CtrAccessor(embedx_threshold=0.15, initial_range=0.5) if counted else None
    made = [sparse.Table(dim, sparse.Adagrad(0.5, initial_accumulator_value=1), accessor, 0, i) for i in (7, None)]
    return made[0], made[1]


def test_the_declaration_has_paddles_signature():
    declared = registry["pull_sparse_v2"]
    defaults = [11, 0, "", "", 0, True, (), True]
    parameters = inspect.signature(sparse.pull_sparse_v2).parameters
    assert [(a.name, a.default) for a in declared.args] == [(name, p.default) for name, p in parameters.items()]
    assert [a.default for a in declared.args[2:]] == defaults and declared.backward.op == "push_sparse_v2"
    legacy = registry.legacy["pull_sparse_v2"][1]
    assert (legacy.inputs, legacy.outputs) == ({"ids": "Ids", "w": "W"}, {"out": "Out"})
    inferred = torch.ops.oarlock.pull_sparse_v2([USERS.to("meta"), ITEMS.to("meta")], None)
    assert [(x.shape, x.dtype) for x in inferred] == [((3, 1, 11), torch.float32), ((3, 2, 11), torch.float32)]
    assert output_lods(declared, {"ids": [None, [0, 2, 3]]}) == {"out": [None, [0, 2, 3]]}


@pytest.mark.parametrize("pull", [sparse.pull_sparse_v2, torch.ops.oarlock.pull_sparse_v2])
@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 1),
        ({"accessor_class": "DownpourSparseValueAccessor"}, 3),
        ({"accessor_class": "DownpourSparseValueAccessor", "scale_sparse_grad": False}, 1),
        ({"accessor_class": "DownpourFeatureValueAccessor", "padding_id": 4}, 3),
    ],
)
def test_backward_pushes_although_nothing_requires_a_gradient(pull, options, scale):
    (table, twin), w = tables(4), torch.zeros(4)
    ids = torch.cat([USERS, ITEMS], 1)
    kept, grads = ids != options.get("padding_id", 0), torch.randn(3, 3, 4)
    out = torch.cat(pull([USERS, ITEMS], w, 4, 7, **options), 1)
    assert torch.equal(out[kept], twin.pull(ids[kept])) and not out[~kept].any()
    out.backward(grads)
    twin.push(ids[kept], grads[kept] * scale)
    assert_same(table, twin, exact=False)


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("form", ["plain", "jagged", "operator"])
def test_labels_become_shows_and_clicks(form, width):
    table, twin = tables(3, counted=True)
    pull = torch.ops.oarlock.pull_sparse_v2 if form == "operator" else sparse.pull_sparse_v2
    items, samples = ITEMS, torch.tensor([0, 0, 1, 1, 2, 2])
    if form == "jagged":
        items = torch.nested.nested_tensor_from_jagged(ITEMS.view(6, 1), torch.tensor([0, 5, 5, 6]))
        samples = torch.tensor([0, 0, 0, 0, 0, 2])
    ids, clicks = torch.cat([USERS.flatten(), ITEMS.flatten()]), torch.cat([LABELS, LABELS[samples]])
    for _ in range(3):
        with sparse.variables(click=LABELS[:, None]):
            first, second = pull([USERS, items], None, width, 7, **CTR)
            assert not second.is_nested or torch.equal(second.offsets(), items.offsets())
            out = torch.cat([first.view(3, width), (second.values() if second.is_nested else second).view(6, width)])
            out.backward(grads := torch.randn(9, width))
        assert torch.equal(out[:, -3:], twin.pull(ids))
        if width == 5 and len(twin):
            before = twin.export()
            assert out[0, :2].tolist() == [before[name][before["ids"] == 4].item() for name in ("show", "click")]
        with sparse.accumulate():
            for slot, part in ((101, torch.tensor([0, 2])), (102, torch.tensor([3, 4, 5, 7, 8]))):
                twin.push(ids[part], 3 * grads[part, -3:], clicks=clicks[part], slot=slot)
        assert_same(table, twin, exact=False)
        table.load_state_dict(twin.state_dict())


def test_without_a_label_the_first_two_gradients_are_the_counts():
    table, twin = tables(2, counted=True)
    (out,) = sparse.pull_sparse_v2([torch.tensor([8, 9])], None, 4, 7, "DownpourCtrAccessor")
    out.backward(torch.tensor([[3.0, 1, 0.5, 0.5], [1, 0, -1, 2]]))
    twin.push([8, 9], torch.tensor([[1.0, 1], [-2, 4]]), shows=[3, 1], clicks=[1, 0])
    assert_same(table, twin)


def test_each_pull_keeps_its_own_label():
    table, _ = tables(2, counted=True)
    outs = []
    for key, label in ((8, 1), (9, 0)):
        with sparse.variables(click=[label]):
            outs += sparse.pull_sparse_v2([torch.tensor([key])], None, 2, 7, ctrlabel_name="click")
    torch.cat(outs).sum().backward()
    assert table.export()["click"].flatten().tolist() == [1, 0] and table.steps == 1


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([USERS], {"table_id": 99}, r"no table with table_id=99; there are \[.*7"),
        ([USERS], {"embedding_dim": 11}, "dimension is 11, but table 7 has 3, or 5"),
        ([USERS.float()], {}, "must be integers"),
        (USERS, {}, "list of tensors"),
        ([USERS, ITEMS[:2]], {"accessor_class": "DownpourCtrAccessor"}, r"hold \[3, 2\] samples"),
        ([USERS], {"ctrlabel_name": "sold"}, "sparse.variables"),
        ([USERS[:2]], {"ctrlabel_name": "click"}, "hold 2 samples"),
        ([USERS, ITEMS], {**CTR, "input_names": ["user", "item"]}, "slot number"),
    ],
)
def test_bad_pulls_are_refused(ids, options, message):
    table, _ = tables(3, counted=True)
    with pytest.raises(sparse.TableError, match=message), sparse.variables(click=LABELS):
        sparse.pull_sparse_v2(ids, None, **{"embedding_dim": 3, "table_id": 7, **options})
    assert len(table) == 0


def test_bad_pushes_are_refused():
    table, _ = tables(3)
    for grad, message in ((torch.ones(3, 3), r"shape \[3, 3\]"), (torch.full((3, 1, 3), torch.nan), "NaN")):
        with pytest.raises(sparse.TableError, match=message):
            torch.ops.oarlock.push_sparse_v2([USERS], None, [grad], 3, 7)
    assert len(table) == 0


class Model(nn.Module):
    """Uses one table in every way that can be traced."""

    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.bags = sparse.Embedding(table, padding_id=0), sparse.EmbeddingBag(table, "mean", padding_id=0)
        self.head = nn.Linear(3, 1)

    def forward(self, users, items, labels):
        with sparse.variables(click=labels):
            pulled = sparse.pull_sparse_v2([users, items], None, 3, 7, **CTR)
        features = torch.cat([*pulled, self.rows(users, clicks=labels)], 1).sum(1) + self.bags(items, clicks=labels)
        return nn.functional.binary_cross_entropy_with_logits(self.head(features).squeeze(1), labels.float())


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("counted", [False, True])
def test_to_static_gives_eagers_result(counted, whole_step):
    def run(wrap):
        table, _ = tables(3, counted)
        model = Model(table)
        optimizer, forward = torch.optim.SGD(model.parameters(), lr=0.1), model if whole_step else wrap(model)

        def step(*batch):
            optimizer.zero_grad()
            (loss := forward(*batch)).backward()
            optimizer.step()
            return loss.detach(), table.pull(batch[1])

        stepper, results = wrap(step) if whole_step else step, []
        for turn in range(4):
            results.append(stepper(USERS + turn % 2, ITEMS.roll(turn, 0), LABELS.roll(turn)))
            table.optimizer.lr /= 2
        return (results, table.export(), table.steps), stepper

    (want, _), (got, stepper) = run(lambda f: f), run(ol.to_static)
    torch.testing.assert_close(got, want)
    if whole_step:
        names = [op.name for op in stepper.program.ops if "pull" in op.name or "push_" in op.name]
        assert [name.rpartition(".")[2][:4] for name in names] == ["pull"] * 3 + ["push"] * 3 + ["pull"]


def test_a_label_named_outside_a_static_function_is_read_at_each_call():
    table, _ = tables(3, counted=True)
    step = ol.to_static(lambda ids: sparse.pull_sparse_v2([ids], None, 3, 7, ctrlabel_name="click")[0].sum().backward())
    for key, label in ((1, 0), (2, 1), (3, 0)):
        with sparse.variables(click=[label]):
            step(torch.tensor([key]))
    assert table.export()["click"].flatten().tolist() == [0, 1, 0]
    with pytest.raises(ol.UnsupportedError, match="Call it outside"):
        ol.to_static(table.shrink)()
