"""Rendezvous for RPC: each worker appends its signed peer info to a c10d store, and reads the others'.

Anyone who reaches the store can read and write it, so it holds JSON alone, nothing in it is secret, and a line that
is not signed with the job's secret is passed over.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import importlib.util
import json
import os
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from oarlock._util import launch, net, secret
from oarlock.rpc.errors import RpcError, RpcTimeoutError, RpcValueError
from oarlock.rpc.transport.pool import log

# Rises when messages change. They name functions by module, so moving one changes them.
PROTOCOL = 5
# The same in every protocol, so that workers of different versions meet and can report the mismatch.
_PEERS_KEY = "cards"

# How long a job waits for a rank after someone with another secret has claimed it.
_WAIT_AFTER_REFUSAL = 20.0
_WAIT_AFTER_REFUSING_MASTER = 2.0
_TIME_TO_CONNECT = 60.0  # once everyone has joined
_STORE_TIMEOUT = 30.0
_SET_A_SECRET = (
    "Set OARLOCK_SECRET to the same long random string on every host; "
    "`python -c 'import secrets; print(secrets.token_hex(32))'` makes one."
)


@dataclasses.dataclass(frozen=True)
class PeerInfo:
    """What a worker tells the others about itself."""

    rank: int
    world_size: int
    name: str
    host: str  # the same for processes that can share a Unix socket
    listener: str  # the Unix socket's random name, which makes every job's peer infos, and so its keys, new
    ip: str
    script: str
    script_names: list[str]
    limit: int
    heartbeat_timeout: float
    protocol: int = PROTOCOL
    can_encrypt: bool = dataclasses.field(default_factory=lambda: importlib.util.find_spec("cryptography") is not None)


def host_identity() -> str:
    return hashlib.sha256(net.host_identity(("net",)).encode()).hexdigest()[:32]


class Rendezvous:
    """This worker's part in forming a job."""

    def __init__(self, rank: int, world_size: int, endpoint: str | None, timeout: float) -> None:
        self.rank, self.world_size = rank, world_size
        self.has_secret = bool(secret.of_job())
        self.deadline = time.monotonic() + min(timeout, 1e6)
        self.peers: list[PeerInfo] = []
        self.ip = "127.0.0.1"
        self.store: Any = None
        self._timeout = timeout
        self._prefix = f"oarlock/rpc/{launch.attempt()}"
        self._key = secret.Key().raw
        if world_size > 1:
            self._open_store(endpoint)

    def derive(self, purpose: str) -> bytes:
        """32 bytes that only this job's workers know, given that it has a secret."""
        return hmac.digest(self._key, purpose.encode(), "sha256")

    def exchange(self, own: PeerInfo) -> None:
        """Publish this worker's `own` info, wait for everyone's, and check that they make one job."""
        self.peers = [own]
        if self.store is not None:
            with self._store_errors():
                self.peers = self._gather_peers(own)
        self.deadline = time.monotonic() + _TIME_TO_CONNECT
        self._key = self.derive(json.dumps([dataclasses.asdict(peer) for peer in self.peers]))
        self._prefix += f"/{self.derive('prefix').hex()[:16]}"
        if problem := self._problem():
            # The store may live in this process, and the others should get this error, not a broken connection.
            with contextlib.suppress(RuntimeError):
                give_up = time.monotonic() + 5
                self.store.add(f"{self._prefix}/told", 1)
                while self.store.add(f"{self._prefix}/told", 0) < len(self.peers) and time.monotonic() < give_up:
                    time.sleep(0.01)
            raise RpcValueError(f"init_rpc: {problem}")

    def share_port(self, port: int) -> list[int]:
        """Publish the port that this worker listens on, and return every worker's."""
        with self._store_errors():
            self._publish("ports", {"rank": self.rank, "port": port})
            for _ in self._attempts():
                ports = {line["rank"]: line["port"] for line, signed in self._read("ports") if signed}
                if len(ports) == self.world_size:
                    return [ports[rank] for rank in range(self.world_size)]
        raise RpcTimeoutError("init_rpc: some workers joined the job but opened no port. Did they fail?")

    def leave_store(self) -> None:
        """Let go of the store. If it lives in this process it ends, and the next job at its port gets a new one."""
        self.store = None

    def _problem(self) -> str | None:
        for field, fix in [
            ("protocol", "Install the same version of oarlock everywhere."),
            ("world_size", "Give each the same."),
        ]:
            values = {peer.name: getattr(peer, field) for peer in self.peers}
            if len(set(values.values())) > 1:
                return f"the workers disagree on {field}: {values}. {fix}"
        if [peer.rank for peer in self.peers] != list(range(self.world_size)):
            return f"the store lists ranks {[peer.rank for peer in self.peers]} for a job of {self.world_size}."
        first: dict[str, int] = {}
        for peer in self.peers:
            if first.setdefault(peer.name, peer.rank) != peer.rank:
                return (
                    f"ranks {first[peer.name]} and {peer.rank} are both named {peer.name!r}. "
                    "Worker names must be unique: put the rank in the name."
                )
        bare = [peer.name for peer in self.peers if not peer.can_encrypt]
        if bare and len({peer.host for peer in self.peers}) > 1:
            return f"calls between hosts are encrypted, which {bare} cannot do. Run `pip install cryptography` there."
        # Without a secret anyone can write peer info and derive the network's key, so none may lead to an open port.
        if not self.has_secret and any(peer.host != host_identity() for peer in self.peers):
            return f"the job spans hosts, and will not listen beyond loopback without a secret. {_SET_A_SECRET}"
        # What follows a slash sets apart workers that use TCP although they share a host.
        spans_hosts = len({peer.host.partition("/")[0] for peer in self.peers}) > 1
        if spans_hosts and (hidden := [peer.name for peer in self.peers if net.is_loopback(peer.ip)]):
            return (
                f"the job spans hosts, but {hidden} reach the master over loopback, so their own address is not "
                "known. Give the master's address on the network, or set OARLOCK_RPC_HOST to each host's."
            )
        return None

    def _gather_peers(self, own: PeerInfo) -> list[PeerInfo]:
        mine = dataclasses.asdict(own)
        self._publish(_PEERS_KEY, mine)
        refused: dict[int, float] = {}
        missing = list(range(self.world_size))
        for _ in self._attempts():
            lines = list(self._read(_PEERS_KEY))
            # A store can outlast a job. Each rank's first entry is the first job's (epoch 0), and so on.
            by_rank: dict[int, list[dict]] = {}
            for line in (line for line, signed in lines if signed):
                by_rank.setdefault(line["rank"], []).append(line)
            if mine not in by_rank.get(self.rank, []):
                raise RpcError("init_rpc: something else has overwritten the job's entries in the store.")
            epoch = by_rank[self.rank].index(mine)
            if epoch and any(len(by_rank.get(rank, [])) < epoch for rank in range(by_rank[self.rank][0]["world_size"])):
                holder = by_rank[self.rank][epoch - 1]["name"]
                raise RpcValueError(f"init_rpc: rank {self.rank} is taken by {holder!r}.")
            peers = [_as_peer_info(found[epoch]) for _, found in sorted(by_rank.items()) if len(found) > epoch]
            missing = sorted(set(range(self.world_size)) - {peer.rank for peer in peers})
            if not missing or any(peer.world_size != self.world_size for peer in peers):
                return peers
            for rank in (rank for rank in missing if any(not ok and line["rank"] == rank for line, ok in lines)):
                if rank not in refused:
                    refused[rank] = time.monotonic()
                    log.warning("init_rpc: refused a process that claims rank %d with another OARLOCK_SECRET.", rank)
                if time.monotonic() - refused[rank] > (_WAIT_AFTER_REFUSAL if rank else _WAIT_AFTER_REFUSING_MASTER):
                    raise RpcError(
                        f"init_rpc: rank {rank} does not hold the same secret as this worker. {_SET_A_SECRET}"
                    )
        raise RpcTimeoutError(
            f"init_rpc: ranks {missing} of {self.world_size} did not join in {self._timeout:g} s. "
            "Every rank must call init_rpc, with the same master address and secret."
        )

    def _publish(self, key: str, line: dict) -> None:
        text = json.dumps(line)
        self.store.append(f"{self._prefix}/{key}", f"\n{self.derive(text).hex()} {text}\n")

    def _read(self, key: str) -> Iterator[tuple[dict, bool]]:
        """Each line that claims a rank, and whether it bears this job's signature."""
        for raw in self.store.get(f"{self._prefix}/{key}").split(b"\n"):
            signature, _, text = raw.partition(b" ")
            try:
                line = json.loads(text)
                signed = hmac.compare_digest(signature, self.derive(text.decode()).hex().encode())
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and isinstance(line.get("rank"), int):
                yield line, signed

    def _attempts(self) -> Iterator[None]:
        pause = 0.002
        while time.monotonic() < self.deadline:
            yield
            time.sleep(pause)
            pause = min(pause * 1.5, 0.1)

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise RpcError(
                "init_rpc: the rendezvous store went away while the job formed. Rank 0 or the launcher has failed; "
                f"its own error says why. ({str(error).splitlines()[0]})"
            ) from None

    def _open_store(self, endpoint: str | None) -> None:
        if str(endpoint).startswith("file://"):
            self.ip = _resolve(os.environ.get("OARLOCK_RPC_HOST") or self.ip)
            with self._store_errors():
                self.store = dist.FileStore(urllib.parse.urlparse(str(endpoint)).path, self.world_size)
            return
        launcher = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
        if endpoint is None and not all(launcher):
            raise RpcValueError(
                "init_rpc: the workers have no address to meet at. Pass master_endpoint='127.0.0.1:8003', "
                "set MASTER_ADDR and MASTER_PORT, or start them with `oarlock run`."
            )
        host, port = _split(f"{launcher[0]}:{launcher[1]}" if endpoint is None else endpoint)
        master = _resolve(host)
        is_launchers = str(port) == launcher[1] and launcher[0] is not None and master == _resolve(launcher[0])
        hosted = is_launchers and net.launcher_has_store()
        if not (hosted or self.has_secret or net.is_loopback(master)):
            raise RpcValueError(
                f"init_rpc: {host} is not a loopback address, and a job will not listen beyond loopback without a "
                f"secret. On one host, use 127.0.0.1. {_SET_A_SECRET}"
            )
        self.ip = _resolve(os.environ.get("OARLOCK_RPC_HOST") or _address_towards(master, port))
        if self.rank == 0 and not hosted:
            self.store = _host_store(master, port)
            return
        for _ in self._attempts():
            with contextlib.suppress(OSError):
                net.check_port(master, port, 5.0)
                break
        else:
            raise RpcTimeoutError(
                f"init_rpc: nothing answered at {host}:{port} in {self._timeout:g} s. Is rank 0 running there?"
            )
        with self._store_errors():
            self.store = net.connect_store(master, port, _STORE_TIMEOUT)


def _as_peer_info(line: dict) -> PeerInfo:
    # Peer info of another protocol may have other fields, and must get as far as the error that says so.
    fields: dict[str, Any] = {field.name: line.get(field.name) for field in dataclasses.fields(PeerInfo)}
    return PeerInfo(**fields)


def _split(endpoint: str) -> tuple[str, int]:
    host, _, port = str(endpoint).strip().removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise RpcValueError(f"init_rpc: the master's address must be HOST:PORT, like 127.0.0.1:8003; got {endpoint!r}.")
    return host.strip("[]"), int(port)


def _resolve(host: str) -> str:
    try:
        return net.resolve(host)
    except (OSError, UnicodeError) as error:
        raise RpcValueError(f"init_rpc: cannot find the address of {host!r}: {error}") from None


def _address_towards(ip: str, port: int) -> str:
    try:
        return net.address_towards(ip, port)
    except OSError as error:
        raise RpcError(f"init_rpc: this host has no route to the master, {ip}: {error}") from None


def _host_store(ip: str, port: int) -> dist.Store:
    """Serve the store on `ip` alone, or share the one that a process group in this process serves."""
    try:
        listener = net.listen(ip, port)
    except OSError as error:
        if _listens_here(port):
            return net.connect_store(ip, port, _STORE_TIMEOUT)
        raise RpcError(
            f"init_rpc: rank 0 cannot listen on {ip}:{port}: {error.strerror}. "
            "Choose a free port, and an address of rank 0's host."
        ) from None
    return net.serve_store(ip, port, listener, _STORE_TIMEOUT)


def _listens_here(port: int) -> bool:
    """Whether it is this process that listens on `port`, as rank 0 of a process group does."""
    own = {os.path.basename(os.path.realpath(fd)) for fd in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" and f"socket:[{row[9]}]" in own for row in rows)
