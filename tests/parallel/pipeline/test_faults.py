"""Bad input to a pipeline, programs that it cannot run, and ranks that fail in the middle of a schedule."""

import copy
import os
import re
import signal

import pytest
import torch
from torch import nn

import oarlock as ol
from tests.comm.jobs import by_hand
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE
from tests.parallel.pipeline.common import Block, Stack, in_a_loop, scheduled, slowly, tokens, train


def pipeline(model=None, **options):
    return ol.parallelize(model or Stack(), ol.init_mesh(pp=-1), **options)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("layers", "stages", "message"),
    [
        (2, None, "2 layers, too few for 3 stages. Give 'pp' fewer ranks"),
        (4, 6, "too few for 6 stages"),
        (4, 4, "Give 3 stages, or 6"),
        (4, ["blocks.1"], "names 1 cut, and the mesh has pp=3"),
        (4, ["blocks.1", "block.2"], "'block.2', which is no module"),
        (4, ["blocks.2", "blocks.1"], r"order in which they run: \['blocks.1', 'blocks.2'\]"),
        (4, 2.5, "Give a number, or the modules"),
    ],
)
def test_a_cut_that_cannot_be_made_leaves_the_model_as_it_was(layers, stages, message):
    model = Stack(layers)
    with pytest.raises(ol.LayoutError, match=message):
        pipeline(model, stages=stages)
    assert not any(map(ol.is_dist, model.parameters()))
    model = pipeline(model, stages=["blocks.0.down", model.blocks[1]])
    assert [bool(p.to_local().numel()) for p in (model.table.weight, model.blocks[0].down.bias)] == [
        ol.rank() == 0,
        ol.rank() == 1,
    ]


@pytest.mark.ranks(2)
def test_bad_arguments_are_errors_on_every_rank():
    model = pipeline()
    with pytest.raises(ol.LayoutError, match=r"no schedule 'gpipe'. Give one of '1f1b'"):
        ol.forward_backward(model, tokens(2), "gpipe")
    with pytest.raises(ol.CommError, match=r"rank 0 has 0 microbatches, and rank 1 has 2. Give every"):
        ol.forward_backward(model, tokens(2)[: 2 * ol.rank()])
    with pytest.raises(ol.LayoutError, match="Give a list of batches"):
        ol.forward_backward(model, tokens(1)[0])
    with pytest.raises(TypeError, match="returned a float"):
        ol.forward_backward(lambda ids: 1.0, tokens(2))
    with pytest.raises(ol.LayoutError, match="no 'pp'"):
        ol.parallelize(Stack(), ol.init_mesh(dp=2), stages=2)
    assert ol.forward_backward(model, []) == []
    assert len(ol.forward_backward(model, iter(tokens(2)), "Zero-Bubble")) == 2


@pytest.mark.ranks(3, slowly(2))
@pytest.mark.parametrize("per_rank", [1, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_exception_stops_every_rank_and_the_next_step_is_right(per_rank, phase):
    plain, batches, calls = Stack(6), tokens(5), []
    model = pipeline(copy.deepcopy(plain), stages=per_rank * ol.world_size())
    culprit = model.blocks[3].up.weight.process_mesh

    def fail(*_):
        calls.append(None)
        if len(calls) == 8 and ol.rank() in culprit.process_ids:
            raise KeyError("broken")

    def hook(module, args, output):
        fail() if phase == "forward" else output.register_hook(fail)

    handle = model.blocks[3].up.register_forward_hook(hook)
    ol.forward_backward(model, batches)
    with pytest.raises((KeyError, ol.CommError)) as caught:
        ol.forward_backward(model, batches)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert f"the {phase} of microbatch 2, on stage {culprit.index}" in text and "broken" in text
    handle.remove()
    assert_same(train(model, batches, scheduled(None)), train(plain, batches, in_a_loop), **CLOSE)


def test_a_killed_rank_is_named_with_the_stage_and_the_microbatch():
    def run(rank):
        model = pipeline()

        def loss_fn(numbered):
            if numbered[0] == 2 and ol.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return model(numbered[1])

        ol.forward_backward(loss_fn, enumerate(tokens(5)), "1f1b")

    survivor, victim = by_hand(2, run)
    assert victim.status == -signal.SIGKILL
    assert re.search(r"stopped in the \w+ of microbatch \d, on stage 0: rank 1 died", survivor.output)


@pytest.mark.ranks(2)
def test_stages_that_are_given_different_batches():
    model, ids = pipeline(), tokens(1)[0]
    with pytest.raises(ol.CommError, match="disagree on how a value"):
        ol.forward_backward(model, [ids, (ids + ol.rank()) % 11])


@pytest.mark.ranks(2)
def test_stages_with_different_learning_rates():
    model = pipeline()
    ol.forward_backward(model, tokens(2))
    with pytest.raises(ol.CommError, match="the numbers"):
        torch.optim.SGD(model.parameters(), 0.1 + ol.rank()).step()


@pytest.mark.ranks(2)
def test_state_between_two_parts_of_a_forward_is_right_or_refused():
    state = {}

    def loss_of(model, ids):
        state["weight"] = ids.shape[1]
        return model(ids) * state["weight"]

    plain, batches = Stack(), tokens(4)
    want = train(copy.deepcopy(plain), batches, in_a_loop, loss_of)
    assert_same(train(pipeline(copy.deepcopy(plain)), batches, scheduled(None), loss_of), want, **CLOSE)
    with pytest.raises(ol.CommError, match="one stage a rank"):
        train(pipeline(copy.deepcopy(plain), stages=4), batches, scheduled(None), loss_of)
    assert_same(train(pipeline(plain, stages=4), batches, scheduled("1f1b"), loss_of), want, **CLOSE)


@pytest.mark.ranks(2)
def test_interleaved_microbatches_that_draw_more_than_before():
    model = pipeline(stages=4)

    def loss_fn(count):
        return model(torch.ones(2, 3, dtype=torch.long)) * torch.rand(count).mean()

    ol.forward_backward(loss_fn, [1, 1, 1])
    with pytest.raises((ol.UnsupportedError, ol.CommError), match=r"random numbers|disagree"):
        ol.forward_backward(loss_fn, [1, 2, 1])


@pytest.mark.ranks(2)
def test_a_write_to_what_has_left_its_stage():
    class Writer(Block):
        def forward(self, x):
            return super().forward(x.relu_())

    model, kept = pipeline(nn.Sequential(Block(), Writer())), []
    model[0].register_forward_hook(lambda module, args, output: kept.append(output))
    model(torch.randn(2, 8)).sum().backward()
    with pytest.raises(ol.UnsupportedError, match="changed in place"):
        kept[0].sum()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", ["twice removed", "out", "foreach"])
def test_writes_that_a_copy_would_miss(how):
    writes = {"out": lambda x: torch.neg(x, out=x), "foreach": lambda x: torch._foreach_neg_([x])}

    class Passer(Block):
        def forward(self, x):
            self.write(x)
            return x

    model, kept = pipeline(nn.Sequential(Block(), Passer(), Passer())), []
    model[1].write, model[2].write = (writes[how], id) if how in writes else (id, torch.neg_)
    model[0].register_forward_hook(lambda module, args, output: kept.append(output))
    with torch.no_grad():
        model(torch.randn(2, 8))
    with pytest.raises(ol.UnsupportedError, match="changed in place"):
        kept[0].sum()


def assert_refused(message, loss_fn, batches):
    """A rank that is not the first to find out has it from the other."""
    with pytest.raises((ol.UnsupportedError, ol.CommError), match=message):
        ol.forward_backward(loss_fn, batches)


@pytest.mark.ranks(2)
def test_a_write_through_data_that_only_a_later_microbatch_makes():
    model = pipeline()

    def loss_fn(numbered):
        if numbered[0] == 1:
            model.blocks[0].down.weight.data.mul_(2)
        return model(numbered[1])

    assert_refused("used the .data of a weight", loss_fn, enumerate(tokens(3)))
    assert "data" not in vars(torch.Tensor)


@pytest.mark.ranks(2)
def test_random_numbers_in_backward():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * torch.rand(()))

    model = pipeline()
    assert_refused("backward drew random numbers", lambda ids: Noisy.apply(model(ids)), tokens(3))
    model.blocks[3].up.weight.register_hook(lambda grad: grad + torch.randn(grad.shape))
    assert_refused("hook drew random numbers", model, tokens(3))


@pytest.mark.ranks(2)
def test_the_gradient_of_a_tied_weight_within_a_microbatch():
    model = pipeline()
    assert_refused("that two stages use", lambda ids: torch.autograd.grad(model(ids), model.head.weight), tokens(2))


@pytest.mark.ranks(2)
def test_what_cannot_cross_stages_is_refused():
    model, x = pipeline(nn.Sequential(Block(), Block())), torch.randn(2, 8)
    with pytest.raises(ol.UnsupportedError, match="to_static cannot trace a pipeline"):
        ol.to_static(model)(x)
    with pytest.raises(ol.UnsupportedError, match="create_graph"):
        model(x).sum().backward(create_graph=True)


@pytest.mark.ranks(2)
def test_a_gradient_that_is_not_complete_cannot_be_read():
    model = pipeline()
    with pytest.raises((ol.UnsupportedError, ol.CommError), match="may not have run yet"):
        ol.forward_backward(lambda ids: model(ids) * (model.table.weight.grad is None), tokens(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_that_reads_what_a_later_microbatch_set(reentrant):
    state = {}

    class Reader(Block):
        def forward(self, x):
            inner = super().forward
            return torch.utils.checkpoint.checkpoint(
                lambda x: (inner(x) * state["scale"]).sin(), x, use_reentrant=reentrant
            )

    def loss_fn(scale):
        state["scale"] = scale
        return model(torch.ones(2, 8)).sum()

    model = pipeline(nn.Sequential(Block(), Reader(), Block()), stages=["2"])
    ol.forward_backward(loss_fn, [2.0, 2.0, 2.0])
    with pytest.raises((ol.UnsupportedError, ol.CommError), match="pass that as an argument"):
        ol.forward_backward(loss_fn, [2.0, 3.0, 4.0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region_that_reads_a_later_microbatch_s_activation(reentrant):
    state = {}

    def loss_fn(x):
        state["gate"] = model[0].norm(x).detach()
        y = torch.utils.checkpoint.checkpoint(lambda y: (y * state["gate"]).sin(), model[0](x), use_reentrant=reentrant)
        return model[1](y).sum()

    model, batches = pipeline(nn.Sequential(Block(), Block())), torch.randn(3, 2, 8)
    ol.forward_backward(loss_fn, [batches[0]] * 3)
    assert_refused("pass that as an argument", loss_fn, list(batches))


@pytest.mark.ranks(2)
def test_a_shard_s_gradient_that_is_not_complete_cannot_be_read():
    model = pipeline()
    shard = model.blocks[0].up.weight.to_local()
    assert_refused("may not have run yet", lambda ids: (ol.rank() or shard.grad, model(ids))[1], tokens(3))
    assert "grad" not in vars(torch.Tensor)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", ["Function", "activation's hook", "weight's hook", "module's hook", "pre-hook"])
def test_backward_that_reads_what_a_later_microbatch_set(reader):
    state = {}

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * -state["rate"])

    def loss_fn(rate):
        state["rate"], x = rate, model[0](torch.ones(2, 8))
        x.register_hook(lambda grad: grad * state["rate"] if reader == "activation's hook" else None)
        return model[1](Reversed.apply(x) if reader == "Function" else x).sum()

    model = pipeline(nn.Sequential(Block(), Block()))
    if reader == "weight's hook":
        ol.forward_backward(loss_fn, [1.0, 2.0])  # a hook that only looks may share state with forward
        model[0].up.bias.register_hook(lambda grad: grad * state["rate"])
    elif reader == "module's hook":
        model[0].down.register_full_backward_hook(lambda module, inputs, outputs: state.get("rate") and None)
        ol.forward_backward(loss_fn, [1.0, 2.0])
        model[0].down.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * state["rate"],))
    elif reader == "pre-hook":
        model[0].down.register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * state["rate"],))
    ol.forward_backward(loss_fn, [2.0, 2.0])
    assert_refused("later microbatch's forward has changed", loss_fn, [2.0, 3.0])
