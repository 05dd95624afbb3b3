import itertools

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import result_bits

import shardwise as sw
from shardwise._run.drive import engine
from shardwise._run.results import memory
from shardwise._run.results.goal import next_count

KEY = jr.key(0)
COUNTS = list(itertools.accumulate(range(100), lambda n, _: next_count(n), initial=0))[
    1:
]
GRID = {"scale": [0.01, 1.0, 0.3, 2.0]}


def noise(key, scale=1.0):
    u = jr.uniform(key)
    return {"x": scale * u, "fixed": 1, "key": key}


def stop_of(x, tolerance):
    """The first count of the series at which NumPy finds the error small enough."""
    x = np.asarray(x, float)
    return next(n for n in COUNTS if x[:n].std(ddof=1) / n**0.5 <= tolerance)


def only_x(tolerance):
    return {"x": tolerance, "fixed": None, "key": None}


def test_the_series_at_most_doubles():
    assert COUNTS[:10] == [64, 128, 192, 256, 320, 384, 448, 512, 640, 768]
    assert all(a < b <= 2 * a for a, b in itertools.pairwise(COUNTS))


@pytest.mark.parametrize(("chunk", "devices"), [(None, 1), (100, 3)])
def test_a_run_stops_at_the_first_count_that_is_precise_enough(chunk, devices):
    mesh = jax.make_mesh((devices,), ("d",)) if devices > 1 else None
    options = {"key": KEY, "chunk": chunk, "mesh": mesh}
    result = sw.run(noise, 2**32, until_stderr=only_x(0.01), **options)
    assert result.done == stop_of(result.outputs["x"], 0.01) == 896
    assert result.converged is True and result.complete and result.n == 2**32
    assert result_bits(result) == result_bits(sw.run(noise, 896, **options))


@pytest.mark.parametrize("chunk", [None, 77])
def test_each_point_stops_by_itself(chunk):
    options = {"key": KEY, "chunk": chunk}
    result = sw.sweep(
        noise, GRID, replicates=10**9, until_stderr=only_x(0.01), **options
    )
    whole = sw.sweep(noise, GRID, replicates=int(result.done.max()), **options)
    assert_array_equal(result.done, [stop_of(x, 0.01) for x in whole.outputs["x"]])
    assert result.done[0] == 64 and result.converged.all()
    assert len(engine._CODE[noise][1].by_size) <= 3

    ran = np.arange(result.done.max()) < result.done[:, None]
    assert_array_equal(result.outputs["x"], np.where(ran, whole.outputs["x"], np.nan))
    assert_array_equal(result.outputs["fixed"].mask, ~ran)
    assert_allclose(result.mean["x"], np.nanmean(result.outputs["x"].astype(float), 1))
    dataset = result.to_xarray()
    assert_array_equal(dataset["member_ran"], ran)
    assert_array_equal(dataset["fixed"].mean("replicate"), np.ones(4))
    assert not result.failed.size
    with pytest.raises(IndexError, match=r"scale=0.01 has range\(64\)"):
        result.replay((0, 64))


def test_members_with_effects_run_once_each_and_at_few_sizes():
    seen = []

    def member(key, scale):
        jax.debug.callback(lambda x: seen.append(float(x)), scale)
        return scale * jr.uniform(key)

    grid = {"scale": [0.5, 1.0, 0.25]}
    result = sw.sweep(member, grid, key=KEY, replicates=500, until_stderr=0.02)
    jax.effects_barrier()
    assert_array_equal(result.done, [seen.count(x) for x in grid["scale"]])


def test_a_rare_event_must_be_seen():
    rows = np.zeros(5000, np.float32)
    rows[[300, 1000, 3000]] = 1
    result = sw.run(lambda x: x > 0, 5000, inputs=rows, until_stderr=0.5)
    assert (result.done, result.converged) == (320, True)


def same(x):
    return x


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (np.full(200, 0.1), "has not varied"),
        (np.r_[np.inf, np.ones(199)], "has no stderr"),
        (
            np.arange(200.0) % 2 * 100,
            r"stderr of 3.5, not 0.1, which needs about 2.5e\+05",
        ),
        (np.full(200, 0.1 + 0.3j), "has not varied"),
    ],
)
def test_reaching_n_first_is_said_with_the_reason(rows, why):
    rows = rows if rows.dtype == complex else rows.astype(float)
    with pytest.warns(RuntimeWarning, match=f"Reached n=200 .*`outputs` .*{why}"):
        result = sw.run(same, 200, inputs=rows, until_stderr=0.1)
    assert (result.done, result.converged, result.complete) == (200, False, True)
    assert "not converged" in repr(result)


def test_a_sweep_says_which_points_did_not_converge():
    with pytest.warns(RuntimeWarning, match="at 2 of 4 points, such as scale=1.0"):
        result = sw.sweep(
            noise, GRID, key=KEY, replicates=200, until_stderr=only_x(0.01)
        )
    assert_array_equal(result.converged, [True, False, True, False])


def test_a_run_that_fills_memory_returns_what_it_has(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 2**15)
    with pytest.warns(RuntimeWarning, match="fill the memory.*keep=False"):
        result = sw.run(noise, 2**32, key=KEY, until_stderr=only_x(0.005))
    assert 512 < result.done < 2**15 // 16 and not (result.complete or result.converged)
    monkeypatch.undo()
    assert result_bits(result) == result_bits(sw.run(noise, result.done, key=KEY))


def test_a_tolerance_far_beyond_memory_is_refused_after_the_first_members():
    with pytest.raises(MemoryError, match=r"`until_stderr` is far off.*keep=False"):
        wide = lambda key: (jr.uniform(key), jnp.zeros(10**4))
        sw.run(wide, 2**32, key=KEY, until_stderr=(1e-6, None))


def test_one_early_rare_event_does_not_have_a_run_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 2**15)
    rows = np.float32(np.arange(10**5) == 3)
    assert sw.run(same, len(rows), inputs=rows, until_stderr=2.5e-4).done == 4096


def nested(key):
    u = jr.uniform(key, (2,))
    return {
        "a": (u[0], 2 * u[1]),
        "b": u * jnp.array([1, 100]),
        "c": jnp.nan_to_num(0.0),
    }


def test_tolerances_may_be_a_prefix_with_arrays():
    tolerances = {"a": 0.05, "b": np.array([0.05, 1.0]), "c": None}
    result = sw.run(nested, 10**5, key=KEY, until_stderr=tolerances)
    assert result.done == stop_of(result.outputs["b"][:, 1], 1.0) > 512


@pytest.mark.parametrize(
    ("tolerance", "error", "message"),
    [
        *((x, ValueError, "positive and finite") for x in (0, -1.0, np.nan, np.inf)),
        *((x, TypeError, "positive numbers or None") for x in ("0.1", True, 1j)),
        ({"a": 0.1}, ValueError, "a prefix of the outputs"),
        (dict.fromkeys("abc"), ValueError, "nothing to wait for"),
        (np.ones(2), ValueError, r"shape \(2,\) for `outputs\['a'\]\[0\]`"),
    ],
)
def test_a_bad_tolerance_is_refused_before_a_store_is_made(
    tmp_path, tolerance, error, message
):
    with pytest.raises(error, match=message):
        sw.run(nested, 100, key=KEY, until_stderr=tolerance, store=tmp_path / "new")
    assert not (tmp_path / "new").exists()
