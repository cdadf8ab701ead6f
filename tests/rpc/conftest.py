import pytest
import torch

from oarlock import rpc
from tests.rpc.jobs import TRANSPORTS, job


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """This process is a worker too, and torch's spinning threads would take the cores from the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=TRANSPORTS)
def workers(request):
    """Three workers with four threads each, which must shut down cleanly after the module's tests."""
    with job(3, TRANSPORTS[request.param], num_worker_threads=4) as others:
        yield request.param
        rpc.shutdown(timeout=30)
        assert [other.outcome() for other in others] == ["done", "done"]
