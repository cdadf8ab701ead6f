"""Tensors go from any layout to any other."""

import json
import random
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import oarlock as ol
from oarlock.checkpoint.format import reader, values
from oarlock.layout import Layout
from oarlock.tensor.creation import reshard_to
from tests.checkpoint.common import alone, refused, shards


def random_layout(rng, world, shape):
    while True:
        ranks = rng.sample(range(world), rng.choice([world, world, rng.randint(1, world)]))
        grid = torch.tensor(ranks).view(2, -1) if len(ranks) % 2 == 0 and rng.random() < 0.7 else torch.tensor(ranks)
        options = [ol.Replicate(), ol.Partial(rng.choice(["sum", "avg", "max", "min"]))]
        options += [ol.Shard(d, rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])) for d in [*range(len(shape))] * 3]
        try:
            layout = Layout.parse(ol.ProcessMesh(grid), shape, [rng.choice(options) for _ in range(grid.ndim)])
        except ol.LayoutError:
            continue
        layout = replace(layout, order=tuple(rng.sample(layout.order, len(layout.order))))
        if layout.misfit() is None:
            return layout


@pytest.mark.ranks(1, 3, 4)
def test_random_layouts(world, tmp_path):
    rng = random.Random(world)
    shapes = [(), (0, 3), (1,), (5,), (12,), (6, 7), (12, 24), (2, 6, 12)] * 8
    # Multiples of 12 stay exact when they are averaged over any mesh.
    full = [torch.randint(-99, 99, shape).double() * 12 for shape in shapes]
    ol.save_state_dict([reshard_to(x, random_layout(rng, world, x.shape)) for x in full], tmp_path)
    for window in (reader.WINDOW, 40):
        targets = [reshard_to(torch.ones_like(x), random_layout(rng, world, x.shape)) for x in full]
        layouts = [target._spec.layout for target in targets]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reader, "WINDOW", window)
            ol.load_state_dict(targets, tmp_path)
        assert [target._spec.layout for target in targets] == layouts
        for target, x in zip(targets, full, strict=True):
            if ol.rank() in target.process_mesh.process_ids:
                assert torch.equal(target.full_tensor(), x), target
    plain = [torch.ones_like(x) for x in full]
    ol.load_state_dict(plain, tmp_path, group=alone())
    torch.testing.assert_close(plain, full, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_replicas_and_ties_are_written_once_and_shared_out(world, tmp_path):
    mesh, full = ol.init_mesh(dp=2), [torch.randn(50, 100) for _ in range(4)]
    split = ol.shard_tensor(full[0], mesh, [ol.Shard(1)])
    state = {"a": split, "tied": split.detach(), "b": ol.shard_tensor(full[1], mesh, {}), "c": full[2], "d": full[2]}
    ol.save_state_dict(state, tmp_path)
    files = [safetensors.torch.load_file(path) for path in shards(tmp_path)]
    assert [sum(t.numel() for t in file.values()) for file in files] == [7500, 7500]
    assert torch.equal(torch.cat([file["a"] for file in files], 1), full[0])
    assert json.loads((tmp_path / "checkpoint.oarlock.json").read_text())["version"] == 1
    apart = {key: torch.zeros(50, 100) for key in state}
    ol.load_state_dict(apart, tmp_path)
    torch.testing.assert_close(list(apart.values()), [full[i] for i in (0, 0, 1, 2, 2)], rtol=0, atol=0)
    with refused("a and b are one tensor here"):
        ol.load_state_dict({"a": split, "b": split}, tmp_path)


def test_every_dtype_and_memory_order(tmp_path):
    names = (
        "bool uint8 uint16 int8 short int long float8_e4m3fn float8_e8m0fnu bfloat16 half float double cfloat cdouble"
    )
    state = {name: torch.randint(1, 3, (3, 5)).to(getattr(torch, name)) for name in names.split()}
    base = torch.randn(4, 6, 2, 2)
    state |= {"t": base.transpose(0, 1), "sliced": base[::2, 1:], "expanded": torch.arange(3).expand(2, 3)}
    state |= {"conj": torch.randn(3, dtype=torch.cfloat).conj(), "nan": torch.tensor([-0.0, torch.nan, -torch.inf])}
    ol.save_state_dict(state, tmp_path)
    assert safetensors.torch.load_file(shards(tmp_path)[0]).keys() == state.keys()
    loaded = {}
    ol.load_state_dict(loaded, tmp_path)
    for name, tensor in state.items():
        assert loaded[name].dtype == tensor.dtype and loaded[name].dtype in values.DTYPES.values()
        assert torch.equal(loaded[name].view(torch.uint8), tensor.resolve_conj().contiguous().view(torch.uint8)), name
    room = torch.zeros(8, 8, 2, 2, dtype=torch.float64).to(memory_format=torch.channels_last)
    ol.load_state_dict({"t": room[:6, ::2]}, tmp_path)
    assert torch.equal(room[:6, ::2], state["t"].double()) and room.count_nonzero() == base.numel()
    state["float"].resize_(100)  # a save must leave it resizable


@pytest.mark.ranks(2)
def test_a_load_counts_as_a_write(world, tmp_path):
    mesh, full = ol.init_mesh(tp=2), torch.randn(6, 4)
    ol.save_state_dict({"x": full, "rows": full[:3] + 1}, tmp_path)
    x = ol.shard_tensor(torch.zeros(6, 4), mesh, [ol.Shard(0)]) + 0
    view = x[1:4]
    assert x.cumsum(0).sum() == 0  # its gathered copy is remembered
    ol.load_state_dict({"x": x}, tmp_path)
    assert torch.equal(x.cumsum(0).full_tensor(), full.cumsum(0)) and torch.equal(view.full_tensor(), full[1:4])
    ol.load_state_dict({"rows": view}, tmp_path)
    assert torch.equal(x.full_tensor(), torch.cat([full[:1], full[:3] + 1, full[4:]]))
    weight = torch.ones(6, 4, requires_grad=True)
    loss = weight.square().sum()
    ol.load_state_dict({"x": weight}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.zeros(6, 4)
    ol.load_state_dict({"x": frozen}, tmp_path)
    assert torch.equal(frozen, full)


@pytest.mark.ranks(4)
def test_sub_meshes(world, tmp_path):
    mesh, full = ol.init_mesh(dp=2, tp=2), torch.randn(5, 3)
    own = full + ol.rank() // 2
    same, differing = (ol.shard_tensor(x, mesh["tp"], [ol.Shard(0)]) for x in (full, own))
    with pytest.warns(UserWarning, match="differing differs between ranks"):
        ol.save_state_dict({"same": same, "differing": differing}, tmp_path)
    assert sum(t.numel() for path in shards(tmp_path) for t in safetensors.torch.load_file(path).values()) == 45
    state = {"same": torch.zeros(5, 3), "differing": ol.shard_tensor(full * 0, mesh["tp"], [ol.Shard(1)])}
    ol.load_state_dict(state, tmp_path)
    assert torch.equal(state["same"], full) and torch.equal(state["differing"].full_tensor(), own)


@pytest.mark.ranks(2)
def test_ranks_may_save_different_keys(world, tmp_path):
    stage = {f"layer{ol.rank()}": torch.full((3,), float(ol.rank()))}
    ol.save_state_dict({"model": stage, f"position{ol.rank()}": ol.rank() + 5}, tmp_path)
    loaded = {}
    ol.load_state_dict(loaded, tmp_path, group=alone())
    want = {"model": {"layer0": torch.zeros(3), "layer1": torch.ones(3)}, "position0": 5, "position1": 6}
    torch.testing.assert_close(loaded, want)


@pytest.mark.ranks(2)
def test_parts_that_make_no_tensor_are_refused(world, tmp_path):
    mesh = ol.init_mesh(tp=2)
    split, copy = (ol.shard_tensor(torch.ones(4), mesh, placements) for placements in ([ol.Shard(0)], {}))
    with refused("parts of x on ranks .0. do not make up one tensor"):
        ol.save_state_dict({"x": split} if ol.rank() == 0 else {}, tmp_path)
    copy.to_local()[0] = ol.rank()
    with refused("x is replicated, but ranks 0 and 1 hold different values"):
        ol.save_state_dict({"x": copy}, tmp_path)
    assert not list(tmp_path.iterdir())
