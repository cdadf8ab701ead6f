import pytest

from oarlock import rpc
from tests.rpc.jobs import TRANSPORTS, job


@pytest.fixture(scope="module", params=TRANSPORTS)
def workers(request):
    """Three workers with four threads each, which must shut down cleanly after the module's tests."""
    with job(3, TRANSPORTS[request.param], num_worker_threads=4) as others:
        yield request.param
        rpc.shutdown(timeout=30)
        assert [other.outcome() for other in others] == ["done", "done"]
