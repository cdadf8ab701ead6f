"""`ol.forward_backward` and the plain loop on pipelines, against the loop of one process."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, gradients, held
from tests.parallel.pipeline.common import (
    SCHEDULES,
    Block,
    Stack,
    assert_alike,
    assert_pipelines_alike,
    in_a_loop,
    line,
    scheduled,
    slowly,
    tokens,
    train,
)

ALL = [*SCHEDULES, "loop"]


@pytest.mark.ranks(3, slowly(2))
@pytest.mark.parametrize(("count", "per_rank"), [(1, 1), (4, 2), *map(slowly, [1, 2, 2, 7, 7], [2, 1, 2, 1, 2])])
def test_tied_weights_and_microbatches_of_many_shapes(count, per_rank):
    model = assert_pipelines_alike(Stack(6), tokens(count), line(), ALL, stages=per_rank * ol.world_size())
    assert held(model.blocks.parameters()) == 1 / ol.world_size() or per_rank == 2


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("other", "zero"), [("dp", 2), *map(slowly, ["dp", "dp", "dp", "tp", "cp"], [0, 1, 3, 0, 0])])
def test_beside_another_dimension(other, zero):
    assert_pipelines_alike(Stack(), tokens(3), ol.init_mesh(pp=2, **{other: 2}), [None, "loop"], zero=zero)
    assert_pipelines_alike(Stack(), tokens(3), ol.init_mesh(**{other: 2}, pp=2), zero=zero, stages=4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dim", "zero"), [("dp", 0), slowly("dp", 3), slowly("tp", 0)])
def test_with_no_pipeline(dim, zero):
    assert_pipelines_alike(Stack(2), tokens(3), ol.init_mesh(**{dim: 2}), zero=zero)


def test_in_one_process():
    assert_pipelines_alike(Stack(2), tokens(3), ol.init_mesh(pp=1), SCHEDULES)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", [{"dp": 4}, {"pp": 2, "dp": 2}], ids=str)
def test_data_parallel_gradients_are_summed_once_and_a_tied_weight_travels_once(mesh):
    model, sums = ol.parallelize(Stack(), ol.init_mesh(**mesh), zero=0), []
    for count in (1, 5):
        with ol.record() as log:
            ol.forward_backward(model, [torch.ones(4, 3, dtype=torch.long)] * count)
        sums.append([c.nbytes for c in log.collectives if c.op == "all_reduce" and c.nbytes > 8])
        tables = [c.op for c in log.collectives if c.op in ("send", "recv") and c.nbytes == model.table.weight.nbytes]
        assert sorted(tables) == ["recv", "send"] * ("pp" in mesh)
    assert sums[0] == sums[1] != []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [slowly(2), 4])
def test_dropout_does_not_depend_on_the_schedule_or_the_cut(stages):
    plain, batches = Stack(4, lambda: nn.Dropout(0.3)), tokens(5)
    want = train(ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2), zero=0), batches, in_a_loop, steps=3)
    for schedule in ALL:
        model = ol.parallelize(copy.deepcopy(plain), line(), stages=stages, recompute=schedule == "zero_bubble")
        assert_same(train(model, batches, scheduled(schedule), steps=3), want, schedule, **CLOSE)
    with ol.exact_rng():
        assert_pipelines_alike(plain, batches, line(), ALL, stages=stages)
        assert_pipelines_alike(plain, batches, line(), stages=stages, recompute=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [slowly(2), 4])
def test_plain_random_numbers_before_and_after_the_model(stages):
    def loss_of(model, ids):
        noise = torch.randint(11, ids.shape)
        return model((ids + noise) % 11) * torch.rand(())

    assert_pipelines_alike(Stack(), tokens(5), line(), SCHEDULES, loss_of, stages=stages)


@pytest.mark.ranks(2, slowly(4))
@pytest.mark.parametrize("affine", [True, slowly(False)])
def test_batch_norm(affine):
    def layer():
        return nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3, affine=affine), nn.ReLU(inplace=True))

    plain, batches = nn.Sequential(*(layer() for _ in range(4))), [torch.randn(4, 3, 5 + i) for i in range(4)]
    mesh = ol.init_mesh(pp=2, dp=-1)
    assert_pipelines_alike(plain, batches, mesh, [None, "loop"], lambda model, x: model(x).sin().mean())


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around_the_hook", [slowly(False), True])
def test_recomputation(reentrant, around_the_hook):
    class Outside(Block):
        def __call__(self, x):
            return checkpoint(super().__call__, x, use_reentrant=reentrant)

    plain = Stack()
    for block in plain.blocks:
        block.__class__, block.reentrant = Outside if around_the_hook else Checkpointed, reentrant
    assert_pipelines_alike(plain, tokens(4), line(), [None, "1f1b", "loop"])
    assert_pipelines_alike(plain, tokens(4), line(), stages=4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("frozen", [0, slowly(1), slowly(2)])
def test_a_frozen_stage(frozen):
    plain = nn.Sequential(*(Block() for _ in range(3)))
    plain[frozen].requires_grad_(False)
    batches = [torch.randn(2, 8) for _ in range(4)]
    assert_pipelines_alike(plain, batches, line(), ALL, lambda model, x: model(x).square().mean())


class Tangled(nn.Module):
    """Its loss has a term from each block, one block skips two others, and one parameter is never used."""

    def __init__(self):
        super().__init__()
        self.blocks, self.unused = nn.ModuleList(Block() for _ in range(6)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        seen, self.penalties = [], []
        for block in self.blocks:
            seen.append(x := block(x))
            self.penalties.append(block.up.weight.square().mean() + x.abs().mean())
        return (x * seen[0]).mean() + sum(self.penalties)


@pytest.mark.ranks(3, slowly(2))
def test_auxiliary_losses_and_values_that_skip_stages():
    assert_pipelines_alike(Tangled(), [torch.randn(3, 8) for _ in range(5)], line(), ALL)


def fed_back(model, x):
    return model(model(x)).square().mean()


def twice(model, x):
    with torch.no_grad():
        reference = model(x.flip(0))
    return (model(x) - reference).square().mean()


def reading(model, x):
    y = model(x)
    return y.square().mean() * (2 if y.sum() > 0 else 3) + y[y > 0].mean() + f"{y.max():.1f}".count("1")


def into_a_plain_tensor(model, x):
    total = torch.zeros(2, 8)
    total[0] = model(x).sum(0)
    return model(total).square().mean() + total.mean()


@pytest.mark.ranks(2, slowly(3))
@pytest.mark.parametrize("loss_of", [fed_back, slowly(twice), reading, into_a_plain_tensor])
@pytest.mark.parametrize("per_rank", [1, slowly(2)])
def test_programs_that_do_not_only_go_forward(loss_of, per_rank):
    plain, batches = nn.Sequential(*(Block() for _ in range(6))), [torch.randn(3, 8) for _ in range(4)]
    assert_pipelines_alike(plain, batches, line(), [None, "loop"], loss_of, stages=per_rank * ol.world_size())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", [None, "loop"])
def test_plain_tensors_get_their_gradients_on_every_rank(schedule):
    plain, found = nn.Sequential(Block(), Block()), []
    batches = [torch.randn(3, 8) for _ in range(3)]
    for model, run in ((ol.parallelize(copy.deepcopy(plain), line()), scheduled(schedule)), (plain, in_a_loop)):
        prompt, scale = torch.ones(8, requires_grad=True), torch.ones((), requires_grad=True)
        run(lambda x: (model(x * prompt) * scale).square().mean(), batches)  # noqa: B023
        found.append([prompt.grad, scale.grad, torch.autograd.grad(model(batches[0]).sum(), list(model.parameters()))])
    assert_same(*found, **CLOSE)


@pytest.mark.ranks(2)
def test_gradients_add_up_over_calls():
    def program(model, run):
        run(model, batches)
        model(batches[0]).backward()
        run(model, batches[:2])
        return gradients(model)

    batches = tokens(3)
    assert_alike(Stack(), program, stages=4)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_trainer_whose_loss_calls_backward_too(tmp_path):
    from tests.hf.common import llama
    from tests.hf.test_trainer import ours, stock, trained

    def with_a_penalty(trainer):
        def compute_loss(model, *args, **kwargs):
            trainer.accelerator.backward(model.model.norm.weight.square().sum())
            return usual(model, *args, **kwargs)

        usual, trainer.compute_loss = trainer.compute_loss, compute_loss
        return list(trained(trainer).model.parameters())

    options = {"gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd", "learning_rate": 0.1}
    got = with_a_penalty(ours(tmp_path, ol.parallelize(llama(), line()), 2, options))
    assert_same(got, with_a_penalty(stock(tmp_path, llama(), 2, options)), **CLOSE)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_under_lightning():
    from oarlock.lightning import Strategy
    from tests.lightning.test_strategy import fitted

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "max_epochs": 1}
    (want, plain), (got, run) = fitted(**options), fitted(Strategy(line()), **options)
    assert_same([got.state_dict(), run.callback_metrics], [want.state_dict(), plain.callback_metrics])
    assert got.losses == pytest.approx(want.losses if ol.rank() == 0 else [])


@pytest.mark.ranks(2)
def test_under_autocast():
    def loss_of(model, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return model(ids)

    plain, batches = Stack(), tokens(3)
    want = train(copy.deepcopy(plain), batches, in_a_loop, loss_of, steps=1)
    for schedule in ("1f1b", "zero_bubble"):
        model = ol.parallelize(copy.deepcopy(plain), line())
        assert_same(train(model, batches, scheduled(schedule), loss_of, steps=1), want, schedule, **CLOSE)
    model = ol.parallelize(copy.deepcopy(plain), line(), stages=4)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same(train(model, batches, scheduled(None)), train(plain, batches, in_a_loop), **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, 0.01),
        slowly(lambda p: torch.optim.AdamW(p, 0.01, foreach=False)),
        lambda p: torch.optim.AdamW(p, 0.01, fused=True),
        slowly(lambda p: torch.optim.Adafactor(p)),
        slowly(lambda p: torch.optim.Muon([each for each in p if each.ndim == 2])),
    ],
)
def test_optimizers_and_a_scaler(make):
    plain, batches, found = Stack(2), tokens(2), []
    for model in (ol.parallelize(copy.deepcopy(plain), line()), plain):
        optimizer, scaler = make(list(model.parameters())), torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(3):
            optimizer.zero_grad()
            ol.forward_backward(lambda ids: scaler.scale(model(ids)), batches)  # noqa: B023
            if step == 1:
                model.blocks[1].up.weight.grad.mul_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
        found.append([list(model.parameters()), scaler.get_scale()])
    assert_same(*found, **CLOSE)


@pytest.mark.ranks(2)
def test_one_rank_alone_may_read_a_loss():
    plain, ids = Stack(2), tokens(1)[0]
    model, outside = (ol.parallelize(copy.deepcopy(each), line()) for each in (plain, nn.Sequential(*plain.blocks)))
    x = plain.table(ids).detach()
    losses = [model(ids), *ol.forward_backward(model, [ids]), outside(x).mean()]
    want = [plain(ids), plain(ids), nn.Sequential(*plain.blocks)(x).mean()]
    losses.append(torch.optim.SGD(outside.parameters()).step(lambda: outside(x).mean()))
    want.append(want[-1])
    for reader in range(2):
        if ol.rank() == reader:
            assert [loss.item() for loss in losses] == pytest.approx([loss.item() for loss in want])
        ol.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("schedule", "stages"), [("1f1b", 2), slowly("zero_bubble", 2), slowly("interleaved", 4)])
def test_activations_do_not_grow_with_the_number_of_microbatches(schedule, stages):
    model, peaks = ol.parallelize(Stack(), line(), stages=stages), []
    alive = []

    def note(module, args, output):
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(output.to_local().untyped_storage()))
        peaks[-1] = max(peaks[-1], sum(not each.expired() for each in alive))

    for block in model.blocks:
        block.middle.register_forward_hook(note)
    for count in (8, 8, 32):
        peaks.append(0)
        ol.forward_backward(model, [torch.ones(2, 3, dtype=torch.long)] * count, schedule)
    assert peaks[1] == peaks[2] <= 8
    if ol.rank() == 0:
        assert peaks[1] >= 4  # two microbatches are under way at once
