"""A model that is built on the meta device gets its values with no rank holding all of it."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock as ol
from tests.checkpoint.common import assert_same_state, refused, whole


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 64, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("noise", torch.randn(3))


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)


class Remasked(Masked):
    def reset_parameters(self):
        super().reset_parameters()
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)


def on_meta(kind, mesh=None):
    with torch.device("meta"):
        model = kind()
    return model if mesh is None else ol.shard_layer(model, mesh, {"*weight*": {"tp": ol.Shard(0)}})


@pytest.mark.ranks(4)
def test_materialize(world):
    class Noisy(Model):
        def init_weights(self):
            self.noise.normal_()

    models = []
    for dp, seed in ((2, ol.rank()), (1, 0)):
        model = on_meta(Noisy, ol.init_mesh(dp=dp, tp=-1))
        optimizer = torch.optim.SGD(model.parameters())
        torch.manual_seed(seed)
        with ol.record() as log:
            models.append(ol.materialize(model))
        assert {collective.op for collective in log.collectives} <= {"broadcast"} and not log.fallbacks
        assert model.head.weight is model.embedding.weight is optimizer.param_groups[0]["params"][0]
        assert all(p.requires_grad and p.is_leaf and isinstance(p, nn.Parameter) for p in model.parameters())
    assert torch.equal(*(ol.all_reduce(noise := models[0].noise.clone(), op) or noise for op in ("max", "min")))
    weight, reference = whole(models[1].layer.linear1.weight), Model()
    assert weight.unique().numel() == weight.numel() and 0.24 < weight.abs().max() <= 0.25
    assert_same_state(models[1].norm, reference.norm)
    assert not whole(models[1].layer.self_attn.out_proj.bias).any()  # its parent resets it last


@pytest.mark.ranks(2, 3)
def test_first_values_do_not_depend_on_the_mesh(world):
    def layer():
        return nn.TransformerEncoderLayer(16, 2, 32)

    def values(mesh):
        model = on_meta(layer, mesh)
        torch.manual_seed(1)
        return ol.materialize(model)

    assert_same_state(values(ol.init_mesh(dp=1, tp=-1)), values(ol.init_mesh(dp=-1, tp=1)))
    with ol.exact_rng():
        assert_same_state(values(ol.init_mesh(tp=-1)), values(None))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("init", ["normal_", "kaiming_uniform_", "xavier_normal_", "trunc_normal_"])
def test_initialisers_hold_no_whole_tensor(world, init):
    class Largest(TorchDispatchMode):
        size, per_rank = 0, True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta:
                Largest.size = max(Largest.size, result.untyped_storage().nbytes())
            return result

    model = on_meta(lambda: nn.Linear(1024, 2048), ol.init_mesh(tp=2)).to_empty(device="cpu")
    torch.manual_seed(0)
    with Largest():
        getattr(nn.init, init)(model.weight)
    assert Largest.size <= model.weight.to_local().nbytes
    assert not torch.equal(*model.weight.full_tensor().chunk(2))
    if init == "normal_":  # drawn in blocks, it is what one draw gives
        torch.manual_seed(0)
        assert torch.equal(torch.randn_like(model.weight).to_local(), model.weight.to_local())


@pytest.mark.ranks(2)
def test_what_no_initialiser_sets_is_an_error(world):
    model = on_meta(Model, ol.init_mesh(tp=2))
    with refused("no initialiser gives a value to noise"):
        ol.materialize(model)
    assert model.head.weight.is_meta
    model.noise, model.norm = torch.ones(3), nn.BatchNorm1d(16)
    model.norm.weight.data.fill_(5)
    ol.materialize(model)
    assert model.noise.tolist() == [1] * 3 and model.norm.weight.tolist() == [5] * 16
    with refused("nothing on the meta device"):
        ol.materialize(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_dict", [False, True])
def test_a_load_materializes(world, tmp_path, by_dict):
    def load(model):
        ol.load_state_dict(model.state_dict() if by_dict else model, tmp_path)
        return model

    mesh, saved = ol.init_mesh(tp=2), Model()
    ol.save_state_dict(saved, tmp_path)
    for model in (load(on_meta(Model, mesh)), load(on_meta(Model))):
        assert_same_state(model, saved)
        assert model.head.weight is model.embedding.weight and model.head.weight.requires_grad

    ol.save_state_dict(saved := Masked(), tmp_path)
    for model in (on_meta(Remasked, mesh), on_meta(Remasked, mesh).to_empty(device="cpu")):
        assert torch.equal(load(model).mask, saved.mask)
        assert_same_state(model, saved)
    model = on_meta(Masked, mesh)
    with refused("mask is on the meta device"):
        load(model)
    assert model.weight.is_meta
    with refused("mask holds whatever to_empty left in it"):
        load(model.to_empty(device="cpu"))
    assigned, written = (on_meta(Remasked, mesh).to_empty(device="cpu") for _ in range(2))
    assigned.mask = ~saved.mask
    written.mask.copy_(~saved.mask)
    assert all(torch.equal(load(model).mask, ~saved.mask) for model in (assigned, written))


class Mixing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.mix = torch.ones(4, 4).tril()

    def forward(self, x):
        return super().forward(x) @ self.mix


class Remixing(Mixing):
    def reset_parameters(self):
        super().reset_parameters()
        self.mix = torch.ones(4, 4).tril()


@pytest.mark.ranks(2)
def test_a_tensor_that_is_a_plain_attribute_gets_its_value_or_is_named(world, tmp_path):
    mesh, x = ol.init_mesh(tp=2), torch.ones(3, 4)
    torch.manual_seed(0)
    ol.save_state_dict(reference := Mixing(), tmp_path)
    model = on_meta(Mixing, mesh)
    with refused("mix is on the meta device, and is never saved"):
        ol.load_state_dict(model, tmp_path)
    with refused("no initialiser gives a value to mix"):
        ol.materialize(model)
    assert model.weight.is_meta
    assert torch.equal(ol.materialize(on_meta(Remixing, mesh)).mix, reference.mix)
    ol.load_state_dict(model := on_meta(Remixing, mesh), tmp_path)
    torch.testing.assert_close(whole(model(x)), reference(x))


def test_a_weight_that_a_hook_recomputes_needs_no_value(tmp_path):
    def build():
        return nn.utils.spectral_norm(nn.Linear(4, 4)).eval()

    ol.save_state_dict(reference := build(), tmp_path)
    ol.load_state_dict(model := on_meta(build), tmp_path)
    assert torch.equal(model(torch.ones(4)), reference(torch.ones(4)))


@pytest.mark.ranks(2)
def test_plain_draws_agree_on_ranks_that_were_seeded_apart(world):
    class Drawn(nn.Linear):
        def reset_parameters(self):
            self.weight.data.copy_(torch.randn(4, 4))
            self.bias = nn.Parameter(torch.randn(4))

    model = on_meta(lambda: Drawn(4, 4), ol.init_mesh(tp=2))
    torch.manual_seed(ol.rank())
    ol.materialize(model)
    following = torch.rand(2)
    torch.manual_seed(0)
    assert torch.equal(whole(model.weight), torch.randn(4, 4))
    assert torch.equal(model.bias.to_local(), torch.randn(4))
    if ol.rank() == 1:
        torch.manual_seed(1)
    assert torch.equal(following, torch.rand(2))


def test_to_empty_is_noticed_before_the_first_call_of_oarlock(tmp_path):
    script = """
import sys, torch
with torch.device("meta"):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.ones(2), persistent=False)
model.to_empty(device="cpu").double()
import oarlock as ol
ol.load_state_dict(ol.shard_layer(model, ol.init_mesh(dp=1)), sys.argv[1])
"""
    ol.save_state_dict(nn.Linear(2, 2), tmp_path)
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120)
    assert "mask holds whatever to_empty left in it" in done.stderr


class Zeroed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Linear(4, 4), nn.Linear(4, 4)
        nn.init.zeros_(self.out.weight)


class ZeroedData(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4))
        self.layers[-1].bias.data.fill_(-2)


class Replaced(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4)
        self.out.weight = nn.Parameter(torch.zeros(4, 4))


class Orthogonal(nn.LSTM):
    def __init__(self):
        super().__init__(4, 4)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.orthogonal_(weight)


def silenced(module):
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = silenced(nn.Linear(4, 4))


class Applying(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.out, self.inner = nn.Linear(4, 4), inner
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)
            module.bias.data.zero_()


class Rescaled(Applying):
    def __init__(self):
        super().__init__()
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.normal_(parameter, std=0.001)


def zeroed_afterwards():
    model = Applying()
    nn.init.zeros_(model.out.weight)
    return model


class ResetTwice(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.weight)
        self.bias.data.zero_()


class Rezeroed(Zeroed):
    def reset_parameters(self):
        nn.init.zeros_(self.out.weight)


class Applied(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4)
        self.apply(self.init)

    def init(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.fill_(0)


class Flagged(nn.Module):
    def __init__(self, zero=False):
        super().__init__()
        self.out = nn.Linear(4, 4)
        if zero:
            self.out.weight.data.zero_()


class Reapplied(Applied):
    def reset_parameters(self):
        self.apply(self.init)


def changed(change, kind=Flagged):
    def build():
        change(model := kind())
        return model

    return build


def in_inference_mode(model):
    with torch.inference_mode():
        model.out.weight.zero_()


def tied_to_the_head():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[0].weight = model[1].weight
    return model


LOST = {
    "init": (Zeroed, "out.weight got its value by Zeroed.__init__ "),
    "copied and cast": (lambda: copy.deepcopy(Zeroed()).double(), "out.weight got its value by Zeroed"),
    "data": (ZeroedData, "layers.0.bias got its value by ZeroedData"),
    "replaced": (Replaced, "out.weight got its value by Replaced"),
    "skips meta": (Orthogonal, "weight_ih_l0 got its value by Orthogonal"),
    "helper": (Helped, "out.weight got its value by silenced"),
    "rescaled": (Rescaled, "out.weight got its value by Rescaled"),
    "afterwards": (zeroed_afterwards, "out.weight got its value by zeroed_afterwards"),
    "applied": (Applied, "out.weight got its value by Applied.init "),
    "flag": (lambda: Flagged(zero=True), "out.weight got its value by Flagged"),
    "pretrained": (lambda: nn.Embedding.from_pretrained(torch.zeros(4, 4)), "weight got its value by <lambda>"),
    "data afterwards": (changed(lambda m: m.out.weight.data.zero_()), "out.weight got its value by <lambda>"),
    "one row": (changed(lambda m: m.out.weight.data[0].mul_(2)), "out.weight got its value by <lambda>"),
    "out=": (changed(lambda m: nn.init.eye_(m.out.weight)), "out.weight got its value by <lambda>"),
    "assigned": (changed(lambda m: setattr(m.out, "bias", nn.Parameter(torch.zeros(4)))), "out.bias got its value"),
    "data assigned": (changed(lambda m: setattr(m.out.bias, "data", torch.zeros(4))), "out.bias got its value by `.d"),
    "reset again": (changed(lambda m: m.out.reset_parameters(), Applying), "out.weight got its value by <lambda>"),
    "inference mode": (changed(in_inference_mode), "out.weight got its value under torch.inference_mode"),
    "tie": (tied_to_the_head, "0.weight got its value by tied_to_the_head"),
}
KEPT = {
    "flag": Flagged,
    "zeroed again": Rezeroed,
    "applied again": Reapplied,
    "reset twice": ResetTwice,
    "nested": lambda: Applying(Applying()),
    "copied and cast": lambda: copy.deepcopy(Applying()).double(),
    "transformer": lambda: nn.Transformer(4, 2, 2, 1, 4, batch_first=True),
    "stock": lambda: nn.Sequential(
        nn.Embedding(4, 4, padding_idx=1),
        nn.EmbeddingBag(4, 4),
        nn.LSTM(4, 4),
        nn.GRUCell(4, 4),
        nn.Conv2d(4, 4, 1),
        nn.BatchNorm2d(4),
        nn.RMSNorm(4),
        nn.PReLU(),
        nn.Bilinear(4, 4, 4),
        nn.MultiheadAttention(4, 2, add_bias_kv=True),
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", LOST)
def test_a_value_that_no_initialiser_repeats_is_refused(world, case):
    kind, message = LOST[case]
    for model in (on_meta(kind), on_meta(kind, ol.init_mesh(tp=2))):
        with refused(message):
            ol.materialize(model)
        assert all(p.is_meta for p in model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", KEPT)
def test_a_value_that_the_initialisers_repeat_is_that_of_a_model_in_memory(world, case):
    first, second = (KEPT[case]().state_dict() for _ in range(2))
    for mesh in (None, ol.init_mesh(tp=2)):
        for name, got in ol.materialize(on_meta(KEPT[case], mesh)).state_dict().items():
            is_constant = first[name] == second[name]
            assert torch.equal(whole(got) == first[name], is_constant), name


@pytest.mark.ranks(2)
def test_a_write_after_the_block_or_after_sharding_is_refused(world):
    for mesh in (None, ol.init_mesh(tp=2)):
        for write in (lambda weight: weight.data.zero_(), nn.init.normal_, nn.init.trunc_normal_):
            write((model := on_meta(Flagged, mesh)).out.weight)
            with refused("out.weight got its value by test_a_write_after"):
                ol.materialize(copy.deepcopy(model))


@pytest.mark.ranks(2)
def test_a_copied_layer_starts_equal_to_its_original(world):
    def build():
        model = nn.ModuleList([first := nn.Linear(4, 5), copy.deepcopy(first), nn.Linear(4, 5)])
        model.append(copy.deepcopy(model[2]))
        model[3].reset_parameters()
        return model

    def equal_pairs(model):
        return [torch.equal(whole(a.weight), whole(b.weight)) for a in model for b in model]

    mesh = ol.init_mesh(tp=2)
    models = [on_meta(build) for _ in range(4)]
    ol.shard_layer(models[0], mesh, {"0.weight": [ol.Shard(0)], "1.weight": [ol.Shard(1)]})
    ol.shard_layer(models[1][0], mesh, {"weight": [ol.Shard(0)]})
    ol.shard_layer(models[2][1], mesh, {"weight": [ol.Shard(0)]})
    assert all(equal_pairs(ol.materialize(model)) == equal_pairs(build()) for model in models)


def test_writes_are_noticed_before_the_first_call_of_oarlock():
    script = """
import torch
model = torch.nn.Linear(2, 2, device="meta")
model.bias.data.zero_()
import oarlock as ol
ol.materialize(model)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "bias got its value by <module> (<string>:4)" in done.stderr


def test_watching_changes_no_result_on_the_meta_device():
    def step(device):
        model, counts = nn.Linear(4, 4, device=device), torch.ones(3, dtype=torch.int8, device=device)
        counts &= 1
        counts += 2
        out = model(torch.ones(3, 4, device=device)).clone().mul_(2).relu_().to(torch.float64)
        out.sum().backward()
        with pytest.raises(RuntimeError, match="a leaf Variable"):
            model.weight.zero_()
        return [(t.shape, t.dtype, t._version, type(t.grad_fn)) for t in (counts, out, model.weight.grad)]

    assert step("meta") == step("cpu")
