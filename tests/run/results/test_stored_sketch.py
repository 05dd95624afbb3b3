"""A sketch in a store: across kills, extensions and layouts."""

import signal
import time

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.runs import bits, python

import shardwise as sw

LEVELS, EDGES = np.linspace(0, 1, 101), np.linspace(-9, 9, 10)
SCRIPT = """
import sys, jax.random as jr, shardwise as sw
options = dict(key=jr.key(0), keep=False, quantiles=True, store=sys.argv[1])
sw.run(jr.cauchy, 2**32, chunk=int(sys.argv[2]), **options)
"""


def sketch_bits(result):
    return bits([result.quantile(LEVELS), result.histogram(EDGES), result.mean])


def test_a_killed_run_resumes_with_the_same_sketch(tmp_path):
    options, done = {"key": jr.key(0), "keep": False, "quantiles": True}, 20_000
    with python(SCRIPT, tmp_path, 777) as child:
        try:
            while not (tmp_path / "zarr.json").exists() or (
                sw.open_run(tmp_path).done < done
            ):
                assert child.poll() is None
                time.sleep(0.1)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    partial = sw.open_run(tmp_path)
    n = partial.done + 50_000
    unbroken = lambda n: sketch_bits(sw.run(jr.cauchy, n, chunk=2**14, **options))
    assert sketch_bits(partial) == unbroken(partial.done)
    mesh = jax.make_mesh((8,), ("i",))
    resumed = sw.run(jr.cauchy, n, store=tmp_path, chunk=2**13, mesh=mesh, **options)
    assert sketch_bits(resumed) == unbroken(n)


def noisy(key, scale):
    x = scale * jr.normal(key, (2,))
    return jnp.where(x[0] > 2 * scale, jnp.nan, x)


@pytest.mark.filterwarnings("ignore:.*members failed")
@pytest.mark.parametrize("keep", [True, False])
def test_a_sweep_whose_points_stop_apart_has_the_same_results_from_a_store(
    tmp_path, keep
):
    def study(tolerance, **options):
        options |= {"keep": keep, "quantiles": not keep, "until_stderr": tolerance}
        grid = {"scale": [0.01, 1.0, 0.3]}
        return sw.sweep(noisy, grid, key=jr.key(0), replicates=10**5, **options)

    study(0.05, store=tmp_path, chunk=4096)
    study(0.006, store=tmp_path, chunk=4096)
    stored, direct = sw.open_run(tmp_path), study(0.006, chunk=4096)
    assert direct.count[0] < 100 and direct.count[1] > 2**14
    assert sketch_bits(stored) == sketch_bits(direct)
    assert stored._repr_html_().count("<svg") == 6
    if keep:
        rows = np.asarray(direct.outputs)
        assert_array_equal(
            stored.quantile(LEVELS), np.nanquantile(rows, LEVELS, axis=1)
        )
        assert stored.to_dataframe().equals(direct.to_dataframe())
