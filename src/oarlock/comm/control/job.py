"""One rank's membership of a job: finding the other ranks, and telling them how this one ended."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from oarlock import _torch
from oarlock._util import net, secret
from oarlock.comm.control.sockets import Endpoint
from oarlock.comm.settings import settings
from oarlock.errors import CommError

if TYPE_CHECKING:
    from oarlock.comm.control.watchdog import Wait

EXITED = "exited"
LEAVING = "leaving"
"""The status of a rank that will receive no more, and stays only for messages of its own to be received."""
_STRANGER = f"was refused, since it holds another secret. Set the same {secret.VARIABLE} for every rank."
_SIOCGIFADDR = 0x8915
_UNFINISHED = 30.0  # seconds for which an exiting rank sees its asynchronous calls through
_FAILURE_LINGER = 2.0


def check_reachable(rank: int, info: dict[str, Any]) -> None:
    if net.is_loopback(info["address"]) and info["host"] != net.host_identity():
        raise CommError(
            f"rank {rank} is on another host, and listens on {info['address']}, which only that host can reach."
            " Give the master's address as a number, or set GLOO_SOCKET_IFNAME to the network interface to use."
        )


def own_address(master: str | None, size: int) -> str:
    """Where the other ranks can reach this one."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        return "127.0.0.1"
    if sys.platform == "linux" and (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        import fcntl

        with contextlib.suppress(OSError), socket.socket() as probe:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))[20:24])
    with contextlib.suppress(OSError):
        return net.address_towards(master or socket.gethostname())
    return "127.0.0.1"


class Job:
    def __init__(self, store: dist.Store, rank: int, size: int, address: str, linger: float = 0.0) -> None:
        """A rank that the others need in order to meet outlives them, waiting `linger` seconds for any yet to join."""
        self.store, self.rank, self.size, self.address = store, rank, size, address
        self.host = net.host_identity()
        self.endpoint = Endpoint(rank, size, address)
        self.pid = os.getpid()
        self.unfinished: set[Any] = set()  # asynchronous calls
        self.transports: weakref.WeakSet[Any] = weakref.WeakSet()  # those with threads to end
        self.has_failed = False
        self._linger = linger
        self._left = False
        info = {**self.endpoint.peer_info, "host": self.host}
        store.set(f"peer/{rank}", self.endpoint.key.sign(f"peer/{rank}", info))
        atexit.register(self.leave)
        # A process that multiprocessing forked skips atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self.leave, exitpriority=0)
        if multiprocessing.parent_process() is not None:
            _keep_childs_error()

    def connect_all(self, ranks: Iterable[int], wait: "Wait") -> None:
        """Connect to `ranks`, which need only have started oarlock."""
        delay = 0.001
        while missing := [rank for rank in ranks if rank != self.rank and not self.try_connect(rank)]:
            wait.check(missing)
            time.sleep(delay)
            delay = min(2 * delay, 0.05)

    def try_connect(self, rank: int) -> bool:
        """Try once to connect to `rank`, and find out whether it has ended if that fails."""
        peer = self.endpoint.peers[rank]
        if peer.sockets or peer.gone:
            return bool(peer.sockets)
        info = None
        if entry := self._look_up(f"peer/{rank}"):
            if not (info := self.endpoint.key.verify(f"peer/{rank}", entry)):
                peer.status["ended"], peer.gone = _STRANGER, True
                return False
            check_reachable(rank, info)
            try:
                self.endpoint.connect(rank, info, timeout=2.0)
                return True
            except ConnectionError:
                pass
            except OSError:
                return False
        reason = self._look_up(f"ended/{rank}").decode(errors="replace") or None
        if reason and not entry and self._look_up(f"peer/{rank}"):
            return self.try_connect(rank)  # it came and went between the two looks, and may be a stranger
        if not (info or reason) and _launched_and_gone(rank):
            reason = "ended before it started oarlock"
        if (info or reason) and not peer.sockets:
            peer.status["ended"], peer.gone = reason, True
        return bool(peer.sockets)

    def _look_up(self, key: str) -> bytes:
        try:
            return self.store.get(key) if self.store.check([key]) else b""
        except dist.DistError as error:
            raise CommError(
                f"rank {self.rank} lost the store through which ranks find each other, so the process that held it"
                " (rank 0, or its launcher) has ended or cannot be reached."
            ) from error

    def exit_reason(self, rank: int) -> str | None:
        """How `rank` ended, as a predicate; None while it runs."""
        peer = self.endpoint.peers[rank]
        return peer.status.get("ended") or ("died (killed, crashed or out of memory)" if peer.gone else None)

    def leave(self, at_exit: bool = True) -> None:
        """Tell the others how this rank ended, and disconnect."""
        if self._left or os.getpid() != self.pid:
            return
        self._left = True
        atexit.unregister(self.leave)
        self._finalizer.cancel()
        # An interactive session keeps its last error there too, and has survived it.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if at_exit and isinstance(sys.exception(), Exception | KeyboardInterrupt):
            error = sys.exception()  # multiprocessing's exit handlers run while the error is on its way out
        deadline = time.monotonic() + (_UNFINISHED if error is None else 0)
        for work in list(self.unfinished):
            work.join(0 if work.is_owed else max(deadline - time.monotonic(), 0))
        if error is None and (owed := [work for work in list(self.unfinished) if work.is_owed]):
            self.endpoint.broadcast_status(LEAVING, True)
            for work in owed:
                work.join()
        self.has_failed |= error is not None
        reason = EXITED if error is None else f"raised {type(error).__name__}: {str(error)[:2000]}"
        self.endpoint.broadcast_status("ended", reason)
        with contextlib.suppress(dist.DistError, CommError):
            # Only a rank without a connection reads this, and a store that has gone complains loudly.
            if sum(bool(peer.sockets) for peer in self.endpoint.peers) < self.size - 1 and not self.exit_reason(0):
                self.store.set(f"ended/{self.rank}", reason.encode(errors="replace").decode())
            if self._linger and at_exit:
                self._outlive_the_others(reason)
        # NCCL's shutdown may wait for the other members', so all keep one order.
        for transport in sorted(self.transports, key=lambda each: each.name):
            transport.close()
        self.endpoint.close()

    def _outlive_the_others(self, reason: str) -> None:
        """They may still need the store to form a group; after a failure, only to learn of it."""
        start = time.monotonic()
        running = [rank for rank in range(self.size) if rank != self.rank]
        told, hung_up = set(), False
        limit = settings.timeout if reason == EXITED and not self.has_failed else _FAILURE_LINGER
        while running and time.monotonic() < start + limit:
            time.sleep(0.02)
            for rank in running:
                if rank not in told and self.try_connect(rank):
                    self.endpoint.send_status(rank, "ended", reason)
                    told.add(rank)
            if not hung_up and (hung_up := time.monotonic() > start + _FAILURE_LINGER):
                _torch.distributed.hang_up_gloo()
            late = time.monotonic() > start + self._linger
            running = [rank for rank in running if not self.exit_reason(rank) and (rank in told or not late)]


@functools.cache
def _keep_childs_error() -> None:
    """From Python 3.12.4, multiprocessing prints a child's error and forgets it before any exit handler runs."""
    show = traceback.print_exc

    @functools.wraps(show)
    def print_exc(*args: Any, **kwargs: Any) -> None:
        if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
            sys.last_value = sys.exception()
        show(*args, **kwargs)

    traceback.print_exc = print_exc


def _launched_and_gone(rank: int) -> bool:
    """`oarlock run` keeps each rank's process id, which reveals one that ended before it started oarlock."""
    if "OARLOCK_RUN_ATTEMPT" not in os.environ:
        return False  # on several hosts, a rank may be elsewhere after a restart
    try:
        folder = Path(os.environ["OARLOCK_RUN_FOLDER"])
        os.kill(int((folder / f"rank-{rank}").read_text()), 0)
    except ProcessLookupError:
        return True
    except (KeyError, OSError, ValueError):
        pass
    return False
