"""The main example against itself with `--plain`, which leaves the model and its batches untouched."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

SCRIPT = str(Path(__file__).resolve().parents[1] / "examples" / "train_lm.py")


def run_here(*arguments):
    with mock.patch("sys.argv", [SCRIPT, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(SCRIPT, run_name="__main__")
    return output.getvalue()


def assert_same_run(got, want, steps):
    losses = [[float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", text, re.M)] for text in (got, want)]
    assert len(losses[1]) == steps and "fallbacks: none" in got
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


@pytest.mark.ranks(2, 4)
def test_the_small_model_has_one_processs_losses(world):
    import oarlock as ol

    size = ("--steps", 3, "--length", 8, "--batch", 3)
    want = run_here(*size, "--plain")
    for split in [("--tp", 2), ("--dp", 2)] if world == 2 else [("--dp", 2, "--tp", 2)]:
        got = run_here(*size, *split)
        if ol.rank() == 0:
            assert_same_run(got, want, 3)
            assert got.partition("sample:")[2] == want.partition("sample:")[2] != ""
            assert re.search(r"\(5[01]%\)" if "--tp" in split else r"\(100%\)", got)


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(SCRIPT)["read_text"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(read_text, tmp_path, encoding, end):
    (tmp_path / "text").write_bytes(f"café{end}naïve{end}".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nnaïve\n"


@pytest.mark.parametrize(
    ("data", "message"), [(b"caf\xe9 " * 50, "byte 3"), (b"a\0b\0" * 50, "NUL bytes"), (b"", "--length is 64")]
)
def test_a_bad_text_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        run_here("--text", tmp_path / "text")


@pytest.mark.slow
def test_distilgpt2_has_one_processs_losses(shared):
    def run(ranks, *arguments):
        launcher = [Path(sys.executable).with_name("oarlock"), "run", "-n", str(ranks), SCRIPT]
        options = ["--model", "distilbert/distilgpt2", "--text", shared / "data" / "tinyshakespeare.txt"]
        return subprocess.run([*launcher, *options, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout

    want = run(1, "--plain")
    for ranks, *split in ((2, "--tp", "2"), (2, "--dp", "2"), (4, "--dp", "2", "--tp", "2")):
        assert_same_run(run(ranks, *split), want, 20)
