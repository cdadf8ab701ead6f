"""Run converted programs on real Paddle. `make test-paddle` names this file; `make test` skips it.

Paddle's servers listen on every interface, so each job gets a network namespace that has loopback alone.
"""

import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.convert.check import check
from oarlock.convert.rules.loading import load_table
from tests.convert import sweep
from tests.convert.running import command

PROGRAMS = Path(__file__).parent / "programs"
OLD, NEW = "2.6.2", "3.3.1"


def python(version):
    return str(Path(__file__).resolve().parents[2] / f".venv-paddle-{version}/bin/python")


def run(interpreter, program, ranks=None):
    """What the ranks print. With no `ranks`, one process is started, and told of no job."""
    settings = [{}]
    if ranks and interpreter == sys.executable:
        common = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 23140}
        settings = [{**common, "RANK": rank} for rank in range(ranks)]
    elif ranks:
        endpoints = [f"127.0.0.1:{23150 + rank}" for rank in range(ranks)]
        common = {"PADDLE_TRAINERS_NUM": ranks, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
        common |= {"PADDLE_MASTER_ENDPOINT": "127.0.0.1:23140"}
        settings = [{**common, "PADDLE_TRAINER_ID": r, "PADDLE_CURRENT_ENDPOINT": e} for r, e in enumerate(endpoints)]
    lines = ["set -e", "trap 'exit 1' TERM", "ip link set lo up"]
    for variables in settings:
        words = ["env", *(f"{name}={value}" for name, value in variables.items()), interpreter, "-u", str(program)]
        lines.append(f"({shlex.join(words)} || kill $$) &")
    lines.append("wait")
    # The process namespace ends every rank with the shell.
    isolated = ["unshare", "--net", "--pid", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*isolated, "bash", "-c", "\n".join(lines)], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    return done.stdout


def converted(program, folder):
    done = command(program, "-o", folder / "out", "--to", "paddle")
    assert done.exit_code == 0, done.output
    return folder / "out" / program.name


@pytest.mark.parametrize("version", [OLD, NEW])
def test_the_table_matches_real_signatures(version):
    assert check(load_table("paddle"), python=python(version)) == []


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("rpc_hello", OLD),
        *((name, version) for name in ("collectives", "manual_allreduce") for version in (OLD, NEW)),
        ("dtensor_basics", NEW),
    ],
)
def test_a_sample_prints_what_is_expected(shared, tmp_path, name, version):
    program = shared / "convert" / f"{name}.py"
    assert run(python(version), converted(program, tmp_path), 2) == program.with_suffix(".expected").read_text()


@pytest.mark.parametrize(
    ("name", "version", "ranks"),
    [
        ("collective_edges", OLD, 2),
        ("collective_edges", NEW, 3),
        ("rpc_edges", OLD, 3),
        ("layouts", NEW, 2),
        ("layouts", NEW, 4),
        ("spawned", NEW, None),
        ("spawned_rpc", OLD, None),
        *(("in_place", version, None) for version in (OLD, NEW)),
    ],
)
def test_a_program_prints_what_it_printed(tmp_path, name, version, ranks):
    program = PROGRAMS / f"{name}.py"
    got, want = run(python(version), converted(program, tmp_path), ranks), run(sys.executable, program, ranks)
    assert want and got.splitlines() == want.splitlines()


@pytest.mark.parametrize(
    ("version", "code", "error"),
    [
        (OLD, "rpc.init_rpc(f'w{rank}')\nif rank: rpc.rpc_sync(0, os._exit, (0,))\nrpc.shutdown()", "abort"),
        (NEW, "dist.init_process_group()\nif rank: dist.recv(torch.ones(1), 0)", "have ended"),
        (NEW, "rpc.init_rpc('w')", "has no RPC"),
        (NEW, "row = (torch.ones(2, requires_grad=True) * 3)[:1]\nrow *= 2", "through a view"),
    ],
)
def test_what_cannot_work_is_an_error_and_no_hang(tmp_path, version, code, error):
    opening = "import os, torch, torch.distributed as dist\nfrom torch.distributed import rpc\n"
    (tmp_path / "a.py").write_text(f"{opening}rank = int(os.environ['RANK'])\n{code}\n")
    program = converted(tmp_path / "a.py", tmp_path)
    with pytest.raises(AssertionError, match=error):
        run(python(version), program, 2)


def close(got, want):
    if isinstance(want, dict):
        return isinstance(got, dict) and got.keys() == want.keys() and close([*got.values()], [*want.values()])
    if isinstance(want, list):
        return isinstance(got, list) and len(got) == len(want) and all(map(close, got, want))
    if isinstance(want, float) and isinstance(got, float):
        return math.isclose(got, want, rel_tol=1e-4, abs_tol=1e-5) or (math.isnan(got) and math.isnan(want))
    return type(got) is type(want) and got == want


def values(interpreter, program):
    return dict(json.loads(line) for line in run(interpreter, program).splitlines() if line.startswith("["))


@pytest.fixture(scope="module")
def unmarked(tmp_path_factory):
    """The expressions that convert with no mark, their values in PyTorch, and the converted program."""
    folder = tmp_path_factory.mktemp("sweep")
    program, cases = folder / "sweep.py", dict(enumerate(sweep.expressions()))
    program.write_text(sweep.program(cases))
    command(program, "--to", "paddle", "--report", folder / "report.json")
    first = sweep.PROGRAM.count("\n") + 1
    marked = {found["line"] - first for found in json.loads((folder / "report.json").read_text())["findings"]}
    program.write_text(sweep.program({n: text for n, text in cases.items() if n not in marked}))
    want = {n: value for n, value in values(sys.executable, program).items() if isinstance(value, list)}
    program.write_text(sweep.program({n: cases[n] for n in want}))
    return cases, want, converted(program, folder)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_an_unmarked_tensor_expression_keeps_its_value(unmarked, version):
    cases, want, program = unmarked
    got = values(python(version), program)
    got |= {n: want[n] for n in want if isinstance(got[n], dict) and sweep.MAY_FAIL.fullmatch(cases[n])}
    wrong = [f"{cases[n]}: {str(got[n])[:200]}, not {str(want[n])[:200]}" for n in want if not close(got[n], want[n])]
    assert len(want) > 2000
    assert not wrong, "\n".join(wrong)
