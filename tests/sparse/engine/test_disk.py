"""Tables with a memory budget, against tables in memory and against a dict."""

import concurrent.futures
import errno
import multiprocessing
import os
import resource
import signal
import weakref

import numpy as np
import pytest
import torch

from oarlock import sparse
from oarlock.sparse.engine.batch import Update
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.disk import runs
from oarlock.sparse.engine.disk.scratch import Scratch
from oarlock.sparse.engine.index import Index
from oarlock.sparse.engine.local_table import LocalTable
from tests.sparse.common import assert_same, vocabulary

MEMORY, DIM = 32 << 10, 11
IDS = vocabulary(3000).numpy()
F = np.float32


class Model:
    """The rules of an Adagrad shard, written out over a dict of rows."""

    def __init__(self, spec):
        self.accessor, self.columns, self.rows = spec.accessor, spec.layout.columns, {}
        first = sparse.Table(DIM, initial_range=spec.initial_range).pull(IDS, create=False).numpy()
        self.first, self.width = dict(zip(IDS.tolist(), first, strict=True)), spec.width

    def view(self, key):
        if key not in self.rows:
            self.rows[key] = np.zeros(self.width, F)
            self.rows[key][:DIM] = 0 if self.accessor else self.first[key]
        return {name: self.rows[key][part] for name, part in self.columns.items()}

    def score(self, key):
        row = self.view(key)
        return float(((row["show"] - row["click"]) * F(0.1) + row["click"])[0])

    def pull(self, ids, create, counted):
        for key in ids.tolist() if create and not self.accessor else ():
            self.view(key)
        absent = (lambda key: np.zeros(DIM, F)) if self.accessor else self.first.get
        return np.array([self.rows[key][:DIM] if key in self.rows else absent(key) for key in ids.tolist()], F)

    def push(self, update, settings):
        for key, grad, (shows, clicks, _) in zip(update.ids.tolist(), update.values, update.counts, strict=True):
            row = self.view(key)
            if not self.accessor:
                row["sum"] += grad * grad
                row["weight"] -= F(0.05) * (grad / (np.sqrt(row["sum"]) + F(1e-10)))
                continue
            row["show"] += shows
            row["click"] += clicks
            row["delta_score"] += (shows - clicks) * F(0.1) + clicks
            row["unseen_days"][:], grad = 0, grad / shows
            for name, part in [("embed_sum", slice(1)), ("embedx_sum", slice(1, DIM))][: 1 + int(row["admitted"][0])]:
                row["weight"][part] -= F(0.05) * grad[part] * np.sqrt(F(3) / (F(3) + row[name]))
                row[name] += grad[part] * grad[part]
            if not row["admitted"] and self.score(key) >= self.accessor.embedx_threshold:
                row["admitted"][:], row["weight"][1:] = 1, self.first[key][1:]
        return len(self.rows)

    def assign(self, update):
        for key, weight in zip(update.ids.tolist(), update.values, strict=True):
            row = self.view(key)
            row["weight"][:], row.get("admitted", np.zeros(1))[:] = weight, 1

    def end_day(self):
        for row in self.rows.values():
            row[self.columns["unseen_days"]] += 1

    def remove(self, keys):
        return len([self.rows.pop(key) for key in keys])

    def shrink(self):
        for row in self.rows.values():
            row[self.columns["show"].start : self.columns["click"].stop] *= F(0.98)
        return self.remove([key for key in self.rows if self.score(key) < F(0.15) or self.view(key)["unseen_days"] > 2])

    def coldest(self, count):
        return sorted((self.score(key), -float(self.view(key)["unseen_days"][0]), key) for key in self.rows)[:count]

    def state(self):
        return {key: row.tobytes() for key, row in self.rows.items()}


def as_state(block):
    return {key: row.tobytes() for key, row in zip(block.ids.tolist(), block.values, strict=True)}


def read_into(state, seen, shard, name, most, blocks=-1):
    while blocks and (block := shard.read_snapshot(name, most)):
        assert len(block.ids) <= most and seen.isdisjoint(block.ids.tolist()) and len(set(block.ids)) == len(block.ids)
        seen.update(block.ids.tolist())
        state.update(as_state(block))
        blocks -= 1


def state_of(shard):
    shard.begin_snapshot("whole", False, None)
    read_into(state := {}, set(), shard, "whole", 1000)
    shard.end_snapshot("whole")
    return state


def random_update(generator, most):
    popular = generator.random(generator.integers(most)) ** generator.choice([1, 4])
    ids = generator.permutation(IDS[np.unique((popular * len(IDS)).astype(int))])
    counts = np.stack([generator.integers(1, 4, len(ids)), generator.random(len(ids)) < 0.3, 0 * ids], 1)
    return Update(ids, generator.standard_normal((len(ids), DIM), F), counts.astype(F))


def spec_of(counted):
    accessor = sparse.CtrAccessor(embedx_threshold=1.25, delete_threshold=0.15, delete_after_unseen_days=2)
    return sparse.Table(DIM, accessor=accessor if counted else None).spec


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_operations_agree_with_a_dict(tmp_path, seed, counted):
    generator, spec = np.random.default_rng(seed), spec_of(counted)
    shards = [LocalTable(spec.to_json()), LocalTable(spec.to_json(), Budget(str(tmp_path), MEMORY << seed % 2))]
    model, bases, reading = Model(spec), {None: {}}, {}

    def each(method, *args):
        want = getattr(model, method)(*args)
        for shard in shards:
            assert np.array(getattr(shard, method)(*args)).tobytes() == np.array(want).tobytes(), method

    def finish(name):
        want, partial = reading.pop(name)
        for shard, (state, seen) in zip(shards, partial, strict=True):
            read_into(state, seen, shard, name, 700)
            shard.end_snapshot(name)
            assert state == want
        assert partial[0][1] == partial[1][1]

    kinds = ["push"] * 6 + ["pull", "pull", "assign", "snapshot", "read", "read", "load"] + ["sweep"] * counted
    for step in range(120):
        kind, update = generator.choice(kinds), random_update(generator, generator.choice([60, 60, 300, 1200]))
        if kind == "push":
            each("push", update, {})
        elif kind == "pull":
            each("pull", update.ids, bool(step % 2), False)
        elif kind == "assign":
            each("assign", update.part(slice(50)))
        elif kind == "sweep" and step % 3:
            each("shrink" if step % 3 == 1 else "end_day")
        elif kind == "sweep" and (victims := model.coldest(len(model.rows) // 10)):
            for shard in shards:
                assert shard.candidates(len(victims))[1].tolist() == victims
                assert shard.evict(victims[-1]) == len(victims)
            model.remove([key for *_, key in victims])
        elif kind == "snapshot":
            name, base, partial = str(step), list(bases)[generator.integers(len(bases))], []
            for shard in shards:
                count, _, removed = shard.begin_snapshot(name, bool(step % 4), base)
                assert count == len(model.rows) and (removed is None) == (base is None)
                gone = set() if removed is None else set(removed.tolist())
                partial.append(({key: row for key, row in bases[base].items() if key not in gone}, set()))
            reading[name] = model.state(), partial
            bases |= {name: model.state()} if step % 4 else {}
        elif kind == "read" and reading and step % 3:
            name = next(iter(reading))
            for shard, (state, seen) in zip(shards, reading[name][1], strict=True):
                read_into(state, seen, shard, name, 150, blocks=2)
        elif kind == "read" and reading:
            finish(next(iter(reading)))
        elif kind == "load" and model.rows and step % 2:
            rows = Update(np.array(list(model.rows)), np.stack(list(model.rows.values())))
            for shard in shards:
                shard.begin_load(spec.to_json())
                shard.load_rows(rows)
                shard.load_removals(rows.part(slice(40)))
                shard.load_rows(rows.part(slice(20, 60)))
                assert shard.loaded() == len(rows.ids[20:])
                shard.finish_load(0, "loaded")
            model.remove(rows.ids[:20].tolist())
            bases = {None: {}, "loaded": model.state()}
    for name in list(reading):
        finish(name)
    assert state_of(shards[0]) == state_of(shards[1]) == model.state()
    assert 4 * spec.width * len(model.rows) > 2 * MEMORY and not os.listdir(tmp_path)


def train(table, steps, seed=0):
    generator = np.random.default_rng(seed)
    for _ in range(steps):
        ids, grads, counts = random_update(generator, 500)
        table.push(ids, grads, shows=counts[:, 0], clicks=counts[:, 1])
    return table


@pytest.mark.parametrize(
    "make",
    [
        lambda: (sparse.Adam(lr=0.1, lazy=False),),
        lambda: (sparse.Ftrl(lr=0.1, l1=0.5),),
        lambda: (sparse.RowwiseAdagrad(weight_decay=0.1), sparse.CtrAccessor(embedx_threshold=1, zero_init=False)),
        lambda: (sparse.Adam(), sparse.CtrAccessor(embedx_threshold=1, max_rows=900, weight_bounds=(-1e-3, 1e-3))),
    ],
)
def test_a_table_on_disk_trains_saves_and_loads_as_in_memory(tmp_path, make):
    budget = {"folder": tmp_path / "new" / "cold", "memory": MEMORY}
    table, plain = train(sparse.Table(DIM, *make(), **budget), 10), train(sparse.Table(DIM, *make()), 10)
    table.save(tmp_path / "save")
    train(table, 3, seed=1).save(tmp_path / "save", incremental=True)
    loaded = sparse.Table.load(tmp_path / "save", **budget)
    assert_same(train(loaded, 5, seed=2), train(train(plain, 3, seed=1), 5, seed=2))


def test_memory_and_files_stay_bounded(tmp_path):
    spec, generator = spec_of(False), np.random.default_rng(0)
    shard, plain, before = LocalTable(spec.to_json(), Budget(str(tmp_path), MEMORY)), LocalTable(spec.to_json()), 0
    for step in range(300):
        update = Update(np.unique(generator.integers(0, 12_000, 200)), np.ones((200, DIM), F))
        for each in (shard, plain):
            each.push(update.part(slice(len(update.ids))), {})
        assert shard._store._bytes(with_gaps=True) <= MEMORY
        before = len(os.listdir("/dev/fd")) if step == 10 else before
    files = {run.file for part in shard._store._cold.parts for run in part}
    assert sum(os.fstat(file.descriptor).st_size for file in files) < 4 * 12_000 * (4 * spec.width + 12)
    assert len(os.listdir("/dev/fd")) <= before and state_of(shard) == state_of(plain)


def test_snapshots_that_overlap_give_their_room_back(tmp_path, monkeypatch):
    files, append, sizes = weakref.WeakSet(), Scratch.append, []
    monkeypatch.setattr(Scratch, "append", lambda file, blocks: files.add(file) or append(file, blocks))
    shard = LocalTable(spec_of(True).to_json(), Budget(str(tmp_path), MEMORY))
    shard.push(Update(IDS, np.ones((3000, DIM), F), np.ones((3000, 3), F)), {})
    for day in range(8):
        shard.begin_snapshot(str(day), False, None)
        shard.end_day()
        shard.end_snapshot(str(day - 1))
        sizes.append(sum(os.fstat(file.descriptor).st_size for file in files))
    assert sizes == [sizes[0]] * 8
    shard.end_snapshot("7")
    del shard
    assert not files


def test_rows_that_are_not_admitted_are_small_on_disk_too(tmp_path):
    shard = LocalTable(spec_of(True).to_json(), Budget(str(tmp_path), MEMORY))
    shard.push(Update(IDS, np.ones((3000, DIM), F), np.tile(F([1, 0, 0]), (3000, 1))), {})
    written = [run for part in shard._store._cold.parts for run in part]
    assert 0 < sum(os.fstat(run.file.descriptor).st_size for run in written) <= 3000 * (4 * 8 + 12)


@pytest.mark.parametrize("counted", [False, True])
def test_a_failed_write_changes_nothing_and_training_goes_on(tmp_path, monkeypatch, counted):
    generator, spec, write, failures = np.random.default_rng(0), spec_of(counted), os.pwrite, set()
    shard, plain = LocalTable(spec.to_json(), Budget(str(tmp_path), MEMORY)), LocalTable(spec.to_json())

    def flaky(descriptor, data, offset):
        if generator.random() < 0.15:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: len(data) // 2 + 2000], offset)

    monkeypatch.setattr(os, "pwrite", flaky)
    for step in range(200):
        method = ("shrink", "end_day")[step % 20 == 9] if counted and step % 10 == 9 else "push"
        args = (random_update(generator, 300), {}) if method == "push" else ()
        try:
            getattr(shard, method)(*args)
        except sparse.TableFileError as error:
            assert f"{tmp_path}: No space left" in str(error)
            failures.add(method)
        else:
            getattr(plain, method)(*args)
    assert "push" in failures and (len(failures) > 1) == counted
    assert shard.status() == plain.status() and state_of(shard) == state_of(plain)


def test_a_step_of_every_row_that_meets_a_full_disk_makes_no_row(tmp_path, monkeypatch):
    budget = {"folder": tmp_path, "memory": 4 * MEMORY}
    table, plain = (train(sparse.Table(DIM, sparse.Adam(lazy=False), **own), 10) for own in (budget, {}))
    table.backend._shard._store.vacate()

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(sparse.TableFileError, match="No space left"):
        patch.setattr(os, "pwrite", full)
        table.push([0, 77, 78], torch.ones(3, DIM))
    assert len(table) == len(plain)
    assert_same(train(table, 2, seed=1), train(plain, 2, seed=1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_signal_is_handled_after_the_push_that_it_meets(tmp_path, monkeypatch, on_disk, number):
    budget = {"folder": tmp_path, "memory": MEMORY} if on_disk else {}
    table, plain, add, seen = train(sparse.Table(DIM, **budget), 5), train(sparse.Table(DIM), 5), Index.add, []

    def add_and_signal(*args):
        add(*args)
        signal.raise_signal(number)

    def handler(*_):
        seen.append(table.export())
        raise KeyboardInterrupt

    previous = signal.signal(number, handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Index, "add", add_and_signal)
            train(table, 1, seed=1)
    finally:
        restored = signal.signal(number, previous)
    assert restored is handler and len(seen) == 1
    assert_same(seen[0], train(plain, 1, seed=1))
    assert_same(train(table, 3, seed=2), train(plain, 3, seed=2))


def test_threads_push_and_save_at_once(tmp_path):
    table, ids = sparse.Table(DIM, sparse.SGD(lr=1), initial_range=0, folder=tmp_path, memory=MEMORY), IDS[:1500]

    def work():
        for _ in range(8):
            table.push(ids, -torch.ones(len(ids), DIM))
            table.save(tmp_path / "save", incremental=True)
            saved = sparse.Table.load(tmp_path / "save")
            assert torch.equal(saved.export()["weight"], torch.full((len(ids), DIM), float(saved.steps)))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(work) for _ in range(3)]:
            future.result()
    assert torch.equal(table.pull(ids), torch.full((len(ids), DIM), 24.0))


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    (tmp_path / "later").mkdir()
    monkeypatch.chdir(tmp_path)
    table, plain = sparse.Table(DIM, folder="cold", memory=MEMORY), train(sparse.Table(DIM), 5)
    monkeypatch.chdir("later")
    table.load_state_dict(plain.state_dict())
    assert_same(table, plain)
    assert not os.listdir()


def test_with_a_full_disk_the_table_can_be_read_out_and_only_an_open_snapshot_fails(tmp_path):
    spec = spec_of(False).to_json()
    shard, plain = LocalTable(spec, Budget(str(tmp_path), 4 * MEMORY)), LocalTable(spec)
    update = Update(IDS, np.ones((3000, DIM), F))
    for each in (shard, plain):
        each.push(update, {})
        each.pull(IDS[:50], True, False)
        each.begin_snapshot("open", True, None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        for each in (shard, plain):
            each.push(update.part(slice(50)), {})
        with pytest.raises(sparse.TableFileError, match="Could not write"):
            shard.read_snapshot("open", 10)
        with pytest.raises(sparse.TableFileError, match="Could not write"):
            for start in range(0, 3000, 100):
                for each in (shard, plain):
                    each.push(update.part(slice(start, start + 100)), {})
        got = state_of(shard)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shard.status() == plain.status() and got == state_of(plain)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_its_own_copy_and_leaves_no_file_when_killed(tmp_path):
    table, plain = train(sparse.Table(DIM, folder=tmp_path, memory=MEMORY), 10), train(sparse.Table(DIM), 10)
    context = multiprocessing.get_context("fork")
    parent_has_trained = context.Event()

    def in_child():
        torch.set_num_threads(1)
        parent_has_trained.wait(60)
        assert_same(train(table, 20, seed=1), train(plain, 20, seed=1))
        os.kill(os.getpid(), signal.SIGKILL)

    child = context.Process(target=in_child)
    child.start()
    train(table, 2, seed=2)
    parent_has_trained.set()
    child.join(60)
    child.terminate()
    assert child.exitcode == -signal.SIGKILL and not os.listdir(tmp_path)
    assert_same(table, train(plain, 2, seed=2))


@pytest.mark.parametrize(
    ("folder", "memory", "message"),
    [
        ("cold", 1000, "1,000 bytes, which is too little.*at least 32,768"),
        ("cold", "1GB", "memory is '1GB'. Give an integer"),
        ("cold", None, "both folder= and memory="),
        (7, MEMORY, "folder is 7"),
        ("file/cold", MEMORY, "Could not write .*file/cold: Not a directory"),
    ],
)
def test_a_bad_budget_is_refused_at_once(tmp_path, folder, memory, message):
    (tmp_path / "file").touch()
    with pytest.raises((sparse.TableError, sparse.TableFileError), match=message):
        sparse.Table(DIM, folder=tmp_path / folder if isinstance(folder, str) else folder, memory=memory)


def test_a_batch_larger_than_the_budget_is_read_by_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_cores", lambda: 2)
    table, plain = sparse.Table(2, folder=tmp_path, memory=MEMORY), sparse.Table(2)
    ids, grads = vocabulary(20_000), torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0))
    for each in (table, plain) * 2:
        each.backend._shard._store.vacate()
        each.push(ids, grads)
    table.backend._shard._store._cold._is_slow = True
    assert torch.equal(table.pull(ids.flip(0)), plain.pull(ids.flip(0)))

    for run in table.backend._shard._store._cold.parts[1]:
        os.ftruncate(run.file.descriptor, 0)
    with pytest.raises(sparse.TableFileError, match=f"Could not read the table's cold rows in {tmp_path}"):
        table.pull(ids)
