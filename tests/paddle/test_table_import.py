"""Tables as Paddle's servers save them. `real/compare_servers.py` checks the same against files that they wrote."""

import contextlib
import gzip
import os
import random
import tracemalloc

import pytest
import torch

import oarlock as ol
from oarlock import sparse
from oarlock.paddle import PaddleFileError, load_table
from oarlock.paddle.files import server_saves
from tests.pool import Pool
from tests.sparse.common import assert_same

ACCESSOR = sparse.CtrAccessor(embedx_threshold=1, initial_range=0.5)
LONG, SHORT = "7 2 1.5 12 3 0.5 0.25 -1 2e-05 4", "7 0 0.1 1 0 -0.5 0.125"


def write_parts(folder, lines, shards=1, packed=False):
    """`lines` has the text after each id."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        data = "".join(f"{key} {line}\n" for key, line in lines.items() if key % shards == shard).encode()
        file = folder / f"part-{shard // 2:03}-{shard:05}{'.gz' * packed}"
        file.write_bytes(gzip.compress(data) if packed else data)
    return folder


def lines_of(table):
    saved, lines = table.export(), {}
    for row, key in enumerate(saved["ids"].tolist()):
        numbers = [saved[name][row] for name in ("slot", "unseen_days", "delta_score", "show", "click")]
        for part, weights in (("embed_", slice(1)), ("embedx_", slice(1, None)))[: 1 + int(saved["admitted"][row])]:
            state = ("sum", "exp_avg", "exp_avg_sq", "beta1_pow", "beta2_pow")
            numbers += [saved["weight"][row, weights], *(saved[part + x][row] for x in state if part + x in saved)]
        lines[key % 2**64] = " ".join(f"{number:.9g}" for number in torch.cat(numbers).tolist())
    return lines


def imported(path, **options):
    table = load_table(path, 3, sparse.RowwiseAdagrad(0.05), ACCESSOR, **options)
    rows = {name: values.tolist() for name, values in table.export().items()}
    table.close()
    return rows


def test_each_number_lands_in_its_column(tmp_path):
    rows = imported(write_parts(tmp_path, {2**64 - 2: LONG, 2**53 + 1: SHORT}))
    assert rows == {
        "ids": [-2, 2**53 + 1],
        "weight": [[0.5, -1, pytest.approx(2e-5)], [-0.5, 0, 0]],
        "embed_sum": [[0.25], [0.125]],
        "embedx_sum": [[4], [0]],
        "show": [[12], [1]],
        "click": [[3], [0]],
        "slot": [[7], [7]],
        "unseen_days": [[2], [0]],
        "delta_score": [[1.5], [pytest.approx(0.1)]],
        "admitted": [[1], [0]],
    }


def random_push(seed, dim):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-40, 40, (60,), generator=generator) * (2**57 + 1)
    return {"ids": ids, "grads": torch.randn(60, dim, generator=generator), "clicks": ids % 5 == 0, "slot": 4}


@pytest.mark.parametrize("kind", [sparse.SGD, sparse.RowwiseAdagrad, sparse.Adagrad, sparse.Adam])
def test_an_imported_table_goes_on_as_the_one_that_was_saved(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(server_saves, "BLOCK_CHARACTERS", 700)
    original = sparse.Table(5, kind(0.1), ACCESSOR)
    for seed in range(3):
        original.push(**random_push(seed, 5))
    original.end_day()
    write_parts(tmp_path / "saved", lines_of(original), 3, packed=kind is not sparse.SGD)
    for options in ({}, {"folder": tmp_path / "cold", "memory": 16 << 20}):
        table = load_table(tmp_path / "saved", 5, kind(0.1), ACCESSOR, **options)
        assert_same(table, original)
    for each in (table, original):
        each.push(**random_push(3, 5))
    assert_same(table, original)
    assert 0 < original.export()["admitted"].mean() < 1


def test_a_table_of_one_column_has_state_for_no_embedx(tmp_path):
    write_parts(tmp_path, {1: f"{SHORT} 0", 2: SHORT})
    assert load_table(tmp_path, 1, sparse.RowwiseAdagrad(), ACCESSOR).pull([1, 2]).tolist() == [[-0.5], [-0.5]]


def test_which_table_of_a_save_is_taken(tmp_path):
    write_parts(tmp_path / "001", {1: LONG}, 4)
    (tmp_path / "002").mkdir()
    (tmp_path / "002" / "part-000.gz").write_bytes(gzip.compress(b"0.5\n"))
    for stray in ("_SUCCESS", ".part-000-00000.crc", "._part-000-00000"):
        (tmp_path / "001" / stray).write_bytes(b"\0\5")
    for path, given, table_id in [(tmp_path, None, 1), (str(tmp_path / "001"), None, 1), (tmp_path / "001", 8, 8)]:
        table = load_table(path, 3, sparse.RowwiseAdagrad(), ACCESSOR, table_id=given)
        assert sparse.pull_sparse_v2([torch.tensor([1])], None, 3, table_id)[0][0, 0] == 0.5
        table.close()
    write_parts(tmp_path / "000", {5: LONG})
    assert imported(tmp_path, table_id=0)["ids"] == [5]
    for path, cause in [
        (tmp_path, "holds the sparse tables 000, 001"),
        (tmp_path / "002", "holds a dense table"),
        (tmp_path / "003", "No such file"),
        ([tmp_path / "000", tmp_path / "001"], "is of table 1, and no delta of"),
        ([], "empty list"),
    ]:
        with pytest.raises(PaddleFileError, match=cause):
            imported(path)


def test_a_later_save_replaces_rows(tmp_path):
    write_parts(tmp_path / "base" / "000", {1: LONG, 2: SHORT, 3: LONG}, 2)
    write_parts(tmp_path / "delta" / "000", {2: LONG, 3: SHORT, 4: SHORT}, 3)
    write_parts(tmp_path / "delta" / "001", {9: LONG})
    write_parts(tmp_path / "whole", {1: LONG, 2: LONG, 3: SHORT, 4: SHORT})
    assert imported([tmp_path / "base", tmp_path / "delta"]) == imported(tmp_path / "whole")


def test_text_that_has_been_through_other_tools(tmp_path):
    want = imported(write_parts(tmp_path, {1: LONG, 2: SHORT}))
    text = f"\ufeff1\t{LONG} \r\n\r\n 2  {SHORT}\r\n".encode()
    for data in (text, gzip.compress(text[:9]) + gzip.compress(text[9:])):
        (tmp_path / "part-000-00000").write_bytes(data)
        assert imported(tmp_path) == want


def test_settings_must_be_given_and_fit(tmp_path):
    write_parts(tmp_path, {1: LONG, 2: SHORT})
    with pytest.raises(PaddleFileError, match=r"Give optimizer, accessor .* fits RowwiseAdagrad \S+ with dim=3.$"):
        load_table(tmp_path, 3)
    for dim, kind in [(5, sparse.RowwiseAdagrad), (3, sparse.Adagrad), (3, sparse.SGD)]:
        with pytest.raises(PaddleFileError, match="part-000-00000, line 1: 10 numbers follow the id"):
            load_table(tmp_path, dim, kind(), ACCESSOR)
    with pytest.raises(sparse.TableError, match="leave out paddle_rules=False"):
        load_table(tmp_path, 3, sparse.RowwiseAdagrad(), sparse.CtrAccessor(paddle_rules=False))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"3 {LONG}", "no line end"),
        (f"3 {LONG} 1\n", "11 numbers follow"),
        ("3\n", "0 numbers follow"),
        *((f"{key} {LONG}\n", "not an unsigned 64-bit id") for key in (-3, 2**64, "3e5", "x")),
        (f"3 {SHORT}x\n", "not an unsigned 64-bit id"),
        (f"3 {LONG.replace('0.5', '-nan')}\n", "not finite"),
        (f"1 {LONG}\n", "id 1 comes a second time"),
        ("3 0 1.5 12 3 0.5 0.25 7\n", "unseen_days would be 1.5"),  # as CtrDoubleAccessor writes
        ("3 0 0 12 3 -0.5 0.25 7\n", "click would be -0.5"),
    ],
)
def test_a_bad_line_is_named_and_the_older_table_stays(tmp_path, line, cause):
    older = sparse.Table(2, table_id=6)
    (tmp_path / "part-000-00000").write_text(f"1 {LONG}\n2 {SHORT}\n{line}")
    with pytest.raises(PaddleFileError, match=f"part-000-00000, line 3: .*{cause}"):
        imported(tmp_path, table_id=6)
    assert sparse.pull_sparse_v2([torch.tensor([1])], None, 2, 6)[0].shape == (1, 2)
    older.close()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda parts: parts[1].unlink(), "lacks the part of shard 1"),
        (lambda parts: [part.unlink() for part in parts[2:]], "has 2 parts, but its ids were split into 4"),
        (lambda parts: parts[3].write_bytes(parts[3].read_bytes()[:-9]), "part-001-00003.gz cannot be read"),
        (lambda parts: parts[3].write_bytes(b""), "00003.gz cannot be read from line 1: it is empty"),
        (lambda parts: [part.write_bytes(gzip.compress(b"")) for part in parts], "holds no rows"),
        (lambda parts: parts[3].write_bytes(parts[0].read_bytes()), "00003.gz, lines 1 to .* a second time"),
        (lambda parts: parts[3].with_name("part-003-00003").touch(), "are one shard, of two saves"),
        (lambda parts: parts[3].rename(f"{parts[3]}.tmp"), "gz.tmp is not named as"),
    ],
)
def test_parts_that_are_missing_or_mixed(tmp_path, harm, cause):
    ids = random.Random(0).sample(range(2**62), 100)
    harm(sorted(write_parts(tmp_path, dict.fromkeys(ids, LONG), 4, packed=True).iterdir()))
    with pytest.raises(PaddleFileError, match=cause):
        imported(tmp_path)


def write_block(folder, shard, columns, lines):
    folder.mkdir(exist_ok=True)
    (folder / f"emb.block{shard}.txt").write_text("".join(f"{line}\n" for line in lines))
    meta = {"row_names": ",".join(columns), "row_dims": ",".join(map(str, columns.values())), "count": len(lines)}
    (folder / f"emb.block{shard}.meta").write_text("param=emb\n" + "".join(f"{k}={v}\n" for k, v in meta.items()))


def test_the_blocks_of_earlier_servers(tmp_path):
    folder, columns = tmp_path / "emb.shard", {"Param": 2, "Moment1": 2, "Moment2": 2}
    columns |= {"Beta1Pow": 1, "Beta2Pow": 1, "LearningRate": 1}
    write_block(folder, 0, columns, ["4\t9\t1\t1\t1.0,2.0,3.0,4.0,5.0,6.0,0.5,0.25,0.01"])
    write_block(folder, 1, columns, ["5\t2\t0\t0\t" + ",".join(["0.000000"] * 9)])
    got = load_table(tmp_path, 2, sparse.Adam(betas=(0.5, 0.25)), ACCESSOR).export()
    want = {"weight": [1, 2, 0, 0], "show": [9, 2], "unseen_days": [1, 0], "admitted": [1, 0]}
    want |= {"embed_exp_avg": [3, 0], "embedx_exp_avg": [4, 0], "embed_exp_avg_sq": [5, 0], "embedx_exp_avg_sq": [6, 0]}
    want |= {"embed_beta1_pow": [0.25, 0.5], "embedx_beta2_pow": [0.0625, 0.25]}
    assert {name: got[name].flatten().tolist() for name in want} == want
    with pytest.raises(PaddleFileError, match="not those of SGD with dim=2"):
        load_table(folder, 2, sparse.SGD(), ACCESSOR)
    write_block(folder, 0, {"Param": 2, "LearningRate": 1}, ["4\t1.0,2.0,0.01"])
    with pytest.raises(PaddleFileError, match="their columns differ"):
        load_table(folder, 2, sparse.SGD(), ACCESSOR)
    write_block(folder, 1, {"Param": 2, "LearningRate": 1}, ["5\t3.0,4.0,0.01"])
    assert load_table(folder, 2, sparse.SGD(), ACCESSOR).pull([4, 5]).tolist() == [[1, 2], [3, 4]]
    (folder / "emb.block1.txt").write_text("")
    with pytest.raises(PaddleFileError, match=r"block1.txt has 0 lines, but its .meta says 1"):
        load_table(folder, 2, sparse.SGD(), ACCESSOR)


def test_reading_takes_the_memory_of_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr(server_saves, "BLOCK_CHARACTERS", 1 << 13)
    size = (write_parts(tmp_path, dict.fromkeys(range(20_000), LONG)) / "part-000-00000").stat().st_size
    save = server_saves.find(tmp_path, None)
    next(server_saves.read(save))
    tracemalloc.start()
    try:
        assert sum(len(lines.ids) for lines in server_saves.read(save)) == 20_000
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_two_trainers_import_onto_two_servers(tmp_path):
    lines = {key: LONG if key % 3 else SHORT for key in range(2**63 - 50, 2**63 + 50)}
    good, bad = write_parts(tmp_path / "good", lines, 3), write_parts(tmp_path / "bad", lines | {5: "1"}, 3)
    want = imported(good)

    def work():
        with contextlib.suppress(SystemExit):
            servers = sparse.start_servers(2)
            with pytest.raises(ol.OarlockError, match="part-001-00002, line 34: 1 numbers"):
                imported(bad, servers=servers)
            is_same = imported(good, servers=servers) == want
            sparse.ps.cluster._finish(os.getpid())
            return is_same
        return "served"

    with Pool(4) as pool:
        assert pool.run(work) == [True, True, "served", "served"]
