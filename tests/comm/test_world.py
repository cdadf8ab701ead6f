"""Starting up: the environment, torch's own process groups, shared memory and the cached kernel."""

import os
import stat
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import oarlock as ol
from oarlock import comm
from oarlock.comm.transport.shm import jit
from tests.comm.jobs import by_hand, succeed_by_hand
from tests.ports import free_port


def total(module, group=None):
    x = torch.ones(2)
    module.all_reduce(x, group=group)
    return x[0].item()


def test_a_process_group_is_adopted_with_the_fast_path(tmp_path):
    def train(rank):
        assert ol.world_size() == 1  # until torch knows better
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=3)
        ol.init()
        assert (ol.rank(), ol.world_size(), total(ol), total(dist)) == (rank, 3, 3, 3)
        assert comm.group_of((0, 1, 2)).transport == "shared memory"
        pair = dist.new_group([0, 2])
        if rank != 1:
            assert total(ol, pair) == 2
        dist.destroy_process_group()
        assert total(ol) == 3

    succeed_by_hand(3, train, WORLD_SIZE="", OARLOCK_TRANSPORT="", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("backend", ["gloo", "oarlock"])
def test_a_process_group_may_come_later(backend):
    def train(rank):
        assert total(ol) == 2
        dist.init_process_group(backend)
        assert (total(dist), total(ol)) == (2, 2)
        dist.destroy_process_group()
        assert total(ol) == 2

    assert succeed_by_hand(2, train, GLOO_SOCKET_IFNAME="lo") == ["", ""]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "2", "MASTER_PORT": ""}, "MASTER_PORT is not set"),
        ({"OARLOCK_TRANSPORT": "tcp"}, "OARLOCK_TRANSPORT is 'tcp'"),
        ({"WORLD_SIZE": "2", "OARLOCK_TIMEOUT": "0.2"}, "timed out after 0.2 s waiting for rank 1"),
    ],
)
def test_a_bad_environment(environment, message):
    (outcome,) = by_hand(1, lambda rank: ol.barrier(), **environment)
    assert outcome.status == 1 and message in outcome.output


def test_an_absent_rank_zero():
    def train(rank):
        os.environ["RANK"] = "1"
        ol.init(timeout=0.2)

    port = free_port()
    (outcome,) = by_hand(1, train, WORLD_SIZE="2", MASTER_PORT=str(port))
    assert f"waiting for rank 0 at 127.0.0.1:{port}" in outcome.output


def test_without_shared_memory_the_job_says_so_once_and_uses_gloo():
    def train(rank):
        def refuse(name):
            raise OSError("no room")

        os.memfd_create = refuse
        assert total(ol) == 3
        if rank:
            assert total(ol, comm.group_of((1, 2))) == 2
        assert comm.group_of((0, 1, 2)).transport == "gloo"

    output = "".join(succeed_by_hand(3, train, OARLOCK_TRANSPORT=""))
    assert output.count("\n") == 1 and "cannot use shared memory (no room), so they use Gloo" in output


def test_segments_are_nameless_private_bounded_and_freed():
    def segments():
        links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return [path.stat() for path in links if "memfd:oarlock" in os.readlink(path)]

    def train(rank):
        group = ol.new_group()
        ol.all_reduce(torch.ones(8 << 20), group=group)
        (segment,) = segments()
        assert segment.st_nlink == 0 and stat.S_IMODE(segment.st_mode) == 0o600 and segment.st_size < 2 << 20
        del group
        assert not segments()

    succeed_by_hand(2, train, OARLOCK_TRANSPORT="")


def test_ranks_share_one_compilation_and_later_jobs_need_no_numba(tmp_path):
    def train(rank):
        compile_kernel = jit._compile
        jit._compile = lambda *arguments: print("compiled", flush=True) or compile_kernel(*arguments)
        assert total(ol) == 2 and comm.group_of((0, 1)).transport == "shared memory"

    def train_without_numba(rank):
        sys.modules["numba"] = None
        train(rank)

    environment = {"OARLOCK_CACHE": str(tmp_path / "cache"), "OARLOCK_TRANSPORT": ""}
    assert "".join(succeed_by_hand(2, train, **environment)) == "compiled\n"
    assert "".join(succeed_by_hand(2, train_without_numba, **environment)) == ""


def test_a_damaged_or_unusable_cache_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    open_to_all, good = tmp_path / "open", tmp_path / "good"
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    monkeypatch.setattr(jit, "_folders", lambda: iter([tmp_path / "a file" / "cache", open_to_all, good]))
    assert jit._cached("kernel", lambda: b"first") == b"first"
    assert jit._cached("kernel", lambda: b"second") == b"first"
    (good / "kernel").write_bytes((good / "kernel").read_bytes()[:-1])
    assert jit._cached("kernel", lambda: b"third") == b"third"
    assert not list(open_to_all.iterdir())
    monkeypatch.setattr(jit, "_folders", lambda: iter([]))
    assert jit._cached("kernel", lambda: b"fourth") == b"fourth"
