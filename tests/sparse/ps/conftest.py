import pytest

from tests.sparse.ps.jobs import Job


@pytest.fixture(scope="package")
def job(request):
    """Two trainers, two servers that are `spared`, and one for each that the chosen tests will kill."""
    victims = sum(getattr(getattr(item, "function", None), "victims", 0) for item in request.session.items)
    with Job(2, 2 + victims) as job:
        job.spared = job.fresh(2)
        yield job
