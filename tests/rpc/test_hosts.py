"""Jobs across hosts, which are two network namespaces that the test makes and joins with a virtual cable."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import time

import pytest
import torch

from oarlock import rpc
from oarlock.rpc import state
from tests.rpc.jobs import Process, echo, serve

CLONE_NEWNET = 0x40000000
MASTER = "192.0.2.1:8003"
BRISK = {"heartbeat_timeout": 2}
SECRET = {"OARLOCK_SECRET": "for both hosts"}


def ip(pid, command):
    subprocess.run(["nsenter", "-t", str(pid), "-n", "ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    """The ids of two processes, each holding a namespace."""
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))) or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        command = ["unshare", "-n", "sh", "-c", "echo; read line"]
        holders = [stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1)) for _ in range(2)]
        pids = [holder.pid for holder in holders if holder.stdout.readline()]
        ip(pids[0], f"link add cable type veth peer name cable netns {pids[1]}")
        for number, pid in enumerate(pids, 1):
            for step in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(pid, step)
        yield pids


def on_host(pid, function, *args):
    with open(f"/proc/{pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    return function(*args)


def watch_the_cable(action):
    """Every byte that crosses the cable while `action` runs."""
    seen = []
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.bind(("cable", 0))
        tap.setblocking(False)
        action()
        with contextlib.suppress(BlockingIOError):
            while True:
                seen.append(tap.recv(1 << 17))
    return b"".join(seen)


def drive():
    rpc.init_rpc("w0", 0, 3, MASTER, rpc_backend_options=rpc.RpcBackendOptions(**BRISK))
    assert [worker.ip for worker in rpc.get_all_worker_infos()] == ["192.0.2.1", "192.0.2.1", "192.0.2.2"]
    assert [type(link).__name__ for link in state.agent().connections.links] == ["UnixLink", "UnixLink", "TcpLink"]
    x = torch.randn(1 << 20, requires_grad=True)
    with rpc.autograd.context() as context_id:
        far = rpc.remote("w2", torch.sin, (x,))
        rpc.autograd.backward(context_id, [rpc.rpc_sync("w1", lambda r: r.to_here().sum(), (far,))])
        torch.testing.assert_close(rpc.autograd.get_gradients(context_id)[x], x.detach().cos())
    traffic = watch_the_cable(lambda: rpc.rpc_sync("w2", echo, (b"plain text" * 100,)))
    assert len(traffic) > 2000
    assert b"plain text" not in traffic
    pending = rpc.rpc_async("w2", time.sleep, (2,), timeout=30)
    ip(os.getpid(), "link set cable down")
    with pytest.raises(rpc.WorkerLostError, match=r"'w2'.*cut off"):
        pending.wait()
    assert rpc.rpc_sync("w1", echo, (1,)) == 1
    rpc.shutdown()
    return "done"


def test_a_job_on_two_hosts_is_encrypted_and_survives_a_cut(hosts):
    with (
        Process(on_host, hosts[0], drive, extra=SECRET) as zero,
        Process(on_host, hosts[0], serve, "w1", 1, 3, MASTER, BRISK, extra=SECRET) as one,
        Process(on_host, hosts[1], serve, "w2", 2, 3, MASTER, BRISK, extra=SECRET) as two,
    ):
        assert zero.outcome() == "done"
        assert one.outcome() == two.outcome() == "done"


def serve_under_a_launcher(rank):
    """As under torchrun, where the store is the launcher's and the workers have yet to learn of each other's hosts."""
    store = torch.distributed.TCPStore("192.0.2.1", 8003, is_master=rank == 0, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="192.0.2.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    return serve(f"w{rank}", rank, 2, None)


def test_two_hosts_without_a_secret_are_refused(hosts):
    with Process(on_host, hosts[0], serve, "w0", 0, 2, MASTER) as by_hand:
        assert "will not listen beyond loopback without a secret" in by_hand.outcome()
    with (
        Process(on_host, hosts[0], serve_under_a_launcher, 0) as zero,
        Process(on_host, hosts[1], serve_under_a_launcher, 1) as one,
    ):
        assert "the job spans hosts" in zero.outcome()
        assert "Set OARLOCK_SECRET" in one.outcome()
