"""Unmodified `transformers` models against themselves in one process."""

import copy

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, full

NAMES = ["gpt2", "llama", "bert", "t5", "vit", "resnet", "whisper", "mixtral"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class ModelPair:
    """A model in one process and on a mesh."""

    def __init__(self, name, dp, tp, dropout=False):
        from tests.parallel.families import FAMILIES

        self.family, self.mesh = FAMILIES[name](), ol.init_mesh(dp=dp, tp=tp)
        self.plain = self.family.model.train()
        for module in [] if dropout else self.plain.modules():
            for key, value in vars(module).items():
                if type(value) is float and (key == "p" or "dropout" in key):
                    setattr(module, key, 0.0)
        plan = {pattern: {"tp": shard} for pattern, shard in self.family.plan.items()}
        self.sharded = ol.shard_layer(copy.deepcopy(self.plain), self.mesh, plan if tp > 1 else None)

    def split(self, batch):
        return next(iter(ol.shard_dataloader([batch], self.mesh))) if self.mesh.shape[0] > 1 else batch

    def both(self, run):
        torch.manual_seed(3)
        want = run(self.plain, lambda batch: batch)
        torch.manual_seed(3)
        with ol.record() as self.log:
            return run(self.sharded, self.split), want


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def train_and_generate(pair):
    def train(model, split):
        optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(**split(pair.family.batch)).loss
            loss.backward()
            history.append((loss.item(), gradients(model)))
            optimizer.step()
        return history, dict(model.state_dict())

    assert_same(*pair.both(train), **CLOSE)
    fallbacks = pair.log.fallbacks
    if prompt := pair.family.prompt:
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "use_cache": True}
        pair.plain.config.output_router_logits = pair.sharded.config.output_router_logits = False
        assert_same(*pair.both(lambda model, split: model.eval().generate(**split(prompt), **options)))
    return fallbacks


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (1, 2)], ids=["dp", "tp"])
@pytest.mark.parametrize("name", NAMES)
def test_training_and_generation_match_one_process(name, dp, tp):
    fallbacks = train_and_generate(ModelPair(name, dp, tp))
    assert not fallbacks, set(fallbacks)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_data_and_tensor_parallel_together(name):
    assert not train_and_generate(ModelPair(name, 2, 2))


def one_backward(pair, model, split):
    loss = model(**split(pair.family.batch)).loss
    loss.backward()
    return loss, gradients(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (1, 2)], ids=["dp", "tp"])
class TestTrainingTechniques:
    @staticmethod
    @pytest.mark.parametrize("reentrant", [False, True])
    def test_gradient_checkpointing_with_dropout(dp, tp, reentrant):
        pair = ModelPair("gpt2", dp, tp, dropout=True)
        for model in (pair.plain, pair.sharded):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with ol.exact_rng():
            assert_same(*pair.both(lambda *args: one_backward(pair, *args)), **CLOSE)

    @staticmethod
    def test_gradient_accumulation(dp, tp):
        pair = ModelPair("llama", dp, tp)
        assert_same(*pair.both(lambda *args: [one_backward(pair, *args) for _ in range(2)]), **CLOSE)

    @staticmethod
    @pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])  # smooth ones: a ReLU that flips is noise
    def test_bfloat16_autocast_is_as_close_to_float32_as_one_process(name, dp, tp):
        pair = ModelPair(name, dp, tp)

        def run(model, split, enabled=True):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
                output = model(**split(pair.family.batch))
            output.loss.backward()
            return output.logits.dtype, output.loss, torch.cat([g.flatten() for g in gradients(model).values()])

        _, exact_loss, exact = run(pair.plain, lambda batch: batch, enabled=False)
        (dtype, loss, got), (want_dtype, _, want) = pair.both(run)
        assert dtype == want_dtype == torch.bfloat16
        assert_same(loss, exact_loss, rtol=1.6e-2, atol=0)
        assert (got - exact).norm() < 2 * (want - exact).norm()

    @staticmethod
    @pytest.mark.parametrize("name", ["gpt2", "bert"])
    def test_dropout_needs_no_fallback_and_ignores_the_layout(name, dp, tp):
        runs = []
        for sizes in ((dp, tp), (tp, dp)):
            torch.manual_seed(0)
            pair = ModelPair(name, *sizes, dropout=True)
            runs.append(pair.both(lambda *args, pair=pair: one_backward(pair, *args))[0])
            assert not pair.log.fallbacks
        assert_same(runs[0], full(runs[1]), **CLOSE)
