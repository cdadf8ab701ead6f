"""A table's parameter in a checkpointed optimizer."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from tests.sparse import recipes
from tests.sparse.recipes import Net, follow


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("with_table", [False, True])
def test_a_checkpoint_loads_with_or_without_the_tables_parameter(tmp_path, kind, with_table, as_dict):
    def made(model, with_table):
        return kind(nn.ModuleDict({"rows": model.rows if with_table else None, "head": model.head}).named_parameters())

    first, second = Net(), Net()
    saved, loaded = made(first, with_table), made(second, True)
    follow(recipes.plain, first, saved)
    ol.save_state_dict({"optimizer": saved}, tmp_path / "saved")
    state = {"optimizer": loaded.state_dict() if as_dict else loaded}
    ol.load_state_dict(state, tmp_path / "saved")
    if as_dict:
        loaded.load_state_dict(state["optimizer"])
    assert_close(*([one.state[p] for p in net.head.parameters()] for one, net in ((loaded, second), (saved, first))))
    follow(recipes.plain, second, loaded)
