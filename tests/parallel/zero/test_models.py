"""Layers of many kinds, and unmodified `transformers` models, with sharded parameters."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import oarlock as ol
from tests.oracle import assert_same, cotangent, seeded
from tests.parallel.test_transformers import CLOSE, NAMES, ModelPair
from tests.parallel.zero.common import SLOW_ON_GLOO, compare, gradients, rows, shard, slow, train

pytestmark = SLOW_ON_GLOO


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Using(nn.Module):
    def __init__(self, function, *shapes, dtype=None):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


LAYERS = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.PReLU(6)), (4, 5, 5)),
    "channels last": (lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last), (4, 5, 5)),
    "transposed conv": (lambda: nn.Sequential(nn.ConvTranspose1d(3, 4, 2), nn.GroupNorm(2, 4), nn.RMSNorm(6)), (3, 5)),
    "lstm": (lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (3,)),
    "encoder": (lambda: nn.TransformerEncoderLayer(6, 3, 10, 0.0, batch_first=True), (3, 6)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(3, 5)), (3,)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(3, 5)), (3,)),
    "custom function": (lambda: Using(Product.apply, (3, 5)), (3,)),
    "low rank": (lambda: Using(lambda x, w, a, b: x @ (w + a @ b), (3, 5), (3, 2), (2, 5)), (3,)),
    "used twice": (lambda: Using(lambda x, w: (x @ w).tanh() @ w.T * w[0, 1], (3, 5)), (3,)),
    "experts": (lambda: Using(lambda x, w: sum((x @ w[i]).sin() for i in (0, 2)), (3, 3, 4)), (3,)),
    "pieces": (lambda: Using(lambda x, w: sum((x @ part).sin() for part in w.chunk(3, 1)), (3, 6)), (3,)),
    "joined": (lambda: Using(lambda x, a, b: x @ torch.cat([a, b.softmax(0)]), (1, 5), (2, 5)), (3,)),
    "token": (lambda: Using(lambda x, t: torch.cat([t.expand(len(x), -1, -1), x], 1), (1, 1, 4)), (2, 4)),
    "written to": (lambda: Using(lambda x, w, b: (x @ w).add_(b).mul_(b).relu_(), (3, 5), (5,)), (3,)),
    "solved": (lambda: Using(lambda x, w: x @ torch.linalg.inv(w + 4 * torch.eye(3)), (3, 3)), (3,)),
    "complex": (lambda: Using(lambda x, w: ((x + 0j) @ w.conj()).abs(), (3, 4), dtype=torch.complex128), (3,)),
    "empty": (lambda: Using(lambda x, w, none: x @ w + none.sum(), (3, 4), (0, 3)), (3,)),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


@pytest.mark.ranks(2, *slow(3))
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
def test_layers(name, world):
    make, shape = LAYERS[name]

    def loss_of(model, step):
        # The second batch leaves a rank empty-handed, and the third is not split.
        x = seeded((5, world - 1, 3)[step], *shape, seed=step)
        output = model(x if step == 2 else rows(model, x))
        output = output[0] if isinstance(output, tuple) else output
        return (output * cotangent(output, step)).mean()

    def program(model, wrap):
        return train(model, wrap(sgd(model)), loss_of=loss_of), gradients(model)

    for stage in (2, 3) if world == 2 else (3,):
        compare(program, stage, lambda: make().double(), lambda model: shard(model, {}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"padding_idx": 3}, {"max_norm": 1.0}, {"sparse": True}], ids=str)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_embeddings(kind, options):
    def loss_of(model, step):
        return model(rows(model, seeded(3, 4, seed=step, dtype=torch.int64).remainder(7))).sin().sum()

    def program(model, wrap):
        return train(model, wrap(torch.optim.SGD(model.parameters(), lr=0.1)), loss_of=loss_of)

    for stage in (1, 2, 3):
        compare(program, stage, lambda: kind(7, 4, **options).double())


def train_and_generate(name, stage, dp, tp, prepare=lambda model: None):
    pair = ModelPair(name, dp, tp)

    def run(model, split):
        prepare(model)
        optimizer = sgd(model) if model is pair.plain else ol.shard_optimizer(sgd(model), stage)
        losses = train(model, optimizer, range(2), lambda *_: model(**split(pair.family.batch)).loss)
        return losses, dict(model.state_dict())

    assert_same(*pair.both(run), **CLOSE)
    assert not pair.log.fallbacks
    if prompt := pair.family.prompt:
        pair.plain.config.output_router_logits = pair.sharded.config.output_router_logits = False
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        assert_same(*pair.both(lambda model, split: model.eval().generate(**split(prompt), **options)))
        assert_same(*pair.both(lambda model, split: model.generate(**prompt, **options)))


@pytest.mark.ranks(2)
def test_gpt2():
    train_and_generate("gpt2", 3, 2, 1)


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_every_family(name, stage, world):
    train_and_generate(name, stage, 2, world // 2)


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, stage, world):
    options = {"use_reentrant": reentrant}
    train_and_generate("gpt2", stage, 2, world // 2, lambda model: model.gradient_checkpointing_enable(options))


@pytest.mark.slow
@pytest.mark.ranks(2, 4)
def test_with_an_automatic_plan(world):
    pair = ModelPair("llama", 2, world // 2)
    batch = pair.family.batch
    plan = ol.plan(pair.plain, pair.mesh, kwargs=batch)

    def program(model, wrap):
        return train(model, wrap(sgd(model)), loss_of=lambda *_: model(**batch).loss)

    for stage in (1, 2, 3):
        make = functools.partial(copy.deepcopy, pair.plain)
        compare(program, stage, make, lambda model: ol.shard_layer(model, pair.mesh, plan), **CLOSE)


@pytest.mark.ranks(2)
def test_a_loaded_model_generates_from_one_gather_of_each_weight(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()
    if ol.rank() == 0:
        plain.save_pretrained(tmp_path)
    ol.barrier()
    model, ids = ol.from_pretrained(tmp_path, ol.init_mesh(dp=2), zero=3), torch.tensor([[5, 9, 7]])
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    for calls in (len(list(plain.parameters())), 4):
        with ol.record() as log:
            assert_same(model.generate(ids, **options), plain.generate(ids, **options))
        sizes = [c.nbytes for c in log.collectives if c.op == "all_gather"]
        assert (len(sizes), 2 * sum(sizes)) == (calls, sum(p.nbytes for p in plain.parameters()))
