"""Plain values come back exactly, and the state's own shape chooses what is loaded."""

import collections
import copy
import datetime
import enum
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import oarlock as ol
from oarlock import sparse
from tests.checkpoint.common import alone, refused

Point = collections.namedtuple("Point", "x y")

VALUES = [
    *(None, True, 0, 1, 1.0, -0.0, 0.1, 5e-324, 2**53 + 1, -(2**200), float("inf"), float("nan"), 1 - 2j),
    *("", "naïve \n \udc80 😀", '{"tensor": 0}', b"\0\xff", bytearray(b"a"), range(1, 9, 2), Path("a/b")),
    *([], (), {}, [1, (2, [3])], {1, 2}, frozenset({(1, 2)}), {"tensor": 0}, collections.Counter([3, 3, 8])),
    {1: "int", "1": "str", (1, "a"): 2, None: 3, 2.5: 4, "a.b": 5, "a": {"b": 6}, "../x": 7, b"k": 8},
    *(collections.OrderedDict(b=1, a=2), collections.deque([1, 2], 5), random.Random(1).getstate()),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.__version__),
    *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)),
    *(np.float32(0.1), np.float64(0.1), np.int64(-3), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-02")),
    *(np.arange(6).reshape(2, 3).T, np.array(2.5), np.zeros((0, 2)), np.array(["a", "bc"]), np.ones(2, ">f4")),
]


def test_values_come_back_exactly(tmp_path):
    ol.save_state_dict({**dict(enumerate(VALUES)), "huge": 7**9000}, tmp_path)
    state = dict.fromkeys([*range(len(VALUES)), "huge"])
    ol.load_state_dict(state, tmp_path)
    assert state.pop("huge") == 7**9000
    assert [(type(v), repr(v)) for v in state.values()] == [(type(v), repr(v)) for v in VALUES]


def test_containers_are_filled_in_place(tmp_path):
    one, two = torch.ones(2), torch.full((2,), 2.0)
    saved = {"a.b": one, "a": {"b": two, "n": 1}, "list": [one, 5], "point": Point(two, 6), "__metadata__": one * 3}
    ol.save_state_dict(saved | {"history": [1, 2, 3], "seen": {3: 1}, "unasked": one, "later": {"w": two}}, tmp_path)
    tensors = [torch.zeros(2) for _ in range(5)]
    inner, items = {"b": tensors[1], "n": 0}, [tensors[2], 0]
    state = {"a.b": tensors[0], "a": inner, "list": items, "point": Point(tensors[3], 0), "__metadata__": tensors[4]}
    state |= {"history": [9], "seen": {4: 1}, "later": {}}
    ol.load_state_dict(state, tmp_path)
    assert [t[0] for t in tensors] == [1, 2, 1, 2, 3]
    assert state["a"] is inner and state["list"] is items and state["point"].x is tensors[3]
    assert (inner["n"], items[1], state["point"].y, state["history"], state["seen"]) == (1, 5, 6, [1, 2, 3], {3: 1})
    assert "unasked" not in state and torch.equal(state["later"]["w"], two)


def test_random_generators(tmp_path):
    state = {"torch": torch.default_generator, "own": torch.Generator(), "python": random, "numpy": np.random}
    state |= {"new": np.random.default_rng(), "twister": np.random.Generator(np.random.MT19937())}

    def draw():
        torches = [torch.rand(1, generator=state[key]).item() for key in ("torch", "own")]
        return [*torches, *(state[key].random() for key in ("python", "numpy", "new", "twister"))]

    ol.save_state_dict(state | {"bytes": torch.get_rng_state()}, tmp_path)
    want = draw()
    ol.load_state_dict(state, tmp_path)
    assert draw() == want
    ol.load_state_dict(by_hand := {"bytes": torch.get_rng_state()}, tmp_path)
    torch.set_rng_state(by_hand["bytes"])
    assert draw()[0] == want[0]


@pytest.mark.ranks(3)
def test_each_rank_gets_back_what_differed(world, tmp_path):
    def own(rank):
        plain = {"step": 7, "flag": [True, 1, 1][rank], "seen": {rank: 1}, "array": np.full(2, rank)}
        return {"x": torch.full((2,), rank // 2), "ragged": torch.ones(rank), "plain": plain}

    with pytest.warns(UserWarning, match="x, ragged, plain.flag and more differ between ranks"):
        ol.save_state_dict(own(ol.rank()), tmp_path)
    state = {"x": torch.full((2,), 9), "ragged": None, "plain": {}}
    ol.load_state_dict(state, tmp_path)
    assert repr(state) == repr(own(ol.rank()))
    with refused("x differed between the 3 ranks that saved it"):
        ol.load_state_dict(state, tmp_path, group=alone())
    ol.load_state_dict(shared := {"plain": {"step": 0}}, tmp_path, group=alone())
    assert shared == {"plain": {"step": 7}}


def test_what_cannot_be_saved_is_named(tmp_path):
    cycle = {}
    cycle["again"] = cycle
    cases = {
        "a.0 holds a SimpleNamespace": [types.SimpleNamespace()],
        "holds a Level": enum.IntEnum("Level", "low").low,
        "holds a function": lambda: 0,
        "holds a ndarray": np.array([None]),
        "a is not a dense tensor": torch.eye(2).to_sparse_bsr(1),
        "a is on the meta device": torch.empty(2, device="meta"),
        "a.weight has no shape yet": torch.nn.LazyLinear(2),
        "holds itself": cycle,
    }
    for message, value in cases.items():
        with refused(message):
            ol.save_state_dict({"a": value}, tmp_path / "new")
    with refused("Give the state first"):
        ol.save_state_dict(tmp_path, {"a": 1})
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_filled_is_named(tmp_path):
    ol.save_state_dict({"w": torch.ones(2), "n": 1, "pair": [torch.ones(2)] * 2, "meta": {"step": 1}}, tmp_path)
    ol.save_state_dict({"count": torch.tensor(300)}, tmp_path / "count")
    with refused("does not fit its dtype here, int8"):
        ol.load_state_dict({"count": torch.zeros((), dtype=torch.int8)}, tmp_path / "count")
    cases = {
        "n is saved as a plain value": {"n": torch.zeros(())},
        r"float32\[2\], which does not fit its dtype here, int64": {"w": torch.zeros(2, dtype=torch.int64)},
        "w is expanded": {"w": torch.zeros(1).expand(2)},
        "pair has 1 items, and is saved as a list of 2": {"pair": [torch.zeros(2)]},
        "w is saved as a tensor, not as a dict": {"w": {"x": torch.zeros(2)}},
        r"no key meta.steps. The nearest that it has are \['step'\]": {"meta": {"steps": 0}},
        "read-only": types.MappingProxyType({"n": 0}),
        "cannot be filled in place": (torch.zeros(2), 0),
    }
    for message, state in cases.items():
        with refused(message):
            ol.load_state_dict(state, tmp_path)


def test_sparse_tables_go_through_their_module(tmp_path):
    def model(dim=4):
        return torch.nn.Sequential(sparse.Embedding(sparse.Table(dim)), torch.nn.Linear(4, 1))

    trained, fresh, ids = model(), model(), torch.tensor([3, 10**12, 7])
    trained(ids).sum().backward()
    ol.save_state_dict({"model": trained}, tmp_path)
    with refused("model.0.table.rows is a copy of a sparse table's rows"):
        ol.load_state_dict({"model": copy.deepcopy(fresh.state_dict())}, tmp_path)
    with refused("another width"):
        ol.load_state_dict({"model": model(5)}, tmp_path)
    ol.load_state_dict({"model": fresh}, tmp_path)
    assert len(fresh[0].table) == 3 and torch.equal(fresh.eval()(ids), trained.eval()(ids))
