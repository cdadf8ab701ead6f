"""Run the body of a test marked `ranks(2, 3)` on every rank of a shared job of each size."""

import inspect
from pathlib import Path

import pytest
import torch

from tests.pool import Pool, RankError, preload

pools = {}


@pytest.fixture(scope="session")
def shared():
    """The folder of outside samples beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the outside samples in ../shared are absent")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _no_torch_group_is_inherited():
    """Plain totals and other libraries behave differently once torch has a process group."""
    yield
    for size in [size for size, pool in pools.items() if any(pool.run(torch.distributed.is_initialized))]:
        pools.pop(size).close()


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if "world" not in metafunc.fixturenames:
            metafunc.fixturenames.append("world")
        # More than three ranks take long on two cores, so they are slow if the test has a smaller size too.
        first, *others = marker.args
        others = [pytest.param(n, marks=pytest.mark.slow) if type(n) is int and n > 3 else n for n in others]
        metafunc.parametrize("world", [first, *others], ids=lambda size: f"{size}ranks")


def pytest_collection_finish(session):
    paths = {item.path for item in session.items}
    modules = []
    if any("transformers" in path.read_text() for path in paths):
        modules += "transformers.modeling_utils", "transformers.generation.utils"
    if any(path.parent.name == "lightning" for path in paths):
        modules.append("lightning.pytorch")
    preload(*modules)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    size = pyfuncitem.callspec.params["world"]
    kwargs = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if size not in pools:
        pools[size] = Pool(size)
    try:
        pools[size].run(pyfuncitem.obj, kwargs=kwargs)
    except RankError as error:
        # The other ranks may be stuck in a collective, so the next test gets a new job.
        pools.pop(size).close()
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return True


def pytest_sessionfinish():
    while pools:
        pools.popitem()[1].close()
