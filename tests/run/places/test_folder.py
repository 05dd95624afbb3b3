import contextlib
import shutil

import pytest

from shardwise._run.places.folder import Folder


def test_a_process_that_outlives_its_leader_can_move_nothing(tmp_path):
    place = Folder(tmp_path / "run")
    with place.claim() as token:
        late = place.transaction(token)
        late.put("x/c/0", [b"late"])
        shutil.copytree(place.path, tmp_path / "killed")
    # A killed leader leaves its staging folder, but not its lock.
    shutil.copytree(tmp_path / "killed", place.path, dirs_exist_ok=True)
    assert place.accepts(token)
    with place.claim(), contextlib.closing(late):
        assert not place.accepts(token)
        for step in late.commit, lambda: late.put("x/c/1", [b"late"]):
            with pytest.raises(FileNotFoundError):
                step()
    assert not place.entries()
