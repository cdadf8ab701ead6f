"""Text as Hive, R and libsvm write it, several labels, cells with many values, and logs of many files."""

import gzip
import random

import numpy as np
import pytest

from oarlock import sparse
from tests.sparse.logs.common import ids, read, write

CLEAN = "id,click,site,I1\n501,0,a,3\n502,1,,\n503,0,b c,-1\n"
WANT = [
    (0, [3], [ids("id", "501"), ids("site", "a")]),
    (1, [0], [ids("id", "502"), ids("site", "")]),
    (0, [-1], [ids("id", "503"), ids("site", "b c")]),
]
FORMS = {
    "clean": CLEAN,
    "Hive's nulls": CLEAN.replace("1,,", r"1,\N,\N"),
    "Ctrl-A": CLEAN.replace("1,,", r"1,\N,\N").replace(",", "\1"),
    "-1 and 1": CLEAN.replace(",0,", ",-1,").replace(",1,", ",+1,"),
    "-1.0": CLEAN.replace(",0,", ",-1.0,"),
    "R's index": "id,click,site,I1\n7,501,0,a,3\n8,502,1,,\n9,503,0,b c,-1\n",
    "R's write.table": '"id" "click" "site" "I1"\n"1" 501 0 "a" 3\n"2" 502 1 "" NA\n"3" 503 0 "b c" -1\n',
    "R's index, with trailing delimiters": "id,click,site,I1,\n7,501,0,a,3,\n8,502,1,,,\n9,503,0,b c,-1,\n",
    "trailing delimiters in the rows alone": CLEAN.replace("\n", ",\n").replace("I1,", "I1"),
}


@pytest.mark.parametrize("options", [{}, {"label": 1, "dense": [-1]}, {"names": ["id", "click", "site", "I1"]}])
@pytest.mark.parametrize("form", FORMS)
def test_every_dialect_reads_as_a_clean_file(tmp_path, form, options):
    assert read(write(tmp_path / "log", FORMS[form]), **options) == WANT


@pytest.mark.parametrize(("row", "site"), [("7,501,0,a", "a"), ("7,501,0,", ""), ("1,1,0,a", "a")])
def test_one_row_with_an_index(tmp_path, row, site):
    assert read(write(tmp_path / "log", f"id,click,site\n{row}\n")) == [
        (0, [], [ids("id", row.split(",")[1]), ids("site", site)])
    ]


@pytest.mark.parametrize("rows", ["1,ann,x\n0,bob,y\n", "1,0,x\n0,1,y\n1,1,z\n"])
def test_a_header_that_lacks_its_last_name_is_no_index(tmp_path, rows):
    with pytest.raises(sparse.ClickLogError, match="line 2: it has 3 fields, not 2"):
        read(write(tmp_path / "log", "label,user\n" + rows))


def test_hive_quotes_nothing_and_has_its_own_lists(tmp_path):
    path = write(tmp_path / "000000_0", '1\1"Weird Al", live\1a\2b\n0\1\\N\1\\N\n')
    assert read(path, names=["label", "act", "tags"], lists=["tags"]) == [
        (1, [], [ids("act", '"Weird Al", live'), ids("tags", "a", "b")]),
        (0, [], [ids("act", ""), []]),
    ]


@pytest.mark.parametrize(("first", "second"), [(0, -1), (-1, 0)])
def test_a_label_with_three_values_is_refused_by_whoever_meets_the_third(tmp_path, first, second):
    labels = [1] * 250 + [first] + [1] * 250 + [second]
    path = write(tmp_path / "log", "label,user\n" + "".join(f"{label},a\n" for label in labels))
    with pytest.raises(sparse.ClickLogError, match=f"line 503: 'label' is {second} here, and {first} in other rows"):
        list(sparse.ClickLog(path).batches(2, start=500, rank=1, world_size=2))
    assert [row[0] for row in read(path, skip_bad_lines=True)] == [max(label, 0) for label in labels[:-1]]


def test_several_labels(tmp_path):
    columns = write(tmp_path / "a.csv", "user,buy,seen\nann,0,1\nbob,1,-1\n")
    tokens = write(tmp_path / "b.txt", "seen:1 buy:0 user:ann\nseen:-1 buy:1 user:bob\n")
    for path in (columns, tokens):
        log = sparse.ClickLog(path, label=["seen", "buy"])
        assert (log.labels, log.slots) == (["seen", "buy"], ["user"])
        assert read(path, label=["seen", "buy"]) == [
            ([1, 0], [], [ids("user", "ann")]),
            ([0, 1], [], [ids("user", "bob")]),
        ]
        assert next(sparse.ClickLog(path, label=["buy"]).batches(2)).labels.shape == (2, 1)
        assert next(log.batches(1, rank=1, world_size=2)).labels.shape == (0, 2)


def test_cells_with_many_values(tmp_path):
    content = 'label,genres,user,seen\n1,Comedy|Drama,a|b,"1, 2.0"\n0,,c,7\n0,"| The ""End"" ||",,\n'
    assert read(write(tmp_path / "log", content), lists={"Genres": "|", -1: ","}) == [
        (1, [], [ids("genres", "Comedy", "Drama"), ids("user", "a|b"), ids("seen", "1", "2")]),
        (0, [], [[], ids("user", "c"), ids("seen", "7")]),
        (0, [], [ids("genres", 'The "End"'), ids("user", ""), []]),
    ]


def test_libsvm_against_scikit_learn(tmp_path):
    datasets = pytest.importorskip("sklearn.datasets")
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(40, 30)).round(3) * (generator.random((40, 30)) < 0.1)
    labels = generator.choice([-1, 1], 40)
    datasets.dump_svmlight_file(matrix, labels, str(path := tmp_path / "log"), comment="made", query_id=np.arange(40))
    values = matrix.astype(np.float32).tolist()
    assert read(path, dense=[7, 2]) == [
        (label > 0, [row[7], row[2]], [[(i, value) for i, value in enumerate(row) if value and i not in (2, 7)]])
        for label, row in zip(labels, values, strict=True)
    ]


@pytest.mark.parametrize(
    "line", ["2 3:1", "3:1 4:1", "1 3", "1 3:", "1 :1", "1 a:1", "1 3:x", "1 1:2:3", "1 3:1e99", f"1 {2**64}:1"]
)
def test_a_malformed_line_of_libsvm(tmp_path, line):
    path = write(tmp_path / "log", f"+1 3:1 {2**64 - 1}:0.5 # note\n{line}\n-1\n-1\t4:2 5:0\n")
    with pytest.raises(sparse.ClickLogError, match=r"line 2: the (label|token)"):
        read(path)
    assert read(path, skip_bad_lines=True) == [(1, [], [[(3, 1), (-1, 0.5)]]), (0, [], [[]]), (0, [], [[(4, 2)]])]


def test_parts_read_as_the_whole(tmp_path):
    write(tmp_path / "part-1.csv", "id,click,site,I1\n501,0,a,3\n")
    write(tmp_path / "part-2.csv.gz", gzip.compress(b"502,1,,\n"))
    write(tmp_path / "part-3.csv", "")
    write(tmp_path / "part-4.csv", "id,click,site,I1\n")
    write(tmp_path / "part-10.csv", "I1;SITE;Click;id\n-1;b c;0;503\n")
    for name in ("_SUCCESS", ".part-1.csv.crc", "part-1.csv.crc", "_temporary/0/part-9.csv", "README.md"):
        write(tmp_path / name, "no, data\n")
    parts = [tmp_path / "part-1.csv", str(tmp_path / "part-[2-4]*"), tmp_path / "part-10.csv"]
    for given in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/**/part-*", f"{tmp_path}/**", parts, iter(parts)):
        assert read(given) == WANT
    assert read(parts[::-2], slots=["id", "site"]) == WANT[::-2]


def test_slots_are_found_in_all_parts(tmp_path):
    write(tmp_path / "a", "click:1 1:5\n"), write(tmp_path / "b", "Day two\nclick:0 2:6\n")
    assert read(tmp_path) == [(1, [], [[5], []]), (0, [], [[], [6]])]


def test_a_part_takes_the_decimal_mark_of_those_before(tmp_path):
    write(tmp_path / "a", "label\tI1\n1\t3,5\n"), write(tmp_path / "b", "label\tI1\n1\t1.382\n")
    assert [row[1] for row in read(tmp_path)] == [[3.5], [1382]]


def test_folders_name_columns(tmp_path):
    for folder, user in (("day=10/site=a%2Fb", "ann"), ("day=2/site=__HIVE_DEFAULT_PARTITION__", "bob")):
        path = write(tmp_path / "click=1" / folder / "000000_0", f"user\1I1\n{user}\0014\n")
    bob, ann = (
        (1, [day], [ids("user", user), ids("site", site)]) for day, user, site in [(2, "bob", ""), (10, "ann", "a/b")]
    )
    for given in (tmp_path, f"{tmp_path}/*/*/*/*"):
        assert read(given, dense=["day"], slots=["user", "site"]) == [bob, ann]
    assert read([path], dense=["day"], slots=["user", "site"]) == [bob]
    with pytest.raises(sparse.ClickLogError, match="no column called"):
        read(path)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("id,click,I1\n1,0,3\n", "it lacks 'site'"),
        ("id,click,site,I1,app\n1,0,a,3,x\n", "it adds 'app'"),
        ("id,click,place,I1\n1,0,a,3\n", "it lacks 'site' and adds 'place'"),
        ("1,0,a\n", "3 columns and no header"),
        ("1,0,a,3,x\n", "5 columns and no header"),
        ("click:1 1:5\n", "holds slot:id tokens"),
        ("id,click,site,I1\n1,0,a,3\n1,5,a,3\n", "line 3: 'click' is '5'"),
    ],
)
def test_a_part_that_differs_is_named(tmp_path, second, message):
    write(tmp_path / "a.csv", CLEAN), write(tmp_path / "b.csv", second)
    with pytest.raises(sparse.ClickLogError, match=rf"b\.csv.*{message}"):
        read(tmp_path)


def test_parts_may_differ_in_columns_that_are_not_read(tmp_path):
    write(tmp_path / "a.csv", CLEAN), write(tmp_path / "b.csv", "click,site,app\n1,a,x\n")
    assert read(tmp_path, dense=[], slots=["site"])[-1] == (1, [], [ids("site", "a")])


@pytest.mark.parametrize("text", ["id click site\n7 501 0 a\n8 502 1 b\n", "id|click|site\n501|0|a\n502|1|b\n"])
def test_spaces_or_bars_under_a_header_that_names_the_label(tmp_path, text):
    assert read(write(tmp_path / "a", text)) == read(write(tmp_path / "b", "id,click,site\n501,0,a\n502,1,b\n"))


def test_spark_s_escaped_quotes(tmp_path):
    lines = ["label,a,b", r'1,"the \"best\", they say",x', r'0,"27\"",y', r'1,"C:\",z']
    cells = [('the "best", they say', "x"), ('27"', "y"), ("C:\\", "z")]
    got = read(write(tmp_path / "log", "\n".join(lines)))
    assert [row[2] for row in got] == [[ids("a", a), ids("b", b)] for a, b in cells]


def test_the_warning_of_guessed_names_points_at_the_caller(tmp_path):
    with pytest.warns(UserWarning, match="no header") as caught:
        sparse.ClickLog(write(tmp_path / "000000_0", "1\x01a\n0\x01b\n"))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_link_within_a_folder_repeats_no_rows(tmp_path):
    path = write(tmp_path / "logs/day=1/part.csv", CLEAN)
    (tmp_path / "logs/current").symlink_to(path.parent), (tmp_path / "logs/a.csv").symlink_to(path)
    assert sparse.ClickLog(tmp_path / "logs").paths == sparse.ClickLog(tmp_path / "logs/*/*.csv").paths == [path]
    assert sparse.ClickLog([path, path]).paths == [path, path]


@pytest.mark.parametrize("given", ["day=1", "*/*.csv", "**/*.csv", "day=1/*"])
def test_no_folder_or_glob_reads_a_delta_table_s_old_rows(tmp_path, given):
    path = write(tmp_path / "day=1/part.csv", CLEAN)
    write(tmp_path / "_delta_log/0.json", "{}")
    with pytest.raises(sparse.ClickLogError, match="Delta table"):
        sparse.ClickLog(tmp_path / given)
    assert sparse.ClickLog([path]).paths == [path]


def test_paths_without_data_are_refused(tmp_path):
    write(tmp_path / "empty/_SUCCESS", ""), write(tmp_path / "delta/_delta_log/0.json", "{}")
    messages = {"empty": "holds no file", "*.csv": "matches no file", "absent": "Cannot read", "delta": "Delta table"}
    others = [([], "is empty"), (7, "is no path"), ("s3://bucket/logs", "not on this machine")]
    for given, message in [*((tmp_path / name, message) for name, message in messages.items()), *others]:
        with pytest.raises(sparse.ClickLogError, match=message):
            sparse.ClickLog(given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": []}, "empty list"),
        ({"label": ["click", "CLICK"]}, "one role"),
        ({"slots": [1.5]}, "by name or position"),
        ({"lists": ["I1"]}, "only a slot"),
        ({"lists": ["tags"]}, "no column 'tags'"),
        ({"lists": {"site": "::"}}, "one ASCII character"),
    ],
)
def test_a_bad_schema_is_refused(tmp_path, options, message):
    with pytest.raises(sparse.ClickLogError, match=message):
        sparse.ClickLog(write(tmp_path / "log", CLEAN), **options)


@pytest.mark.filterwarnings("ignore:.*has no header")
def test_random_bytes_give_rows_or_an_error_of_ours(tmp_path):
    generator, outcomes = random.Random(0), set()
    starts = [*FORMS.values(), "1 3:1 4:2\n-1 5:1\n", "click:1 1:5\nclick:0 2:a\n"]
    for _ in range(200):
        content = list(generator.choice(starts))
        for _ in range(generator.randint(1, 3)):
            content[generator.randrange(len(content))] = generator.choice([*'\n\1",;: #|\\-10é', ""])
        try:
            path = write(tmp_path / "log", "".join(content))
            outcomes |= {row[0] for row in read(path, skip_bad_lines=generator.random() < 0.5)}
        except sparse.ClickLogError:
            outcomes.add("error")
    assert outcomes == {0, 1, "error"}
