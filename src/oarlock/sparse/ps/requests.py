"""One call on a shard: sent again after a timeout, and to the next replica once its server is lost."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import rpc
from oarlock.comm.settings import settings
from oarlock.sparse.errors import ServerError
from oarlock.sparse.ps.ring import Ring, alive


def lost_error(role: str, name: str) -> ServerError:
    return ServerError(f"The {role} {name!r} has died or left. Restart the job from its last save.")


def answers(role: str, name: str, timeout: float) -> bool:
    try:
        rpc.rpc_sync(name, os.getpid, timeout=timeout)  # needs no import there, which may take seconds
    except rpc.WorkerLostError as error:
        raise lost_error(role, name) from error
    except TimeoutError:
        return False
    return True


class Request:
    """A call on the first server of `chain` that is alive. One that is `idempotent` is sent again after a timeout."""

    def __init__(
        self,
        ring: Ring,
        chain: Sequence[str],
        function: Callable[..., Any],
        args: tuple,
        timeout: float,
        idempotent: bool = True,
        blocking: bool = False,
    ) -> None:
        self._ring, self._chain, self._function, self._args = ring, chain, function, args
        self._timeout, self._idempotent = timeout, idempotent
        self.worker = self._first = (alive(chain) or chain[-1:])[0]
        # A blocking call is sent by `wait`, which spares waking a thread for its reply.
        self._future = None if blocking and idempotent else self._send(self.worker)

    def _send(self, worker: str) -> Any:
        # If the send queue is full, `wait` sends it. Raising here would leave the step on only some servers.
        with contextlib.suppress(TimeoutError):
            return rpc.rpc_async(worker, self._function, self._args, timeout=self._timeout if self._idempotent else 0)

    def repeat_if_lost(self) -> None:
        """From any thread: the step may have died in its head's queue, and others may be waiting for it."""
        if len(self._chain) > 1 and (left := alive(self._chain)) and left[0] != self._first:
            self._send(left[0])

    def wait(self) -> Any:
        timeout, deadline = self._timeout, time.monotonic() + settings.timeout
        while time.monotonic() < deadline:
            try:
                if self._future is None:
                    return rpc.rpc_sync(self.worker, self._function, self._args, timeout=timeout)
                if self._idempotent or self._is_done_within(self._timeout):
                    return self._future.wait()
            except rpc.WorkerLostError as error:
                if not (left := alive(self._chain)) or left[0] == self.worker:
                    raise lost_error("server", self.worker) from error
                self.worker, self._future = left[0], self._send(left[0])
                continue
            except TimeoutError:
                # Each copy that is stuck keeps one of the server's threads, so retries back off exponentially.
                self._future, timeout = None, 2 * timeout
            self._check_servers()
        raise ServerError(f"The server {self.worker!r} did not finish a call in {settings.timeout:g} s.")

    def _check_servers(self) -> None:
        """A head does not answer while its replica is frozen, so all are asked."""
        if silent := self._ring.expel_silent(alive(self._chain), self._timeout):
            raise ServerError(
                f"The server {silent[0]!r} has not answered in {2 * self._timeout:g} s. If it is only slow, raise the"
                " timeout of the servers. A push that was sent may still be applied: do not repeat it, but call"
                " table.flush()."
            )

    def _is_done_within(self, seconds: float) -> bool:
        assert self._future is not None
        done = threading.Event()
        self._future.add_done_callback(lambda _: done.set())
        return done.wait(seconds)
