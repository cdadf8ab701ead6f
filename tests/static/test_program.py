"""A Program by itself: its text, its checks, and its file."""

import json
import struct
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import oarlock as ol
from oarlock.cli import app
from oarlock.static import ProgramError, trace
from tests.static.common import batches, network, trainer


def small():
    layer = nn.Linear(3, 2, bias=False)

    def forward(x, scale=2):
        y = layer(x).relu()
        ol.broadcast(y, 0)
        return {"y": y.chunk(2)[1] * scale, "rows": len(x)}

    with torch.no_grad():
        return trace(forward, torch.ones(4, 3)), forward


def test_the_text():
    program, forward = small()
    assert str(program).splitlines() == [
        "program forward on rank 0:",
        "  input %x: float32[4, 3]",
        "  state %layer.weight: float32[2, 3]",
        "  %0: float32[3, 2] = aten.t(%layer.weight)",
        "  %1: float32[4, 2] = aten.mm(%x, %0)",
        "  %2: float32[4, 2] = aten.relu(%1)",
        f"  oarlock.broadcast_(%2, group=[0], src=0)  # test_program.py:{forward.__code__.co_firstlineno + 2}",
        "  %3: (float32[2, 2], float32[2, 2]) = aten.split.Tensor(%2, 2)",
        "  %4: float32[2, 2] = aten.mul.Tensor(%3[1], 2)",
        "  return %4",
    ]


def test_a_call_is_checked():
    (program, forward), x = small(), torch.randn(3, 4).t()
    assert_close(program(x), forward(x))
    for args, message in [
        ([torch.ones(5, 3)], r"x must be a plain float32\[4, 3\] on cpu, and is a plain float32\[5, 3\]"),
        ([x.double()], "float64"),
        ([x, x], "takes 1 tensors, and got 2"),
        ([x, 3], r"got \(3\)"),
    ]:
        with pytest.raises(ProgramError, match=message):
            program(*args)
    program, y = trace(lambda batch: batch["a"].sub_(batch["b"]), {"a": x, "b": x.clone()}), torch.ones(4, 3)
    program({"b": torch.full((4, 3), 3.0), "a": y})
    assert (y == -2).all()
    with pytest.raises(ProgramError, match="share memory"):
        program(y, y)


def test_verify_names_the_broken_step():
    def swap(nodes):
        nodes["t"].prepend(nodes["relu"])

    for damage, message in [
        (swap, r"step 0 \(aten.relu.default\) uses a value before it is made"),
        (lambda nodes: nodes["mm"].update_arg(1, nodes["mm"].args[0]), r"step 1 \(aten.mm.default\) cannot take"),
        (lambda nodes: nodes["relu"].meta.update(nodes["t"].meta), r"gives float32\[4, 2\], but is said to give"),
        (lambda nodes: nodes["broadcast_"].update_arg(2, 1), "src=1, which is not in its group"),
        (lambda nodes: setattr(nodes["relu"], "target", print), "which is no operator"),
    ]:
        program = small()[0]
        program.verify()
        steps = [node for node in program.graph.nodes if node.op == "call_function"]
        damage({op.name: node for op, node in zip(program.ops, steps, strict=True)})
        with pytest.raises(ProgramError, match=message):
            program.verify()


def test_a_saved_training_step_goes_on_training(tmp_path):
    model = network(dropout=0.2)
    step, data = ol.to_static(trainer(model, torch.optim.Adam(model.parameters(), 0.05))), batches(5)
    step(data[0]), step(data[1])
    step.program.save(path := tmp_path / "new folder" / "step.program")
    loaded = ol.Program.load(path)
    assert str(loaded) == str(step.program)
    losses = []
    for run in (loaded, step):
        torch.manual_seed(0)
        losses.append([run(x) for x in data[2:]])
    assert_close(*losses, rtol=0, atol=0)


def test_state_keeps_its_dtypes_strides_and_sharing(tmp_path):
    base, odd = torch.arange(40.0)[8:], torch.tensor([1 + 2j], dtype=torch.complex128)
    column, flag, empty = base.view(8, 4)[:, 1], torch.tensor([True, False]), torch.ones(0, 2)

    def function():
        base.add_(1)
        return column.clone(), odd * 1j, flag.where(flag, True), empty + float("inf"), None

    trace(function).save(tmp_path / "p")
    assert_close(ol.Program.load(tmp_path / "p")(), function())


@pytest.mark.ranks(2)
def test_each_rank_loads_its_own_program(tmp_path):
    mesh = ol.init_mesh(tp=2)
    layer = ol.shard_layer(nn.Linear(5, 3), mesh, {"weight": [ol.Shard(1)]})
    f, x = ol.to_static(layer), ol.shard_tensor(torch.randn(2, 5), mesh, [ol.Shard(1)])
    want = f(x).full_tensor()
    f.program.save(tmp_path / str(ol.rank()))
    ol.barrier()
    assert_close(ol.Program.load(tmp_path / str(ol.rank()))(x).full_tensor(), want)
    with pytest.raises(ProgramError, match=f"is rank {1 - ol.rank()}'s program"):
        ol.Program.load(tmp_path / str(1 - ol.rank()))(x)
    with pytest.raises(ProgramError, match="must be a DistTensor"):
        f.program(x.to_local())


@pytest.fixture
def saved(tmp_path):
    small()[0].save(tmp_path / "small.program")
    return tmp_path / "small.program"


def rewrite(path, change, version=1):
    """Edit the graph, and put the checksum right."""
    with safetensors.safe_open(path, "pt") as file:
        body = json.loads(file.metadata()["oarlock program"].split(" ", 2)[2])
    blocks = {name: block.clone() for name, block in safetensors.torch.load_file(path).items()}
    change(body)
    text = json.dumps(body)
    checksum = zlib.crc32(text.encode() + b"".join(blocks[name].numpy().tobytes() for name in sorted(blocks)))
    safetensors.torch.save_file(blocks, path, {"oarlock program": f"{version} {checksum} {text}"})


def refused(path, message):
    with pytest.raises(ProgramError, match=message) as caught:
        ol.Program.load(path)
    assert str(caught.value).startswith(f"{path}: ")


def test_damaged_foreign_and_newer_files(saved):
    data = saved.read_bytes()
    rewrite(saved, lambda body: None, version=2)
    refused(saved, "version '2'.*upgrade oarlock")
    for content, message in [
        (b"", "is empty"),
        (data[:20], "is no oarlock program"),
        (data[:200], "truncated"),
        (data[:-1], "truncated"),
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (data.replace(b"relu", b"tanh"), "checksum"),
        (struct.pack("<Q", 1 << 60) + data[8:], "truncated or damaged"),
        (safetensors.torch.save({"x": torch.ones(1)}), "is no oarlock program"),
    ]:
        saved.write_bytes(content)
        refused(saved, message)
    torch.save({"x": 1}, saved)
    refused(saved, "is no oarlock program")
    refused(saved.parent, "is a folder")
    refused(saved.parent / "absent", "no such file")


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body["steps"][2].__setitem__(0, "builtins.print.default"), "unknown or not allowed"),
        (lambda body: body["steps"][2].__setitem__(0, "aten.from_file.default"), "unknown or not allowed"),
        (lambda body: body["steps"][2].__setitem__(0, "aten.save.default"), "unknown or not allowed"),
        (lambda body: body["steps"][2].__setitem__(2, {"dict": [["x=print()", 1]]}), "has no argument"),
        (lambda body: body["steps"][2].__setitem__(1, [{"value": 7}]), "damaged"),
        (lambda body: body["steps"][2].__setitem__(1, nested(50)), "more than 16 deep"),
        (lambda body: body["inputs"][1][1]["tensor"][1].update(tuple=[1 << 40, 3]), "does not fit in the bytes"),
        (lambda body: body["returns"]["dict"][0]["tuple"][1]["result"].__setitem__(0, 9), "returns output 9"),
        (lambda body: body.pop("outputs"), "damaged"),
    ],
)
def test_a_malformed_graph_is_refused(saved, change, message):
    rewrite(saved, change)
    refused(saved, message)


def test_names_in_a_file_stay_text(saved):
    name, x = "x); raise SystemExit  # \x1b[2J\n", torch.randn(4, 3)
    want = ol.Program.load(saved)(x)
    rewrite(saved, lambda body: (body.update(name=name), body["inputs"][0].__setitem__(0, name)))
    program = ol.Program.load(saved)
    assert_close(program(x), want)
    assert json.dumps(name) in str(program) and "\x1b" not in str(program)


def test_an_operator_of_your_own_must_be_allowed(tmp_path):
    @torch.library.custom_op("static_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(RuntimeError, match="register_fake"):
        trace(twice, torch.ones(2))
    twice.register_fake(torch.empty_like)
    trace(twice, torch.ones(2)).save(tmp_path / "p")
    refused(tmp_path / "p", "static_test.twice.default")
    assert ol.Program.load(tmp_path / "p", allow=["static_test"])(torch.ones(2)).tolist() == [2, 2]


def test_inspect_shows_a_program(saved):
    result = CliRunner().invoke(app, ["inspect", str(saved)])
    assert result.exit_code == 0
    assert all(text in result.output for text in ("float32[4, 3]", "float32[2, 2]", "broadcast_"))


def test_keywords_are_never_mistaken_for_each_other(tmp_path):
    static = ol.to_static(lambda a, b, scale, shift: (a - b) * scale + shift)
    a, b = torch.tensor(5.0), torch.tensor(1.0)
    static(b=b, a=a, scale=2, shift=3)
    static.program.save(tmp_path / "program")
    program = ol.Program.load(tmp_path / "program")
    assert program(a, b).item() == program(b=b, a=a, shift=3, scale=2).item() == 11
    with pytest.raises(ol.static.ProgramError, match="scale=2, shift=3"):
        program(a, b, shift=2, scale=3)


def test_another_array_than_the_traced_one_is_refused():
    values = np.zeros(2000)
    program = ol.static.trace(lambda values: torch.from_numpy(values).sum(), values)
    assert program(values.copy()).item() == 0
    values[1000] = 1
    with pytest.raises(ol.static.ProgramError, match="NumPy"):
        program(values)
