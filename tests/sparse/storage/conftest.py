import pytest

from oarlock.sparse.storage import import_export


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(import_export, "BLOCK_BYTES", 1000)
