"""No call shrinks a store or sets it back, whatever is lost or cannot be read."""

import errno
import fcntl
import io
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.runs import identity, snapshot

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:.*(was damaged|members failed)")
X = np.where(np.arange(60) == 20, np.nan, np.arange(60)).astype(np.float32)
PROGRESS = "_shardwise/progress.npz"


def run(store, n=40, member=identity, **options):
    return sw.run(member, n, store=store, **{"inputs": X[:n], "chunk": 10} | options)


@pytest.fixture
def never_shrinks(store, monkeypatch):
    """Once called, any reader must find 40 members after each move of a file."""

    def replace(source, target, replace=os.replace):
        replace(source, target)
        if Path(target) == store / "zarr.json":  # Zarr reads no other file for this.
            assert zarr.open_group(store, mode="r").attrs["shardwise"]["done"] >= 40
        if Path(target) == store / PROGRESS:
            assert sw.open_run(store).done >= 40
        if Path(target).parent == store / "output/c":
            first = 16 * int(Path(target).name)
            due = X[:40][first : first + 16]
            assert_array_equal(np.fromfile(target, np.float32, len(due)), due)

    return lambda: monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("keep", [True, False])
def test_any_files_may_be_lost(store, never_shrinks, keep):
    intact = store.parent / "intact"
    run(intact, keep=keep)
    whole = run(store.parent / "whole", 50, keep=keep).mean
    names = [name for name in snapshot(intact) if name != Path("zarr.json")]
    never_shrinks()
    for name, also in itertools.product(names, [(), (PROGRESS,)]):
        shutil.copytree(intact, store)
        for lost in name, *also:
            (store / lost).unlink(missing_ok=True)
        with pytest.raises(ValueError, match="40 members already"):
            run(store, 10, keep=keep, force=True)
        with pytest.raises(ValueError, match="other inputs"):
            run(store, keep=keep, inputs=-X[:40], force=True)
        result = run(store, 50, keep=keep)
        assert (result.mean, result.failed.tolist()) == (whole, [20])
        assert snapshot(store) == snapshot(store.parent / "whole")
        shutil.rmtree(store)


def test_lost_progress_is_made_again_from_the_rows(store, monkeypatch):
    run(store)
    before = snapshot(store)
    (store / PROGRESS).unlink()
    monkeypatch.setattr("shardwise._run.drive.engine.Engine.compute", None)
    run(store)
    assert snapshot(store) == before


@pytest.mark.parametrize("keep", [True, False])
def test_an_old_record_of_progress_does_not_set_the_store_back(
    store, never_shrinks, keep
):
    run(store, 10, keep=keep)
    old = (store / PROGRESS).read_bytes()
    run(store, keep=keep)
    before = snapshot(store)
    (store / PROGRESS).write_bytes(old)
    never_shrinks()
    with pytest.raises(ValueError, match="40 members already"):
        run(store, 20, keep=keep)
    run(store, keep=keep)
    assert snapshot(store) == before


def test_statistics_are_made_again_without_setting_the_store_back(store, never_shrinks):
    run(store, keep=False)
    (store / "member_failed/c/1").unlink()
    never_shrinks()
    assert run(store, keep=False, valid=lambda _: True, force=True).count == 40


def test_another_runs_progress_is_not_believed(store):
    run(store, keep=False)
    run(store.parent / "other", member=lambda x: -x, keep=False)
    shutil.copy(store.parent / "other" / PROGRESS, store / PROGRESS)
    with pytest.raises(OSError, match="damaged"):
        sw.open_run(store)


def test_a_failed_read_of_any_file_is_raised_and_changes_nothing(store, monkeypatch):
    class Failing(io.BufferedReader):
        def read(self, *args):
            if next(reads) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*args)

    def opener(path, mode="r", *args, open=Path.open, **kwargs):
        is_read = mode == "rb" and store in path.parents
        return (
            Failing(io.FileIO(path)) if is_read else open(path, mode, *args, **kwargs)
        )

    run(store)
    before = snapshot(store)
    for failing in itertools.count():
        reads = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", opener)
            try:
                run(store)
            except OSError as error:
                assert error.errno == errno.EIO and "damaged" not in str(error)
            else:
                assert next(reads) == failing > 30
                break
        assert snapshot(store) == before


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_marker_keeps_other_writers_out(store, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    class Inputs:
        shape, dtype = (50,), X.dtype

        def __getitem__(self, span):
            for node_has_flock in False, True:
                with monkeypatch.context() as patch:
                    patch.setattr(fcntl, "flock", real if node_has_flock else flock)
                    with pytest.raises(
                        RuntimeError, match=r"flock.*delete .*lock\.held"
                    ):
                        run(store, 60)
            return X[span]

    run(store)
    real = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", flock)
    assert run(store, 50, inputs=Inputs()).done == 50
    assert run(store, 60).done == 60


def test_a_store_may_be_a_link_to_a_folder_that_is_yet_to_be_made(store):
    durable = store.parent / "durable" / "run"
    store.symlink_to(durable)
    run(store)
    (durable / "zarr.json").chmod(0o640)
    run(store, 50)
    assert store.is_symlink() and sw.open_run(durable).done == 50
    assert (durable / "zarr.json").stat().st_mode & 0o777 == 0o640
