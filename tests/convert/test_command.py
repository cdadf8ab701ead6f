"""Folders, notebooks, reports and bad input, through the command."""

import json
import os
import subprocess
import sys

import pytest

from oarlock.convert import project
from oarlock.convert.reading.source import MAX_SOURCE_BYTES
from oarlock.convert.rewriting import files
from tests.convert.libraries import TABLE, write
from tests.convert.running import command, convert_bytes, table

GOOD = b"import torch.distributed as dist\nprint(dist.get_rank())\n"
MARKED = b"import torch.distributed as dist\n\ndist.no_such_thing()\n"


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("data", "code", "status"), [(GOOD, 0, "complete"), (MARKED, 1, "marked"), (GOOD + b"(", 2, "failed")]
)
def test_the_exit_status_and_the_report_agree(tmp_path, data, code, status):
    done = command(write(tmp_path / "in", {"a/b.py": data}), "-o", tmp_path / "out", "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.exit_code, report["status"], report["version"]) == (code, status, 1)
    assert [(found["file"], found["line"], found["kind"]) for found in report["findings"]] == [
        ("a/b.py", 3, status)
    ] * (code > 0)
    assert ("a/b.py:3" in done.output) == (code > 0)


def test_bad_files_are_reported_and_copied_and_the_rest_goes_on(tmp_path):
    bad = {
        "syntax.py": (GOOD + b"def (", "syntax error"),
        "binary.py": (GOOD + b"\0\1", "binary"),
        "wide.py": (GOOD.decode().encode("utf-16"), "UTF-16"),
        "undeclared.py": (GOOD + b"# caf\xe9", "cannot be decoded"),
        "large.py": (GOOD + b"#" * MAX_SOURCE_BYTES, "4 MiB"),
        "brackets.py": (GOOD + b"(" * 5000 + b")" * 5000, "nested"),
        "chain.py": (GOOD + b"x" + b" + x" * 100_000, "500 levels"),
        "broken.ipynb": (b'{"cells": ["torch.distributed"', "not JSON"),
    }
    others = {"data.bin": b"\0torch.distributed", "notes.txt": GOOD, "env/pyvenv.cfg": b"", "env/a.py": GOOD}
    given = {name: data for name, (data, _) in bad.items()} | others | {"good.py": GOOD}
    done = command(write(tmp_path / "in", given), "-o", tmp_path / "out", "--report", tmp_path / "r.json")
    reasons = {found["file"]: found["reason"] for found in json.loads((tmp_path / "r.json").read_text())["findings"]}
    assert done.exit_code == 2 and reasons.keys() == bad.keys()
    assert all(word in reasons[name] for name, (_, word) in bad.items()), reasons
    made = contents(tmp_path / "out")
    assert b"oarlock" in made["good.py"]
    assert made | {"good.py": GOOD} == given == contents(tmp_path / "in")


def test_a_file_that_only_has_the_word_in_its_licence_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "Source", None)
    given = {"a.py": "# distributed under the License\nimport torch\n", "b.py": "not Python"}
    assert command(write(tmp_path, given), "--diff").exit_code == 0


@pytest.mark.parametrize(
    "line", ["from torch import (nn,  # x\n distributed as d)", "from torch import *; d = distributed if 1 else 0"]
)
def test_no_spelling_of_the_package_is_passed_over(tmp_path, line):
    assert "d.no_such" in command(write(tmp_path, {"a.py": line + "\nd.no_such()\n"}), "--diff").stdout


def test_source_is_never_run_and_torch_is_never_imported(tmp_path):
    write(tmp_path / "in", {"a.py": GOOD + b"open('ran', 'w')\n", "sitecustomize.py": "open('ran', 'w')"})
    script = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import oarlock.cli as c; c.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "convert", "in", "-o", "out"], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, b"False")
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("in", "say where"),
        ("in -o in", "--in-place"),
        ("in/a.py -o in/a.py", "--in-place"),
        ("in/a.py -o in", "not empty"),
        ("in -o in/out", "inside the input"),
        ("in -o link/out", "inside the input"),
        ("in -o full", "not empty"),
        ("in -o out --in-place", "not both"),
        ("in -o out --report in/a.py", "would overwrite"),
        ("in -o out --to jax", "no target"),
        ("absent -o out", "does not exist"),
        ("full/kept -o out", "not Python"),
    ],
)
def test_a_refused_run_changes_nothing(tmp_path, monkeypatch, words, reason):
    monkeypatch.chdir(write(tmp_path, {"in/a.py": GOOD, "full/kept": "x"}))
    os.symlink("in", "link")
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    done = command(*words.split())
    assert done.exit_code == 2 and reason in done.output
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


def test_links_that_leave_the_tree_are_not_followed(tmp_path):
    write(tmp_path, {"in/a.py": GOOD, "outside/b.py": GOOD})
    for name, target in {
        "b.py": "../outside/b.py",
        "folder": tmp_path / "outside",
        "same.py": tmp_path / "in/a.py",
    }.items():
        (tmp_path / "in" / name).symlink_to(target)
    done = command(tmp_path / "in", "-o", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["a.py", "same.py"] and done.output.count("not followed") == 2
    assert os.readlink(tmp_path / "out/same.py") == "a.py"
    command(tmp_path / "in", "--in-place")
    assert (tmp_path / "outside/b.py").read_bytes() == GOOD != (tmp_path / "in/a.py").read_bytes()


def test_in_place_keeps_the_mode_and_survives_a_full_disk(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (write(tmp_path, {"a.py": GOOD}) / "a.py").chmod(0o751)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        done = command(tmp_path, "--in-place")
    assert done.exit_code == 2 and "No space" in done.output and contents(tmp_path) == {"a.py": GOOD}
    assert command(tmp_path, "--in-place").exit_code == 0
    assert (tmp_path / "a.py").read_bytes() != GOOD and (tmp_path / "a.py").stat().st_mode & 0o777 == 0o751


def test_workers_give_what_one_process_gives(tmp_path):
    padding = b"#" * project.PARALLEL_BYTES
    write(tmp_path / "in", {f"{n}.py": data + padding for n, data in enumerate([GOOD, MARKED, GOOD])})
    script = "import oarlock.cli as c; c.main()"
    assert subprocess.run([sys.executable, "-c", script, "convert", "in", "-o", "out"], cwd=tmp_path).returncode == 1
    for name, data in contents(tmp_path / "out").items():
        assert data == convert_bytes((tmp_path / "in" / name).read_bytes(), table("oarlock"))[0]


def test_the_diff_is_a_patch_that_gives_the_output(tmp_path):
    write(tmp_path / "in", {"a/b.py": MARKED.rstrip(), "c.py": GOOD.replace(b"\n", b"\r\n")})
    patch = command(tmp_path / "in", "--diff", "-o", tmp_path / "out").stdout_bytes
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path / "in", check=True)
    assert contents(tmp_path / "in") == contents(tmp_path / "out")


@pytest.mark.parametrize("exporter", ["util", "passes"])
def test_a_name_that_another_file_takes_stays_importable(tmp_path, exporter):
    given = {
        "util.py": "import torch.distributed as dist\n",
        "passes.py": "from util import *\n",
        "main.py": f"from {exporter} import dist\ndist.get_rank()\n",
    }
    done = command(write(tmp_path / "in", given), "-o", tmp_path / "out", "--to", "paddle")
    assert done.exit_code == 1 and "other files take it" in done.output
    assert (tmp_path / "out/util.py").read_text().endswith(given["util.py"])


def test_the_support_package_is_where_each_file_finds_it(tmp_path):
    script, module = GOOD + b"if __name__ == '__main__': pass\n", GOOD + b"dist.scatter(x)"
    given = {
        "lib/__init__.py": "",
        "lib/deep/__init__.py": "",
        "lib/deep/a.py": module,
        "tools/run.py": script,
    }
    write(tmp_path / "in", given)
    assert command(tmp_path / "in", "-o", tmp_path / "all", "--to", "paddle").exit_code == 0
    folders = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("paddle_support")}
    assert folders == {"all", "all/tools"}
    assert command(tmp_path / "in/lib", "-o", tmp_path / "lib", "--to", "paddle").exit_code == 0
    assert "from ..paddle_support import distributed as dist" in (tmp_path / "lib/deep/a.py").read_text()
    assert command(tmp_path / "lib", "--diff", "--to", "paddle").stdout == ""
    before = contents(tmp_path / "all")
    assert command(tmp_path / "all", "--in-place", "--to", "paddle").exit_code == 0
    assert contents(tmp_path / "all") == before


def test_a_users_file_is_not_overwritten_by_the_support_package(tmp_path):
    given = {"a.py": GOOD, "paddle_support/rpc.py": b"mine = 1\n"}
    done = command(write(tmp_path, given), "--in-place", "--to", "paddle")
    assert done.exit_code == 2 and "another file has that name" in done.output and contents(tmp_path) == given


@pytest.mark.parametrize("style", [{"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}])
def test_a_notebook_is_one_program_and_keeps_its_other_bytes(style):
    def notebook(*sources):
        cells = [{"cell_type": "markdown", "source": ["import old.net, café"]}]
        cells += [{"cell_type": "code", "outputs": [{"text": "1.0e0"}], "source": s.splitlines(True)} for s in sources]
        return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, **style).encode()

    shell = "%%bash\necho old.net.size"
    before = notebook("!ls\nimport old.net as n", shell, "%time n.size()\nx = !pwd\nn.gone()  # é")
    after = notebook(
        "!ls\nimport old.net as n\nimport new",
        shell,
        "%time new.world()\nx = !pwd\n# TODO(oarlock): old.net.gone: Nothing does this.\nn.gone()  # é",
    )
    new, (found,) = convert_bytes(before, TABLE, "a.ipynb")
    assert (new, found.cell, found.line) == (after, 4, 3)


def test_outputs_keep_their_modes_and_a_report_follows_the_umask(tmp_path):
    source, report = write(tmp_path / "in", {"a.py": GOOD, "key": "secret"}), tmp_path / "r.json"
    modes = {"a.py": 0o640, "key": 0o400, "": 0o700}
    for name, mode in modes.items():
        (source / name).chmod(mode)
    usual = os.umask(0o027)
    try:
        command(source, "-o", tmp_path / "out", "--report", report)
    finally:
        os.umask(usual)
    assert {name: (tmp_path / "out" / name).stat().st_mode & 0o777 for name in modes} == modes
    assert report.stat().st_mode & 0o777 == 0o640
    report.chmod(0o600)
    assert command(source, "--report", report).exit_code == 0 and report.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ['{"lr": 0.1}', "oarlock convert report: to do"])
def test_a_report_replaces_no_other_file(tmp_path, text):
    write(tmp_path, {"in/a.py": GOOD, "mine.json": text})
    (tmp_path / "link.json").symlink_to("mine.json")
    for name in ("mine.json", "link.json"):
        done = command(tmp_path / "in", "-o", tmp_path / "out", "--report", tmp_path / name)
        assert done.exit_code == 2 and "would overwrite" in done.output
    assert (tmp_path / "mine.json").read_text() == text and not (tmp_path / "out").exists()
