import functools
import itertools
import pickle
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import bits, plain, result_bits

import shardwise as sw
from shardwise._run.members import Members
from shardwise._run.tracing import points

KEY = jr.key(0)
GRID = {"scale": [0.1, 2.5, 1.0], "shift": range(4)}


def draw(key, scale, shift):
    u = jr.uniform(key, (2,))
    return {"x": shift + scale * u, "above": u[0] > 0.5, "key": key}


def echo(**point):
    return point


@functools.cache
def study():
    return sw.sweep(draw, GRID, key=KEY, replicates=37, chunk=64)


def test_each_member_is_the_function_at_its_point():
    outputs = study().outputs
    scale, shift = np.float32(GRID["scale"]), np.arange(4)
    over_keys = jax.vmap(draw, (0, None, None))
    expected = jax.vmap(jax.vmap(over_keys, (0, None, 0)), (0, 0, None))
    expected = expected(outputs["key"], scale, shift)
    assert outputs["x"].shape == (3, 4, 37, 2)
    assert_allclose(outputs["x"], expected["x"], rtol=1e-6)
    assert_array_equal(outputs["above"], expected["above"])
    assert len(np.unique(plain(outputs["key"]).reshape(-1, 2), axis=0)) == 3 * 4 * 37


def test_statistics_are_taken_over_replicates():
    result, x = study(), study().outputs["x"].astype(float)
    assert_allclose(result.mean["x"], x.mean(2), rtol=1e-14)
    assert_allclose(result.stderr["x"], x.std(2, ddof=1) / 37**0.5, rtol=1e-11)
    assert_array_equal(result.max["x"], x.max(2))
    assert_array_equal(result.count, np.full((3, 4), 37))
    assert result.complete and result.n == 37 and result.converged is None


@pytest.mark.parametrize(("chunk", "devices"), [(5, 1), (None, 1), (50, 3)])
def test_no_bit_depends_on_the_chunks_or_the_mesh(chunk, devices):
    mesh = jax.make_mesh((devices,), ("d",)) if devices > 1 else None
    again = sw.sweep(draw, GRID, key=KEY, replicates=37, chunk=chunk, mesh=mesh)
    assert result_bits(again) == result_bits(study())


def test_a_point_draws_the_same_numbers_in_any_grid():
    other = {"shift": [3.0, -0.0, 0.5], "scale": jnp.array([1.0, 7.0, 0.1])}
    keys = plain(sw.sweep(draw, other, key=KEY, replicates=40).outputs["key"])
    known = plain(study().outputs["key"])
    assert_array_equal(keys[0, 0, :37], known[2, 3])
    assert_array_equal(keys[1, 2, :37], known[0, 0])


def test_the_keys_of_a_point_never_change():
    # Stored studies are extended with these.
    assert plain(study().outputs["key"])[0, 3, 5].tolist() == [1567205594, 2656621284]


def test_swapped_values_and_close_large_integers_get_other_keys():
    values = [2**62, 2**62 + 1, 1, -1]
    with jax.enable_x64():
        result = sw.sweep(lambda key, a, b: key, {"a": values, "b": values}, key=KEY)
    assert len(np.unique(plain(result.outputs).reshape(-1, 2), axis=0)) == 16


def test_values_come_in_many_containers_and_keep_their_types():
    grid = {
        "z": pd.Series([0.1, 0.7], index=[9, 3]),
        "flag": [True, False],
        "steps": range(10, 0, -4),
        "small": np.array([3, 1], ">i2"),
        "jax": jnp.array([1.5]),
        "c": (1j, np.inf),
    }
    result = sw.sweep(echo, grid)
    product = np.meshgrid(*map(np.asarray, grid.values()), indexing="ij")
    types = ["float32", "bool", "int32", "int16", "float32", "complex64"]
    for name, values, dtype in zip(grid, product, types):
        assert bits(result.outputs[name]) == bits(values.astype(dtype))
    assert_array_equal(result.mean["steps"], product[2])
    dataset = result.to_xarray()
    assert dataset["z"].values.tolist() == [0.1, 0.7]
    assert dataset["steps~2"].dims == tuple(grid)
    assert (dataset["steps~2"].sel(z=0.7, steps=6) == 6).all()


def test_partial_and_keyword_only_members_get_their_point():
    def member(offset, key, /, *, a, gain=2, b=0):
        return offset + gain * a + b + 0 * jr.uniform(key)

    result = sw.sweep(functools.partial(member, 10, b=1), {"a": [1, 2]}, key=KEY)
    assert_array_equal(result.outputs, [13, 15])
    assert_array_equal(sw.sweep(jax.jit(echo), {"a": [1, 5]}).outputs["a"], [1, 5])


def test_a_branch_on_a_value_of_the_grid_is_blamed_on_that_value():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"argument \S*'b'"):
        sw.sweep(lambda a, b: a if b else 0, {"b": [1], "a": [2]})


@pytest.mark.parametrize("keep", [True, False])
def test_an_axis_may_be_named_like_a_dimension(keep):
    def member(key, replicate, statistic):
        return {"replicate": replicate + statistic}

    grid = {"replicate": [1, 2], "statistic": [10]}
    dataset = sw.sweep(member, grid, key=KEY, replicates=3, keep=keep).to_xarray()
    (found,) = dataset.data_vars.values()
    extra = "replicate~2" if keep else "statistic~2"
    assert_array_equal(found.isel({extra: 0}).sel(replicate=2, statistic=10), 12)


def test_failed_members_are_listed_by_index_and_replayed():
    def member(key, x):
        u = jr.uniform(key)
        return jnp.log(eqx.error_if(u, x > 2, "too large") - x), u

    grid = {"x": [0.5, -1.0, 3.0]}
    with pytest.warns(RuntimeWarning, match=r"members failed \(\(") as caught:
        result = sw.sweep(member, grid, key=KEY, replicates=9, on_error="record")
    assert [w.filename for w in caught] == [__file__]
    assert_array_equal(result.failed, np.argwhere(np.isnan(result.outputs[0])))
    assert_array_equal(result.count, np.isfinite(result.outputs[0]).sum(1))
    assert result.replay(result.failed[0])[1] < 0.5
    assert result.to_xarray()["member_failed"].sum() == len(result.failed)
    with pytest.raises(
        RuntimeError, match=r"member \(2, 4\) at x=3.0 raised: .*too large"
    ):
        result.replay((2, 4))
    with pytest.raises(RuntimeError, match=r"member \(2, 0\) at x=3.0 raised"):
        sw.sweep(member, grid, key=KEY, replicates=9)


def test_a_member_is_replayed_by_its_index_also_after_pickling():
    expected = bits(jax.tree.map(lambda x: x[1, 2, 30], study().outputs))
    copy = pickle.loads(pickle.dumps(study()))
    assert bits(study().replay((1, 2, 30))) == bits(copy.replay((1, 2, 30))) == expected
    assert result_bits(copy) == result_bits(study())
    for index, error in [
        (3, TypeError),
        ((3, 0, 0), IndexError),
        ((0, 0, 37), IndexError),
    ]:
        with pytest.raises(error, match="`i` must"):
            study().replay(index)


def test_a_grid_too_large_is_refused_without_being_built(monkeypatch):
    monkeypatch.setattr(points, "available_memory", lambda: 2**33)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"at most 2\*\*31 points"):
            sw.sweep(echo, {"a": range(10**12)})
        with pytest.raises(MemoryError, match="2,000,000,000 values"):
            sw.sweep(echo, {"a": range(2 * 10**9)})
        with pytest.raises(MemoryError, match="statistics of 1,000,000,000 points"):
            sw.sweep(lambda **x: jnp.zeros(999), dict.fromkeys("abc", range(1000)))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


BAD_GRIDS = [
    ({}, ValueError, "`grid` is empty"),
    ([1, 2], TypeError, "must be a dict"),
    ({"a": []}, ValueError, r"`grid\['a'\]` is empty"),
    ({"a": [[1, 2], [3]]}, ValueError, "nested or ragged"),
    (
        {"a": np.ones((2, 2))},
        ValueError,
        r"1-D array, but got an array of shape \(2, 2\)",
    ),
    ({"a": 3.0}, TypeError, "1-D array, but got float"),
    ({"a": {1, 2}}, TypeError, "1-D array, but got set"),
    ({"a": [1, 2, 1.0]}, ValueError, "repeated value 1.0"),
    ({"a": [0.0, -0.0]}, ValueError, "repeated value"),
    ({"a": [1, 1 + 1e-10]}, ValueError, "the same in float32"),
    ({"a": [1e-60]}, ValueError, "does not fit in float32"),
    ({"a": [2**40]}, ValueError, "does not fit in int32"),
    ({"a": [1, np.nan]}, ValueError, "has a NaN"),
    ({"a": ["low", "high"]}, TypeError, "must hold numbers, but it has 'low'"),
    ({"a": [1, None]}, TypeError, "must hold numbers, but it has None"),
    ({"a": pd.Series(["x"])}, TypeError, "must hold numbers"),
    ({"a": np.ma.masked_less([1, 2], 2)}, ValueError, "masked"),
    ({0: [1]}, TypeError, "must be strings"),
    ({"member_ran": [1]}, ValueError, "cannot have the name"),
    ({"b": [1]}, TypeError, r"takes \(key, a\).*unexpected keyword argument 'b'"),
    ({"a": [1], "key": [1]}, TypeError, "multiple values"),
]


@pytest.mark.parametrize(("grid", "error", "message"), BAD_GRIDS)
def test_a_bad_grid_is_refused_before_a_store_is_made(tmp_path, grid, error, message):
    with pytest.raises(error, match=message):
        sw.sweep(lambda key, a: a, grid, key=KEY, store=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replicates": 5}, ValueError, "With no `key`"),
        ({"key": KEY, "replicates": 0}, ValueError, "between 1 and"),
        ({"key": KEY, "replicates": 1e3}, TypeError, "must be an integer"),
        ({"key": KEY, "until_stderr": 0.1}, ValueError, "needs `replicates`"),
        ({}, TypeError, "missing a required argument: 'key'"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        sw.sweep(draw, GRID, **options)


@pytest.mark.parametrize("live", [range(1), range(5), np.array([0, 2, 3])])
def test_any_stretch_of_members_is_run_by_point_and_put_back_in_order(live):
    every = Members.of(live, range(2, 6), 5)
    numbers = [5 * r + p for r in range(2, 6) for p in live]
    for start, stop in itertools.combinations(range(len(every) + 1), 2):
        members = every[start:stop]
        at, replicates = members.by_point()
        assert_array_equal(members.in_order(5 * replicates + at), numbers[start:stop])
        assert_array_equal(members.numbers(), numbers[start:stop])
