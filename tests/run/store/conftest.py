import pytest

from shardwise._run.store import manifest


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """New stores get blocks of 16 rows, so that a small run has several."""
    monkeypatch.setattr(manifest, "BLOCK_ROWS", 16)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"
