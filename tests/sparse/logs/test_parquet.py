"""Parquet and Arrow, against the same data as pandas writes it in a CSV."""

import datetime
import decimal
import io
import pickle
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from oarlock import sparse
from oarlock.sparse.logs import arrow
from oarlock.sparse.logs.arrow import parquet
from tests.sparse.logs.common import ids, read, rows_of, write

WORDS = ["Zürich", None, " a ", "", "17.0"]
NOON = datetime.datetime(2024, 5, 1, 12, 30)
TIMES = [NOON, None, NOON.replace(microsecond=120000), datetime.datetime(2024, 5, 1)]
TIME_TEXTS = ["2024-05-01 12:30:00", "", "2024-05-01 12:30:00.120", "2024-05-01"]
TEXTS = ["Zürich", "", "a", "", "17"]
COLUMNS = {
    **{str(kind): (pa.array(WORDS, kind), TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())},
    **{str(kind): (pa.array(WORDS, kind), TEXTS) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())},
    "fixed binary": (pa.array([b"ab", None, b"cd"], pa.binary(2)), ["ab", "", "cd"]),
    "dictionary": (pa.array(WORDS).dictionary_encode(), TEXTS),
    "dictionary of integers": (pa.array([7, None, 7]).dictionary_encode(), ["7", "", "7"]),
    "int8": (pa.array([0, -128, None, 10], pa.int8()), ["0", "-128", "", "10"]),
    "int64": (pa.array([-(2**63), 2**63 - 1, None]), [str(-(2**63)), str(2**63 - 1), ""]),
    "uint64": (pa.array([0, 2**64 - 1, None], pa.uint64()), ["0", str(2**64 - 1), ""]),
    "float64": (
        pa.array([17.0, np.nan, None, -3.0, 0.1, 1e-5, 1e16, np.inf]),
        ["17", "", "", "-3", "0.1", "1e-05", str(10**16), "inf"],
    ),
    "float32": (pa.array([17.0, 0.1, None, 1e6], pa.float32()), ["17", "0.1", "", "1000000"]),
    "decimal": (pa.array([decimal.Decimal("17.00"), None, decimal.Decimal("0.50")]), ["17", "", "0.50"]),
    "bool": (pa.array([True, None, False]), ["True", "", "False"]),
    "null": (pa.nulls(2), ["", ""]),
    "date": (pa.array([NOON.date(), None]), ["2024-05-01", ""]),
    "time": (pa.array([NOON.time(), datetime.time(0)]), ["12:30:00", "00:00:00"]),
    **{f"timestamp[{unit}]": (pa.array(TIMES, pa.timestamp(unit)), TIME_TEXTS) for unit in ("ms", "us", "ns")},
    "timestamp in UTC": (pa.array([None, NOON], pa.timestamp("us", "UTC")), ["", "2024-05-01 12:30:00+00:00"]),
}


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_value_has_the_id_of_its_text(tmp_path, kind):
    array, want = COLUMNS[kind][0], ids("x", *COLUMNS[kind][1])
    assert sparse.hash_ids(array, "x").tolist() == want
    assert sparse.hash_ids(pa.chunked_array([array[1:], array[:0], array[:1]]), "x").tolist() == [*want[1:], want[0]]
    try:
        path = save(tmp_path / "log", {"label": [1] * len(array), "x": array})
    except pa.ArrowNotImplementedError:
        assert kind.endswith("_view")  # older releases of pyarrow cannot write them
        return
    assert [row[2] for row in read(path)] == [[[each]] for each in want]


def test_integers_of_every_length_have_the_ids_of_their_digits():
    generator = random.Random(0)
    numbers = [10**n + step for n in range(19) for step in (-1, 0, 1)]
    numbers += [generator.getrandbits(bits) for bits in range(1, 64) for _ in range(50)]
    numbers += [-number for number in numbers]
    assert sparse.hash_ids(pa.array(numbers), "x").tolist() == ids("x", *map(str, numbers))


@pytest.mark.parametrize("seed", range(20))
def test_an_integers_id_does_not_depend_on_its_neighbours(seed):
    generator = random.Random(seed)
    edges = [None, 0, *[-(2**63), 2**63 - 1, 10**9, 10**18 - 1] * (seed % 2)]
    bits = generator.choice([0, 3, 30, 40, 63])
    numbers = [
        generator.choice([*edges, generator.getrandbits(bits), -generator.getrandbits(generator.randint(0, bits))])
        for _ in range(generator.choice([1, 255, 256, 257, 900]))
    ]
    texts = ["" if number is None else str(number) for number in numbers]
    assert sparse.hash_ids(pa.array([7, *numbers], pa.int64())[1:], "x").tolist() == ids("x", *texts)


@pytest.mark.parametrize("dtype", [object, "string", "string[pyarrow]", "category"])
@pytest.mark.parametrize("has_arrow", [True, False])
def test_hash_ids_takes_pandas_with_nulls(monkeypatch, dtype, has_arrow):
    monkeypatch.setattr(arrow, "is_installed", lambda: has_arrow)
    column = pd.Series(["a", None, np.nan, pd.NA, "b"], dtype=dtype)
    for given in (column, column.array, pd.Index(column), column.tolist(), column.to_numpy()):
        assert sparse.hash_ids(given, "x").tolist() == ids("x", "a", "", "", "", "b")


@pytest.mark.parametrize(
    "given",
    ["a", 7, [7], pd.Series(["a", 7]), pd.DataFrame({"a": ["b"]}), pa.array([["a"]]), pa.array([{"a": 1}])],
    ids=lambda _: "",
)
def test_hash_ids_refuses_what_is_no_column_of_values(given):
    with pytest.raises(TypeError, match="hash_ids"):
        sparse.hash_ids(given)


def frame(seed, count=60):
    generator = np.random.default_rng(seed)

    def gaps(values):
        return pd.Series(values).where(generator.random(count) < 0.8)

    genres = [list(generator.choice(["Comedy", "Drama", "Sci Fi"], n)) for n in generator.integers(0, 4, count)]
    return pd.DataFrame(
        {
            "click": generator.random(count) < 0.3,
            "buy": generator.choice([-1, 1], count),
            "I1": gaps(generator.integers(-5, 1000, count)),
            "I2": generator.integers(0, 64, count) / 8,
            "user": generator.integers(-(2**62), 2**62, count),
            "item": gaps(generator.integers(0, 10**7, count)),
            "price": gaps(generator.normal(size=count) * 10.0 ** generator.integers(-6, 20, count)),
            "city": gaps(generator.choice(["Oslo", "東京", 'a,"b"'], count)).astype("category"),
            "is_new": generator.random(count) < 0.5,
            "seen": gaps(pd.to_datetime(generator.integers(0, 20000, count), unit="D")),
            "genres": gaps(genres),
            "day": np.sort(generator.choice([1, 2, 10], count)),
        },
    ).set_axis(generator.permutation(count))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_a_frame_reads_alike_in_every_format(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 7)
    data, schema = frame(seed), {"label": ["click", "buy"], "lists": ["genres"]}
    joined = data.assign(genres=data.genres.str.join("|"))
    joined.to_csv(tmp_path / "log.csv")
    want = read(tmp_path / "log.csv", **schema)
    assert [row[0] for row in want] == [[a, b > 0] for a, b in zip(data.click, data.buy, strict=True)]
    data.to_parquet(tmp_path / "lists.parquet", row_group_size=25, compression="zstd")
    joined.to_parquet(tmp_path / "joined.parquet", use_dictionary=False)
    data.to_parquet(tmp_path / "days", partition_cols=["day"])
    write(tmp_path / "days/_SUCCESS", ""), write(tmp_path / "days/day=1/.part.crc", "crc")
    write(tmp_path / "mixed/a.csv", joined[:20].to_csv())
    data[20:20].to_parquet(tmp_path / "mixed/b.parquet")
    data[20:].iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "mixed/c.parquet")
    for name in ("lists.parquet", "joined.parquet", "days", "days/*/*.parquet", "mixed"):
        assert read(tmp_path / name, **schema) == want, name
    log = sparse.ClickLog(tmp_path / "days", label=["click", "buy"])
    assert len(log) == len(want) and rows_of(pickle.loads(pickle.dumps(log)).batches(100)) == want


HOURS = pd.to_datetime(["2024-05-01 00:00:00.000", "2024-05-01 12:30:00.120", None, "2024-05-01 00:00:00.000"])
SPELLINGS = {
    "pandas": lambda data: data.to_csv(),
    "pyarrow": lambda data: csv.write_csv(pa.table(data), sink := io.BytesIO()) or sink.getvalue(),
    "Spark": lambda data: data.assign(new=["true", "false", "", "true"], utc=data.utc.dt.strftime("%FT%T.%fZ")).to_csv(
        date_format="%FT%T.%f"
    ),
    "R": lambda data: data.assign(new=["TRUE", "FALSE", None, "TRUE"]).to_csv(na_rep="NA"),
}


@pytest.mark.parametrize("writer", SPELLINGS)
def test_typed_slots_have_parquet_s_ids_however_they_are_spelled(tmp_path, writer):
    columns = {"new": [True, False, None, True], "hour": HOURS, "utc": HOURS.tz_localize("UTC"), "word": "true"}
    data = pd.DataFrame({"label": [1, 0, 0, 1], **columns})
    text, typed = write(tmp_path / "a.csv", SPELLINGS[writer](data)), ["new", "hour", "utc"]
    want = read(save(tmp_path / "b.parquet", data))
    assert read(text, typed=typed) == want != read(text)
    assert read(tmp_path) == want * 2  # the Parquet part tells the types
    assert read(save(tmp_path / "c", pd.read_csv(text, dtype=str).iloc[:, -5:]), typed=typed) == want


def test_a_partition_has_the_ids_of_the_column_that_it_was(tmp_path):
    data = pd.DataFrame({"label": [0, 1], "new": [False, True], "hour": HOURS[:2], "region": ["EU", "NA"]})
    data.to_parquet(tmp_path / "parts", partition_cols=["new", "hour", "region"])
    assert read(tmp_path / "parts") == read(save(tmp_path / "whole", data))


def test_typed_takes_only_slots_with_one_value(tmp_path):
    path = save(tmp_path / "log", {"label": [1], "I1": [2], "tags": [[True]]})
    for name in ("label", "I1", "tags"):
        with pytest.raises(sparse.ClickLogError, match=f"typed= names '{name}'"):
            sparse.ClickLog(path, typed=[name])


def test_a_part_without_rows_decides_nothing(tmp_path):
    table = pa.table({"label": [1], "device.type": ["a"], "vector": [[1.0, 2.0]]})
    save(tmp_path / "part-0.parquet", table[:0]), save(tmp_path / "part-1.parquet", table)
    assert read(tmp_path, dense=["vector"]) == [(1, [1, 2], [ids("device.type", "a")])]


def test_an_index_with_a_name_is_a_column(tmp_path):
    data = pd.DataFrame({"user": ["a", "b"], "label": [0, 1], "site": ["c", "d"]}).set_index("user")
    data.to_csv(tmp_path / "a"), data.to_parquet(tmp_path / "b")
    assert sparse.ClickLog(tmp_path / "b").slots == ["user", "site"] and read(tmp_path / "a") == read(tmp_path / "b")


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.float64()), pa.list_(pa.int64(), 2)])
def test_lists_as_slots_and_as_vectors(tmp_path, kind):
    cells = pa.array([[1, 2], [None, 3], [4, 4]], kind)
    assert read(save(tmp_path / "log", {"y": [0, 1, 0], "a": cells, "b": cells, "c": [5, 6, 7]}), dense=["b", "c"]) == [
        (0, [1, 2, 5], [ids("a", "1", "2")]),
        (1, [0, 3, 6], [ids("a", "3")]),
        (0, [4, 4, 7], [ids("a", "4", "4")]),
    ]
    assert sparse.ClickLog(tmp_path / "log", dense=["b", "c"]).dense == ["b[0]", "b[1]", "c"]


def test_labels_and_numbers_may_be_text(tmp_path):
    path = save(tmp_path / "log", {"label": ["1", "FALSE", "0.0"], "I1": ["3.5", None, "NA"]})
    assert read(path) == [(1, [3.5], []), (0, [0], []), (0, [0], [])]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("label", None, "'label' is null"),
        ("label", 2, "'label' is '2', not 0 or 1"),
        ("label", -1, "three values"),
        ("I1", np.inf, "'I1' is 'inf', not a finite number"),
        ("I2", [1.0], "not 2 finite numbers"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, column, cell, message):
    good = {"label": [0, 1] * 3, "I1": [0.5] * 6, "I2": [[1.0, 2.0]] * 6, "a": list("abcdef"), "b": [["x"], []] * 3}
    bad = {name: [*cells[:4], cell if name == column else cells[0], *cells[4:]] for name, cells in good.items()}
    path = save(tmp_path / "bad.parquet", bad, row_group_size=3)
    with pytest.raises(sparse.ClickLogError, match=rf"bad\.parquet, row 5: .*{message}"):
        read(path)
    want, log = read(save(tmp_path / "good.parquet", good)), sparse.ClickLog(path, skip_bad_lines=True)
    assert rows_of(sparse.ClickLog(path).batches(3, stop=4)) == want[:4]
    assert (rows_of(log.batches(4)), len(log), log.skipped) == (want, 6, 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [1]}, "it lacks 'a'"),
        ({"label": [1], "a": ["x"], "b": [1]}, "it adds 'b'"),
        ({"label": [1], "a": [["x"]]}, "holds lists in only one"),
        ({"label": [1], "a": [{"x": 1}]}, "cannot be a slot"),
        ({"label": [NOON], "a": ["x"]}, "cannot be a label"),
    ],
)
def test_a_part_that_differs_is_named_when_the_log_is_opened(tmp_path, columns, message):
    save(tmp_path / "part-0.parquet", {"label": [1], "a": ["x"]}), save(tmp_path / "part-1.parquet", columns)
    with pytest.raises(sparse.ClickLogError, match=message) as caught:
        sparse.ClickLog(tmp_path)
    assert "part-1.parquet" in str(caught.value)


def test_a_damaged_file_is_named_and_never_misread(tmp_path):
    columns = {"label": [0, 1] * 300, "a": [f"user {i}" for i in range(600)]}
    good = save(tmp_path / "part-0.parquet", columns, row_group_size=300, write_page_checksum=True)
    data, want, generator = good.read_bytes(), read(good) * 2, random.Random(0)
    cuts = [b"", data[:4], data[:-1], data[: len(data) // 2], data[9:], data[:100] + data[-2000:]]
    flips = [data[:i] + bytes([data[i] ^ 0x55]) + data[i + 1 :] for i in generator.sample(range(len(data)), 60)]
    refused = 0
    for number, content in enumerate([*cuts, *flips]):
        path = write(tmp_path / f"bad-{number}.parquet", content)
        try:
            assert rows_of(sparse.ClickLog([good, path]).batches(600)) == want and number >= len(cuts)
        except sparse.ClickLogError as error:
            refused += 1
            assert path.name in str(error)
    assert refused > 30


def test_a_label_of_another_name_must_be_named(tmp_path):
    with pytest.raises(sparse.ClickLogError, match="only 0 and 1: 'bought'") as caught:
        sparse.ClickLog(save(tmp_path / "log", {"bought": [True, False], "user": [7, 8], "tags": [[1], [0]]}))
    assert caught.value.only_label == "bought"


def test_parquet_without_pyarrow(tmp_path, monkeypatch):
    path = save(tmp_path / "log", {"label": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(sparse.ClickLogError, match=r"pip install 'oarlock\[parquet\]'"):
        sparse.ClickLog(path)


@pytest.mark.slow
def test_text_does_not_load_arrow(tmp_path):
    code = "import sys; from oarlock import sparse; *_, = sparse.ClickLog(sys.argv[1]).batches(2); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, write(tmp_path / "log", "label,a\n1,b\n")], text=True)
    assert "torch" in loaded.split() and "pyarrow" not in loaded.split()
