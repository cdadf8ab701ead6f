"""`oarlock inspect` on Paddle models and saved programs."""

import torch
from typer.testing import CliRunner

import oarlock as ol
from oarlock.cli import app
from tests.paddle import build


def inspect(path):
    return CliRunner().invoke(app, ["inspect", str(path)])


def test_a_paddle_model(tmp_path):
    result = inspect(build.legacy_mlp(tmp_path / "m"))
    assert result.exit_code == 0
    assert result.output.splitlines() == [
        "Paddle model m.pdmodel (ProgramDesc, Paddle 2.6.2)",
        *("Inputs:", "  x: float32[?, 4]", "Outputs:", "  y: float32[?, 3]"),
        *("Operators (4):", "      2  matmul_v2", "      1  elementwise_add", "      1  tanh"),
        "Not supported: none",
        "Weights: 3 tensors, 48 values, in m.pdiparams",
    ]


def test_what_is_not_supported_is_shown_as_text(tmp_path):
    ops = [build.unary("\x1b[2Jodd", "x", "y"), build.unary("relu", "y", "z", fuse_relu=True)]
    result = inspect(build.save(tmp_path / "m", ops, {"x": [(2,)]}, ["z"]))
    assert result.exit_code == 0
    assert "Not supported:\n  relu: fuse_relu=True\n  the operator '\\x1b[2Jodd'\n" in result.output


def test_a_saved_program(tmp_path):
    function = ol.to_static(lambda x: x.sin() + x.sin().sum())
    function(torch.ones(2, 3))
    function.program.save(tmp_path / "saved")
    result = inspect(tmp_path / "saved")
    assert result.exit_code == 0
    for part in ("Inputs:\n  x: float32[2, 3]\n", "Outputs:\n  float32[2, 3]\n", "1  sum\n"):
        assert part in result.output


def test_a_bad_file_gets_one_line(tmp_path):
    file = build.pir_mlp(tmp_path / "m").with_suffix(".pdiparams")
    file.write_bytes(file.read_bytes()[:-1])
    for path, cause in [(tmp_path, f"{file}: it is truncated"), (tmp_path / "absent", "There is no file")]:
        result = inspect(path)
        assert result.exit_code == 1
        assert result.stderr.startswith(f"oarlock inspect: {cause}") and result.stderr.count("\n") == 1
