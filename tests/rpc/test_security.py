"""Strangers are turned away, and the job goes on. Every socket here is one that the test's own workers opened."""

import contextlib
import encodings.idna  # noqa: F401  (another user may be unable to import it)
import json
import os
import pickle
import random
import socket
import struct
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from oarlock import rpc
from oarlock.rpc import state
from oarlock.rpc.transport import connections, link, noise, rendezvous, tcp, unix
from tests.rpc.jobs import TCP, Process, echo, environment, eventually, free_endpoint, job, serve

SECRET = {"OARLOCK_SECRET": "the right one"}


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def call_that_touches(path):
    body = pickle.dumps(Touch(path))
    return link.HEADER.pack(link.CALL, 0, 0, 0, len(body)) + body


def listening():
    """The addresses of this process's listening TCP sockets, in the kernel's hexadecimal."""
    own = {os.path.basename(os.path.realpath(fd)) for fd in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def join_and_list(endpoint):
    rpc.init_rpc("w0", 0, 2, endpoint)
    found = listening(), rpc.rpc_sync("w1", listening)
    rpc.shutdown()
    return found


@pytest.mark.parametrize("extra", [{}, TCP])
def test_once_the_job_has_formed_only_the_store_listens_and_on_loopback(extra):
    endpoint = free_endpoint()
    with Process(join_and_list, endpoint, extra=extra) as zero, Process(serve, "w1", 1, 2, endpoint, extra=extra):
        assert zero.outcome() == (["0100007F"], [])


def test_a_port_is_never_opened_without_a_secret():
    with environment({"OARLOCK_RPC_TRANSPORT": "zmq"}), pytest.raises(ValueError, match="needs OARLOCK_SECRET"):
        rpc.init_rpc("w0")


def ask_for_the_network(endpoint):
    """Skips the check that a worker makes of its own settings, which leaves the others' check of its peer info."""
    connections._host = lambda own: f"{rendezvous.host_identity()}/{own.rank}"
    return serve("w1", 1, 2, endpoint)


def test_another_workers_peer_info_cannot_open_a_port_without_a_secret():
    endpoint = free_endpoint()
    with Process(serve, "w0", 0, 2, endpoint) as zero, Process(ask_for_the_network, endpoint):
        assert "without a secret" in zero.outcome()


def connect_after_strangers(endpoint, folder):
    """Worker w1, which first tries w0's port in every way but the right one."""
    connect = tcp.Network._connect

    def after_strangers(network, peer, is_heartbeat):
        def knock():
            stranger = socket.create_connection((peer.ip, peer.port), 60)
            return stranger, stranger.recv(noise.KEY + noise.TAG, socket.MSG_WAITALL)

        def answer(greeting, rank=1):
            handshake = network._handshake(0)
            handshake.read(greeting)
            return handshake.write(tcp._CLAIM.pack(rank, is_heartbeat))

        assert listening() == ["0100007F"]
        (silent, overheard), (unfinished, greeting) = knock(), knock()
        unfinished.sendall(answer(greeting)[:-1])
        for stray in (
            lambda _: b"GET / HTTP/1.1\r\n\r\n" * 9,
            lambda _: bytes(100),
            lambda _: random.Random(0).randbytes(100_000),
            lambda _: call_that_touches(folder / "a"),
            lambda _: answer(overheard),
            lambda greeting: answer(greeting, rank=0),
            lambda greeting: answer(greeting)[: -noise.TAG] + call_that_touches(folder / "b"),
        ):
            stranger, greeting = knock()
            with stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(stray(greeting))
                assert stranger.recv(1) == b""
        with silent, unfinished:
            return connect(network, peer, is_heartbeat)

    tcp.Network._connect = after_strangers
    rpc.init_rpc("w1", 1, 2, endpoint)
    assert rpc.rpc_sync("w0", echo, (1,)) == 1
    assert not list(folder.iterdir())
    # The same bytes from a worker of the job are unpickled, so the check above can fail.
    state.agent().connections.links[0]._write([call_that_touches(folder / "c")])
    eventually((folder / "c").exists)
    return "done"


def test_strangers_at_the_network_port(tmp_path):
    endpoint = free_endpoint()
    with (
        Process(serve, "w0", 0, 2, endpoint, extra=TCP),
        Process(connect_after_strangers, endpoint, tmp_path, extra=TCP) as one,
    ):
        assert one.outcome() == "done"


def why_lost(rank):
    return state.agent().connections.links[rank].lost


def test_a_message_that_is_changed_repeated_or_dropped_is_not_run(tmp_path):
    with job(5, TCP):
        links = state.agent().connections.links
        for rank, change in (
            (1, lambda record: record[:30] + bytes([record[30] ^ 1]) + record[31:]),
            (2, lambda record: spy.call_args_list[0].args[0]),
            (3, lambda record: b"\0\0" + record),
        ):
            send = links[rank]._send
            with mock.patch.object(links[rank], "_send", side_effect=send) as spy:
                links[rank].send(link.PONG)
                spy.side_effect = lambda record, send=send, change=change: send(change(record))
                with pytest.raises(rpc.WorkerLostError):
                    rpc.rpc_sync(rank, Path.touch, (tmp_path / "a",))
            assert "changed on the way" in rpc.rpc_sync("w4", rpc.rpc_sync, (rank, why_lost, (0,)))
        with mock.patch.object(links[4], "_send"):
            links[4].send(link.PONG)
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync(4, Path.touch, (tmp_path / "a",))
    assert not list(tmp_path.iterdir())


def first_peer_info(endpoint):
    host, port = endpoint.split(":")

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    eventually(is_up)
    store = dist.TCPStore(host, int(port), wait_for_workers=False)
    return store, json.loads(store.get("oarlock/rpc/0/cards").split(maxsplit=1)[1])


def serve_impatiently(*arguments):
    rendezvous._WAIT_AFTER_REFUSING_MASTER = 0.1
    return serve(*arguments)


def test_strangers_while_the_job_forms(tmp_path):
    endpoint = free_endpoint()
    with Process(serve, "w0", 0, 2, endpoint, extra=SECRET) as zero, contextlib.ExitStack() as stack:
        store, info = first_peer_info(endpoint)
        assert SECRET["OARLOCK_SECRET"] not in json.dumps(info)
        store.append("oarlock/rpc/0/cards", b"\n\xff stray\n" + pickle.dumps(Touch(tmp_path / "a")))
        for stray in (b"", b"x", struct.pack("<I32s", 1, b"") + call_that_touches(tmp_path / "b")):
            stranger = stack.enter_context(socket.socket(socket.AF_UNIX))
            stranger.connect(f"\0{info['listener']}")
            if stray:
                socket.send_fds(stranger, [stray], [stranger.fileno()])
        with Process(serve_impatiently, "w1", 1, 2, endpoint, extra={"OARLOCK_SECRET": "another"}) as wrong:
            assert "rank 0 does not hold the same secret" in wrong.outcome()
        with Process(serve, "w1", 1, 2, endpoint, extra=SECRET) as right:
            assert zero.outcome() == right.outcome() == "done"
    assert not list(tmp_path.iterdir())


def serve_as_nobody(*arguments):
    os.setuid(65534)
    return serve(*arguments)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
@pytest.mark.parametrize("stranger", [0, 1])
def test_with_no_secret_another_user_is_shut_out(stranger):
    endpoint, brief = free_endpoint(), {"init_timeout": 60}
    starts = [serve_as_nobody if rank == stranger else serve for rank in range(2)]
    with Process(starts[0], "w0", 0, 2, endpoint, brief), Process(starts[1], "w1", 1, 2, endpoint, brief) as one:
        assert "belongs to another user" in one.outcome()


def connect_as_nobody(endpoint):
    """Skips the check that a worker makes of the other side, which leaves the other side's check of it."""
    unix._check_user = lambda *_: None
    return serve_as_nobody("w1", 1, 2, endpoint)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_the_listener_makes_its_own_check_of_the_user():
    endpoint = free_endpoint()
    with Process(serve, "w0", 0, 2, endpoint), Process(connect_as_nobody, endpoint) as stranger:
        assert "cannot connect to worker 'w0'" in stranger.outcome()
