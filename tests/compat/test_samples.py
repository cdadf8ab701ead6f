"""The outside sample programs convert with no mark, and print what PyTorch printed."""

import pytest

from tests.compat.running import convert, printed

NAMES = [
    "checkpoint",
    "collectives",
    "ddp_digits",
    "dist_autograd",
    "dtensor_basics",
    "fully_shard",
    "manual_allreduce",
    "rpc_hello",
    "rref_param_server",
]


@pytest.fixture(scope="module")
def converted(shared, tmp_path_factory):
    return convert(shared / "convert", tmp_path_factory.mktemp("samples"))


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_prints_what_is_expected(shared, converted, name):
    program = converted / f"{name}.py"
    kept = [line for line in program.read_text().splitlines() if "torch.distributed" in line and "import" in line]
    assert kept == ["from torch.distributed.fsdp import fully_shard"] * (name == "fully_shard")
    assert "".join(printed(program, 2)) == (shared / "convert" / f"{name}.expected").read_text()
