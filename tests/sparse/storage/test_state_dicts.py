"""A table's entries in `state_dict()` act as plain tensors of that moment, though they are made only when used."""

import copy
import gc
import io
import pickle
import threading
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import oarlock as ol
from oarlock import sparse
from oarlock.sparse.storage import import_export
from tests.sparse.common import assert_same, pushes, trained


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_a_table(state):
    table = sparse.Table(5, sparse.Adam())
    table.load_state_dict(state)
    return import_export.to_tensors(table)


def each(function):
    return lambda state: {key: function(value) for key, value in state.items()}


USES = {
    "torch.save": through_a_file,
    "load_state_dict": through_a_table,
    "deepcopy": copy.deepcopy,
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    "clone": each(lambda x: x.detach().cpu().clone()),
    "copy_": each(lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x)),
    "cat": each(lambda x: torch.cat([x])),
    "numpy": each(lambda x: torch.from_numpy(np.asarray(x))),
    "dlpack": each(torch.from_dlpack),
    "list": each(lambda x: torch.tensor(x.tolist(), dtype=x.dtype)),
    "as_tensor": each(lambda x: torch.as_tensor(x)[:]),
}


@pytest.mark.parametrize("block", [1000, 1 << 20])
@pytest.mark.parametrize("use", USES)
def test_entries_are_the_tensors_of_the_call(use, block):
    import_export.BLOCK_BYTES = block
    table = trained()
    want, state, twin = import_export.to_tensors(table), table.state_dict(), table.state_dict()
    table.push(*pushes(5, seed=1)[0])
    table.pull([12345])
    table.optimizer.lr = 7
    got = USES[use](state)
    assert {type(value) for value in got.values()} == {torch.Tensor}
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    state["rows"].zero_()
    table.close()
    torch.testing.assert_close(twin, want, rtol=0, atol=0)


def test_an_edit_in_place_is_loaded_and_saved(tmp_path):
    table, state = trained(), trained().state_dict()
    state["rows"][:, :5] = 2
    state["rows"] *= 3
    table.load_state_dict(state)
    assert table.export()["weight"].unique().tolist() == [6]
    ol.save_state_dict(state, tmp_path)
    ol.load_state_dict(other := trained(), tmp_path)
    assert_same(other, table)
    assert nn.Embedding.from_pretrained(table.state_dict()["rows"])(torch.tensor(1))[0] == 6


def test_shapes_read_no_rows_and_an_abandoned_snapshot_ends(monkeypatch):
    table, calls = trained(), []
    call = table.backend.call
    monkeypatch.setattr(table.backend, "call", lambda name, *args, **kw: calls.append(name) or call(name, *args, **kw))
    state = nn.Sequential(sparse.Embedding(table), sparse.EmbeddingBag(table)).state_dict()
    assert state["1.table.rows"].shape == (len(table), 15) and state["0.table.ids"].dtype is torch.int64
    table.push(*pushes(5, seed=1)[0])
    assert calls.count("begin_snapshot") == 1 and not {"read_snapshot", "end_snapshot"} & set(calls)
    del state
    gc.collect()
    deadline = time.monotonic() + 30
    while any(thread.name == "oarlock-snapshot" for thread in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert calls.count("end_snapshot") == 1 and "read_snapshot" not in calls


def test_a_table_on_disk_outlives_its_closing_in_a_state_dict(tmp_path):
    table = trained(folder=tmp_path, memory=1 << 20)
    state = table.state_dict()
    table.close()
    torch.testing.assert_close(state, import_export.to_tensors(trained()), rtol=0, atol=0)
