"""Each program prints the same after conversion as it does on Gloo, on every rank."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.running import convert, printed
from tests.ports import free_port

ORIGINALS = Path(__file__).parent / "programs"
DECIMAL = re.compile(r"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert(ORIGINALS, tmp_path_factory.mktemp("programs"))


def assert_same(found, expected):
    """Sums may be added in another order, so decimals are compared as float32."""
    assert expected
    assert DECIMAL.sub("#", found).splitlines() == DECIMAL.sub("#", expected).splitlines()
    for ours, theirs in zip(found.splitlines(), expected.splitlines(), strict=True):
        numbers = [list(map(float, DECIMAL.findall(line))) for line in (ours, theirs)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-5, abs=1e-6), theirs


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("collectives", 3),
        ("dtensors", 2),
        ("tensor_parallel", 2),
        ("checkpoints", 2),
        pytest.param("data_parallel", 4, marks=pytest.mark.slow),
        ("remote_training", 3),
    ],
)
def test_a_converted_program_prints_what_the_original_does(converted, name, size):
    assert (converted / f"{name}.py").read_text() != (ORIGINALS / f"{name}.py").read_text()
    assert_same(*("".join(printed(folder / f"{name}.py", size)) for folder in (converted, ORIGINALS)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [["python"], ["torchrun", "--nproc-per-node", "2", "--master-port", "PORT"], ["oarlock", "run", "-n", "2"]],
    ids=["mp.spawn", "torchrun", "oarlock run"],
)
def test_any_launcher_starts_a_converted_program(converted, launcher):
    def run(folder, tool, *options):
        command = [Path(sys.executable).with_name(tool), *options, folder / "spawned.py", "PORT"]
        command = [str(free_port()) if word == "PORT" else word for word in command]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert_same(run(converted, *launcher), run(ORIGINALS, "python"))
