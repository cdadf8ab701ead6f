"""Models of transformers on padded batches, under `torch.compile` and `ol.to_static`, against one process."""

import copy
import shutil

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto import tiny
from tests.parallel.auto.common import gradients
from tests.pool import Pool
from tests.static.test_inductor import QUICK_COMPILER
from tests.tensor.test_compile import Backend

slow = pytest.mark.slow


def models(family, dims, **options):
    torch.manual_seed(0)
    plain = tiny.causal_model(family).float()
    return plain, ol.parallelize(copy.deepcopy(plain), ol.init_mesh(**dims), **options)


def step(model, length):
    ids = torch.randint(3, tiny.VOCABULARY, (6, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) < torch.tensor([length - length % 4, length, 3] * 2)[:, None]).long()
    model.zero_grad()
    loss = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100), use_cache=False).loss
    loss.backward()
    return loss, list(gradients(model).values())


def assert_steps_alike(model, plain, lengths):
    for length in lengths:
        assert_same(step(model, length), step(plain, length), atol=1e-5, rtol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dims", "by_block"),
    [({"tp": 2}, False), *[pytest.param(*case, marks=slow) for case in [({"tp": 2}, True), ({"dp": 2}, False)]]],
    ids=str,
)
def test_a_llama_is_compiled_once_for_all_lengths(dims, by_block):
    (plain, model), backend = models("llama", dims), Backend()
    if by_block:
        for block in model.model.layers:
            block.compile(backend=backend, dynamic=True, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    assert_steps_alike(model, plain, [11])
    compiled = len(backend.graphs), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_steps_alike(model, plain, [13, 20, 37, 11])
    assert (len(backend.graphs), torch._dynamo.utils.counters["stats"]["unique_graphs"]) == compiled
    assert any("scaled_dot_product_attention" in graph.code for graph in backend.graphs)


@slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "dims", "options"),
    [
        ("llama", {"dp": 2}, {"zero": 2}),
        ("llama", {"dp": 2}, {"zero": 3}),
        ("llama", {"cp": 2}, {}),
        ("llama", {"pp": 2}, {}),
        ("llama", {"tp": 2}, {"recompute": True}),
        ("mixtral", {"ep": 2}, {}),
        ("gpt2", {"tp": 2}, {}),
    ],
    ids=str,
)
def test_every_kind_of_parallelism_gives_one_processs_step(family, dims, options):
    plain, model = models(family, dims, **options)
    assert_steps_alike(torch.compile(model, backend=Backend("aot_eager")), plain, [12, 12])


@slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dims", "options"), [({"pp": 2}, {}), ({"dp": 2}, {"zero": 3}), ({"tp": 2}, {})], ids=str)
def test_compiled_blocks_under_checkpoints(dims, options):
    (plain, model), backend = models("llama", dims, **options), Backend("aot_eager")
    model.gradient_checkpointing_enable()
    for block in model.model.layers:
        block.compile(backend=backend)
    # As in one process, a side effect of transformers would otherwise keep Dynamo out of the checkpoint.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_steps_alike(model.train(), plain, [12, 12])
    assert bool(backend.graphs) == ("pp" not in dims)


def with_inductor():
    from torch._inductor import metrics

    plain, model = models("llama", {"tp": 2})
    assert_steps_alike(torch.compile(model, dynamic=True), plain, [11, 13, 20])
    assert metrics.generated_kernel_count > 0


@slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_llama_through_inductor():
    with Pool(2, QUICK_COMPILER) as pool:
        pool.run(with_inductor)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dims", [{"tp": 2}, pytest.param({"dp": 2}, marks=slow)], ids=str)
def test_one_static_program_serves_every_mask(dims):
    plain, model = models("llama", dims)
    static, ids, programs = ol.to_static(model), torch.randint(3, tiny.VOCABULARY, (2, 8)), []
    for kept in (8, 5, 3):
        mask, seen = (torch.arange(8) < torch.tensor([[8], [kept]])).long(), []
        for each in (static, plain):
            each.zero_grad()
            output = each(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False)
            output.loss.backward()
            seen.append((output.logits, list(gradients(each).values())))
        assert_same(*seen, atol=1e-5, rtol=1e-4)
        programs.append(static.program)
    assert programs[1] is programs[2] and not torch.compiler.is_compiling()
