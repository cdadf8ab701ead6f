"""What a worker is called, and what may be set when it starts."""

import dataclasses

from oarlock.errors import UnsupportedError
from oarlock.rpc.errors import RpcValueError


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker of the job, as `get_worker_info` returns it.

    Args:
        name: What it passed to `init_rpc`.
        rank: Its rank.
        ip: The address at which it listens.
        port: The TCP port at which other hosts joined it; 0 if it shares a host with all the others, and so opens none.
    """

    name: str
    rank: int
    ip: str = "127.0.0.1"
    port: int = 0

    @property
    def id(self) -> int:
        """The rank, under PyTorch's name for it."""
        return self.rank

    def __str__(self) -> str:
        """As PyTorch prints it."""
        return f"WorkerInfo(id={self.rank}, name={self.name})"


@dataclasses.dataclass(kw_only=True, slots=True)
class RpcBackendOptions:
    """Settings that a worker passes to `init_rpc`. Workers may differ in them. Times are in seconds.

    Args:
        num_worker_threads: How many calls run at once. A call that waits for a call of its own does not count.
        rpc_timeout: For calls that give none; 0 is no limit.
        init_method: "env://", "tcp://HOST:PORT" or "file://PATH": the rendezvous store, which all must share.
        init_timeout: For all workers to join.
        heartbeat_timeout: Silence after which a worker on another host counts as lost, as a stopped one
            on this host does in `shutdown`.
        max_message_bytes: For one call's arguments, or its result. The lower of the two workers' holds.
    """

    num_worker_threads: int = 16
    rpc_timeout: float = 60.0
    init_method: str = "env://"
    init_timeout: float = 300.0
    heartbeat_timeout: float = 4.0
    max_message_bytes: int = 2 << 30

    def set_device_map(self, to: str, device_map: object) -> None:
        """Raise UnsupportedError, whatever `to` and `device_map` are: there is nothing to map."""
        raise UnsupportedError("set_device_map: a GPU's tensor arrives on the receiver's ol.device(). Drop this call.")

    def check(self) -> None:
        """Raise ValueError for a setting that is out of range. `init_rpc` calls this."""
        least = {
            "num_worker_threads": 1,
            "rpc_timeout": 0,
            "init_timeout": 0.1,
            "heartbeat_timeout": 0.1,
            "max_message_bytes": 1 << 16,
        }
        for name, bound in least.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= bound:
                raise RpcValueError(f"init_rpc: {name} must be a number, at least {bound}; got {value!r}.")
        if self.init_method != "env://" and not str(self.init_method).startswith(("tcp://", "file://")):
            raise RpcValueError(
                f"init_rpc: init_method must be 'env://', 'tcp://HOST:PORT' or 'file://PATH'; got {self.init_method!r}."
            )
