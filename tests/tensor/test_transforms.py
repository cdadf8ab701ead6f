"""TorchScript, `torch.func`, tracers and modes get whole values or an error."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, sweep

pytestmark = pytest.mark.filterwarnings("ignore:.torch.jit")
S0 = [ol.Shard(0)]
SOURCE = """
def gate(x, pair: List[Tensor]):
    return x.tanh() * x * pair[0] + pair[1]

def double_tail(x):
    return x[1:].mul_(2)
"""


@pytest.mark.ranks(2)
def test_torchscript_once_it_has_optimised_the_function():
    unit = torch.jit.CompilationUnit(SOURCE)
    sweep(lambda x, y: [unit.gate(x, pair=[y, x]) for _ in range(3)], leaf(3, 4), leaf(4))
    sweep(lambda x: unit.double_tail(x).add_(1), seeded(3, 4))
    activation = torch.jit.script(nn.Softmax(0))
    sweep(lambda x: [activation(x) for _ in range(3)], leaf(3, 4))


@pytest.mark.ranks(2)
def test_a_scripted_module_cannot_train_distributed_parameters():
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Linear(3, 3)))
    with pytest.raises(ol.UnsupportedError, match="1 is a TorchScript module"):
        ol.shard_layer(model, job_mesh())
    assert not ol.is_dist(model[0].weight)
    x, outer = seeded(2, 3).float(), ol.shard_layer(nn.Sequential(model[0]), job_mesh())
    with pytest.raises(ol.UnsupportedError, match="TorchScript module holds"):
        torch.jit.script(outer[0])(x)


def energy(x, y):
    return (x.sin() * x * y).sum()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: torch.vmap(energy, in_dims=1, chunk_size=2)(x, y),
        lambda x, y: torch.vmap(lambda row, scale: row * scale["by"])(x, scale={"by": y}),
        lambda x, y: torch.vmap(torch.func.grad(energy), in_dims=(None, 0))(x, y),
        lambda x, y: torch.func.grad_and_value(energy)(x, y),
        lambda x, y: torch.func.vjp(torch.mul, x, y)[1](seeded(3, 4)),
        lambda x, y: torch.func.jvp(energy, (x, y), (y, x)),
        lambda x, y: torch.func.jacrev(lambda a, b: a.sin() * b)(x, y),
    ],
)
def test_transforms(program):
    sweep(program, leaf(3, 4), leaf(3, 4, seed=1), fallback=True)


@pytest.mark.ranks(2)
def test_writes_under_and_after_vmap_reach_the_input():
    sweep(lambda x: torch.vmap(lambda row: row[:2].neg_(), in_dims=1)(x), seeded(3, 4))
    sweep(lambda x: torch.vmap(lambda row: row[:2])(x).neg_(), seeded(3, 4), fallback=True)


@pytest.mark.ranks(2)
def test_gradients_of_each_sample():
    def gradients(mesh):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 3).double(), seeded(5, 4)
        if mesh:
            ol.shard_layer(model, mesh, {"weight": S0})
            x = ol.shard_tensor(x, mesh, S0)
        gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(model, weights, row).norm())
        return torch.vmap(gradient, in_dims=(None, 0))(dict(model.named_parameters()), x)

    assert_same(gradients(job_mesh()), gradients(None))


@pytest.mark.ranks(2)
def test_gradcheck_tells_a_wrong_gradient():
    x = ol.shard_tensor(leaf(3), job_mesh(), S0)
    assert torch.autograd.gradcheck(lambda t: t.softmax(0), x)
    assert not torch.autograd.gradcheck(lambda t: t * t.detach(), x, raise_exception=False)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_cond():
    check(lambda x: torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cumsum(0), (x,)), [leaf(3, 4)], [S0])


@pytest.mark.slow
def test_transforms_of_plain_tensors_still_compile():
    def program(x):
        each = torch.vmap(torch.func.grad(energy))(x, x)
        return each + torch.func.jvp(torch.sin, (x,), (x,))[1] + torch.func.vjp(torch.cos, x)[1](x)[0]

    assert_same(torch.compile(program, backend="eager", fullgraph=True)(seeded(3, 4)), program(seeded(3, 4)))


@pytest.mark.ranks(2)
def test_a_function_mode_sees_whole_operands_once():
    class Centred(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("mul", "tanh"):
                args = (args[0] - args[0].mean() + 1, *args[1:])
            return func(*args, **(kwargs or {}))

    def program(x):
        with Centred():
            return x * x, x.tanh(), torch.tanh(x)

    sweep(program, leaf(3, 4))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def watched(x):
    with Watching():
        return x + 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("program", "text"),
    [
        (lambda x: torch.jit.trace(torch.sin, x), "jit.trace"),
        (lambda x: torch.jit.trace(lambda t: t.full_tensor() + 1, x), "jit.trace"),
        (lambda x: torch.jit.trace(lambda t: t + x, seeded(3)), "jit.trace"),
        (lambda x: make_fx(lambda t: t.sin())(x), "make_fx"),
        (lambda x: torch.func.grad(lambda t: t.sum() * x.norm().item())(seeded(3)), "as an argument"),
        (lambda x: torch.func.grad(lambda t: (t * x.full_tensor()).sum())(seeded(3)), "as an argument"),
        (lambda x: torch.func.jacfwd(torch.sin)(x), "full_tensor"),
        (watched, "per_rank"),
    ],
)
def test_what_would_see_a_shard_is_refused(program, text):
    x = ol.shard_tensor(seeded(4, 3), job_mesh(), S0)
    with pytest.raises(ol.UnsupportedError, match=text):
        program(x)
    assert_same(x + 1, seeded(4, 3) + 1)
