"""Saving, editing and loading a plan, and giving it to the wrong model."""

import json

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.parallel.plans import files
from tests.parallel.planner.common import Stack, line

FORMAT_1 = """{
  "format": "oarlock plan",
  "version": 1,
  "mesh": {
    "dp": 2,
    "tp": 4
  },
  "inputs": {
    "input": ["Shard(0)", "Replicate()"]
  },
  "parameters": {
    "weight": {"placements": ["Replicate()", "Shard(0, groups=3, unit=2)"], "shape": [24, 8]}
  },
  "moves": [
    {"module": "", "op": "add", "call": 1, "operands": [["Shard(0)", "Partial('sum')"]]}
  ],
  "prediction": {
    "seconds": 0.5,
    "memory": 1024,
    "collectives": [
      {"op": "all_reduce", "nbytes": 192, "over": ["dp"], "phase": "backward"}
    ]
  }
}
"""


def load(tmp_path, data):
    path = tmp_path / "plan.json"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return ol.Plan.load(path)


def test_format_1_opens_whole_and_is_written_back_the_same(tmp_path):
    plan = load(tmp_path, FORMAT_1)
    assert plan.mesh == {"dp": 2, "tp": 4} and plan.shapes == {"weight": (24, 8)}
    assert plan.parameters == {"weight": [ol.Replicate(), ol.Shard(0, groups=3, unit=2)]}
    assert plan.inputs == {"input": [ol.Shard(0), ol.Replicate()]}
    assert plan.moves == {("", "add", 1): [[ol.Shard(0), ol.Partial()]]}
    assert plan.prediction.collectives == [("all_reduce", 192, ("dp",), "backward")]
    plan.save(tmp_path / "new" / "again.json")
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == [FORMAT_1]


def test_a_found_plan_and_its_edits_survive(tmp_path):
    model = nn.Sequential()
    model.add_module('odd "näme"\n', Stack())
    plan = ol.plan(model, line(), torch.randn(4, 16))
    plan.save(tmp_path / "plan.json")
    assert ol.Plan.load(str(tmp_path / "plan.json")) == plan
    name = next(iter(plan.parameters))
    plan.parameters[name] = {"tp": ol.Shard(0)}
    plan.save(tmp_path / "plan.json")
    assert ol.Plan.load(tmp_path / "plan.json").parameters[name] == [ol.Shard(0)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t"),
        lambda text: text.replace("Shard(0, groups=3, unit=2)", " ol.Shard(dim=0,unit=2, groups=3) "),
    ],
)
def test_as_editors_save_it(tmp_path, resave):
    assert load(tmp_path, resave(FORMAT_1)) == load(tmp_path, FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FORMAT_1, "", "not JSON"),
        (FORMAT_1, "[" * 100_000, "not JSON"),
        (FORMAT_1, "[]", "not a plan"),
        ('"version": 1', '"version": 2', "format 2.*Upgrade"),
        ('"inputs"', '"input"', "unknown key 'input'"),
        ('"dp": 2', '"dp": 2, "dp": 3', "'dp' stands twice"),
        ('"dp": 2', '"dp": 0', "sizes of 1 or more"),
        ('"dp": 2', '"dp": true', "mesh.dp is true"),
        ('["Shard(0)", "Replicate()"]', '["Shard(0)"]', "inputs.input is .* one placement for each"),
        ("groups=3", "groups=0", "parameters.weight.placements: .* cannot split"),
        ("groups=3", "groups=__import__('os')", "a placement in parameters.weight"),
        ('"placements"', '"placement"', "parameters.weight.placements is missing"),
        ("[24, 8]", '[24, "8"]', "a size in parameters.weight.shape"),
        ('"call": 1', '"call": -1', r"moves\[0\].call is -1"),
        ("'sum'", "'product'", "no reduction"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_file_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(ol.PlanError, match=f"plan.json: .*{message}"):
        load(tmp_path, FORMAT_1.replace(old, new))


def test_paths_that_will_not_do(tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "absent.json"):
        with pytest.raises(ol.PlanError, match="cannot read"):
            ol.Plan.load(path)
    plan = load(tmp_path, FORMAT_1)
    (tmp_path / "folder").mkdir()
    with pytest.raises(ol.PlanError, match="cannot write"):
        plan.save(tmp_path / "folder")
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(ol.PlanError, match="the limit for a plan"):
        ol.Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("model", "mesh", "message"),
    [
        (Stack(depth=3), line(), r"it lacks the parameter blocks.2.norm.weight and 5 more"),
        (Stack(depth=1), line(), r"this one lacks the parameter blocks.1.norm.weight"),
        (Stack(width=8), line(), r"blocks.0.norm.weight has the shape \[16\] there, and \[8\] here"),
        (Stack(), line(4), "made for the mesh tp=2, not for the mesh tp=4"),
        (Stack(), ol.ProcessMesh([[0], [1]], ["tp", "dp"]), "not for the mesh tp=2 x dp=1"),
    ],
)
def test_a_plan_for_another_model_or_mesh_is_refused(model, mesh, message):
    with pytest.raises(ol.PlanError, match=message):
        ol.shard_layer(model, mesh, ol.plan(Stack(), line(), torch.randn(4, 16)))
    assert not any(map(ol.is_dist, model.parameters()))
