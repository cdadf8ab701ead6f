"""Programs with `sparse_embedding`, against pulls and pushes written out by hand."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from oarlock import sparse
from tests import test_docs
from tests.paddle import build
from tests.paddle.build import binary, op, seeded, table_var, unary, var
from tests.paddle.test_table_import import write_parts
from tests.pool import Pool
from tests.sparse.common import assert_same

USER, SHOW, CLICK = torch.tensor([[4], [0], [-9]]), torch.tensor([[1.0], [2], [3]]), torch.tensor([[1.0], [0], [2]])
ITEMS, OFFSETS, SAMPLES = torch.tensor([[5], [6], [4], [0], [5]]), [0, 3, 3, 5], [0, 0, 0, 2, 2]
FEEDS = {"user": ((-1, 1), torch.int64), "items": ((-1, 1), torch.int64, 1)}
WEIGHTS = {"fc.w_0": seeded(0, 9, 1)}
BATCH = {"user": USER, "items": (ITEMS, OFFSETS)}
HUGE = (10**12, 9)


def lookup(ids, out, weight="embedding", kind="lookup_table", **attrs):
    attrs = {"is_sparse": True, "is_distributed": True, "remote_prefetch": True, "padding_idx": 0} | attrs
    return op(kind, {"Ids": ids, "W": weight}, {"Out": out}, **attrs)


def network(entry="show_click_entry:show:click"):
    return [
        lookup("user", "a", slot=1, entry=entry),
        lookup("items", "b", slot=2, entry=entry),
        unary("sequence_pool", "b", "pooled", pooltype="SUM"),
        binary("elementwise_add", "a", "pooled", "both"),
        binary("matmul_v2", "both", "fc.w_0", "logit"),
        unary("sigmoid", "logit", "y"),
    ]


def save_model(folder, entry="show_click_entry:show:click"):
    """As `fleet.save_inference_model` does."""
    (folder / "dnn_plugin").mkdir(parents=True)
    declared = [table_var("embedding", HUGE), var("y", (-1, 1))]
    build.as_folder(build.save(folder / "dnn_plugin" / "m", network(entry), FEEDS, ["y"], WEIGHTS, declared), WEIGHTS)
    return folder


@pytest.fixture
def twins():
    accessor = sparse.CtrAccessor(embedx_threshold=1, initial_range=0.5)
    tables = [sparse.Table(9, sparse.RowwiseAdagrad(0.1), accessor, table_id=number) for number in (0, None)]
    yield tables
    tables[0].close()


def by_hand(table, weight, shows=SHOW, clicks=CLICK):
    """One step on `table`, for the mean of the outputs, which it returns."""
    ids, samples = torch.cat([USER, ITEMS]).flatten(), torch.tensor([0, 1, 2, *SAMPLES])
    rows = (table.pull(ids) * (ids != 0).unsqueeze(1)).requires_grad_()
    out = (torch.zeros(3, 9).index_add(0, samples, rows) @ weight).sigmoid()
    out.mean().backward()
    with sparse.accumulate():
        for slot, own in ((1, torch.arange(8) < 3), (2, torch.arange(8) >= 3)):
            own &= ids != 0
            table.push(ids[own], 3 * rows.grad[own], shows=shows[samples][own], clicks=clicks[samples][own], slot=slot)
    return out.detach()


@pytest.mark.parametrize("entry", ["show_click_entry:show:click", "none", "count_filter_entry:10"])
def test_a_saved_model_predicts_and_trains(tmp_path, twins, entry):
    model = ol.paddle.load(save_model(tmp_path, entry))
    assert (model.feed_names, model.table_ids, list(model.variables)) == (list(FEEDS), {"embedding": 0}, ["fc.w_0"])
    counts = {"show": SHOW, "click": CLICK} if "show" in entry else {}
    for _ in range(3):
        want = by_hand(twins[1], WEIGHTS["fc.w_0"], *(counts.values() or (torch.ones(3), torch.zeros(3))))
        for predict in (model.eval(), model.frozen(), copy.deepcopy(model)):
            torch.testing.assert_close(predict(**BATCH), [want])
        model.train()(**BATCH, **counts)[0].mean().backward()
        assert_same(*twins, exact=False)
    assert twins[0].steps == 3


@pytest.mark.slow
def test_a_static_function_trains_the_table_too(tmp_path, twins):
    model = ol.to_static(ol.paddle.load(save_model(tmp_path)).train())
    for shows in (SHOW, 2 * SHOW):
        (out,) = model(USER, (ITEMS, torch.tensor(OFFSETS)), show=shows, click=CLICK)
        torch.testing.assert_close(out, by_hand(twins[1], WEIGHTS["fc.w_0"], shows))
        out.mean().backward()
        assert_same(*twins, exact=False)


@pytest.mark.slow
def test_two_trainers_make_the_update_of_one(tmp_path, twins):
    save_model(tmp_path)
    for _ in range(3):
        by_hand(twins[1], WEIGHTS["fc.w_0"])
    spec, want = twins[1].spec, twins[1].export()

    def work():
        table = sparse.Table(9, spec.optimizer, spec.accessor, table_id=0, servers=0)
        model = ol.paddle.load(tmp_path).train()
        own, items = [(slice(2), (ITEMS[:3], [0, 3, 3])), (slice(2, 3), (ITEMS[3:], [0, 2]))][ol.rank()]
        for _ in range(3):
            model(USER[own], items, show=SHOW[own], click=CLICK[own])[0].mean().backward()
        assert_same(table, want, exact=False)
        ol.barrier()

    with Pool(2) as pool:
        pool.run(work)


def test_training_needs_the_counts_that_were_cut_out(tmp_path, twins):
    model = ol.paddle.load(save_model(tmp_path)).train()
    with pytest.raises(ol.paddle.FeedError, match="To train, give click="):
        model(**BATCH, show=SHOW)
    with pytest.raises(ol.paddle.FeedError, match="for 2 samples, but ids for 3"):
        model(**BATCH, show=1, click=CLICK[:2])
    assert len(twins[0]) == 0


def save_training(folder, *between):
    """The clicks are computed after the lookups, and the table's optimizer has a moment too large to be made."""

    def update(kind, name, **more):
        inputs = {"Param": name, "Grad": f"{name}@GRAD", "LearningRate": "rate", **more}
        return op(kind, inputs, {"ParamOut": name}, op_role=2)

    def fill(name, shape, value, **attrs):
        return op("fill_constant", {}, {"Out": name}, shape=list(shape), value=value, dtype=5, **attrs)

    ops = [
        *network(),
        unary("scale", "label", "click", scale=0.5),
        unary("mean", "y", "loss", op_role=256),
        fill("loss@GRAD", [], 1.0, op_role=257),
        op("matmul_v2_grad", {"Out@GRAD": "logit@GRAD"}, {"Y@GRAD": "fc.w_0@GRAD"}, op_role=1),
        op("lookup_table_grad", {"W": "embedding"}, {"W@GRAD": "embedding@GRAD"}, op_role=1),
        *between,
        update("ftrl", "embedding", SquaredAccumulator="moment"),
        update("sgd", "fc.w_0"),
    ]
    stored = [table_var("embedding", HUGE), var("moment", HUGE, persistable=True), var("rate", [1], persistable=True)]
    stored.append(var("fc.w_0", (9, 1), persistable=True))
    data = [var(name, *kind, data=True) for name, kind in (FEEDS | {"show": [(-1, 1)], "label": [(-1, 1)]}).items()]
    build.save(folder / "main", ops, variables=stored + data)
    first = [fill(name, (2**31 - 1, 2**20), 0.0) for name in ("embedding", "moment")]
    build.save(folder / "startup", [*first, fill("fc.w_0", (9, 1), 0.5), fill("rate", [1], 0.25)], variables=stored)
    return folder


def test_a_training_program_leaves_its_table_to_the_tables_optimizer(tmp_path, twins):
    model, weight = ol.paddle.load(save_training(tmp_path)), torch.full((9, 1), 0.5, requires_grad=True)
    assert sorted(model.variables) == ["fc.w_0", "rate"]
    for _ in range(3):
        (loss,) = model.step(**BATCH, show=SHOW, label=2 * CLICK)
        torch.testing.assert_close(loss.reshape(()), by_hand(twins[1], weight).mean())
        weight = (weight - 0.25 * weight.grad).detach().requires_grad_()
        assert_same(*twins, exact=False)
    torch.testing.assert_close(model.variables["fc.w_0"], weight)


def test_a_dense_update_cannot_depend_on_a_tables_gradient(tmp_path, twins):
    norm = unary("squared_l2_norm", "embedding@GRAD", "norm", op_role=2)
    clip = binary("elementwise_div", "fc.w_0@GRAD", "norm", "fc.w_0@GRAD", op_role=2)
    with pytest.raises(ol.UnsupportedError, match="clipping by the global norm"):
        ol.paddle.load(save_training(tmp_path, norm, clip)).step(**BATCH, show=SHOW, label=CLICK)
    assert twins[0].steps == 0


def test_cvm_reads_the_counts_and_adds_to_them(tmp_path, twins):
    ops = [lookup("items", "rows", padding_idx=-1), op("cvm", {"X": "rows", "CVM": "counts"}, {"Y": "y"})]
    declared = [table_var("embedding", (10, 11)), var("rows", (-1, 11), lod=1)]
    feeds = {"items": FEEDS["items"], "counts": [(-1, 2)]}
    model = ol.paddle.load(build.save(tmp_path / "m", ops, feeds, ["y"], variables=declared)).train()
    (out,) = model((ITEMS, OFFSETS), torch.cat([SHOW, CLICK], 1))
    (out * seeded(1, 5, 11)).sum().backward()
    twins[1].push(ITEMS[:, 0], 3 * seeded(1, 5, 11)[:, 2:], shows=SHOW[SAMPLES], clicks=CLICK[SAMPLES])
    assert_same(*twins, exact=False)
    (out,) = model((ITEMS[:1], [0, 1]), torch.zeros(1, 2))
    torch.testing.assert_close(out[0, :2], torch.tensor([5, 4 / 5]).log())  # id 5 has 4 shows and 3 clicks


def test_tables_are_numbered_by_name_unless_given(tmp_path, twins):
    ops = [lookup("user", "a", "z", "lookup_table_v2"), lookup("user", "b", "embedding", padding_idx=4)]
    declared = [table_var("z", (10, 2)), table_var("embedding", HUGE)]
    prefix = build.save(tmp_path / "m", ops, {"user": FEEDS["user"]}, ["a", "b"], variables=declared)
    assert ol.paddle.load(prefix).table_ids == {"embedding": 0, "z": 1}
    other = sparse.Table(2, table_id=7)
    twins[0].assign([4, 0], torch.ones(2, 9))
    a, b = ol.paddle.load(prefix, tables={"z": other})(USER)
    torch.testing.assert_close(a, other.pull(USER) * (USER != 0).unsqueeze(-1))
    assert b.sum(1).tolist() == [0, 9, 0]
    other.close()
    for tables, cause in [({"y": 0}, "are \\['embedding', 'z'\\]"), ({"z": twins[1]}, "a table that has one")]:
        with pytest.raises(ol.paddle.PaddleFileError, match=cause):
            ol.paddle.load(prefix, tables=tables)


def test_a_model_with_only_some_of_its_jobs_tables_must_be_told_which(tmp_path):
    write_parts(save_model(tmp_path) / "001", {})
    with pytest.raises(ol.UnsupportedError, match="only 1 of the 2 tables"):
        ol.paddle.load(tmp_path)
    assert ol.paddle.load(tmp_path, tables={"embedding": 1}).table_ids == {"embedding": 1}


def test_a_weight_that_was_saved_is_no_table(tmp_path):
    weights, ids = {"embedding": seeded(0, 5, 3)}, torch.tensor([[1], [4]])
    model = ol.paddle.load(build.save(tmp_path / "m", [lookup("user", "y")], {"user": FEEDS["user"]}, ["y"], weights))
    torch.testing.assert_close(model(ids), [F.embedding(ids[:, 0], weights["embedding"])])


def test_the_guide_runs(tmp_path):
    line = "1 0 2 20 3 0.5 0.25 " + "0.125 " * 8 + "1"
    for name in ("saved", "base", "delta-1", "delta-2"):
        write_parts(tmp_path / name / "000", {5: line, 7: line}, 2)
    save_model(tmp_path / "saved")
    assert test_docs.run(Path(test_docs.ROOT, "docs/from-paddle-servers.md"), tmp_path) == 3
    table = sparse.Table.load(tmp_path / "ckpt" / "table")
    assert table.export()["show"].flatten().tolist() == [22, 1, 21, 1]
    table.close()
