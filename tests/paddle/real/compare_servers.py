"""Compare with jobs on Paddle's own parameter servers, as recorded by `server_cases.py`."""

import gzip

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from oarlock import sparse
from tests.paddle.real.references import cases, check, feeds, group

LAST = 5
CONFIGURED = sparse.CtrAccessor(embedx_threshold=2, initial_range=0, weight_bounds=(-0.2, 0.2), delete_threshold=0.25)
UNCONFIGURED = sparse.CtrAccessor(
    embedx_threshold=0, initial_range=0, weight_bounds=(-10, 10), delete_threshold=0, show_click_decay_rate=1
)
TABLES = {
    "servers_rules": [
        (4, kind, CONFIGURED) for kind in (sparse.RowwiseAdagrad, sparse.Adam, sparse.SGD, sparse.Adagrad)
    ],
    "servers_counted": [(4, sparse.RowwiseAdagrad, CONFIGURED)] * 3,
    "servers_unconfigured": [(3, sparse.Adam, UNCONFIGURED), (5, sparse.Adam, UNCONFIGURED)],
}


@pytest.fixture
def tables(folder):
    """Makes the job's tables: empty, or from its saves."""
    made = []

    def make(*saves):
        for number, (dim, kind, accessor) in enumerate(TABLES[folder.name]):
            if saves:
                paths = [folder / save for save in saves]
                made.append(ol.paddle.load_table(paths, dim, kind(0.1), accessor, table_id=number))
            else:
                made.append(sparse.Table(dim, kind(0.1), accessor, table_id=number))
        return made

    yield make
    for table in made:
        table.close()


def paddles_lines(folder, number):
    parts = sorted((folder / f"{number:03}").iterdir())
    texts = [gzip.decompress(part.read_bytes()) if part.suffix else part.read_bytes() for part in parts]
    return {int(key): list(map(float, rest)) for text in texts for key, *rest in map(bytes.split, text.splitlines())}


def our_lines(table):
    """Each row as Paddle would write it."""
    saved = table.export()
    front = [saved[name] for name in ("slot", "unseen_days", "delta_score", "show", "click")]
    embed, embedx = ([x for name, x in saved.items() if name.startswith(part)] for part in ("embed_", "embedx_"))
    short = torch.cat([*front, saved["weight"][:, :1], *embed], 1)
    long = torch.cat([short, saved["weight"][:, 1:], *embedx], 1)
    return {
        key % 2**64: (long if saved["admitted"][row] else short)[row].tolist()
        for row, key in enumerate(saved["ids"].tolist())
    }


def check_rows(table, want, skipped=()):
    got = our_lines(table)
    assert want and got.keys() == want.keys()
    for key, line in want.items():
        pairs = [pair for column, pair in enumerate(zip(got[key], line, strict=True)) if column not in skipped]
        np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=1e-4, atol=1e-6, err_msg=f"{table}, id {key}")


def inputs(model, arrays, step):
    return {name: value for name, value in feeds(arrays, step).items() if name in model.feed_names}


@cases("servers")
@pytest.mark.parametrize("program", ["before_fleet", "after_fleet"])
def test_training_from_nothing_gives_the_servers_rows(folder, tables, program):
    arrays, made = np.load(folder / "io.npz"), tables()
    state = ol.paddle.load(folder / program).variables | group(arrays, "dense0")
    model = ol.paddle.load(folder / program, state=state)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(LAST + 1):
        if program == "before_fleet":
            check(model.step(**inputs(model, arrays, step)), arrays, step)
        else:
            with pytest.raises(ol.UnsupportedError, match="leaves the optimizer of its dense weights"):
                model.step(**inputs(model, arrays, step))
            check(outputs := model(**inputs(model, arrays, step)), arrays, step)
            optimizer.zero_grad()
            outputs[0].backward()
            optimizer.step()
    for name, value in group(arrays, "final").items():
        torch.testing.assert_close(model.variables[name], torch.from_numpy(value), rtol=1e-4, atol=1e-5)
    for number, table in enumerate(made):
        # Paddle's saves in modes 1 and 2 have reset delta_score.
        check_rows(table, paddles_lines(folder / "final", number), skipped=[2])


@cases("servers")
def test_an_imported_job_predicts_and_goes_on_as_paddle_does(folder, tables):
    arrays, made, model = np.load(folder / "io.npz"), tables("saved"), ol.paddle.load(folder / "saved")
    given, logits = inputs(model, arrays, LAST), torch.from_numpy(arrays[f"logit{LAST}"])
    torch.testing.assert_close(model(**given), [logits], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.frozen()(**given), [logits], rtol=1e-4, atol=1e-5)
    for number, table in enumerate(made):
        check_rows(table, paddles_lines(folder / "saved", number))
    batch = feeds(arrays, LAST)
    counts = {"shown": batch["shown"], "click": batch["label"]} if folder.name == "servers_rules" else {}
    F.binary_cross_entropy_with_logits(model.train()(**given, **counts)[0], batch["label"].float()).backward()
    for number, table in enumerate(made):
        check_rows(table, paddles_lines(folder / "final", number))
        table.end_day()  # as a save in mode 3 does, once it has written
        table.shrink()
        want = paddles_lines(folder / "shrunk", number)
        assert {key: line[1] for key, line in our_lines(table).items()} == dict.fromkeys(want, 1)


@cases("servers")
def test_deltas_replace_the_rows_of_their_base(folder, tables):
    saves = ["mode2_step2", "mode1_step3", "mode1_step4"]
    replaced = set()
    for number, table in enumerate(tables(*saves)):
        base, first, second = (paddles_lines(folder / save, number) for save in saves)
        replaced |= base.keys() & (first | second).keys()
        check_rows(table, base | first | second)
    assert replaced
