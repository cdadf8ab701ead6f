"""The main example against itself with `--plain`, which leaves the model and its batches untouched."""

import contextlib
import io
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

SCRIPT = str(Path(__file__).resolve().parents[1] / "examples" / "train_lm.py")
OARLOCK = Path(sys.executable).with_name("oarlock")


def run_here(*arguments):
    with mock.patch("sys.argv", [SCRIPT, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(SCRIPT, run_name="__main__")
    return output.getvalue()


def losses_in(text):
    return [(int(step), float(loss)) for step, loss in re.findall(r"^step (\d+) loss (\S+)", text, re.M)]


def assert_same_run(got, want, steps):
    assert len(losses_in(want)) == steps and "fallbacks: none" in got
    torch.testing.assert_close(losses_in(got), losses_in(want), rtol=1e-4, atol=0)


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


@pytest.mark.ranks(2)
def test_a_run_resumed_in_other_layouts_has_the_losses_of_one_never_stopped(world, tmp_path):
    import transformers

    import oarlock as ol

    size = ("--length", 4, "--batch", 3, "--dropout")
    want = run_here(*size, "--steps", 3, "--export", tmp_path / "want")
    splits = [("--zero", 3), ("--plan", "auto"), ("--zero",), ("--export", tmp_path / "got")]
    saving = ("--save", tmp_path / "run", "--resume")
    got = [run_here(*size, *saving, *split, "--steps", min(step, 3)) for step, split in enumerate(splits, start=1)]
    if ol.rank() == 0:
        assert_same_run("".join(got), want, 3)
        assert "(50%)" in got[0] and got[-1].partition("sample:")[2] == want.partition("sample:")[2]
        models = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("got", "want")]
        torch.testing.assert_close(*(model(torch.arange(4)[None]).logits for model in models), rtol=0, atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pickled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_from_a_folder_has_one_processs_losses(world, tmp_path, pickled):
    import tokenizers

    import oarlock as ol
    from tests.parallel.families import llama

    if ol.rank() == 0:
        import transformers

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(37)}, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
        (model := llama().model).save_pretrained(tmp_path, max_shard_size="5KB")
        (tmp_path / "text").write_text(" ".join(str(i * i % 37) for i in range(99)))
        if pickled:
            torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
            for file in tmp_path.glob("*.safetensors*"):
                file.unlink()
    ol.barrier()
    options = ("--model", tmp_path, "--text", tmp_path / "text", "--steps", 2, "--length", 4, "--lr", 0.01)
    want, got = run_here(*options, "--plain"), run_here(*options, "--zero", 3, "--export", tmp_path / "out")
    if ol.rank() == 0:
        assert_same_run(got, want, 2)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("3 5")["input_ids"] == [3, 5]


def test_a_run_that_cannot_be_resumed_is_refused(tmp_path):
    run_here("--steps", 1, "--length", 4, "--save", tmp_path)
    cases = {
        "--batch is 2, but .* was saved with 8": ("--resume", tmp_path, "--batch", 2),
        "typo does not exist": ("--resume", tmp_path / "typo", "--save", tmp_path),
        "--resume needs a folder": ("--resume",),
        "--plain shards nothing": ("--plain", "--zero", 3),
    }
    for message, arguments in cases.items():
        with pytest.raises(SystemExit, match=message):
            run_here("--length", 4, *arguments)


@pytest.mark.slow
def test_kills_at_any_moment_leave_the_losses_as_they_were(tmp_path):
    def command(*arguments, launcher=()):
        size = ("--steps", "50", "--length", "16", "--batch", "4", "--dropout")
        return [OARLOCK, "run", *launcher, SCRIPT, *size, *arguments]

    want = dict(losses_in(subprocess.check_output(command(), text=True)))
    rng, output = random.Random(0), ""
    for ranks, split, steps in (("2", ("--zero", "3"), [5, 12, 19]), ("3", ("--zero", "1"), [28, 36]), ("1", (), [])):
        launcher = ("-n", ranks, "--max-restarts", str(max(len(steps) - 1, 0)))
        arguments = ("--save", tmp_path, "--save-every", "1", "--resume", *split)
        with subprocess.Popen(command(*arguments, launcher=launcher), stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout:
                output += line
                if steps and line.startswith(f"step {steps[0]} "):
                    steps.pop(0)
                    time.sleep(rng.random() * 0.05)
                    os.kill(rng.choice(ranks_of(job.pid)), signal.SIGKILL)
        assert not steps and (job.returncode == 0) == (ranks == "1")
    got = losses_in(output)
    assert output.count("resumed from") == 5 and dict(got).keys() == want.keys()
    torch.testing.assert_close(got, [(step, want[step]) for step, _ in got], rtol=1e-4, atol=0)


@pytest.mark.slow
def test_a_signal_saves_the_step_that_it_came_in(tmp_path):
    command = [OARLOCK, "run", "-n", "2", "--shutdown-timeout", "60", SCRIPT, "--steps", "50", "--length", "16"]
    command += ["--zero", "1", "--save", tmp_path, "--save-every", "100", "--resume"]
    output = ""
    for number, whole_job in ((signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            output += next(line for line in job.stdout if line.startswith("step "))
            os.kill(job.pid if whole_job else ranks_of(job.pid)[1], number)
            output += job.stdout.read()
        assert job.returncode == (128 + number if whole_job else 0)
        assert output.endswith(f"stopped after {len(losses_in(output))} steps, saved in {tmp_path}\n")
    got = losses_in(output)
    want = losses_in(run_here("--steps", len(got), "--length", 16, "--plain"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)


def ranks_of(launcher):
    children = " ".join(path.read_text() for path in Path(f"/proc/{launcher}/task").glob("*/children")).split()
    return [int(child) for child in children if b"LOCAL_RANK=" in Path(f"/proc/{child}/environ").read_bytes()]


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
        launcher = [OARLOCK, "run", "-n", str(ranks), SCRIPT]
        options = ["--model", "distilbert/distilgpt2", "--text", shared / "data" / "tinyshakespeare.txt"]
        return subprocess.run([*launcher, *options, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout

    want = run(1, "--plain")
    for ranks, *split in ((2, "--tp", "2"), (2, "--dp", "2"), (4, "--dp", "2", "--tp", "2")):
        assert_same_run(run(ranks, *split), want, 20)
    for ranks, *split in ((2, "--zero", "3"), (2, "--plan", "auto")):
        assert_same_run(run(ranks, *split), want, 20)
