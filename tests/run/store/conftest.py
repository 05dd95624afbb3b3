import os

import pytest

from shardwise._run.store import manifest


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """New stores get blocks of 16 rows, so that a small run has several."""
    monkeypatch.setattr(manifest, "BLOCK_ROWS", 16)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell, and syncing is most of a small commit's time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"
