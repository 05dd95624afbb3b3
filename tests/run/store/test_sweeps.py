import functools
import itertools
import os
import pickle
import signal

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal
from support.runs import bits, python, result_bits, snapshot

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore:.* members failed")

GRID = {"scale": [0.1, 1.0, 0.4], "shift": range(2)}


def draw(key, scale, shift):
    u = jr.uniform(key, (2,))
    return {"x": jnp.where(u[0] < 0.02, jnp.nan, shift + scale * u[1]), "up": u > 0.5}


def sweep(grid=GRID, replicates=1000, tolerance=None, **options):
    until = tolerance and {"x": tolerance, "up": None}
    options = {"key": jr.key(0), "chunk": 256, "until_stderr": until} | options
    return sw.sweep(draw, grid, replicates=replicates, **options)


def state(result):
    medians = bits(result.quantile(0.5))
    return (
        result_bits(result),
        np.array([result.done]).tolist(),
        str(result.converged),
        medians,
    )


@functools.cache
def fresh(**options):
    return state(sweep(**options))


@pytest.mark.parametrize("keep", [True, False])
def test_more_replicates_extend_a_study_with_the_bits_of_a_fresh_one(tmp_path, keep):
    options = {"keep": keep, "quantiles": not keep}
    sweep(replicates=13, store=tmp_path, **options)
    longer = sweep(replicates=50, store=tmp_path, **options)
    assert state(longer) == fresh(replicates=50, **options)
    opened = sw.open_run(tmp_path)
    assert state(pickle.loads(pickle.dumps(opened))) == state(longer)
    assert opened.grid["scale"].tolist() == GRID["scale"]


def test_a_tighter_tolerance_and_a_larger_bound_continue_a_study(tmp_path):
    loose = sweep(tolerance=0.028, store=tmp_path)
    assert state(loose) == fresh(tolerance=0.028)
    with pytest.warns(RuntimeWarning, match="Reached replicates=150"):
        sweep(tolerance=0.018, replicates=150, store=tmp_path)
    assert not sw.open_run(tmp_path).converged.all()
    tight = sweep(tolerance=0.018, store=tmp_path)
    assert state(tight) == state(sw.open_run(tmp_path)) == fresh(tolerance=0.018)
    assert_array_equal(sweep(tolerance=0.028, store=tmp_path).done, tight.done)

    in_memory = sweep(tolerance=0.018)
    assert_array_equal(tight.outputs["up"][:].mask, in_memory.outputs["up"].mask)
    xarray.testing.assert_identical(tight.to_xarray().load(), in_memory.to_xarray())
    replicates = int(tight.done.max())
    filled = sweep(replicates=replicates, store=tmp_path)
    assert state(filled) == fresh(replicates=replicates)


@pytest.mark.parametrize("replicates", [None, 3])
def test_xarray_alone_reads_the_grid_and_the_outputs(tmp_path, replicates):
    grid = {"scale": np.linspace(0.1, 1, 5), "shift": range(7)}
    result = sweep(grid, replicates, store=tmp_path)
    expected = sweep(grid, replicates).to_xarray()
    xarray.testing.assert_equal(xarray.open_zarr(tmp_path).load(), expected)
    xarray.testing.assert_equal(result.to_xarray().load(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": GRID | {"scale": [0.1, 1.0, 0.5]}}, "grid.*scale"),
        ({"grid": GRID | {"scale": [1.0, 0.1, 0.4]}}, "grid.*scale"),
        ({"grid": GRID | {"shift": range(3)}}, "grid.*shift"),
        ({"grid": dict(reversed(GRID.items()))}, "grid"),
        ({"grid": GRID | {"shift": [0, 0]}}, "repeated"),
        ({"grid": GRID | {"shift": []}}, "empty"),
        ({"replicates": None}, "replicates"),
        ({"replicates": 4}, "replicates"),
        ({"until_stderr": -1.0}, "positive"),
        ({"key": jr.key(1)}, "another key"),
    ],
)
def test_a_refused_call_leaves_the_store_as_it_was(tmp_path, change, message):
    sweep(replicates=5, store=tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        sweep(**{"replicates": 9} | change, store=tmp_path, force=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("lost", ["x/c/**/*", "_shardwise/progress.npz"])
def test_what_is_lost_of_a_study_with_gaps_is_made_again(tmp_path, lost):
    sweep(tolerance=0.028, store=tmp_path)
    for path in sorted(p for p in tmp_path.glob(lost) if p.is_file())[::5]:
        path.unlink()
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert state(sweep(tolerance=0.028, store=tmp_path)) == fresh(tolerance=0.028)


def test_a_run_that_stopped_early_continues_under_a_tighter_tolerance(tmp_path):
    run = functools.partial(sw.run, jr.uniform, 10**9, key=jr.key(0), chunk=256)
    run(until_stderr=0.02, store=tmp_path)
    opened = sw.open_run(tmp_path)
    assert opened.converged and opened.complete
    assert state(opened) == state(run(until_stderr=0.02))
    assert state(run(until_stderr=0.01, store=tmp_path)) == state(
        run(until_stderr=0.01)
    )


STOPPING = {"tolerance": 0.018, "quantiles": True}


def stopping_at(move, stop):
    """An `os.replace` that calls `stop` in place of one of its moves."""
    replace, moves = os.replace, itertools.count()
    return lambda *paths: stop() if next(moves) == move else replace(*paths)


def assert_partial(store):
    partial, whole = sw.open_run(store), sweep(**STOPPING)
    assert not partial.complete
    rows = partial.outputs["x"][:]
    ran = np.arange(rows.shape[2]) < partial.done[..., None]
    assert_array_equal(
        rows, np.where(ran, whole.outputs["x"][..., : rows.shape[2]], np.nan)
    )
    assert_array_equal(partial.count, np.isfinite(rows).sum(2))
    return partial.done


def test_a_sweep_that_crashes_again_and_again_ends_with_the_same_bits(
    tmp_path, monkeypatch
):
    def crash():
        raise SystemExit

    sweep(replicates=2, store=tmp_path, quantiles=True)
    for move in (3, 40, 47, 61, 20, 33):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(os, "replace", stopping_at(move, crash))
            sweep(store=tmp_path, chunk=31, **STOPPING)
        assert_partial(tmp_path)
    assert state(sweep(store=tmp_path, **STOPPING)) == fresh(**STOPPING)


CHILD = """
import os, signal, sys
sys.path.insert(0, sys.argv[1])
from test_sweeps import STOPPING, stopping_at, sweep
os.fsync = lambda descriptor: None
os.replace = stopping_at(250, lambda: os.kill(os.getpid(), signal.SIGKILL))
sweep(store=sys.argv[2], chunk=31, **STOPPING)
"""


def test_a_sweep_that_is_killed_after_some_points_stopped_resumes(tmp_path, request):
    assert python(CHILD, request.path.parent, tmp_path).wait(300) == -signal.SIGKILL
    done = assert_partial(tmp_path)
    assert done.min() == 64 < done.max()
    assert state(sweep(store=tmp_path, **STOPPING)) == fresh(**STOPPING)
