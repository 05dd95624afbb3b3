import errno
import itertools
import os
import shutil
import signal
import subprocess
import time

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import python, result_bits, scaled, snapshot, unbroken, walk

import shardwise as sw
from shardwise._run.serialise import files


def resume(store, n=100, chunk=64, **options):
    return sw.run(walk, n, key=jr.key(0), store=store, chunk=chunk, **options)


def test_a_larger_n_extends_a_run_on_any_layout(store):
    mesh = jax.make_mesh((8,), ("i",))
    assert resume(store, 0).count == 0
    for n, chunk, on in (5, 7, None), (32, 7, None), (70, 24, mesh), (100, None, None):
        resume(store, n, chunk, mesh=on)
    assert result_bits(sw.open_run(store)) == unbroken(100)
    resume(store.parent / "at once")
    assert snapshot(store) == snapshot(store.parent / "at once")


def test_a_finished_run_is_neither_computed_nor_written_again(store, monkeypatch):
    resume(store)
    monkeypatch.setattr(os, "replace", None)
    monkeypatch.setattr("shardwise._run.drive.engine.Engine.compute", None)
    assert result_bits(resume(store)) == unbroken(100)


@pytest.mark.filterwarnings("ignore:.*members failed")
@pytest.mark.parametrize("keep", [True, False])
def test_inputs_and_failures_carry_over(store, keep):
    scales = np.where(np.arange(90) % 40 == 3, np.nan, 2.0)
    options = {"key": jr.key(0), "keep": keep, "chunk": 9}
    for n in 21, 90:
        sw.run(scaled, n, inputs=scales[:n], store=store, **options)
    opened = sw.open_run(store)
    assert opened.failed.tolist() == [3, 43, 83]
    assert result_bits(opened) == result_bits(
        sw.run(scaled, 90, inputs=scales, **options)
    )
    flags = xarray.open_zarr(store)["member_failed"]
    assert np.flatnonzero(flags).tolist() == [3, 43, 83]


def test_a_crash_between_any_two_moves_loses_no_finished_chunk(store, monkeypatch):
    def replace(source, target, replace=os.replace):
        crashes.append(shutil.copytree(store, store.parent / str(len(crashes))))
        replace(source, target)

    def run(store, chunk):
        return result_bits(
            sw.run(jr.uniform, 24, key=jr.key(0), store=store, chunk=chunk)
        )

    crashes, progress, whole = [], [], run(None, chunk=7)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        run(store, chunk=12)
    for crashed in crashes:
        if (crashed / "zarr.json").exists():
            progress.append(sw.open_run(crashed).done)
        assert run(crashed, chunk=7) == whole
        assert snapshot(crashed) == snapshot(store)
    assert [done for done, _ in itertools.groupby(progress)] == [0, 12]


KILLED = """
import sys, jax, shardwise as sw
from support.runs import walk
sw.run(walk, 3000, key=jax.random.key(0), store=sys.argv[1], chunk=int(sys.argv[2]))
"""


def wait_for_progress(store, done, child):
    while not (store / "zarr.json").exists() or sw.open_run(store).done <= done:
        assert child.poll() is None
        time.sleep(0.01)


def test_a_run_killed_at_random_moments_resumes_with_the_same_bits(store):
    rng, done = np.random.default_rng(0), 0
    for chunk in 3, 5:
        with python(KILLED, store, chunk, stdout=subprocess.DEVNULL) as child:
            try:
                wait_for_progress(store, done, child)
                time.sleep(rng.uniform(0, 0.1))
                with pytest.raises(RuntimeError, match="Another writer"):
                    resume(store, 3000)
            finally:
                child.kill()
        assert child.returncode == -signal.SIGKILL
        partial = sw.open_run(store)
        assert done < partial.done < partial.n == 3000
        done = partial.done
    assert result_bits(resume(store, 3000, 512)) == unbroken(3000)


def failing(function, after):
    calls = itertools.count()

    def fail(*args):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*args)

    return fail


@pytest.mark.parametrize("after", [0, 4, 9, 30])
@pytest.mark.parametrize(
    ("owner", "step"), [(files.Transaction, "open"), (os, "fsync"), (os, "replace")]
)
def test_a_failed_write_is_explained_and_resumed(
    store, monkeypatch, owner, step, after
):
    resume(store, 20, 20)
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, failing(getattr(owner, step), after))
        with pytest.raises(OSError, match=r"No space left.*repeat the call") as caught:
            resume(store, 100, 20)
    assert caught.value.errno == errno.ENOSPC
    assert not list(store.rglob("*.partial"))
    partial = sw.open_run(store)
    assert result_bits(partial) == unbroken(partial.done)
    assert result_bits(resume(store)) == unbroken(100)


@pytest.mark.parametrize("existing", [0, 20])
def test_a_full_disk_leaves_the_store_as_it_was(store, monkeypatch, existing):
    if existing:
        resume(store, existing)
    before = snapshot(store)
    monkeypatch.setattr(os, "fsync", failing(os.fsync, 1))
    with pytest.raises(OSError, match="No space left"):
        resume(store)
    assert snapshot(store) == before


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": lambda store: (store / "end/c/2").unlink(),
    "missing array": lambda store: shutil.rmtree(store / "end"),
    "empty": lambda store: (store / "end/c/0").write_bytes(b""),
    "truncated": lambda store: os.truncate(store / "end/c/1", 30),
    "flipped": lambda store: flip(store / "end/c/3", 9),
    "flipped in the last block": lambda store: flip(store / "end/c/6", 0),
    "flipped in the padding": lambda store: flip(store / "end/c/6", 40),
    "swapped": lambda store: shutil.copy(store / "end/c/0", store / "end/c/1"),
    "progress": lambda store: flip(store / "_shardwise/progress.npz", 60),
    "progress and a block": lambda store: [
        DAMAGE[name](store) for name in ("no progress", "swapped")
    ],
    "no progress": lambda store: (store / "_shardwise/progress.npz").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_never_read_and_is_recomputed(store, damage):
    resume(store)
    intact = snapshot(store)
    damage(store)
    with pytest.raises(OSError, match="damaged"):
        np.asarray(sw.open_run(store).outputs["end"])
    with pytest.raises(OSError, match="damaged"):
        sw.open_run(store).to_xarray().load()
    with pytest.warns(RuntimeWarning, match="was damaged"):
        assert result_bits(resume(store, chunk=16)) == unbroken(100)
    assert snapshot(store) == intact


@pytest.mark.filterwarnings("ignore:.*(members failed|was damaged)")
@pytest.mark.parametrize("keep", [True, False])
def test_statistics_follow_a_block_that_is_recomputed_differently(store, keep):
    options = {"inputs": np.arange(40.0), "store": store, "keep": keep, "force": True}
    sw.run(lambda x: jnp.where(x == 20, jnp.nan, x), 40, **options)
    (store / "member_failed/c/1").unlink()
    with pytest.raises(OSError, match="missing"):
        len(sw.open_run(store).failed)
    sw.run(lambda x: x, 40, **options)
    result = sw.open_run(store)
    assert_array_equal(result.failed, [])
    assert_allclose([result.count, result.mean], [40, 19.5])
