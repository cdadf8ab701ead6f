"""`to_static` never runs on stale Python state, and does not trace again for state that it did not read."""

import array
import collections
import contextvars
import datetime
import functools
import io
import itertools
import logging
import multiprocessing
import os
import queue
import random
import sys
import sysconfig
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.static.tracing.guards import reachable

X = torch.ones(2)


class Settings(dict):
    scale = 1


def large_array():
    values = np.ones(400_000)
    return lambda: values[300_000].item(), lambda new: values.put(300_000, new)


def large_dict():
    values = dict.fromkeys(range(30_000), 1)
    return lambda: values[29_000], lambda new: values.update({29_000: new})


def list_in_a_large_tuple():
    values = (*range(30_000), [1])
    return lambda: values[-1][0], lambda new: values[-1].insert(0, new)


def array_of_objects():
    values = np.array([{"scale": 1}])
    return lambda: values[0]["scale"], lambda new: values[0].update(scale=new)


def byte_array():
    values = array.array("b", [1])
    return lambda: values[-1], values.append


def shared_value():
    value = multiprocessing.RawValue("i", 1)
    return lambda: value.value, lambda new: setattr(value, "value", new)


def environment():
    return lambda: int(os.getenv("TEST_SCALE", "1")), lambda new: os.environ.update(TEST_SCALE=str(new))


def whole_environment():
    return lambda: int(dict(os.environ).get("TEST_SCALE", 1)), lambda new: os.environ.update(TEST_SCALE=str(new))


def distribution():
    normal = torch.distributions.Normal(0.0, 1.0, validate_args=False)
    return lambda: normal.variance, lambda new: setattr(normal, "scale", torch.tensor(float(new)))


def length_of_a_loader():
    rows = [0]
    loader = torch.utils.data.DataLoader(rows)
    return lambda: len(loader), rows.append


def attribute_of_a_dict():
    settings = Settings()
    return lambda: settings.scale, lambda new: setattr(settings, "scale", new)


def read_only_view():
    values = {"scale": 1}
    view = types.MappingProxyType(values)
    return lambda: view["scale"], lambda new: values.update(scale=new)


def weak_reference():
    settings = Settings()
    reference = weakref.ref(settings)
    return lambda: reference().scale, lambda new: setattr(settings, "scale", new)


def context_variable():
    variable = contextvars.ContextVar("scale", default=1)
    return variable.get, variable.set


def thread_local():
    local = threading.local()
    local.scale = 1
    return lambda: local.scale, lambda new: setattr(local, "scale", new)


def length_of_a_queue():
    waiting = queue.Queue()
    return waiting.qsize, waiting.put


def global_of_a_library():
    library = types.ModuleType("some_library")
    file = os.path.join(sysconfig.get_path("purelib"), "some_library.py")
    exec(compile("SCALE = 1\ndef scale(): return SCALE", file, "exec"), vars(library))
    return library.scale, lambda new: setattr(library, "SCALE", new)


def default_dtype():
    dtypes = {2: torch.float64, 3: torch.float32}
    return lambda: torch.finfo().bits, lambda new: torch.set_default_dtype(dtypes[new])


def attribute_of_a_parameter():
    weight = nn.Parameter(X.clone())
    return lambda: getattr(weight, "scale", 1), lambda new: setattr(weight, "scale", new)


def attribute_of_a_dist_tensor():
    weight = ol.shard_tensor(X, ol.init_mesh(dp=1), [ol.Replicate()])
    return lambda: getattr(weight, "scale", 1), lambda new: setattr(weight, "scale", new)


def module_read_by_string():
    config = types.ModuleType("config")
    return lambda: getattr(config, "scale", 1), lambda new: setattr(config, "scale", new)


def module_in_a_list():
    configs, name = [types.ModuleType("config")], "scale"
    return lambda: vars(configs[0]).get(name, 1), lambda new: setattr(configs[0], name, new)


def global_read_by_string():
    namespace = {"SCALE": 1}
    return eval("lambda: globals()['SCALE']", namespace), lambda new: namespace.update(SCALE=new)


def cached_function():
    values = collections.deque([1, 2, 3])
    cached = functools.cache(values.popleft)
    cached.__module__, cached.__wrapped__ = __name__, None  # so that only the cache shows the change
    cached()
    return cached, lambda new: (cached.cache_clear(), cached())


def masked_array():
    values = np.ma.array([1.0, 2, 3, 4], mask=False)
    return lambda: float(values.sum()), lambda new: values.__setitem__(new, np.ma.masked)


STATES = [
    *(attribute_of_a_parameter, attribute_of_a_dist_tensor, module_read_by_string, module_in_a_list),
    *(global_read_by_string, cached_function, masked_array),
    *(large_array, large_dict, list_in_a_large_tuple, array_of_objects, byte_array, shared_value, environment),
    *(whole_environment, distribution, length_of_a_loader, attribute_of_a_dict, read_only_view, weak_reference),
    *(context_variable, thread_local, length_of_a_queue, global_of_a_library, default_dtype),
]


@pytest.mark.parametrize("state", STATES)
def test_a_change_is_seen_and_no_change_keeps_the_trace(state, monkeypatch):
    monkeypatch.setenv("TEST_SCALE", "1")
    read, write = state()
    static = ol.to_static(lambda x: x * read())
    seen = {static(X)[0].item()}
    for new in (2, 3):
        write(new)
        assert torch.equal(static(X), X * read())
        program = static.program
        seen.add(static(X)[0].item())
        assert static.program is program
    assert len(seen) > 1


def test_counters_and_logs_go_on():
    steps, counts, shapes, text = 0, collections.Counter(), [], io.StringIO()

    def count(x):
        nonlocal steps
        steps += 1

    def tally(x):
        counts["rows"] += len(x)

    for function in (count, tally, lambda x: shapes.append(x.shape), lambda x: text.write("step ")):
        static = ol.to_static(function)
        for _ in range(3):
            static(X)
    assert (steps, counts["rows"], shapes, text.getvalue()) == (3, 6, [X.shape] * 3, "step " * 3)


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter_ns() % 2**20,
        lambda: datetime.datetime.now().microsecond,
        lambda clock=time.monotonic: clock() % 1,
        lambda: random.SystemRandom().random(),
        lambda: np.random.default_rng().random(),
    ],
)
def test_clocks_and_entropy_are_read_at_each_call(read):
    static = ol.to_static(lambda x: x * read())
    assert len({static(X)[0].item() for _ in range(3)}) == 3


def test_files_are_read_at_each_call(tmp_path):
    path = tmp_path / "scale"
    readers = [lambda: int(path.read_text()), lambda: np.loadtxt(path).item(), lambda: os.path.getsize(path)]
    for read, static in [(read, ol.to_static(lambda x, read=read: x * read())) for read in readers]:
        for text in ("2", "30"):
            path.write_text(text)
            assert torch.equal(static(X), X * read())


def test_a_method_that_is_replaced_in_a_librarys_class_is_followed(monkeypatch):
    static = ol.to_static(nn.Sequential(nn.Identity()))
    assert torch.equal(static(X), X)
    monkeypatch.setattr(nn.Identity, "forward", lambda self, x: -x)
    assert torch.equal(static(X), -X)


def test_an_array_too_large_to_hash_means_a_trace_at_each_call(monkeypatch):
    monkeypatch.setattr(reachable, "MAX_HASHED_BYTES", 100)
    read, write = large_array()
    static = ol.to_static(lambda x: x * read())
    for new in (2, 3):
        write(new)
        assert torch.equal(static(X), X * new)


def test_clocks_files_and_loaders_that_the_step_does_not_use_cost_no_trace(tmp_path, monkeypatch):
    class Trainer:
        def __init__(self, file):
            self.model, self.file, self.log = nn.Linear(2, 2), file, logging.getLogger("trainer")
            self.loader = torch.utils.data.DataLoader([X] * 3)

        def step(self, x):
            self.log.warning("traced")
            return self.model(x)

        def report(self):
            self.file.write(f"{time.time()}\n")

    with open(tmp_path / "log", "w") as file:
        trainer, programs, numbers = Trainer(file), set(), itertools.count()
        static = ol.to_static(trainer.step)
        for x in trainer.loader:
            static(x)
            programs.add(static.program)
            trainer.report()
            monkeypatch.setenv("TEST_SCALE", str(next(numbers)))
    assert len(programs) == 1


def test_a_debugger_goes_on_seeing_calls():
    def doubled(x):
        return x * 2

    names, before, static = [], sys.gettrace(), ol.to_static(doubled)
    sys.settrace(debugger := lambda frame, *_: names.append(frame.f_code.co_name))
    try:
        static(X)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert "doubled" in names


def test_a_transformers_model_is_traced_once():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=9, use_cache=False)
    model, ids, programs = transformers.GPT2LMHeadModel(config).eval(), torch.arange(6).view(2, 3), []
    static = ol.to_static(lambda ids: model(ids, attention_mask=torch.ones(2, 1, 3, 3, dtype=torch.bool)).logits)
    for _ in range(3):
        static(ids)
        programs.append(static.program)
    assert programs[1] is programs[2]


def test_oarlocks_own_state_is_not_guarded_wherever_it_is_installed():
    from oarlock.static.tracing.guards.bytecode import is_users_code

    assert not is_users_code(ol.reshard.__code__) and is_users_code((lambda: 0).__code__)
