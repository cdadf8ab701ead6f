"""Whatever is saved again keeps its permissions, and what is new has the umask's."""

import os

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock._util import files
from tests.checkpoint.common import on_first


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.iterdir()}


def save_table(folder):
    table = ol.sparse.Table(2)
    table.assign(torch.arange(3), torch.ones(3, 2))
    table.save(folder)


def save_program(folder):
    function = ol.to_static(torch.sin)
    function(torch.ones(2))
    function.program.save(folder / "program")


WRITERS = {
    "checkpoint": lambda folder: ol.save_state_dict(nn.Linear(2, 2), folder),
    "export": lambda folder: ol.save_pretrained(nn.Linear(2, 2), folder),
    "plan": lambda folder: ol.plan(nn.Linear(2, 2), ol.init_mesh(dp=1), torch.ones(2, 2)).save(folder / "plan"),
    "program": save_program,
    "table": save_table,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer(tmp_path, name):
    usual = os.umask(0o027)
    try:
        WRITERS[name](tmp_path)
        assert modes(tmp_path) == {0o640}
        for mode in (0o600, 0o664, 0o400):
            for path in tmp_path.iterdir():
                path.chmod(mode)
            WRITERS[name](tmp_path)
            assert modes(tmp_path) == {mode}
    finally:
        os.umask(usual)


@pytest.mark.ranks(2)
def test_a_rank_that_wrote_no_file_before_writes_a_private_one(world, tmp_path):
    ol.save_state_dict({"w": torch.ones(2)}, tmp_path)
    on_first(lambda: [path.chmod(0o600) for path in tmp_path.iterdir()])
    split = ol.shard_tensor(torch.ones(2), ol.init_mesh(tp=2), [ol.Shard(0)])
    ol.save_state_dict({"w": split}, tmp_path, background=True).result()
    assert len(os.listdir(tmp_path)) == 3 and modes(tmp_path) == {0o600}


def test_a_draft_of_a_private_file_is_private(tmp_path):
    (tmp_path / "file").touch(0o600)
    with files.replacing(tmp_path / "file"):
        assert modes(tmp_path) == {0o600}
