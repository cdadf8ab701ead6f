"""A plain tensor that a DistTensor is added to in place, with and without a process group of torch's."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.tensor.dispatch import totals

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("has_torch_group", [False, True])]


@contextlib.contextmanager
def sharded_rows(has_torch_group):
    with mock.patch.object(totals, "dist", mock.Mock(is_initialized=lambda: has_torch_group)):
        yield ol.shard_tensor(torch.arange(1.0, 5), ol.init_mesh(x=2), [ol.Shard(0)])


@pytest.mark.parametrize("index", [..., 1])
def test_a_total_that_began_differently_on_each_rank_is_caught(has_torch_group, index):
    with sharded_rows(has_torch_group) as rows:
        total = torch.tensor([ol.rank(), 0.0, 0.0, 0.0])
        total[index].add_(rows.sum())
        assert total.tolist()[1] == 10
        with pytest.raises(ol.CommError, match="a plain tensor that differs"):
            (total * rows).sum().item()
        total.zero_().add_(rows)
        assert (total * rows).sum().item() == 30


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("index", [1, slice(1, 2), [1], torch.tensor([False, True])], ids=str)
def test_a_total_that_is_added_to_through_an_index_is_global(has_torch_group, mode, index):
    with sharded_rows(has_torch_group) as rows, mode():
        total = torch.ones(2)
        for _ in range(2):
            total[index] += rows.sum()
        assert (total.tolist(), ol.is_dist(total)) == ([1, 21], has_torch_group)


def test_gradients_pass_through_an_indexed_total(has_torch_group):
    with sharded_rows(has_torch_group) as rows:
        weight, total = torch.ones(4, requires_grad=True), torch.zeros(5)
        for index in ([0, 1, 2, 3], [4, 3, 2, 1]):
            total[index] += rows * weight
        total.square().sum().backward()
        assert (total.tolist(), weight.grad.tolist()) == ([1, 6, 6, 6, 1], [4, 48, 72, 96])


def test_a_total_retains_its_gradient(has_torch_group):
    with sharded_rows(has_torch_group) as rows:
        weight = torch.ones(4, requires_grad=True)
        total = weight * 2
        total.retain_grad()
        total += rows * weight
        (total * rows).sum().backward()
        assert (total.grad.tolist(), weight.grad.tolist()) == ([1, 2, 3, 4], [3, 8, 15, 24])


def test_a_slice_of_a_tracked_tensor_is_added_to_under_no_grad(has_torch_group):
    with sharded_rows(has_torch_group) as rows:
        weight = nn.Parameter(torch.ones(2))
        doubled = weight * 2
        with torch.no_grad():
            weight[1] += rows.sum()
            doubled[1] += rows.sum()
        doubled.sum().backward()
        assert (weight.tolist(), doubled.tolist(), weight.grad.tolist()) == ([1, 11], [2, 12], [2, 2])


@pytest.mark.parametrize("through_a_view", [False, True])
def test_a_shard_that_is_added_to_stays_plain(has_torch_group, through_a_view):
    with sharded_rows(has_torch_group) as rows:
        doubled, own = rows * 2, torch.full((2,), float(ol.rank()))
        joined = ol.from_local(own, rows.process_mesh, [ol.Shard(0)])
        for shard in (doubled.to_local(), own):
            (shard[:] if through_a_view else shard).add_(rows.sum())
        assert not ol.is_dist(doubled.to_local()) and not ol.is_dist(joined.to_local())
        assert (doubled.tolist(), joined.tolist()) == ([12, 14, 16, 18], [10, 10, 11, 11])


def test_the_remedy_for_adding_to_data_runs(has_torch_group):
    with sharded_rows(has_torch_group) as rows:
        weight = nn.Parameter(torch.ones(4))
        weight.data.add_(rows)
        assert weight.tolist() == [2, 3, 4, 5] and not ol.is_dist(weight)
