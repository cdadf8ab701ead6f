"""Reports and drawings, against what real ranks record and hold."""

import inspect
import re
import runpy
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.layout import Layout
from oarlock.parallel.explain.blocks import draw, grid_of
from tests.oracle import job_mesh, layouts_of
from tests.parallel.planner.common import Stack, held, line, sent

COLUMN_THEN_ROW = {"*.up.*": {"tp": ol.Shard(0)}, "*.down.weight": {"tp": ol.Shard(1)}}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        y = self.layer(x)
        return torch.trace(y)  # <b>has no rule</b>


@pytest.mark.ranks(2, 3, 4)
def test_a_report_tells_what_the_step_then_does():
    mesh = job_mesh()
    model, x = ol.shard_layer(Stack(), mesh, COLUMN_THEN_ROW), torch.randn(6, 16)
    x = ol.shard_tensor(x, mesh, {"dp": ol.Shard(0)}) if mesh.ndim == 2 else x
    report = ol.explain(model, (x,))
    with ol.record() as log:
        _, memory = held(model, lambda: model(x).backward())
    assert sent(report.collectives) == sent(log.collectives) != []
    assert report.memory == pytest.approx(memory, rel=0.01)
    with torch.no_grad():
        assert {collective.phase for collective in ol.explain(model, x).collectives} == {"forward"}


@pytest.mark.ranks(2)
def test_one_rank_alone_may_ask_and_is_told_the_line():
    model, x = ol.shard_layer(Awkward(), job_mesh(), {"layer.*": [ol.Shard(0)]}), torch.randn(8, 8)
    if ol.rank() == 1:
        lines, first = inspect.getsourcelines(Awkward.forward)
        report, place = ol.explain(model, x), f"test_explain.py:{first + len(lines) - 1}"
        assert report.fallbacks == ["trace"]
        assert f"!! FALLBACK trace gathers its operands at {place}" in str(report)
        assert f"all_gather 128 B over tp, forward, for trace at {place}" in str(report)
        assert re.search(r"layer \(Linear\) +weight \[8, 8\] +Shard\(0\) +144 B", str(report))
    for _ in range(4):
        model.layer(x), ol.barrier()


@pytest.mark.ranks(2)
def test_a_backward_collective_has_the_line_of_its_forward_call():
    model = ol.shard_layer(Stack(depth=1), job_mesh(), COLUMN_THEN_ROW)
    report = str(ol.explain(model, torch.randn(2, 16)))
    assert re.search(r"blocks.0.up \(Linear\).*all_reduce 128 B over tp, backward, for linear at common.py:\d+", report)


def test_names_and_source_stay_text(tmp_path):
    name = '<img src=x onerror="alert(1)">\x1b[2J'
    model, x = nn.Sequential(), torch.randn(8, 8)
    model.add_module(name, Awkward())
    mesh = ol.ProcessMesh([0, 1], ["</style><script>"])
    report = ol.explain(model, x, plan=ol.plan(model, mesh, x, pin={"*.layer.*": [ol.Shard(0)]}))
    report.to_html(tmp_path / "report.html")
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert all(key not in ("src", "onerror") and (key != "href" or to[0] == "#") for key, to in attributes)

        handle_data = staticmethod(texts.append)

    Reader().feed((tmp_path / "report.html").read_text())
    assert not {"img", "script", "link"} & set(tags) and "\x1b" not in str(report)
    assert all(part in "".join(texts) for part in (name, "</style><script>", "<b>has no rule</b>"))


@pytest.mark.ranks(3, 4)
def test_each_block_is_drawn_on_the_ranks_that_hold_it():
    mesh, whole = job_mesh(), torch.arange(60.0).view(5, 12)
    for placements in [*layouts_of(whole, mesh)[1:], {"tp": ol.Shard(1, groups=3)}, {"tp": ol.Shard(1, unit=6)}]:
        x = ol.reshard(whole, mesh, placements)
        if ol.Partial() not in x.placements:
            grid = grid_of(x._spec.layout)
            drawn = [
                whole[slice(*rows), slice(*columns)].flatten().tolist()
                for rows, holders in zip(grid.rows, grid.holders, strict=True)
                for columns, ranks in zip(grid.columns, holders, strict=True)
                if ol.rank() in ranks
            ]
            assert sorted(value for block in drawn for value in block) == x.to_local().flatten().tolist()


def test_a_drawing():
    mesh = ol.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
    assert draw(Layout.parse(mesh, (4, 8), [ol.Partial(), ol.Shard(1)])).splitlines() == [
        "         0:4         4:8",
        "    +-----------+-----------+",
        "0:4 | ranks 0,2 | ranks 1,3 |",
        "    +-----------+-----------+",
        "The ranks along dp each hold a partial value, and the tensor is their sum.",
    ]
    assert "goes on for 188 more blocks" in draw(Layout.parse(line(), (200,), [ol.Shard(0, groups=100)]))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3, 4)])
def test_visualize_prints_any_shape(shape, capsys):
    text = ol.visualize(ol.shard_tensor(torch.zeros(shape), line(1), [ol.Replicate()]))
    assert ("no elements" if shape == (0,) else "rank 0") in text and capsys.readouterr().out == text + "\n"
    with pytest.raises(ol.LayoutError, match="takes a DistTensor"):
        ol.visualize(torch.zeros(shape))


def test_the_example_plans_and_writes_its_page(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plan.py", str(tmp_path / "report.html")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "plan.py"), run_name="__main__")
    assert re.search(r"qkv.weight +\[Replicate\(\), Shard\(0, groups=3\)\]", capsys.readouterr().out)
    assert "self.down(F.gelu(self.up(x)))" in (tmp_path / "report.html").read_text()


@pytest.mark.ranks(2)
def test_products_that_every_rank_does_whole_are_marked(tmp_path):
    def chain():
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))

    model = ol.shard_layer(chain(), ol.init_mesh(tp=2), {"0.weight": [ol.Shard(0)], "1.weight": [ol.Shard(1)]})
    report = ol.explain(model, torch.ones(4, 8))
    assert report.repeated == {"2": ("tp",)}
    assert "== REPEATED linear by every rank along tp" in str(report)
    assert "repeated work: 50.0%" in str(report)
    report.to_html(page := tmp_path / f"{ol.rank()}.html")
    assert len(re.findall('<tr id="m\\d" class="repeated">', page.read_text())) == 1
    assert ol.explain(ol.parallelize(chain()), torch.ones(4, 8)).repeated == {}


@pytest.mark.ranks(2, 4)
def test_a_pipeline_has_a_timeline(tmp_path, world):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2)))
    ol.parallelize(model, ol.init_mesh(pp=2, dp=-1), zero=0)
    batch = torch.ones(512, 256, requires_grad=True)
    report = ol.explain(model, batch, microbatches=3, schedule="1f1b")
    lanes = [re.sub(r"(.)\1+", r"\1", lane.replace(".", "")) for lane in re.findall(r"pp \d \|(.*)\|", str(report))]
    assert lanes == ["FfBFbB", "FBfbFB"]
    # With equal stages, the bubble of 1F1B is (stages - 1) / (microbatches + stages - 1).
    assert "idle for 25%" in str(report)
    assert "1 (Linear, begins stage 1)" in str(report)
    assert (report.repeated, report.memory) == ({}, 4 * model[0].weight.nbytes + batch.nbytes // (world // 2))
    ol.explain(model, batch).to_html(page := tmp_path / f"{ol.rank()}.html")
    assert [page.read_text().count(f'class="step {kind}"') for kind in "FBW"] == [8, 8, 4]
    with pytest.raises(ol.PlanError, match="microbatches is 0"):
        ol.explain(model, batch, microbatches=0)
    with pytest.raises(ol.PlanError, match="has no 'pp'"):
        ol.explain(nn.Linear(256, 2), batch, microbatches=2)
