"""Convert programs with the real command, and run them on ranks that were started by hand."""

import contextlib
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.comm.jobs import succeed_by_hand


def convert(source, output):
    """Convert a folder, none of whose lines may need a mark."""
    command = [Path(sys.executable).with_name("oarlock"), "convert", source, "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Path(output)


def printed(program, size, *arguments):
    """What each rank of a job prints. Its working folder is a new one, shared by all."""

    def run(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        os.chdir(folder)
        sys.path.insert(0, str(program.parent))
        sys.argv[1:] = arguments
        with open(f"{rank}.printed", "w", buffering=1) as file, contextlib.redirect_stdout(file):
            runpy.run_path(str(program), run_name="__main__")

    with tempfile.TemporaryDirectory() as folder:
        succeed_by_hand(size, run, GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size))
        return [Path(folder, f"{rank}.printed").read_text() for rank in range(size)]
