"""The threads that read messages and run what they ask for.

Waking a thread costs more than a small call, so one thread, the leader, both waits on the sockets and runs what
arrives. It passes the lead on before work that is known to be slow or to block, and `watch` takes the lead from
it when it is stuck in work that was not known to be.

A task that makes a call, or waits for one, steps aside: it stops counting against the size of the pool. That is
why nested and mutual calls cannot use the pool up.
"""

import collections
import contextlib
import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Any

from oarlock.rpc import state
from oarlock.rpc.transport.spinning import Spinner

# Work queues in lanes, in order of priority. Each has its own threads, so no lane waits for a later one.
REPLIES, NESTED, CALLS = LANES = range(3)

# Past this many calls that have stepped aside, new ones wait, and their callers with them. The first two lanes
# have no such limit, since they are what those calls wait for.
_MOST_ASIDE = 256
# Replies run callbacks, which may wait for other replies in ways that the pool cannot see.
_MOST_CALLBACKS = 1024
_TASKS_BETWEEN_POLLS = 64
_NAP = 0.001

log = logging.getLogger("oarlock.rpc")


class _Lane:
    def __init__(self, size: int, most_aside: float = math.inf) -> None:
        self.queue: collections.deque[tuple[Callable[..., None], tuple]] = collections.deque()
        self.running = 0
        self.aside = 0
        self.size, self.most_aside = size, most_aside


class Runner:
    """One thread of the pool."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.lane: _Lane | None = None
        self.is_aside = False
        self.asleep = threading.Lock()
        self.asleep.acquire()
        self.thread = threading.Thread(target=pool.work, args=(self,), name="oarlock-rpc", daemon=True)

    def step_aside(self) -> None:
        lane, pool = self.lane, self._pool
        if lane is None or self.is_aside:
            return
        with pool.lock:
            self.is_aside = True
            lane.running -= 1
            lane.aside += 1
        if lane.queue:
            pool.kick()

    def hand_over(self) -> None:
        pool = self._pool
        with pool.lock:
            if pool.leader is self:
                pool.promote()


class Pool:
    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.leader: Runner | None = None
        self.epoll = select.epoll()
        self.burst_until = 0.0  # until then, another thread is taken to be making calls one after another
        self._spinner = Spinner()
        self._size = size
        self._lanes = [_Lane(_MOST_CALLBACKS), _Lane(size), _Lane(size, _MOST_ASIDE)]
        self._runners: set[Runner] = set()
        self._sleepers: list[Runner] = []
        self._polling = False
        self._stopped = False
        self._turns = self._turns_seen = 0
        self._kicks = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", buffering=0)  # noqa: SIM115
        self._readers: dict[int, Callable[[], Any]] = {}
        self.register(self._kicks.fileno(), select.EPOLLIN, lambda: self._kicks.read(8))
        # The watcher sleeps on this lock while there is nothing to watch.
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._dozing = False

    def start(self) -> None:
        with self.lock:
            self.promote()

    def register(self, fd: int, events: int, ready: Callable[[], Any]) -> None:
        """Have the leader call `ready`, which must not block, whenever `fd` is ready."""
        self._readers[fd] = ready
        self.epoll.register(fd, events)

    def unregister(self, fd: int) -> None:
        if self._readers.pop(fd, None) and not self.epoll.closed:
            self.epoll.unregister(fd)

    def submit(self, lane: int, task: Callable[..., None], *args: Any) -> None:
        self._lanes[lane].queue.append((task, args))
        if state.thread.runner is not self.leader:
            self.kick()

    def kick(self) -> None:
        """Make the leader look at the queues. Through the lock, it has either seen them or is seen to be polling."""
        with self.lock:
            polling = self._polling
        if polling:
            with contextlib.suppress(ValueError):  # closed
                self._kicks.write(b"\1\0\0\0\0\0\0\0")

    def promote(self) -> None:
        """Make another thread the leader. The caller holds the lock."""
        if self._stopped:
            return
        if self._sleepers:
            self.leader = self._sleepers.pop()
            self.leader.asleep.release()
        else:
            self.leader = Runner(self)
            self._runners.add(self.leader)
            self.leader.thread.start()

    def is_idle(self) -> bool:
        with self.lock:
            return not any(lane.queue or lane.running or lane.aside for lane in self._lanes)

    def work(self, me: Runner) -> None:
        state.thread.runner = me
        streak = 0
        while not self._stopped:
            task = None
            with self.lock:
                self._polling = self._polling and self.leader is not me
                finished = me.lane
                if finished:
                    if me.is_aside:
                        finished.aside -= 1
                    else:
                        finished.running -= 1
                    me.lane, me.is_aside = None, False
                if leading := self.leader is me:
                    self._turns += 1
                    task = self._next(me) if streak < _TASKS_BETWEEN_POLLS else None
                    self._polling = task is None
                elif staying := len(self._sleepers) < 2 * self._size and not self._stopped:
                    self._sleepers.append(me)
            if not leading:
                if finished and finished.queue:
                    self.kick()
                if not staying:
                    break
                me.asleep.acquire()
                continue
            try:
                if task:
                    streak += 1
                    task[0](*task[1])
                else:
                    is_busy, streak = streak >= _TASKS_BETWEEN_POLLS, 0
                    for fd, _ in self.epoll.poll(0) if is_busy else self._wait(finished):
                        if ready := self._readers.get(fd):
                            ready()
            except Exception:
                if not self._stopped:
                    log.exception("An RPC thread met an error that no caller can be told of.")
        self._runners.discard(me)

    def _wait(self, finished: _Lane | None) -> list[tuple[int, int]]:
        if finished is self._lanes[REPLIES]:
            # Reading each reply of a burst as it comes would trade the interpreter's lock with the caller each time.
            if time.monotonic() < self.burst_until:
                time.sleep(_NAP)
        elif finished and (ready := self._spinner.spin(self.epoll.poll)):
            return ready
        return self.epoll.poll()

    def _next(self, me: Runner) -> tuple[Callable[..., None], tuple] | None:
        for lane in self._lanes:
            if lane.queue and lane.running < lane.size and lane.aside < lane.most_aside:
                lane.running += 1
                me.lane = lane
                if self._dozing:
                    self._dozing = False
                    self._alarm.release()
                return lane.queue.popleft()
        return None

    def watch(self, tick: float, doze: float) -> None:
        """Replace a leader that has been in one task since the last call; then sleep, for longer if all is quiet."""
        with self.lock:
            stalled, self._turns_seen = self._turns == self._turns_seen, self._turns
            if stalled and self.leader and self.leader.lane:
                self.promote()
            dozing = self._dozing = stalled and self._polling
        if dozing:
            self._alarm.acquire(timeout=doze)
            with self.lock:
                self._dozing = False
                self._alarm.acquire(blocking=False)
                self._turns_seen = self._turns
        time.sleep(tick)

    def stop(self, patience: float) -> None:
        """End the threads, and wait up to `patience` for those that are still in a task."""
        with self.lock:
            self._stopped = True
            while self._sleepers:
                self._sleepers.pop().asleep.release()
        self._kicks.write(b"\1\0\0\0\0\0\0\0")
        deadline = time.monotonic() + patience
        for runner in list(self._runners):
            if runner is not state.thread.runner:
                runner.thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self._readers.clear()
        for lane in self._lanes:
            lane.queue.clear()
        self.epoll.close()
        self._kicks.close()
