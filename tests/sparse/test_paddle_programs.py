"""Real Paddle programs that pull from a parameter server, against the same network written in torch."""

import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from oarlock import sparse
from tests.sparse.common import assert_same

USERS, LABELS = torch.tensor([[4], [0], [-9]]), torch.tensor([[1], [0], [1]])
ITEMS, OFFSETS, SAMPLES = torch.tensor([[5], [6], [4], [0], [5]]), torch.tensor([0, 3, 3, 5]), [0, 0, 0, 2, 2]


def new_table(dim, counted, table_id=None):
    accessor = sparse.CtrAccessor(embedx_threshold=1, initial_range=0.5) if counted else None
    return sparse.Table(dim, sparse.Adagrad(0.1, initial_accumulator_value=1), accessor, table_id=table_id)


def by_hand(model, table, width, labelled):
    """One step on `table`. Returns the logits."""
    ids, clicks = torch.cat([USERS, ITEMS]).flatten(), torch.cat([LABELS, LABELS[SAMPLES]]).flatten()
    rows = torch.zeros(len(ids), width)
    rows[ids != 0, -table.dim :] = table.pull(ids[ids != 0])
    if width > table.dim:
        known = table.export()
        rows[:, :2] = (ids[:, None] == known["ids"]).float() @ torch.cat([known["show"], known["click"]], 1)
    rows.requires_grad_()
    features = torch.cat([rows[:3], torch.zeros(3, width).index_add(0, torch.tensor(SAMPLES), rows[3:])], 1)
    logits = features @ model.variables["linear_0.w_0"].detach() + model.variables["linear_0.b_0"].detach()
    F.binary_cross_entropy_with_logits(logits, LABELS.float()).backward()
    with sparse.accumulate():
        for slot, own in ((101, torch.arange(8) < 3), (102, torch.arange(8) >= 3)):
            own &= ids != 0
            table.push(ids[own], 3 * rows.grad[own, -table.dim :], clicks=clicks[own] * labelled, slot=slot * labelled)
    return logits.detach()


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("name", ["pull_sparse_v2", "push_sparse_v2", "distributed_lookup_table"])
def test_translates_and_trains(shared, name, counted):
    model, labelled = ol.paddle.load(shared / "paddle" / name / "main.pdmodel"), name.endswith("v2")
    width = 11 if labelled else 8
    dim = 9 if counted and labelled else width
    table, twin = new_table(dim, counted, table_id=0), new_table(dim, counted)
    feeds = {"101": USERS, "102": (ITEMS, OFFSETS)} | ({"click": LABELS} if labelled else {})
    assert sorted(model.feed_names) == sorted(feeds)
    model.eval()(**feeds)
    assert len(table) == 0
    model.train()
    losses = []
    for _ in range(4):
        logits = by_hand(model, twin, width, labelled)
        losses.append(F.binary_cross_entropy_with_logits(logits, LABELS.float()))
        if name == "push_sparse_v2":
            torch.testing.assert_close(model.step(**feeds)[0].reshape(()), losses[-1])
        else:
            (out,) = model(**feeds)
            torch.testing.assert_close(out, logits.sigmoid())
            F.binary_cross_entropy(out, LABELS.float()).backward()
        assert_same(table, twin, exact=False)
    assert table.steps == 4 and (counted or losses[-1] < losses[0])


@pytest.mark.parametrize(("name", "width"), [("pull_sparse_v2", 11), ("distributed_lookup_table", 8)])
def test_the_table_must_exist_and_fit(shared, name, width):
    model = ol.paddle.load(shared / "paddle" / name / "main.pdmodel")
    feeds = {key: {"101": USERS, "102": (ITEMS, OFFSETS), "click": LABELS}[key] for key in model.feed_names}
    table = sparse.Table(4, table_id=0)
    with pytest.raises(sparse.TableError, match=f"dimension is {width}, but table 0 has 4"):
        model(**feeds)
    table.close()
    with pytest.raises(sparse.TableError, match="no table with table_id=0"):
        model(**feeds)
