"""A rank that sleeps is named by the others' logs, and calls show in torch's profiler."""

import sys
import time
from unittest import mock

import pytest
import torch

import oarlock as ol
from oarlock.comm import timing
from oarlock.comm.control import channel
from tests.comm.test_hierarchical import on_hosts

NAP = 0.3


def logged(group, late, call):
    """The log of `call`, which the rank `late` makes only after the others have been in it for a while."""
    group.barrier()
    start = time.monotonic()
    with ol.record() as log:
        if ol.rank() == late:
            time.sleep(NAP)
        call()
    assert sum(log.waits.values()) <= time.monotonic() - start
    return log


def check_waits(log, late):
    if ol.rank() == late:
        assert not log.waits
    else:
        assert list(log.waits) == [late] and log.waits[late] > NAP / 3
    for call in log.collectives:
        assert call.waited_for == (None if ol.rank() == late else late)
        assert call.seconds >= call.waited == log.waits.get(late, 0)


@pytest.mark.parametrize("hosts", ["aaa", pytest.param("abc", marks=pytest.mark.slow), "aab"])
@pytest.mark.ranks(3)
def test_the_others_name_the_late_rank(hosts):
    group, x = on_hosts(hosts), torch.ones(5)
    group.all_reduce_(x)
    check_waits(logged(group, 1, lambda: group.all_reduce_(x)), 1)
    check_waits(logged(group, 2, lambda: group.all_gather_into(list(torch.empty(3, 5)), x, async_op=True).wait()), 2)
    log = logged(group, 0, lambda: group.gather_json(1))
    check_waits(log, 0)
    assert log.collectives == []


@pytest.mark.ranks(4)
def test_a_tree_passes_on_who_was_late():
    group = on_hosts("abcd")
    with mock.patch.object(channel, "FAN", 2):
        for late in (3, 1):
            check_waits(logged(group, late, group.barrier), late)


@pytest.mark.ranks(2)
def test_ranks_are_global_in_a_group_of_another_order():
    group = ol.comm.group_of((1, 0))
    check_waits(logged(group, 0, group.barrier), 0)


@pytest.mark.ranks(3)
def test_a_receiver_waits_for_its_sender():
    group, x = ol.new_group(), torch.ones(2)
    for src in (2, None):
        calls = [lambda src=src: ol.recv(x, src, group), lambda: None, lambda: ol.send(x, 0, group)]
        log = logged(group, 2, calls[ol.rank()])
        if ol.rank() != 1:
            check_waits(log, 2)


@pytest.mark.ranks(2)
def test_a_wait_is_charged_once_and_not_while_the_rank_does_other_work():
    group, x = ol.new_group(), torch.ones(2)

    def queued():
        first = group.all_reduce_(x, async_op=True)
        group.barrier()
        first.wait()

    def overlapped():
        work = group.all_reduce_(x, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        work.wait()

    first, second = logged(group, 1, queued).collectives
    (hidden,) = logged(group, 1, overlapped).collectives
    if ol.rank() == 0:
        assert first.waited > max(NAP / 3, second.seconds, hidden.seconds)


@pytest.mark.ranks(2)
def test_the_profiler_shows_each_call_with_its_size_and_line():
    group, x = ol.new_group(), torch.ones(300)
    ol.all_reduce(x, group=group)  # later calls like it take the fast path
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        line = sys._getframe().f_lineno
        ol.all_reduce(x, group=group)
        time.sleep(NAP * ol.rank())
        ol.broadcast(x[:2], 1, group=group, async_op=True).wait()
        ol.recv(x[:1], 0) if ol.rank() else ol.send(x[:1], 1)
    names = [event.name for event in profile.events() if event.name.startswith("oarlock::")]
    # The late rank may find the call done, or not yet, if a thread makes it.
    assert [name for name in names if ol.rank() == 0 or "wait for" not in name] == [
        f"oarlock::all_reduce 1,200 B at test_timing.py:{line + 1}",
        f"oarlock::broadcast 8 B at test_timing.py:{line + 3}",
        *[f"oarlock::wait for broadcast 8 B at test_timing.py:{line + 3}"] * (1 - ol.rank()),
        f"oarlock::{'recv' if ol.rank() else 'send'} 4 B at test_timing.py:{line + 4}",
    ]


@pytest.mark.ranks(2)
def test_a_static_programs_calls_show_at_the_line_that_runs_it():
    whole = ol.to_static(lambda x: x.full_tensor())
    whole(x := ol.shard_tensor(torch.ones(4), ol.init_mesh(dp=2), [ol.Shard(0)]))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        line, _ = sys._getframe().f_lineno, whole(x)
    assert f"oarlock::all_gather 8 B at test_timing.py:{line}" in [event.name for event in profile.events()]


@pytest.mark.ranks(2)
def test_nothing_is_timed_when_nobody_looks():
    with mock.patch.object(timing.Timing, "__init__", side_effect=AssertionError):
        ol.all_reduce(x := torch.ones(1), async_op=True).wait()
        assert ol.comm.group_of((0, 1)).gather_json(x.item()) == [2, 2]
