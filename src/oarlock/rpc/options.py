"""What a worker is called, and what may be set when it starts."""

import dataclasses

from oarlock.rpc.errors import RpcValueError


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker of the job. `port` is 0 for one that shares a host with all the others, and so opens none."""

    name: str
    rank: int
    ip: str = "127.0.0.1"
    port: int = 0

    @property
    def id(self) -> int:
        """The rank, under PyTorch's name for it."""
        return self.rank


@dataclasses.dataclass(kw_only=True, slots=True)
class RpcBackendOptions:
    """Settings for `init_rpc`. Times are in seconds."""

    num_worker_threads: int = 16
    rpc_timeout: float = 60.0
    init_method: str = "env://"
    init_timeout: float = 300.0
    heartbeat_timeout: float = 4.0
    max_message_bytes: int = 2 << 30

    def check(self) -> None:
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
        if self.init_method != "env://" and not str(self.init_method).startswith("tcp://"):
            raise RpcValueError(
                f"init_rpc: init_method must be 'env://' or 'tcp://HOST:PORT'; got {self.init_method!r}."
            )
