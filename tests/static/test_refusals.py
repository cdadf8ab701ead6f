"""What `to_static` cannot repeat is refused, and the trace changes nothing."""

import copy
import inspect
import math

import pytest
import torch

import oarlock as ol
from oarlock.static import TraceError
from tests.static.common import batches, network, same, trainer


def branches(x):
    return x if x.sum() > 0 else -x


def branches_on_item(x):
    return x if x.sum().item() > 0 else -x


def catches(x):
    try:
        return x * int(x[0])
    except RuntimeError:
        return x


def masks(x):
    return x[x > 0]


def lists(x):
    return x * x.tolist()[0]


def through_numpy(x):
    return torch.from_numpy((x * 2).numpy())


def packs(x):
    return torch.tensor([x.sum(), x[0]])


def takes_a_root(x):
    return x / math.sqrt(x.sum().item())


def assigns_data(x):
    x.data = x * 2


@pytest.mark.parametrize(
    "function", [branches, branches_on_item, catches, masks, lists, through_numpy, packs, takes_a_root, assigns_data]
)
def test_what_depends_on_data_is_refused_with_the_users_line(function):
    lines, first = inspect.getsourcelines(function)
    offset = 2 if function is catches else 1
    with pytest.raises(TraceError) as caught:
        ol.to_static(function)(torch.ones(3))
    assert f"{__file__}:{first + offset}: " in str(caught.value) and lines[offset].strip() in str(caught.value)


def test_a_failed_trace_changes_nothing():
    model = network()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    train, generator, log = trainer(model, optimizer), torch.get_rng_state(), {}
    for step in (lambda x: bool(train(x) > 0), lambda x: log.update(loss=train(x).item())):
        with pytest.raises(TraceError, match="depends on data"):
            ol.to_static(step)(*batches(1))
        same([model.state_dict(), torch.get_rng_state()], [before, generator])
        assert not log and not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3
        assert all(p.grad is None for p in model.parameters())


def test_what_a_program_cannot_repeat_is_refused():
    weight = torch.ones(2, requires_grad=True)
    outside = weight * 2
    with pytest.raises(TraceError, match="Pass it as an argument"):
        ol.to_static(lambda: outside.sum())()
    with pytest.raises(TraceError, match="computed outside it"):
        ol.to_static(lambda x: x.sum().backward())(outside)
    with pytest.raises(TraceError, match="changes a list or dict"):
        ol.to_static(lambda batch: batch.pop("x"))({"x": weight})
    with pytest.raises(ol.OarlockError, match="no backend 'xla'"):
        ol.to_static(abs, backend="xla")
    with pytest.raises(ol.OarlockError, match="Call it once first"):
        ol.to_static(abs).program  # noqa: B018
