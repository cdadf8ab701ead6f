"""Click logs, against Python's own parsing of the rows that were written."""

import gzip
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from oarlock import sparse
from oarlock.sparse.logs.text import lines

HEADER = ["label", "user", "price", "city"]
ROWS = [
    ["1", "u1", "3.5", "Zürich"],
    ["0", "u2", "", "New York"],
    ["0", "", "-2e3", 'The "Hague"'],
    ["1", "u1", "7", ""],
]
TABLE = [HEADER, *ROWS]


def text(rows=TABLE, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def read(path, content=None, batch_size=3, **options):
    if content is not None:
        path = path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    log = sparse.ClickLog(path, **options)
    batches = list(log.batches(batch_size))
    return log, *(torch.cat([batch[field] for batch in batches]) for field in range(3))


def criteo_rows(count):
    generator = random.Random(0)

    def cell(value):
        return "" if generator.random() < 0.2 else value

    return [
        [
            str(generator.getrandbits(1)),
            *(cell(str(generator.randint(-3, 9999))) for _ in range(13)),
            *(cell(f"{generator.getrandbits(32):08x}") for _ in range(26)),
        ]
        for _ in range(count)
    ]


def test_the_hash_is_fixed():
    def oracle(data, salt):
        value = salt ^ 0xCBF29CE484222325
        for byte in data:
            value = (value ^ byte) * 0x100000001B3 % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    strings = ["", "u1", "Zürich", "x" * 100]
    want = [oracle(string.encode(), oracle(b"city", 0)) for string in strings]
    assert sparse.hash_ids(strings, "City").view(torch.uint64).tolist() == want


FORMS = {
    "clean": text(),
    "tabs": text(delimiter="\t"),
    "semicolons and decimal commas": text(delimiter=";").replace("3.5", "3,5"),
    "byte-order mark": "\ufeff" + text(),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "no last newline": text()[:-1],
    "blank lines": "\n" + text(end="\n \n,,,\n"),
    "title": "Clicks, May 2024\n\n" + text(),
    "padded title": "Clicks;;;\nExported;2024-05-01;;\n" + text(delimiter=";"),
    "title as wide as the header": "Clicks, by user, price, city\n" + text(),
    "separator line": "sep=;\n" + text(delimiter=";"),
    "trailing delimiters": text(end=",\n"),
    "spaces": text(delimiter=" , "),
    "quotes": text([['"' + cell.replace('"', '""') + '"' for cell in row] for row in TABLE]),
    "upper-case header": text([[name.upper() for name in HEADER], *ROWS]),
    "index column": text([["" if i == 0 else str(i - 1), *row] for i, row in enumerate(TABLE)]),
    "label last": text([[*row[1:], row[0]] for row in TABLE]),
    "other labels": text().replace("\n1,", "\nTRUE,").replace("\n0,", "\n0.0,").replace("u2,,", "u2,NA,"),
    "gzip": gzip.compress(("\ufeff" + text(end="\r\n")).encode()),
    "utf-16": text(delimiter="\t", end="\r\n").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + text()).encode("utf-16-be"),
    "windows-1252": text().encode("cp1252"),
}


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_csv_reads_alike(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    log, labels, dense, ids = read(tmp_path, FORMS[form], dense=["price"])
    assert len(log) == 4 and [slot.lower() for slot in log.slots] == ["user", "city"]
    assert labels.tolist() == [1, 0, 0, 1] and dense.flatten().tolist() == [3.5, 0, -2000, 7]
    assert torch.equal(ids.T, torch.stack([sparse.hash_ids([row[i] for row in ROWS], HEADER[i]) for i in (1, 3)]))


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("end", ["\n", "\r"])
def test_a_log_joined_from_utf8_and_windows_1252(tmp_path, monkeypatch, block, end):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    cells = [("Oslo", "ascii")] * 300 + [("東京", "utf-8"), ("5 €", "cp1252"), ("café", "utf-8"), ("café", "cp1252")]
    content = b"label,city" + b"".join(f"{end}1,{cell}".encode(encoding) for cell, encoding in cells)
    assert torch.equal(read(tmp_path, content)[3].flatten(), sparse.hash_ids([cell for cell, _ in cells], "city"))


@pytest.mark.parametrize("block", [1, 7, 1 << 20])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    ("rows", "cells"),
    [
        (b"1,\x80\x81\x8d\x8f\x90\x9d\x9e\n0,\xc2\x81\n", ["€" + "\ufffd" * 5 + "ž", "\x81"]),
        (b"1,caf\xe9\r0,caf\xc3\xa9\r", ["café", "café"]),
        (b"1,Z\xc3\xbcrich\n0,Z\xc3\xbcrich \xe6\x9d", ["Zürich", "ZÃ¼rich æ\ufffd"]),
        (b"1,Z\xc3\xbcrich\n0,caf\xc3", ["Zürich", "cafÃ"]),
    ],
    ids=["unassigned bytes", "two encodings", "cut after a whole character", "cut in the only character"],
)
def test_a_line_that_is_not_utf8_is_windows_1252_as_a_whole(tmp_path, monkeypatch, block, mark, rows, cells):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    assert torch.equal(read(tmp_path, mark + b"label,city\n" + rows)[3].flatten(), sparse.hash_ids(cells, "city"))


@pytest.mark.parametrize(
    "above",
    ["", "Day 0\n\n", "label," + ",".join([f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]) + "\n"],
)
def test_criteo(tmp_path, above):
    rows = criteo_rows(50)
    _, labels, dense, ids = read(tmp_path, above + text(rows, "," if "," in above else "\t"))
    assert labels.tolist() == [int(row[0]) for row in rows]
    assert dense.tolist() == [[int(cell or 0) for cell in row[1:14]] for row in rows]
    assert ids.T.tolist() == [sparse.hash_ids([row[13 + n] for row in rows], f"C{n}").tolist() for n in range(1, 27)]


def test_numbers_are_pythons(tmp_path):
    generator = random.Random(0)
    cells = [
        format(generator.uniform(-9, 9) * 10 ** generator.randint(-9, 9), kind)
        for kind in ["e", "f", "+G", ".0f", ".25f"] * 40
    ]
    _, _, dense, _ = read(tmp_path, "label,I1\n" + "".join(f"0,{cell}\n" for cell in cells))
    torch.testing.assert_close(dense.flatten(), torch.tensor([float(cell) for cell in cells]), rtol=2e-7, atol=0)


@pytest.mark.parametrize("size", [2, 5])
def test_trainers_split_each_batch(tmp_path, monkeypatch, size):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    log, _, _, ids = read(tmp_path, text(criteo_rows(40), "\t"))
    steps = list(zip(*(log.batches(8, 4, 37, rank=rank, world_size=size) for rank in range(size)), strict=True))
    assert torch.equal(torch.cat([batch.ids for step in steps for batch in step]), ids[4:37])
    assert [step[-1].total for step in steps] == [8, 8, 8, 8, 1]
    assert steps[-1][-1].ids.shape == (0, 26)


@pytest.mark.parametrize("position", [1, 3])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,u3,4", "3 fields, not 4"),
        ("1,u3,4,Oslo,more", "5 fields, not 4"),
        ("2,u3,4,Oslo", "'label' is '2', not 0 or 1"),
        (",u3,4,Oslo", "'label' is '', not 0 or 1"),
        ("label,user,price,city", "'label' is 'label'"),
        ("1,u3,4x,Oslo", "'price' is '4x', not a finite number"),
        ("1,u3,1e99,Oslo", "not a finite number"),
        ('1,"u3,4,Oslo', "quotes of field 2"),
    ],
)
def test_a_malformed_line_is_named_or_skipped(tmp_path, line, message, position):
    content = "\r\n" + text([*TABLE[:position], [line], *TABLE[position:]], end="\r\n")
    with pytest.raises(sparse.ClickLogError, match=f"line {position + 2}: .*{message}"):
        read(tmp_path, content, dense=["price"])
    log, *got = read(tmp_path, content, dense=["price"], skip_bad_lines=True)
    assert (len(log), log.skipped) == (4, 1)
    torch.testing.assert_close(got, read(tmp_path, text(), dense=["price"])[1:])


@pytest.mark.parametrize(
    "first", [["x", *criteo_rows(1)[0][1:]], criteo_rows(1)[0][:5], ["label", *criteo_rows(1)[0][1:]]]
)
def test_a_malformed_first_line_of_criteo_is_no_header_or_title(tmp_path, first):
    with pytest.raises(sparse.ClickLogError, match="line 1: "):
        read(tmp_path, text([first, *criteo_rows(5)], "\t"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"PK\3\4....", {}, "zip or Excel"),
        (b"\0\1\2", {}, "not text"),
        (b"just words\nand more\n", {}, "not a click log"),
        (gzip.compress(text().encode())[:-12], {}, "Cannot read"),
        (text().encode("utf-16")[:-1], {}, "Cannot read"),
        pytest.param(gzip.compress(b"x" * (17 << 20), 1), {}, "longer than", marks=pytest.mark.slow),
        (text(), {"label": "sold"}, "no column 'sold'"),
        (text(), {"dense": ["label"]}, "one role"),
        ("label,a,A\n1,x,y\n", {}, "'a' twice"),
        ("1:1 2:3\n", {}, "could be slot:id or id:slot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, content, options, message):
    with pytest.raises(sparse.ClickLogError, match=message):
        read(tmp_path, content, **options)


def test_an_integer_has_one_id_however_it_was_written(tmp_path):
    same = {"17.0": "17", "-3.00": "-3", "0.0": "0", "17.000": "17", "1e+05": "100000", "1.25E+03": "1250"}
    others = ["17.5", "17.50", "170", "17.", ".0", "1.2.0", "v1.0", "12e45670", "1.25e+01", "1.7e+0x", "-.0", "17,0"]
    _, _, _, ids = read(tmp_path, "label,id\n" + "".join(f'1,"{cell}"\n' for cell in [*same, *others]))
    assert torch.equal(ids.flatten(), sparse.hash_ids([*same.values(), *others], "id"))
    assert torch.equal(ids.flatten(), sparse.hash_ids([*same, *others], "id"))
    assert len(set(sparse.hash_ids([*others, "17", "0", "12"]).tolist())) == len(others) + 3
    _, _, _, ids = read(tmp_path, "label;id\n1;17,0\n1;17.0\n1;17\n")
    assert len(set(ids[:, 0].tolist())) == 1


def test_an_id_has_thousands_where_a_number_has(tmp_path):
    same = {"1.000": "1000", "-1.382": "-1382", "12.345.678": "12345678", "1,000": "1"}
    same |= {cell: cell for cell in ("192.168.100.200", "0.125", "v1.382", "1234.567", "1.2.345")}
    ids = read(tmp_path, "label;I1;id\n" + "".join(f"1;3,5;{cell}\n" for cell in same))[3]
    assert torch.equal(ids.flatten(), sparse.hash_ids(same.values(), "id"))
    with pytest.raises(sparse.ClickLogError, match=r"'id' is '1.000'.*decimal="):
        read(tmp_path, "label;id\n1;1.000\n", skip_bad_lines=True)
    assert torch.equal(read(tmp_path, "label;id\n1;1.000\n", decimal=".")[3][0], sparse.hash_ids(["1"], "id"))


@pytest.mark.parametrize(
    ("delimiter", "cells", "options", "want"),
    [
        (";", ["1.382", "3,5", "-12.345,25", "1,382"], {}, [1382, 3.5, -12345.25, 1.382]),
        ("\t", ["1.382", "0,125"], {}, [1382, 0.125]),
        (";", ["1.382", "1.000.000"], {}, [1382, 1e6]),
        (";", ["1.382", "2.5", "1,382"], {}, [1.382, 2.5, 1382]),
        (",", ['"1,382.5"', '"1,382"', "1.382"], {}, [1382.5, 1382, 1.382]),
        (",", ["1.382"], {}, [1.382]),
        (",", ["1 382", "-1\u00a0234\u00a0567.5"], {}, [1382, -1234567.5]),
        ("\t", ["1\u202f234,567", "12\u2009000", "1,382"], {}, [1234.567, 12000, 1.382]),
        (";", ["1,382", "7"], {}, [1.382, 7]),
        (";", ["1.382"], {"decimal": ","}, [1382]),
        (";", ["1.382"], {"decimal": "."}, [1.382]),
    ],
)
def test_a_files_other_numbers_tell_decimals_from_thousands(tmp_path, delimiter, cells, options, want):
    content = text([["label", "I1"], *(["1.0", cell] for cell in cells)], delimiter)
    torch.testing.assert_close(read(tmp_path, content, **options)[2].flatten(), torch.tensor(want).float())


@pytest.mark.parametrize("others", [["7"], ["2.5", "3,5"], ["7"] * 300 + ["3,5"]])
def test_a_number_that_could_be_either_is_refused_and_never_skipped(tmp_path, others):
    content = text([["label", "I1"], *(["1", cell] for cell in [*others, "1.382"])], ";")
    with pytest.raises(sparse.ClickLogError, match=rf"line {len(others) + 2}: 'I1' is '1.382'.*decimal="):
        read(tmp_path, content, skip_bad_lines=True)


@pytest.mark.parametrize(
    "cell", ["1.38", "12.3456", "1234.567", "0.382", "1.382.5", "1 38", "1 3820", "1234 567", "0 382"]
)
def test_thousands_come_in_threes(tmp_path, cell):
    with pytest.raises(sparse.ClickLogError, match="not a finite number with the decimal mark ','"):
        read(tmp_path, f"label;I1\n1;{cell}\n", decimal=",")


def test_a_label_of_another_name_must_be_named(tmp_path):
    content = "is_mobile,user,bought\n1,ann,0\n1,bob,1\n"
    with pytest.raises(sparse.ClickLogError, match=r"with label=.*'is_mobile', 'bought'") as caught:
        read(tmp_path, content)
    assert caught.value.only_label is None
    assert read(tmp_path, content, label="bought")[1].tolist() == [0, 1]


def test_parts_get_the_same_ids_with_names(tmp_path):
    (first := tmp_path / "part-0.csv").write_text(text())
    (second := tmp_path / "part-12.csv").write_text(text(ROWS))
    for part in (first, second):
        torch.testing.assert_close(read(part, names=HEADER)[1:], read(first)[1:])
    with pytest.raises(sparse.ClickLogError, match=r"other ids than they have in part-0.csv. Pass names=\['label', 'u"):
        read(second)
    with pytest.raises(sparse.ClickLogError, match="has the header"):
        read(first, names=["label", "city", "price", "user"])
    for names in (HEADER[:3], [*HEADER, "more"]):
        with pytest.raises(sparse.ClickLogError, match="has 4 columns"):
            read(second, names=names)
    first.unlink()
    with pytest.warns(UserWarning, match="Pass names="):
        assert read(second)[0].slots == ["C1", "C2", "C3"]


@pytest.mark.parametrize(
    "names", [("part-00000-3f.csv", "part-00001-b7.csv"), ("train.csv", "test.csv"), ("xaa", "xab")]
)
def test_a_file_without_its_siblings_header_is_refused(tmp_path, names):
    (tmp_path / "other.txt").write_text(text())
    (tmp_path / f"wider-{names[0]}").write_text(text([[*row, "x"] for row in TABLE]))
    (tmp_path / names[1]).write_text(text(ROWS))
    with pytest.warns(UserWarning, match="Pass names="):
        read(tmp_path / names[1])
    (tmp_path / names[0]).write_text(text())
    with pytest.raises(sparse.ClickLogError, match=f"other ids than they have in {names[0]}"):
        read(tmp_path / names[1])


class Streamed(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return (batch.ids for batch in self.stream())


def loaded(stream):
    batches = iter(DataLoader(Streamed(stream), batch_size=None, num_workers=2))
    try:
        return torch.cat(list(batches))
    finally:
        batches._shutdown_workers()  # after an error, the garbage collector would wait five seconds for each


def test_a_loaders_workers_give_each_row_once(tmp_path):
    log, _, _, ids = read(tmp_path, text(criteo_rows(40), "\t"))

    def sliced(**options):
        return itertools.islice(log.batches(8, **options), get_worker_info().id, None, 2)

    assert torch.equal(loaded(lambda: log.batches(8)), ids)
    assert torch.equal(loaded(lambda: log.batches(8, rank=1, world_size=2)), ids.view(5, 8, 26)[:, 4:].flatten(0, 1))
    assert torch.equal(loaded(lambda: log.batches(8, rank=get_worker_info().id, world_size=2)), ids)
    assert torch.equal(loaded(lambda: sliced(split_workers=False)), ids)
    with pytest.raises(sparse.ClickLogError, match="split_workers=False"):
        loaded(sliced)


def test_a_dataset_that_counts_batches_counts_all(tmp_path):
    log, _, _, ids = read(tmp_path, text(criteo_rows(40), "\t"))

    class Direct(IterableDataset):
        def __iter__(self):
            return log.batches(8)

    assert torch.equal(torch.cat([batch.ids for batch in DataLoader(Direct(), batch_size=None, num_workers=2)]), ids)
    assert torch.equal(loaded(lambda: itertools.islice(log.batches(8), 3)), ids[:24])
    with pytest.raises(sparse.ClickLogError, match=r"start=.*split_workers=True"):
        loaded(lambda: itertools.islice(log.batches(8), 3, None))
    assert torch.equal(loaded(lambda: list(log.batches(8, split_workers=True))), ids)


SLOT_LINES = [
    "click:0 dense_feature:0.05 dense_feature:0.3 1:737395 2:210498",
    "click:1 2:18446744073709551615 dense_feature:1e-3 dense_feature:-2 2:7",
    "click:0 10:word 1:5",
]


def bags(log):
    rows = []
    for batch in log.batches(2):
        flat = [bag.tolist() for bag in batch.ids.tensor_split(batch.offsets.flatten()[1:])]
        rows += [flat[start : start + len(log.slots)] for start in range(0, len(flat), len(log.slots))]
    return rows


@pytest.mark.parametrize("order", [1, -1])
def test_slots_in_either_order(tmp_path, order):
    rows = [[":".join(token.split(":")[::order]) for token in line.split()] for line in SLOT_LINES]
    log, labels, dense, _ = read(tmp_path, "\ufeffExported: today\r\n\r\n" + text(rows, " ", " \r\n"))
    assert log.slots == ["1", "2", "10"] and labels.tolist() == [0, 1, 0]
    assert torch.equal(dense, torch.tensor([[0.05, 0.3], [1e-3, -2], [0, 0]]))
    assert bags(log) == [
        [[737395], [210498], []],
        [[], [-1, 7], []],
        [[5], [], sparse.hash_ids(["word"], "10").tolist()],
    ]


@pytest.mark.parametrize(
    "line",
    [
        "click:2 1:5",
        "1:5",
        "click:1 1:5 oops",
        "click:1 1:0.5",
        "click:1 1:18446744073709551616",
        "click:1 dense_feature:1",
    ],
)
def test_a_malformed_line_of_slots(tmp_path, line):
    content = "\n".join([*SLOT_LINES, line])
    with pytest.raises(sparse.ClickLogError, match="line 4: "):
        read(tmp_path, content)
    log, labels, _, _ = read(tmp_path, content, skip_bad_lines=True)
    assert (len(labels), log.skipped) == (3, 1)


def test_paddlerecs_own_sample(shared):
    path = shared / "data/paddlerec_slots.txt"
    rows = [[token.split(":") for token in line.split()] for line in path.read_text().splitlines()]
    log, labels, _, _ = read(path)
    assert labels.tolist() == [int(row[0][0]) for row in rows]
    assert {*log.slots, "1"} == {slot for row in rows for _, slot in row}
    want = [[[int(value) for value, own in row if own == slot] for slot in log.slots] for row in rows]
    assert [[[key % 2**64 for key in bag] for bag in row] for row in bags(log)] == want
