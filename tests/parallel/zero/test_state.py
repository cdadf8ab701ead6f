"""An optimizer's state passes between stages, meshes and one plain process."""

import copy
import io

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, full
from tests.parallel.zero.common import SLOW_ON_GLOO, STAGES, Net, adam, compare, shard, slow, train

pytestmark = SLOW_ON_GLOO


def trainer(stage, seed=0, shard=shard):
    """Stage 0 is sharded with a plain optimizer, and None is one process."""
    torch.manual_seed(seed)
    model = Net() if stage is None else shard(Net())
    return model, ol.shard_optimizer(adam(model), stage) if stage else adam(model)


def uninterrupted():
    return train(*trainer(None), range(4))[2:]


def assert_split(model, optimizer, stage):
    for tensor in (optimizer.state[model.transposed]["exp_avg"], model.transposed.grad, model.transposed)[:stage]:
        assert tensor.to_local().numel() < 36


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("first", [None, *slow(1, 2, 3)])
def test_a_state_dict_loads_at_any_stage(first):
    model, optimizer = trainer(first)
    train(model, optimizer, range(2))
    for second in (0, *STAGES):
        resumed, other = trainer(second, seed=1)
        resumed.load_state_dict(model.state_dict())
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_same(train(resumed, other, range(2, 4)), uninterrupted(), f"stage {second}")
        assert_split(resumed, other, second)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_one_process_loads_the_full_tensors(stage):
    model, optimizer = trainer(stage)
    train(model, optimizer, range(2))
    plain, other = trainer(None, seed=1)
    plain.load_state_dict(full(model.state_dict()))
    other.load_state_dict(full(optimizer.state_dict()))
    assert_same(train(plain, other, range(2, 4)), uninterrupted())


@pytest.mark.ranks(2)
def test_torch_save_holds_a_data_parallel_run_whole_and_refuses_sharded_state():
    model, optimizer = trainer(0, shard=on_a_line)
    train(model, optimizer, range(2))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    for stage in (None, 0, 3):
        resumed = trainer(stage, seed=1, shard=on_a_line)
        for owner, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
            owner.load_state_dict(state)
        assert_same(train(*resumed, range(2, 4)), uninterrupted())
    with pytest.raises(ol.UnsupportedError, match="would lose data"):
        torch.save(resumed[1].state_dict(), io.BytesIO())


def on_a_line(model):
    return ol.shard_layer(model, ol.init_mesh(dp=-1))


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("as_dicts", [False, *slow(True)])
@pytest.mark.parametrize("first", [*slow(None, 1, 2), 3])
def test_a_checkpoint_loads_at_any_stage_and_on_another_mesh(first, as_dicts, tmp_path):
    def state_of(model, optimizer):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict() if as_dicts else optimizer}

    model, optimizer = trainer(first)
    train(model, optimizer, range(2))
    ol.save_state_dict(state_of(model, optimizer), tmp_path / "run")
    del model, optimizer
    for second in (None, *STAGES):
        resumed, other = trainer(second, seed=1, shard=on_a_line)
        ol.load_state_dict(state := state_of(resumed, other), tmp_path / "run")
        if as_dicts:
            other.load_state_dict(state["optimizer"])
        assert_same(train(resumed, other, range(2, 4)), uninterrupted(), f"stage {second}")
        assert_split(resumed, other, second or 0)
        del resumed, other, state


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_fills_a_model_on_the_meta_device(stage, tmp_path):
    model, optimizer = trainer(3)
    train(model, optimizer, range(2))
    ol.save_state_dict({"model": model, "optimizer": optimizer}, tmp_path / "run")
    with torch.device("meta"):
        resumed = Net()
    other = ol.shard_optimizer(adam(shard(resumed)), stage)
    ol.load_state_dict({"model": resumed, "optimizer": other}, tmp_path / "run")
    assert_same(train(resumed, other, range(2, 4)), uninterrupted())
    assert_split(resumed, other, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_copied_model_and_optimizer_train_on(stage):
    def program(model, wrap):
        optimizer = wrap(adam(model))
        train(model, optimizer, [0])
        loaded, loaded_optimizer = copy.deepcopy((model, optimizer))
        return train(loaded, loaded_optimizer), loaded.state_dict()

    compare(program, stage)
