"""A leader/followers thread pool, which reads messages and runs what they ask for.

Waking a thread costs more than a small call, so one thread, the leader, both polls the sockets and runs what
arrives. It promotes a follower before work that is known to be slow or to block, and `watch` replaces it when it is
stuck in work that was not known to be.

A task that makes a call, or waits for one, releases its slot: it counts as blocked, and not against the size of the
pool. That is why nested and mutual calls cannot use the pool up.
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
from oarlock.rpc.transport.spin_wait import Spinner

# A lane is a work queue. These are in order of priority. Each has its own threads, so no lane waits for a later one.
REPLIES, NESTED, CALLS = LANES = range(3)

# Past this many blocked calls, new ones wait, and their callers with them. The first two lanes have no such limit,
# since they are what those calls wait for.
_MAX_BLOCKED = 256
# Replies run callbacks, which may wait for other replies in ways that the pool cannot see.
_MAX_CALLBACKS = 1024
_TASKS_BETWEEN_POLLS = 64
_BURST_SLEEP = 0.001

log = logging.getLogger("oarlock.rpc")


class _Lane:
    def __init__(self, size: int, max_blocked: float = math.inf) -> None:
        self.queue: collections.deque[tuple[Callable[..., None], tuple]] = collections.deque()
        self.running = 0
        self.blocked = 0
        self.size, self.max_blocked = size, max_blocked


class PoolThread:
    """One thread of the pool."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.lane: _Lane | None = None
        self.is_blocked = False
        self.asleep = threading.Lock()
        self.asleep.acquire()
        self.thread = threading.Thread(target=pool.work, args=(self,), name="oarlock-rpc", daemon=True)

    def release_slot(self) -> None:
        lane, pool = self.lane, self._pool
        if lane is None or self.is_blocked:
            return
        with pool.lock:
            self.is_blocked = True
            lane.running -= 1
            lane.blocked += 1
        if lane.queue:
            pool.wake_leader()

    def yield_leadership(self) -> None:
        pool = self._pool
        with pool.lock:
            if pool.leader is self:
                pool.promote()


class Pool:
    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.leader: PoolThread | None = None
        self.epoll = select.epoll()
        self.burst_until = 0.0  # until then, another thread is taken to be making calls one after another
        self._spinner = Spinner()
        self._size = size
        self._lanes = [_Lane(_MAX_CALLBACKS), _Lane(size), _Lane(size, _MAX_BLOCKED)]
        self._threads: set[PoolThread] = set()
        self._followers: list[PoolThread] = []
        self._polling = False
        self._stopped = False
        self._turns = self._turns_seen = 0
        self._wakeups = open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+b", buffering=0)  # noqa: SIM115
        self._readers: dict[int, Callable[[], Any]] = {}
        self.register(self._wakeups.fileno(), select.EPOLLIN, lambda: self._wakeups.read(8))
        # The watcher sleeps on this lock while there is nothing to watch.
        self._watcher_wakeup = threading.Lock()
        self._watcher_wakeup.acquire()
        self._watcher_idle = False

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
        if state.thread.pool_thread is not self.leader:
            self.wake_leader()

    def wake_leader(self) -> None:
        """Make the leader look at the queues. Through the lock, it has either seen them or is seen to be polling."""
        with self.lock:
            polling = self._polling
        if polling:
            with contextlib.suppress(ValueError):  # closed
                self._wakeups.write(b"\1\0\0\0\0\0\0\0")

    def promote(self) -> None:
        """Make another thread the leader. The caller holds the lock."""
        if self._stopped:
            return
        if self._followers:
            self.leader = self._followers.pop()
            self.leader.asleep.release()
        else:
            self.leader = PoolThread(self)
            self._threads.add(self.leader)
            self.leader.thread.start()

    def is_idle(self) -> bool:
        with self.lock:
            return not any(lane.queue or lane.running or lane.blocked for lane in self._lanes)

    def work(self, me: PoolThread) -> None:
        state.thread.pool_thread = me
        streak = 0
        while not self._stopped:
            task = None
            with self.lock:
                self._polling = self._polling and self.leader is not me
                finished = me.lane
                if finished:
                    if me.is_blocked:
                        finished.blocked -= 1
                    else:
                        finished.running -= 1
                    me.lane, me.is_blocked = None, False
                if leading := self.leader is me:
                    self._turns += 1
                    task = self._next(me) if streak < _TASKS_BETWEEN_POLLS else None
                    self._polling = task is None
                elif staying := len(self._followers) < 2 * self._size and not self._stopped:
                    self._followers.append(me)
            if not leading:
                if finished and finished.queue:
                    self.wake_leader()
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
        self._threads.discard(me)

    def _wait(self, finished: _Lane | None) -> list[tuple[int, int]]:
        if finished is self._lanes[REPLIES]:
            # Reading each reply of a burst as it comes would trade the GIL with the caller each time.
            if time.monotonic() < self.burst_until:
                time.sleep(_BURST_SLEEP)
        elif finished and (ready := self._spinner.spin(self.epoll.poll)):
            return ready
        return self.epoll.poll()

    def _next(self, me: PoolThread) -> tuple[Callable[..., None], tuple] | None:
        for lane in self._lanes:
            if lane.queue and lane.running < lane.size and lane.blocked < lane.max_blocked:
                lane.running += 1
                me.lane = lane
                if self._watcher_idle:
                    self._watcher_idle = False
                    self._watcher_wakeup.release()
                return lane.queue.popleft()
        return None

    def watch(self, tick: float, idle_tick: float) -> None:
        """Replace a leader that has been in one task since the last call; then sleep, for longer if all is quiet."""
        with self.lock:
            stalled, self._turns_seen = self._turns == self._turns_seen, self._turns
            if stalled and self.leader and self.leader.lane:
                self.promote()
            is_idle = self._watcher_idle = stalled and self._polling
        if is_idle:
            self._watcher_wakeup.acquire(timeout=idle_tick)
            with self.lock:
                self._watcher_idle = False
                self._watcher_wakeup.acquire(blocking=False)
                self._turns_seen = self._turns
        time.sleep(tick)

    def stop(self, grace: float) -> None:
        """End the threads, and wait up to `grace` seconds for those that are still in a task."""
        with self.lock:
            self._stopped = True
            while self._followers:
                self._followers.pop().asleep.release()
        self._wakeups.write(b"\1\0\0\0\0\0\0\0")
        deadline = time.monotonic() + grace
        for other in list(self._threads):
            if other is not state.thread.pool_thread:
                other.thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self._readers.clear()
        for lane in self._lanes:
            lane.queue.clear()
        self.epoll.close()
        self._wakeups.close()
