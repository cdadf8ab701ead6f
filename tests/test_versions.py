"""What differs between releases of torch and builds of Python. `make test-versions` runs it on each."""

import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import handle_torch_function, has_torch_function

import oarlock as ol
from oarlock import rpc
from oarlock._torch import versions
from oarlock._torch.patches import replacing
from oarlock._util.memory import anonymous_file
from tests.comm.jobs import succeed_by_hand
from tests.oracle import assert_same, seeded
from tests.rpc.jobs import TCP, Process, echo, free_endpoint


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=180)


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.11.0a0+git1234", "2.14.9", "2.12"])
def test_these_releases_are_taken(version):
    versions.require_supported(version)


@pytest.mark.parametrize("version", ["2.9.1", "2.10.0+cpu", "2.15.0.dev20270101", "3.12.0", "1.13.1", "unknown"])
def test_others_are_refused(version):
    with pytest.raises(ImportError, match=r"needs torch 2\.11 to 2\.14.* not been tested.*'torch>=2\.11,<2\.15'"):
        versions.require_supported(version)


def test_the_refusal_comes_at_import_and_names_what_is_missing():
    done = python("import torch; torch.__version__ = '2.6.0'; del torch._C._storage_id; from oarlock import init_mesh")
    assert "this is torch 2.6.0. It lacks torch._C._storage_id." in done.stderr.splitlines()[-1]


EARLY_ALIASES = """
import functools, gc, pickle, sys, torch
from torch.utils.checkpoint import checkpoint

class Cube(torch.autograd.Function):
    forward = staticmethod(lambda x, scale=2: scale * x**3)
    backward = staticmethod(lambda ctx, grad: (3 * ctx.n * ctx.saved_tensors[0] ** 2 * grad, None))
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.n = inputs[1]

class Wrapped(Cube):
    pass

def main():
    local, inner = Cube.apply, Wrapped.apply
    Wrapped.apply = staticmethod(lambda x: inner(x))
    early = [local, functools.partial(Cube.apply), lambda x, f=Cube.apply: f(x), lambda x: local(x), Wrapped.apply]
    gc.freeze()
    assert "oarlock.tensor" not in sys.modules
    import oarlock as ol

    mesh, x = ol.init_mesh(tp=-1), torch.arange(3.0)
    late = [Cube.apply, pickle.loads(pickle.dumps(local)), lambda x: checkpoint(local, x, use_reentrant=True)]
    for function in early + late:
        for leaf in (x.clone().requires_grad_(), ol.shard_tensor(x, mesh, [ol.Shard(0)], requires_grad=True)):
            (function(leaf) + leaf).sum().backward()
            assert leaf.grad.tolist() == (6 * x**2 + 1).tolist(), function
    assert torch.vmap(torch.func.grad(local))(x).tolist() == (6 * x**2).tolist()
    try:
        local("text")
    except TypeError:
        print("right")

main()
"""


def test_aliases_of_apply_keep_their_gradients_whenever_they_were_bound():
    done = python(EARLY_ALIASES)
    assert (done.returncode, done.stdout) == (0, "right\n"), done.stderr


def test_an_apply_that_bypasses_the_patch_is_refused_at_import():
    bypass = "classmethod(lambda cls, *args, native=vars(torch._C._FunctionBase)['apply']: native(cls, *args))"
    done = python(f"import torch; torch.autograd.Function.apply = {bypass}; import oarlock.tensor")
    assert "change to torch.autograd.Function.apply did not take hold" in done.stderr.splitlines()[-1]


def test_a_keyword_only_argument_of_a_function_is_not_dropped():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *, factor=1):
            return x * factor

    for x in (torch.ones(2), ol.shard_tensor(torch.ones(2), ol.init_mesh(tp=-1), [ol.Shard(0)])):
        with pytest.raises(TypeError, match="keyword"):
            Scale.apply(x, factor=3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): ...\ndef public(): return other()", "torch.inner._helper"),
        ("def _helper(): ...\ndef public(): return 1", "public"),
        (
            "def _helper(): ...\npublic = type(_helper)((lambda: _helper()).__code__, dict(globals()), 'public')",
            "<lambda>",
        ),
    ],
    ids=["renamed", "unused", "imported by value"],
)
def test_a_patch_that_torch_would_not_call_is_refused(source, message):
    module = types.ModuleType("torch.inner")
    exec(source, vars(module))
    with pytest.raises(ImportError, match=f"change to {message} did not take hold"):
        replacing.replace(module, "_helper", lambda original: lambda: original(), module.public)


def by_attribute(x, *, shift=1):
    if torch.overrides.has_torch_function_unary(x):
        return handle_torch_function(by_attribute, (x,), x, shift=shift)
    return x.sin() + shift


def by_helper(x):
    return HELPERS["only"](x, 2, 3, scale=4, shift=5)


def _helper(x, *powers, scale, **rest):
    if has_torch_function((x,)):
        return handle_torch_function(by_helper, (x,), x)
    return x.add(scale * sum(powers) + rest["shift"])


HELPERS = {"only": _helper}


@torch.overrides.wrap_torch_function(lambda x: (x,))
def by_decorator(x):
    return F.relu(x)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (by_attribute, "by_attribute sin add"),
        (by_helper, "by_helper by_helper add"),
        (by_decorator, "by_decorator relu relu"),
        (F.softsign, "softsign abs add div"),
        (lambda x: F.max_pool2d(x, 2), "max_pool2d max_pool2d max_pool2d"),
    ],
)
def test_redispatch_runs_a_functions_body_whose_calls_still_dispatch(function, calls):
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, kinds, args=(), kwargs=None):
            seen.append(func.__name__)
            if isinstance(func, types.FunctionType):
                return versions._redispatch_by_copy(func, kinds, args, kwargs)
            return super().__torch_function__(func, kinds, args, kwargs)

    x = seeded(1, 4, 4)
    result = function(x.as_subclass(Noting))
    assert seen == calls.split()
    assert_same(result.as_subclass(torch.Tensor), function(x))


def test_an_anonymous_file_needs_no_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(anonymous_file("trial"), "r+b") as file:
        assert file.write(b"abc") == 3 and not os.get_inheritable(file.fileno())
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:trial")
    with pytest.raises(OSError, match="Invalid argument"):
        anonymous_file("long" * 100)


def test_one_host_needs_neither_memfd_create_nor_cryptography():
    def run(rank):
        vars(os).pop("memfd_create", None)
        sys.modules["cryptography"] = None
        ol.all_reduce(total := torch.ones(1))
        assert total == 2 and ol.comm.group_of((0, 1)).transport == "shared memory"
        rpc.init_rpc(f"w{rank}")
        assert torch.equal(rpc.rpc_sync(1 - rank, echo, (large := torch.randn(1 << 18),)), large)
        rpc.shutdown()

    succeed_by_hand(2, run, OARLOCK_TRANSPORT="")


def _join(rank, endpoint):
    if rank:
        sys.modules["cryptography"] = None
    rpc.init_rpc(f"w{rank}", rank, 2, endpoint)


def test_every_worker_hears_of_a_host_without_cryptography():
    endpoint = free_endpoint()
    with Process(_join, 0, endpoint, extra=TCP) as first, Process(_join, 1, endpoint, extra=TCP) as second:
        assert all("'w1'] cannot do. Run `pip install cryptography`" in each.outcome() for each in (first, second))
