"""A built wheel and a git URL, each in an empty environment, run from outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = """
import torch, torch.distributed as dist
import oarlock as ol

dist.init_process_group("oarlock")
x = ol.shard_tensor(torch.arange(5.0), ol.init_mesh(dp=2), [ol.Shard(0)])
total = x.sum().item()
if ol.rank() == 0:
    print(total, ol.comm.group_of((0, 1)).transport, "broadcast_" in ol.ops.registry)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_two_ranks(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run(tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", "torch==2.13.0", package)
    (tmp_path / "job.py").write_text(SCRIPT)
    assert run(tmp_path / "env/bin/oarlock", "run", "-n", "2", "job.py") == "10.0 shared memory True\n"
