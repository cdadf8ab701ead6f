"""One experts module of `transformers`, in every layout and under lopsided routing, against itself in one process."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import oarlock as ol
from tests.oracle import assert_same, full, leaf, seeded, sweep, traffic
from tests.parallel.auto.common import CLOSE, gradients

WIDTH, INNER = 8, 24
ROWS, WHOLE = ol.Shard(0), ol.Replicate()


def experts_module(family, count, implementation="grouped_mm"):
    """Mixtral's has a gate. GPT-OSS's is transposed, with biases and alternating columns. Ergo's ends in a norm."""
    from transformers import CONFIG_MAPPING, models

    kind = {"mixtral": "MixtralExperts", "gpt_oss": "GptOssExperts", "ergo": "ErgoExperts"}[family]
    sizes = {"num_experts": count, "moe_intermediate_size": INNER}
    sizes = sizes if family == "ergo" else {"num_local_experts": count, "intermediate_size": INNER}
    config = CONFIG_MAPPING[family](hidden_size=WIDTH, num_attention_heads=2, num_experts_per_tok=1, **sizes)
    config._experts_implementation = implementation
    module = getattr(getattr(getattr(models, family), f"modeling_{family}"), kind)(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def routing(tokens, choices, among):
    index = torch.tensor(among)[torch.rand(tokens, len(among)).argsort(1)[:, :choices]]
    return torch.randn(tokens, WIDTH), index, torch.rand(index.shape)


def results(module, operands, place=lambda tensor: tensor, call=lambda module, *operands: module(*operands)):
    operands = [place(t.clone()).requires_grad_(t.is_floating_point()) for t in operands]
    module.zero_grad()
    out = call(module, *operands)
    (out * seeded(*out.shape, dtype=out.dtype)).sum().backward()
    return out.detach(), operands[0].grad, operands[2].grad, gradients(module)


def assert_alike(plain, operands, mesh, tokens, label="", zero=0, **options):
    module = ol.parallelize(torch.nn.ModuleDict({"experts": copy.deepcopy(plain)}), mesh, zero=zero)["experts"]
    with ol.record() as log:
        got = results(module, operands, lambda tensor: ol.shard_tensor(tensor, mesh, tokens), **options)
    assert_same(got, results(plain, operands, **options), f"{label} {mesh} {tokens} zero={zero}", **CLOSE)
    assert not log.fallbacks
    return log


def some_mesh(draw):
    if ol.world_size() < 4:
        return ol.init_mesh(**{draw.choice(["ep", "ep", "tp", "dp"]): -1})
    pairs = [("dp", "ep"), ("ep", "dp"), ("ep", "tp"), ("tp", "ep"), ("ep",)]
    return ol.init_mesh(**dict.fromkeys(names := draw.choice(pairs), 4 // len(names)))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("cases", [6, pytest.param(24, marks=pytest.mark.slow)])
def test_random_sizes_routings_and_layouts(cases):
    """Some ranks have no token, some no expert, and some experts are never chosen."""
    draw = random.Random(ol.world_size() * cases)
    for case in range(cases):
        torch.manual_seed(case)
        family, count = draw.choice(["mixtral", "gpt_oss", "ergo"]), draw.choice([2, 3, 5, 8])
        plain = experts_module(family, count, draw.choice(["grouped_mm", "eager", "batched_mm"]))
        among = draw.sample(range(count), draw.randint(1, count))
        operands, mesh = routing(draw.choice([1, 2, 7, 12]), draw.randint(1, len(among)), among), some_mesh(draw)
        tokens = [draw.choice([ROWS, ROWS, ROWS, WHOLE]) for _ in mesh.shape]
        assert_alike(plain, operands, mesh, tokens, f"case {case}", zero=draw.choice([0, 3]))


@pytest.mark.ranks(2)
def test_tokens_travel_and_weights_stay():
    torch.manual_seed(0)
    plain, (tokens, index, gates) = experts_module("mixtral", 4), routing(10, 2, range(4))
    log = assert_alike(plain, (tokens, index, gates), ol.init_mesh(ep=2), [ROWS])
    sent = [c.nbytes // (4 * WIDTH) for c in log.collectives if c.op == "all_to_all"][1:]
    arrived = int((index // 2 == ol.rank()).sum())
    assert sent == [10, arrived, 10, arrived]
    assert traffic(log).count("all_gather") == 0 and max(c.nbytes for c in log.collectives if c.op == "all_reduce") < 16


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["dp", "cp", "tp", "ep"])
def test_a_rank_does_half_of_the_arithmetic(name):
    torch.manual_seed(0)
    plain, mesh = experts_module("gpt_oss", 4, "eager"), ol.init_mesh(**{name: 2})
    operands = (torch.randn(8, WIDTH), torch.arange(16).view(8, 2) % 4, torch.rand(8, 2))
    module = ol.parallelize(torch.nn.ModuleDict({"experts": copy.deepcopy(plain)}), mesh)["experts"]
    spread = [ol.shard_tensor(t, mesh, [WHOLE if name == "tp" else ROWS]) for t in operands]
    flops = []
    for each, given in ((plain, operands), (module, spread)):
        with FlopCounterMode(display=False) as counter:
            each(*given)
        flops.append(counter.get_total_flops())
    assert flops[1] * 2 == flops[0] > 0


@pytest.mark.ranks(2)
def test_an_activation_that_mixes_columns_is_not_split():
    """Though one of the same class, which does not, came before it."""
    torch.manual_seed(0)
    plain = experts_module("mixtral", 4)
    for activation in torch.nn.SiLU(), torch.nn.Softmax(-1):
        plain.act_fn = torch.nn.Sequential(activation)
        assert_alike(plain, routing(6, 2, range(4)), ol.init_mesh(tp=2), [WHOLE])


def _trained_with(activation, mesh=None, tokens=ROWS):
    """The results, the buffers, and the generator's next numbers. It is laid out in the other mode."""
    torch.manual_seed(0)
    module, operands = experts_module("mixtral", 4), routing(7, 2, range(4))
    module.act_fn = copy.deepcopy(activation)
    if mesh is not None:
        ol.parallelize(torch.nn.ModuleDict({"experts": module.eval()}), mesh)
    got = results(module.train(), operands, lambda t: t if mesh is None else ol.shard_tensor(t, mesh, [tokens]))
    return full((got, dict(module.named_buffers()), torch.rand(3)))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
@pytest.mark.parametrize("name", ["ep", "dp"])
def test_an_activation_that_mixes_rows_or_draws_sees_every_row(name):
    mesh, dropout = ol.init_mesh(**{name: 2}), torch.nn.Dropout(0.3)
    for activation in torch.nn.Softmax(0), torch.nn.BatchNorm1d(INNER):
        assert_same(_trained_with(activation, mesh), _trained_with(activation), str(activation), **CLOSE)
    assert_same(_trained_with(dropout, mesh), _trained_with(dropout, ol.init_mesh(dp=2), WHOLE), **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ep", "tp", "dp"])
def test_an_activation_with_a_weight_of_its_own(name):
    torch.manual_seed(0)
    plain = experts_module("mixtral", INNER)
    plain.act_fn = torch.nn.PReLU(INNER)
    assert_alike(plain, routing(6, 2, range(INNER)), ol.init_mesh(**{name: 2}), [ROWS], zero=3)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_inside_the_module_sees_every_row(register):
    torch.manual_seed(0)
    plain, mesh, seen = experts_module("mixtral", 4), ol.init_mesh(ep=2), []
    module = ol.parallelize(torch.nn.ModuleDict({"experts": copy.deepcopy(plain)}), mesh)["experts"]
    operands = routing(6, 2, range(4))
    for each, given in ((module, [ol.shard_tensor(t, mesh, [ROWS]) for t in operands]), (plain, operands)):
        getattr(each.act_fn, register)(lambda _, args, out: seen.append(args[0].detach().sum()))
        each(*given).square().sum().backward()
    assert_same(*seen)


def _recomputed(module, tokens, index, gates):
    return checkpoint(
        lambda *given: module(given[0], top_k_weights=gates, top_k_index=index), tokens, use_reentrant=False
    )


def _with_penalty(module, tokens, index, gates):
    out = module(tokens, index, gates)
    return out + torch.autograd.grad(out.square().sum(), tokens, create_graph=True)[0] / 10


def _under_autocast(module, *operands):
    with torch.autocast("cpu", torch.bfloat16):
        return module(*operands)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", [_recomputed, _with_penalty, _under_autocast])
def test_recomputation_second_derivatives_and_autocast(call):
    torch.manual_seed(0)
    plain = experts_module("mixtral", 3, "eager" if call is _with_penalty else "grouped_mm")
    for among, (name, zero) in itertools.product(([0, 1], [0, 2]), (("ep", 0), ("dp", 3))):
        assert_alike(plain, routing(5, 2, among), ol.init_mesh(**{name: 2}), [ROWS], zero=zero, call=call)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tokens_sum_is_rounded_once(dtype):
    torch.manual_seed(0)
    plain, mesh = experts_module("mixtral", 4, "batched_mm").to(dtype), ol.init_mesh(ep=2)
    tokens, index, gates = routing(9, 3, range(4))
    operands = tokens.to(dtype), index, gates
    module = ol.parallelize(copy.deepcopy(plain), mesh)
    assert_same(module(*(ol.shard_tensor(t, mesh, [ROWS]) for t in operands)), plain(*operands), rtol=0, atol=0)


@pytest.mark.ranks(3)
def test_a_mesh_that_leaves_a_rank_out():
    torch.manual_seed(0)
    plain, operands, mesh = experts_module("gpt_oss", 3), routing(5, 2, range(3)), ol.ProcessMesh([1, 2], ["ep"])
    module = ol.shard_layer(copy.deepcopy(plain), mesh, {"*": [ROWS]})
    spread = [ol.shard_tensor(t, mesh, [ROWS], requires_grad=t.is_floating_point()) for t in operands]
    everyone = ol.init_mesh(all=-1)
    out = ol.reshard(module(*spread), everyone, [WHOLE])
    (out * seeded(*out.shape, dtype=out.dtype)).sum().backward()
    want = results(plain, operands)
    assert_same(out, want[0], **CLOSE)
    if ol.rank() > 0:
        assert_same(gradients(module), want[3], **CLOSE)


@pytest.mark.ranks(2, 3)
def test_a_histogram_of_shards_is_a_partial_sum():
    values = leaf(5, 4).detach()
    sweep(lambda x: torch.histc(x, 4, -1, 1), values)
    sweep(lambda x: torch.histc(x, 4), values, fallback=True)
