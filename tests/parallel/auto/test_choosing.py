"""What `ol.parallelize` chooses for the ranks and the memory at hand, and what it says."""

import copy
import re

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.parallel.auto import memory, parallelism_of, recompute
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, assert_trains_alike, gradients, printed
from tests.parallel.zero.common import held_bytes

WEIGHTS = 4 * 2 * 64 * 64


def wide(device="cpu"):
    return nn.Sequential(*(nn.Linear(64, 64, bias=False, device=device) for _ in range(2)))


def chosen(model, **options):
    found = parallelism_of(ol.parallelize(model, **options))
    return dict(zip(found.mesh.dim_names, found.mesh.shape, strict=True)), found.zero


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("copies", "stage"), [(4, 0), (3.9, 1), (3, 1), (2.9, 2), (2.4, 3), (2, 3)])
def test_the_lowest_stage_that_fits_is_chosen_and_does_fit(copies, stage):
    model = wide()
    assert chosen(model, memory=copies * WEIGHTS) == ({"dp": 2}, stage)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 64)).sum().backward()
    optimizer.step()
    state = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values()) if t.ndim]
    assert held_bytes(state) <= copies * WEIGHTS


@pytest.mark.ranks(2)
def test_the_examples_activations_count():
    saved = 2 * 4 * (128 // 2) * 64
    assert chosen(wide(), example=torch.ones(128, 64), memory=4 * WEIGHTS + saved) == ({"dp": 2}, 0)
    assert chosen(wide(), example=torch.ones(128, 64), memory=4 * WEIGHTS + saved - 1) == ({"dp": 2}, 1)


@pytest.mark.ranks(4)
def test_ranks_that_the_batch_cannot_keep_busy_split_the_layers():
    sizes = [chosen(wide(), example=torch.ones(rows, 64))[0] for rows in (4, 3, 1)]
    assert sizes == [{"dp": 4}, {"dp": 2, "tp": 2}, {"dp": 1, "tp": 4}]


@pytest.mark.ranks(2)
def test_no_rank_is_given_all_of_a_model_on_meta_unless_that_is_asked():
    assert chosen(wide("meta")) == chosen(wide("meta"), mesh=ol.init_mesh(dp=2)) == ({"dp": 2}, 3)
    assert chosen(wide("meta"), zero=0) == ({"dp": 2}, 0)


@pytest.mark.ranks(2)
def test_the_first_rank_says_what_was_chosen_unless_a_mesh_was_given():
    with printed() as lines:
        ol.parallelize(ol.parallelize(wide()))
        ol.parallelize(wide(), ol.init_mesh(tp=2))(torch.ones(2, 64))
    assert ["dp=2, zero=0" in line and "128.0 KiB" in line for line in lines] == [True] * (ol.rank() == 0)


@pytest.mark.ranks(2)
def test_the_rank_with_least_memory_decides():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_of_host", lambda: 2 * [100 * WEIGHTS, 6 * WEIGHTS][ol.rank()])
        assert chosen(wide()) == ({"dp": 2}, 1)
        # Adam would not fit, but the model may be meant only to run.
        patch.setattr(memory, "_of_host", lambda: 2 * WEIGHTS)
        assert chosen(wide()) == ({"dp": 2}, 3)
        patch.setattr(memory, "_of_host", lambda: WEIGHTS // 2)
        with pytest.raises(ol.PlanError, match="does not fit"):
            chosen(wide())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("example", [None, torch.ones(8, 64)])
def test_a_model_that_cannot_fit_says_how_much_memory_would_do(example):
    with pytest.raises(ol.PlanError, match="does not fit in 1000 bytes a rank, on 2 ranks") as caught:
        ol.parallelize(wide(), example=example, memory=1000)
    least = int(re.search(r"would fit with (\d+) bytes", str(caught.value))[1])
    with pytest.raises(ol.PlanError):
        ol.parallelize(wide(), example=example, memory=least - 1)
    ol.parallelize(wide(), example=example, memory=least)


@pytest.mark.ranks(2, 4)
def test_a_model_that_cannot_fit_says_how_many_ranks_would_do(world):
    if world == 4:
        assert chosen(wide(), memory=WEIGHTS) == ({"dp": 4}, 3)
        return
    with pytest.raises(ol.PlanError, match="or with 4 ranks"):
        ol.parallelize(wide(), memory=WEIGHTS)
    with pytest.raises(ol.PlanError, match=r"or with zero=3\.$"):
        ol.parallelize(wide(), ol.init_mesh(dp=2), memory=2 * WEIGHTS, zero=1)


def deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(4)))


def squares(model, batch):
    return model(batch).square().mean()


STATE = 4 * 4 * 4 * (2 * 8 * 64 + 64 + 8)
ENTERING, INSIDE = 4 * 8, 4 * 2 * 64
"""What one of its blocks saves for a row."""


@pytest.mark.ranks(2)
@pytest.mark.parametrize("blocks", [0, 2, 4])
def test_as_few_blocks_are_recomputed_as_fit(blocks):
    batch, options = torch.randn(512, 8), {"mesh": ol.init_mesh(dp=2), "zero": 0}
    cap = STATE + 256 * (4 * ENTERING + max(4 - blocks, 1) * INSIDE)
    with printed() as lines:
        model = assert_trains_alike(deep(), batch, loss_of=squares, example=batch, memory=cap, **options)
    # Three would do as well as four, since a block's activations are back while it is recomputed.
    assert sum(map(recompute.is_recomputed, model)) == min(blocks, 3)
    assert parallelism_of(model).microbatches == 1
    assert [f"recomputing {min(blocks, 3)} blocks" in line for line in lines] == [True] * (blocks > 0 == ol.rank())


@pytest.mark.ranks(2)
def test_microbatches_are_asked_for_only_if_one_call_cannot_fit():
    plain, batch = deep(), torch.randn(512, 8)
    cap, model = STATE + 64 * 4 * (ENTERING + INSIDE), copy.deepcopy(plain)
    with printed() as lines:
        ol.parallelize(model, ol.init_mesh(dp=2), example=batch, memory=cap, zero=0, recompute=False)
    assert parallelism_of(model).microbatches == 4
    assert ["as 4 microbatches" in line for line in lines] == [True] * (ol.rank() == 0)
    ol.forward_backward(lambda part: squares(model, part) / 4, batch.chunk(4))
    squares(plain, batch).backward()
    assert_same(gradients(model), gradients(plain), "microbatches", **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("example", [None, torch.ones(8, 8)])
def test_stages_alone_get_a_mesh_that_has_them(example):
    assert chosen(deep(), example=example, stages=["2"]) == ({"pp": 2, "dp": 1}, 0)
    with pytest.raises(ol.LayoutError, match="no mesh of 2 ranks has so many"):
        chosen(deep(), example=example, stages=7)
