"""Two "hosts", which are network namespaces joined by a virtual cable, each running the command that a user types."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def hosts():
    """Command prefixes that enter each host. Nothing outside the two namespaces is touched."""
    holders = []

    def hold(*command):
        """A namespace lives as long as its `cat`, which ends with this process at the latest."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        holders.append(subprocess.Popen([*command, "sh", "-c", "echo ready; exec cat"], **pipes))
        if (line := holders[-1].stdout.readline()) != "ready\n":
            raise OSError(line)
        return ["nsenter", f"--target={holders[-1].pid}", "--user", "--net", "--preserve-credentials"]

    def ip(host, words):
        subprocess.run([*host, "ip", *words.split()], check=True, capture_output=True)

    try:
        try:
            near = hold("unshare", "--map-root-user", "--net")
            far = hold(*near, "unshare", "--net")
            ip(near, f"link add near type veth peer name far netns {holders[1].pid}")
            for number, (host, name) in enumerate([(near, "near"), (far, "far")], 1):
                for words in ("link set lo up", f"address add 10.0.0.{number}/24 dev {name}", f"link set {name} up"):
                    ip(host, words)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces with a veth pair cannot be made here: {error}")
        yield near, far
    finally:
        for holder in holders:
            holder.communicate()


@pytest.mark.slow
def test_two_hosts_and_a_cut_link(hosts, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OARLOCK_", "GLOO_"))}
    environment["HOME"] = str(tmp_path)
    with contextlib.ExitStack() as stack:
        launchers = []
        for number, host in enumerate(hosts):
            command = [*host, sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2"]
            command += ["--nnodes", "2", "--node-rank", str(number), "--master-addr", "10.0.0.1"]
            command += [str(Path(__file__).with_name("two_hosts.py"))]
            log = stack.enter_context(open(tmp_path / f"host{number}.log", "w"))
            launchers.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log))
            stack.callback(launchers[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for launcher in launchers:
                launcher.wait(180)
        statuses = [launcher.poll() for launcher in launchers]
    output = "".join(path.read_text() for path in sorted(tmp_path.glob("host*.log")))
    assert statuses == [0, 0], output
    assert all(f"rank {rank} passed\n" in output for rank in range(4)), output
