"""Damage is found before anything changes, and no failure of a save harms the one before."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from typer.testing import CliRunner

import oarlock as ol
from oarlock._util import files
from oarlock.checkpoint import saving
from oarlock.checkpoint.format import index
from oarlock.cli import app
from tests.checkpoint.common import alone, flip, on_first, refused, shards
from tests.comm.jobs import by_hand, succeed_by_hand


def state_of(number, rows=4):
    full = torch.full((rows, 256), float(number))
    return {"a": full + 0, "w": ol.shard_tensor(full, ol.init_mesh(tp=-1), [ol.Shard(0)]), "step": number}


def number_in(state):
    """The one number that fills all of it."""
    (number,) = {state["step"], *state["a"].unique().tolist(), *state["w"].full_tensor().unique().tolist()}
    return number


def loaded(path, rows=4):
    ol.load_state_dict(state := state_of(-1, rows), path)
    return number_in(state)


def assert_refused(path, message, rows=4):
    with refused(message):
        ol.load_state_dict(state := state_of(-1, rows), path)
    assert number_in(state) == -1


def rewrite(folder, change):
    """Edit the index, and give it a checksum that matches."""
    fields = json.loads((folder / index.INDEX).read_bytes())
    del fields["checksum"]
    change(fields)
    (folder / index.INDEX).write_bytes(index.to_bytes(fields))


@pytest.mark.ranks(2)
def test_a_damaged_shard_is_named_on_every_rank(world, tmp_path):
    damages = {
        "is damaged: the checksum of w is wrong": lambda path: flip(path, -1),
        "is damaged: the checksum of its header": lambda path: flip(path, 20),
        "is truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
        "is damaged: it has": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
        "is missing": os.unlink,
    }
    for message, damage in damages.items():
        ol.save_state_dict(state_of(1), tmp_path)
        path = shards(tmp_path)[1]
        on_first(lambda damage=damage, path=path: damage(path))
        assert_refused(tmp_path, f"{path.name} {message}")


@pytest.mark.ranks(2)
def test_a_mismatch_on_one_rank_changes_nothing_on_any(world, tmp_path):
    ol.save_state_dict(state_of(1), tmp_path)
    for extra, message in (
        ({"b": torch.zeros(1)}, "no key b"),
        ({"a": torch.zeros(256, 4)}, r"a is saved as .*\[4, 256\]"),
    ):
        state = state_of(-1)
        with refused(f"{message}.*Seen by rank 1"):
            ol.load_state_dict(state | (extra if ol.rank() else {}), tmp_path)
        assert number_in(state) == -1
    with refused("Give every rank the same folder"):
        ol.save_state_dict(state, tmp_path / str(ol.rank()))
    ol.save_state_dict({"step": ol.rank()}, tmp_path / str(ol.rank()), group=alone())
    with refused("Give every rank the same one"):
        ol.load_state_dict({"step": 0}, tmp_path / str(ol.rank()))


def test_any_flipped_bit_is_found(tmp_path):
    ol.save_state_dict({"w": torch.ones(3), "b": torch.ones(3, dtype=torch.int8), "lr": 1e-5, "n": 10}, tmp_path)
    rng = random.Random(0)
    for path in tmp_path.iterdir():
        for position in range(path.stat().st_size):
            flip(path, position, bit := rng.randrange(8))
            with refused(path.name):
                ol.load_state_dict({}, tmp_path)
            flip(path, position, bit)


@pytest.mark.ranks(2)
def test_only_the_chunks_in_use_are_checked(world, tmp_path):
    full = torch.randn(3 << 10, 1 << 10)
    on_first(lambda: (ol.save_state_dict({"w": full}, tmp_path, group=alone()), flip(shards(tmp_path)[0], -5)))
    half = ol.shard_tensor(torch.zeros_like(full), ol.init_mesh(tp=2), [ol.Shard(0)])
    with refused("checksum of w is wrong.*Seen by rank 1"):
        ol.load_state_dict({"w": half}, tmp_path)
    if ol.rank() == 0:
        ol.load_state_dict({"w": half}, tmp_path, group=alone())
        assert torch.equal(half.to_local(), full[: len(full) // 2])


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder = tmp_path / "inside"
    for way in ("relative", "absolute", "link"):
        ol.save_state_dict(state_of(1), folder)
        (shard,) = shards(folder)
        outside = shard.rename(tmp_path / shard.name)

        def point(fields, name=f"../{shard.name}" if way == "relative" else str(outside)):
            fields["files"] = dict.fromkeys([name], *fields["files"].values())
            for tensor in fields["tensors"]:
                tensor["pieces"][0]["file"] = name

        shard.symlink_to(outside) if way == "link" else rewrite(folder, point)
        assert_refused(folder, "side its folder")
        ol.save_state_dict(state_of(2), folder)
        assert outside.exists()


def test_an_index_that_makes_no_sense(tmp_path):
    changes = {
        "do not cover": lambda fields: fields["tensors"][0]["pieces"].clear(),
        "out of range": lambda fields: fields["tensors"][0]["pieces"][0].update(offset=1 << 40),
        "checksums are missing": lambda fields: fields["tensors"][0]["pieces"][0].update(checksums=[]),
        "damaged: 'files'": lambda fields: fields.pop("files"),
    }
    for message, change in changes.items():
        ol.save_state_dict(state_of(1), tmp_path)
        rewrite(tmp_path, change)
        assert_refused(tmp_path, message)
    (tmp_path / index.INDEX).write_text('{"format": "oarlock.checkpoint", "version": 3}')
    assert_refused(tmp_path, "format version 3")
    (tmp_path / index.INDEX).unlink()
    assert_refused(tmp_path, "no save was finished")
    assert_refused(tmp_path / "nowhere", "nowhere does not exist")


def test_a_moved_and_reformatted_checkpoint_loads(tmp_path):
    ol.save_state_dict(state_of(1), tmp_path / "a" / "b")
    path = shutil.move(tmp_path / "a" / "b", tmp_path / "naïve [1]") / index.INDEX
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert loaded(path.parent) == loaded(str(path)) == 1


@pytest.mark.ranks(2)
def test_other_files_in_the_folder_stay(world, tmp_path):
    others = ["checkpoint.json", "model.safetensors", "shard-notes.safetensors"]
    on_first(lambda: [(tmp_path / name).write_text(name) for name in others])
    assert not ol.checkpoint.exists(tmp_path)
    for number in range(2):
        ol.save_state_dict(state_of(number), tmp_path)
    assert loaded(tmp_path) == 1 and len(list(tmp_path.iterdir())) == len(others) + 3
    with refused("is a file, and a save needs a folder"):
        ol.save_state_dict(state_of(0), tmp_path / others[0])
    assert [(tmp_path / name).read_text() for name in others] == others


def test_a_save_leaves_alone_a_file_that_is_being_written_beside_it(tmp_path):
    with files.replacing(tmp_path / "plan.json") as draft:
        draft.write_text("{}")
        ol.save_state_dict({"n": 1}, tmp_path)
        ol.save_pretrained({"w": torch.ones(2)}, tmp_path)
    assert (tmp_path / "plan.json").read_text() == "{}"


@contextlib.contextmanager
def files_of_at_most(size, rank=0):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if ol.rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.ranks(2)
def test_a_full_disk_leaves_the_earlier_save(world, tmp_path):
    ol.save_state_dict(state_of(1), tmp_path)
    before = sorted(tmp_path.iterdir())
    for size, rank, name in ((1000, 1, "00001.safetensors"), (0, 0, "00000.safetensors"), (9000, 0, index.INDEX)):
        with files_of_at_most(size, rank), refused(f"cannot write .*{name}: File too large"):
            ol.save_state_dict(state_of(2) | {"text": "x" * 9000}, tmp_path)
        assert loaded(tmp_path) == 1 and sorted(tmp_path.iterdir()) == before


@pytest.mark.ranks(2)
def test_a_background_save_is_a_snapshot_and_lets_training_communicate(world, tmp_path):
    state, go, write = state_of(1), threading.Event(), saving._write_shard
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "_write_shard", lambda *args: go.wait() and write(*args))
        future = ol.save_state_dict(state, tmp_path, background=True)
        state["a"] += 1
        state["w"] += 1
        state["step"] += 1
        assert number_in(state) == 2 and not future.done() and not future.cancel()
        go.set()
        while not ol.from_local(torch.tensor(future.done()), state["w"].process_mesh, [ol.Partial("min")]).item():
            assert number_in(state) == 2
    assert future.result() is None and loaded(tmp_path) == 1
    for number in range(5):
        ol.save_state_dict(state_of(number), tmp_path, background=True)
    assert loaded(tmp_path) == 4


@pytest.mark.ranks(2)
def test_a_background_failure_is_raised_once(world, tmp_path):
    ol.save_state_dict(state_of(1), tmp_path)
    with files_of_at_most(100, rank=1):
        future = ol.save_state_dict(state_of(2), tmp_path, background=True)
        with refused("File too large"):
            future.result()
        ol.save_state_dict(state_of(3), tmp_path, background=True)
        with refused("an earlier save in the background failed.*File too large"):
            ol.save_state_dict(state_of(4), tmp_path)
    assert loaded(tmp_path) == 1


def test_a_process_ends_only_after_its_background_save(tmp_path):
    def rank(_, limit=None):
        write = saving._write_shard
        saving._write_shard = lambda *args: time.sleep(0.2) or write(*args)
        if limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        ol.save_state_dict(state_of(2 if limit else 1), tmp_path, background=True)

    succeed_by_hand(2, rank)
    for outcome in by_hand(2, lambda number: rank(number, 1500)):
        assert outcome.status == 1 and "background failed" in outcome.output
    assert loaded(tmp_path) == 1


def die_before_call(count):
    """Kill this process just before its `count`th call that changes the disk or waits for it."""

    def watch(frame, event, function):
        nonlocal count
        is_ours = event == "c_call" and function.__name__ in ("write", "fsync", "replace", "unlink")
        if is_ours and not isinstance(function.__self__, str) and (count := count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def test_a_kill_at_every_point_of_a_save(tmp_path):
    def rank(_):
        outcomes = []
        for count in range(100):
            ol.save_state_dict(state_of(1), tmp_path)
            assert len(list(tmp_path.iterdir())) == 2  # what the last kill left is gone
            if (child := os.fork()) == 0:
                state = state_of(2)
                die_before_call(count)
                ol.save_state_dict(state, tmp_path)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            outcomes.append(loaded(tmp_path))
            if status == 0:
                break
        assert outcomes == sorted(outcomes) and outcomes.count(1) >= 8 and 3 <= outcomes.count(2) < 9, outcomes

    succeed_by_hand(1, rank)


@pytest.mark.parametrize(
    "victim, count",
    [(1, 1), (0, 6), *(pytest.param(v, c, marks=pytest.mark.slow) for v, n in ((0, 11), (1, 4)) for c in range(n))],
)
def test_a_kill_of_one_rank_among_two(tmp_path, victim, count):
    def rank(number):
        ol.save_state_dict(state_of(1), tmp_path)
        state = state_of(2)
        if number == victim:
            die_before_call(count)
        ol.save_state_dict(state, tmp_path)

    outcomes = by_hand(2, rank)
    assert outcomes[victim].status == -signal.SIGKILL and f"rank {victim} died" in outcomes[1 - victim].output
    assert loaded(tmp_path) in (1, 2)


@pytest.mark.ranks(2)
def test_two_jobs_that_share_a_folder_take_turns(world, tmp_path):
    group = alone()
    for number in range(20):
        ol.save_state_dict({"a": torch.full((9,), number), "n": number}, tmp_path, group=group)
        ol.load_state_dict(state := {}, tmp_path, group=group)
        assert state["a"].tolist() == [state["n"]] * 9


@pytest.mark.parametrize("frozen", [True, False])
def test_a_wait_for_a_folder_ends_and_names_its_holder(tmp_path, frozen):
    ol.save_state_dict({"n": 1}, tmp_path)

    def rank(_):
        ol.barrier()
        if frozen:
            files._FROZEN = 0.1
        else:
            ol.init(timeout=2)
        for call in (ol.save_state_dict, ol.load_state_dict) if frozen else (ol.save_state_dict,):
            with pytest.raises(ol.CheckpointError, match=f"held by process {pid}" + r" \(stopped\)" * frozen):
                call({"n": 2}, tmp_path)

    hold = "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            pid = job.pid
            job.stdout.readline()
            if frozen:
                job.send_signal(signal.SIGSTOP)
            succeed_by_hand(2, rank)
        finally:
            job.kill()
    ol.load_state_dict(state := {}, tmp_path)
    assert state == {"n": 1}


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    def rank(_):
        with files.locked(tmp_path):
            if (child := os.fork()) == 0:
                time.sleep(60)
                os._exit(0)
        signal.alarm(30)
        ol.save_state_dict({"n": 1}, tmp_path)
        os.kill(child, signal.SIGKILL)

    succeed_by_hand(1, rank)


@pytest.mark.ranks(2)
def test_inspect(world, tmp_path):
    state = state_of(3)
    ol.save_state_dict({"model": state, "again": state["w"], "\x1b[2J": [0.5] * 99}, tmp_path)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 0 and "\x1b" not in result.output
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert lines[0] == "Checkpoint (format 1), saved by 2 ranks" and lines[-1] == "Checksums: all match"
    assert {"model.w float32[4, 256], 2 pieces", "model.step 3", "again float32[4, 256], tied to model.w"} < set(lines)
    on_first(lambda: flip(shards(tmp_path)[1], -1))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 1 and "00001.safetensors is damaged" in result.output


def test_inspect_of_an_export_and_of_nothing(tmp_path):
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 1 and "Nor is a checkpoint" in result.output
    ol.save_pretrained({"w": torch.ones(2, 3)}, tmp_path)
    for path in (tmp_path, file := tmp_path / "model.safetensors"):
        result = CliRunner().invoke(app, ["inspect", str(path)])
        assert result.exit_code == 0 and "1 tensor in 1 file\n  w  float32[2, 3]\n" in result.output
    file.write_bytes(file.read_bytes()[:-1])
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 1 and "model.safetensors is truncated" in result.output
