"""Hooks, custom Functions and forwards that change state, under a schedule, against the loop of one process."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, gradients
from tests.parallel.pipeline.common import (
    Block,
    Stack,
    assert_alike,
    assert_pipelines_alike,
    in_a_loop,
    line,
    slowly,
    tokens,
    train,
)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [2, slowly(4)])
def test_a_hook_on_a_tied_weight_sees_each_whole_gradient(stages):
    def program(model, run):
        model.table.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return train(model, batches, run)

    batches = tokens(3)
    assert_alike(Stack(), program, stages=stages)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, grad: grad / max(1.0, 100 * grad.norm().item()))


class Clipping(nn.Module):
    def forward(self, x):
        return Clipped.apply(x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("schedule", "reads"), [(None, False), (None, True), slowly("loop", False)])
def test_custom_functions_and_modules_hooks_read_values_in_backward(schedule, reads):
    def program(model, run):
        def hook(module, given, received):
            seen.append(received[0].norm().item())
            return (given[0] * 2,)

        def loss_of(model, ids):
            loss = model(ids)
            return loss / loss.item() if reads else loss

        seen = []
        for block in model.blocks:
            block.register_full_backward_hook(hook)
        return train(model, batches, run, loss_of, steps=1), seen

    batches = [torch.randint(11, (2, 3)) for _ in range(4)]
    assert_alike(Stack(3, Clipping), program, schedule)


class Scaled(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(16))

    def forward(self, x):
        return checkpoint(lambda x: (x * self.temperature).tanh(), x, use_reentrant=False) * self.scale


CHANGES = {
    "attribute": lambda block, ids: setattr(block.middle, "temperature", float(ids.shape[1])),
    "buffer": lambda block, ids: block.middle.scale.mul_(0.8),
    "buffer's data": lambda block, ids: block.middle.scale.data.mul_(0.8),
    "weight's data": lambda block, ids: block.down.weight.data.mul_(0.8),
    "weight's new data": lambda block, ids: setattr(block.down.weight, "data", block.down.weight.data * 0.8),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("stages", [2, slowly(4)])
def test_a_forward_changes_what_an_earlier_backward_needs(change, stages):
    def loss_of(model, ids):
        CHANGES[change](model.blocks[0], ids)
        return model(ids)

    assert_pipelines_alike(Stack(4, Scaled), tokens(3), line(), loss_of=loss_of, stages=stages)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [2, slowly(4)])
def test_an_averaged_teacher_and_the_model_itself_in_inference_mode(stages):
    def program(model, run):
        def loss_of(model, ids):
            with torch.inference_mode():
                target = teacher(ids) + model(ids.flip(1))
            return (model(ids) - target.clone()).square()

        teacher = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
        for _ in range(2):
            found = train(model, batches, run, loss_of, steps=1)
            teacher.update_parameters(model)
        return found, list(teacher.parameters())

    batches = tokens(2)
    assert_alike(Stack(), program, stages=stages)


@pytest.mark.ranks(2)
def test_a_teacher_that_moves_in_each_microbatch():
    def program(model, run):
        def loss_of(model, ids):
            with torch.no_grad():
                torch._foreach_mul_(list(teacher.parameters()), 0.9)
            return model(ids) * teacher(ids)

        teacher = copy.deepcopy(model).requires_grad_(False)
        return train(model, batches, run, loss_of, steps=1)

    batches = tokens(2)
    assert_alike(Stack(2), program)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [2, 4])
def test_layers_that_are_dropped_at_random(stages):
    class Dropping(nn.Sequential):
        def forward(self, x):
            for i, block in enumerate(self):
                x = block(x) if not i or torch.rand(()) > 0.4 else x
            return x.square().mean()

    plain, batches = Dropping(*(Block() for _ in range(5))), [torch.randn(3, 8) for _ in range(5)]
    assert_pipelines_alike(plain, batches, line(), [None, "loop"], steps=4, stages=stages)


@pytest.mark.ranks(2)
def test_every_rank_has_an_activation_s_retained_gradient():
    def program(model, run):
        seen = []
        for block in model.blocks:
            block.up.register_forward_hook(lambda module, args, output: (output.retain_grad(), seen.append(output))[0])
        run(model, batches)
        return [output.grad for output in seen]

    batches = tokens(2)
    assert_alike(Stack(2), program)


@pytest.mark.ranks(2)
def test_a_block_with_a_new_hook_or_other_weights_is_not_skipped():
    def loss_of(model, x):
        seen, first = [], model(x)
        with model[1].up.register_forward_hook(lambda module, args, output: seen.append(output)):
            second = model(x)
        swapped = torch.func.functional_call(model, {"1.up.weight": model[1].spare}, x)
        return (first * second * swapped).mean() + seen[0].mean()

    plain = nn.Sequential(Block(), Block())
    plain[1].spare = nn.Parameter(torch.randn(16, 8))
    assert_pipelines_alike(plain, [torch.randn(2, 8) for _ in range(2)], line(), loss_of=loss_of, steps=1)


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: x + y)
    backward = staticmethod(lambda ctx, grad: (None, grad))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stop_after", [slowly(0), 1, slowly(2)])
def test_a_custom_function_that_gives_earlier_weights_no_gradient(stop_after):
    def loss_of(model, x):
        for i, block in enumerate(model):
            x = block(x)
            x = Stop.apply(x.view(-1), block.down.bias.repeat(2)).view(2, 8) if i == stop_after else x
        return x.square().mean()

    plain = nn.Sequential(Block(), Block(), Block())
    assert_pipelines_alike(plain, list(torch.randn(3, 2, 8)), line(), [None, "loop"], loss_of, steps=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_shard_s_own_gradient_has_the_earlier_microbatches_terms(is_kept):
    def program(model, run):
        def shard():
            return model.up.bias.to_local() if ol.is_dist(model.up.bias) else model.up.bias

        def loss_fn(numbered):
            if numbered[0] == 2:
                seen.append((kept if is_kept else shard()).grad.clone())
            if numbered[0] == 3:
                (kept if is_kept else shard()).grad = None
            return model(numbered[1]).square().mean()

        seen, kept = [], shard() if is_kept else None
        run(loss_fn, enumerate(batches))
        return seen, gradients(model)

    plain, batches = Block(), torch.randn(4, 2, 8)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2), zero=0)
    assert_same(program(model, ol.forward_backward), program(plain, in_a_loop), **CLOSE)
