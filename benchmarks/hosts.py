"""Two "hosts" for a benchmark: network namespaces joined by a virtual cable. Nothing outside them is touched."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

CABLE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")


@contextlib.contextmanager
def two_hosts() -> Iterator[list[list[str]]]:
    """Command prefixes that enter each host."""
    with contextlib.ExitStack() as stack:
        pids: list[int] = []

        def hold(*command: str) -> list[str]:
            """A namespace lives as long as its `cat`, which ends with this process at the latest."""
            holder = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
            if not stack.enter_context(holder).stdout.readline():
                sys.exit("Network namespaces cannot be made here.")
            pids.append(holder.pid)
            return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

        def ip(host: list[str], words: str) -> None:
            subprocess.run([*host, "ip", *words.split()], check=True)

        near = hold("unshare", "--map-root-user", "--net")
        far = hold(*near, "unshare", "--net")
        ip(near, f"link add {CABLE} type veth peer name {CABLE} netns {pids[1]}")
        for host, address in zip((near, far), ADDRESSES, strict=True):
            for words in ("link set lo up", f"address add {address}/24 dev {CABLE}", f"link set {CABLE} up"):
                ip(host, words)
        yield [near, far]


def on_two_hosts(ranks_a_host: int) -> None:
    """Start this script again under `oarlock run` on each host, unless it is one of the ranks already."""
    if "RANK" in os.environ:
        torch.set_num_threads(1)
        return
    shared = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": CABLE, "OARLOCK_SECRET": secrets.token_hex(32)}
    run = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", str(ranks_a_host)]
    run += ["--nnodes", "2", "--master-addr", ADDRESSES[0]]
    with two_hosts() as hosts:
        launchers = [
            subprocess.Popen([*host, *run, "--node-rank", str(number), *sys.argv], env=os.environ | shared)
            for number, host in enumerate(hosts)
        ]
        sys.exit(any([launcher.wait() for launcher in launchers]))  # noqa: C419 (it waits for both)


def cable_bytes() -> int:
    """What has crossed the cable so far, both ways, with its packets' headers."""
    counts = Path("/proc/self/net/dev").read_text().partition(f"{CABLE}:")[2].split()
    return int(counts[0]) + int(counts[8])
