"""The loader, the validator and the registration, on the real file and on a small registry with list arguments."""

import functools
from pathlib import Path

import pytest
import torch
import yaml
from torch.fx.experimental.proxy_tensor import make_fx

from oarlock import ops
from oarlock.ops.infer import output_lods
from oarlock.ops.library import Registry
from oarlock.ops.loader import load
from oarlock.ops.reference import page

TABLE = """
version: 1
ops:
  - op: pull
    args: (Tensor[] ids, Tensor w, int width=11, bool scale=true, str[] names=[])
    returns: (Tensor[] out)
    effects: [reads_table]
    infer: {out: {like: ids, append: width, dtype: float32, lod: ids}}
    backward: {op: push, always: true}
    legacy:
      - {name: pull_v0, inputs: {ids: Ids, w: W}, outputs: {out: Out}, attrs: {width: EmbeddingDim}}
  - op: push
    args: (Tensor[] ids, Tensor w, Tensor[] out_grad, int width=11, bool scale=true, str[] names=[])
    effects: [writes_table]
  - op: shift
    args: (Tensor x, float by=1.0)
    returns: (Tensor out)
    infer: {out: {like: x}}
  - op: shift_
    args: (Tensor x, float by=1.0)
    inplace: {writes: x, of: shift}
"""
pushes = []


@functools.cache
def table():
    registry = Registry(load(TABLE), namespace="oarlock_test")

    @registry.implements("pull")
    def pull(ids, w, width=11, scale=True, names=()):
        return [slot.unsqueeze(-1) * torch.ones(width) for slot in ids]

    @registry.implements("push")
    def push(ids, w, out_grad, width=11, scale=True, names=()):
        pushes.append((ids, out_grad, width, scale, names))

    registry.implements("shift")(lambda x, by=1.0: x + by)
    return registry


def test_backward_runs_though_ids_carry_no_gradient():
    ids = [torch.tensor([[1], [2]]), torch.tensor([5, 6, 7])]
    pushes.clear()
    first, second = table().operators["pull"](ids, torch.zeros(3), 3, names=["a", "b"])
    assert (first.shape, second.shape) == ((2, 1, 3), (3, 3))
    cotangent = torch.randn(3, 3)
    second.backward(cotangent)
    ((pushed_ids, gradients, *attributes),) = pushes
    torch.testing.assert_close([pushed_ids, gradients], [ids, [torch.zeros(2, 1, 3), cotangent]])
    assert attributes == [3, True, ["a", "b"]]
    with torch.no_grad():
        assert not table().operators["pull"](ids, torch.zeros(3))[0].requires_grad


def test_a_trace_infers_shapes_and_keeps_the_push():
    pull, push = table().operators["pull"], table().operators["push"]
    traced = make_fx(lambda ids, w: pull([ids], w)[0].sum().backward(), tracing_mode="fake")
    graph = traced(torch.tensor([[1], [2]]), torch.zeros(11)).graph
    graph.eliminate_dead_code()
    (node,) = graph.find_nodes(op="call_function", target=pull)
    assert [(x.shape, x.dtype) for x in node.meta["val"]] == [((2, 1, 11), torch.float32)]
    assert len(graph.find_nodes(op="call_function", target=push)) == 1


def test_opcheck_passes_with_lists():
    torch.library.opcheck(table().operators["pull"], ([torch.tensor([1, 2])], torch.zeros(11, requires_grad=True)))


def test_lod_follows_the_ids():
    assert output_lods(table()["pull"], {"ids": [None, [0, 2, 3]]}) == {"out": [None, [0, 2, 3]]}
    assert output_lods(table()["shift"], {"x": [0, 2]}) == {"out": None}


def test_a_missing_backward_or_implementation_is_an_error():
    with pytest.raises(NotImplementedError, match="shift has no backward"):
        table().operators["shift"](torch.ones((), requires_grad=True)).backward()
    with pytest.raises(ops.RegistryError, match="entry shift_: no implementation"):
        table().operators["shift_"](torch.ones(()))


@pytest.mark.parametrize(
    ("changed", "field", "old", "new", "message"),
    [
        ("push", "args", "int width=11", "int width=12", "entry pull: backward push .* default that disagrees"),
        ("push", "args", "int width=11", "float width=11", "entry pull: backward push .* type that disagrees"),
        ("push", "args", "int width=11, ", "", "entry pull: backward push does not take the argument width"),
        ("push", "args", "Tensor w", "Tensor v", "entry pull: backward push takes 'v'"),
        ("push", "args", "Tensor[] out_grad, ", "", "entry pull: .* does not take the argument out_grad"),
        ("push", "args", "Tensor[] ids, Tensor w", "Tensor w, Tensor[] ids", "entry pull: .* the order must be"),
        ("push", "args", "int width=11, bool scale=true", "bool scale=true, int width=11", "entry pull: .* order"),
        ("pull", "backward", "'push'", "'shove'", "entry pull: its backward 'shove' is not declared"),
        ("pull", "backward", "True", "False", "entry pull: .* needs `always: true`"),
        ("pull", "backward", "True", "True, 'gives': ['w']", "entry pull: .* gradients of \\['w'\\]"),
        ("pull", "legacy", "'ids'", "'idz'", "entry pull: legacy pull_v0 names 'idz' under inputs"),
        ("pull", "legacy", "'width'", "'dim'", "entry pull: legacy pull_v0 names 'dim' under attrs"),
        ("pull", "legacy", "'out'", "'result'", "entry pull: legacy pull_v0 names 'result' under outputs"),
        ("pull", "legacy", ", 'w': 'W'", "", "entry pull: legacy pull_v0 leaves out w"),
        ("pull", "infer", "'width'", "'scale'", "entry pull: infer.out: 'scale' is no int"),
        ("pull", "infer", "float32", "load", "entry pull: infer.out: 'load' is no dtype"),
        ("pull", "infer", "'like': 'ids'", "'like': 'w'", "entry pull: infer.out: 'w' is no Tensor"),
        ("pull", "infer", "'lod'", "'lods'", "entry pull: infer.out has the unknown field 'lods'"),
        ("pull", "effects", "reads_table", "reads", "entry pull: the effect 'reads'"),
        ("shift", "args", "float by=1.0", "double by", "entry shift: cannot read 'double by'"),
        ("shift", "args", "1.0", "true", "entry shift: the default true of by is no float"),
        ("shift_", "args", "1.0", "2.0", "entry shift_: its arguments differ"),
        ("shift_", "inplace", "'x'", "'by'", "entry shift_: it writes 'by'"),
        ("shift_", "op", "shift_", "shift", "entry shift: it is declared twice"),
    ],
)
def test_the_validator_names_the_entry(changed, field, old, new, message):
    document = yaml.safe_load(TABLE)
    (entry,) = [entry for entry in document["ops"] if entry["op"] == changed]
    assert old in repr(entry[field])
    entry[field] = yaml.safe_load(repr(entry[field]).replace(old, new))
    with pytest.raises(ops.RegistryError, match=message):
        load(yaml.safe_dump(document))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("{", "not YAML"),
        ("{version: 2, ops: []}", "has version 2"),
        ("{version: 1, ops: [], ops: []}", "repeats a key"),
        ("{version: 1, ops: [{op: a}]}", "entry a: the entry lacks args"),
    ],
)
def test_a_malformed_file_is_refused(text, message):
    with pytest.raises(ops.RegistryError, match=message):
        load(text)


@pytest.mark.parametrize(
    "function",
    [lambda x: 0, lambda x, by: 0, lambda x, by=2.0: 0, lambda y, by=1.0: 0, lambda x, *, by=1.0: 0, lambda *x: 0],
)
def test_an_implementation_with_another_signature_is_refused(function):
    with pytest.raises(ops.RegistryError, match="entry shift: the signature of its implementation"):
        table().implements("shift")(function)


def test_the_reference_page_is_current():
    written = (Path(__file__).resolve().parents[2] / "docs" / "registry.md").read_text()
    assert written == page(ops.registry), "run: python -m oarlock.ops.reference > docs/registry.md"
