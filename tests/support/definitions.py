"""Run a function on lanes beside `jax.vmap`, to test the math library."""

import itertools

import jax
import numpy as np

import shardwise as sw

MEMBERS = 11


def on_lanes(function, *arguments):
    results = sw.ensemble(function, backend="lanes")(*arguments)
    return jax.tree.map(np.asarray, results)


def by_vmap(function, *arguments):
    # The reference runs once on a few numbers, so optimising it would be wasted.
    options = {"xla_backend_optimization_level": 0}
    results = jax.jit(jax.vmap(function), compiler_options=options)(*arguments)
    return jax.tree.map(np.asarray, results)


def precision_of(dtype):
    """A context in which JAX has this type, and no wider one."""
    dtype = np.dtype(dtype)
    return jax.enable_x64(dtype.itemsize == (16 if dtype.kind == "c" else 8))


def normals(*shape, dtype=np.float32, seed=0, members=MEMBERS):
    """Seeded normal draws, with a leading axis of members."""
    real, imag = np.random.default_rng(seed).normal(size=(2, members, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def combinations(values, count, dtype):
    """Every `count`-tuple of `values`, with a row for each argument."""
    return np.array(list(itertools.product(values, repeat=count)), dtype).T


def assert_agrees(function, *arguments, ulp=100):
    """Floats are within `ulp` of each member's largest result. All else is equal."""
    with precision_of(arguments[0].dtype):
        ours, theirs = on_lanes(function, *arguments), by_vmap(function, *arguments)
    for got, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if got.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, expected)
            continue
        for member, reference in zip(got, expected):
            scale = np.abs(reference[np.isfinite(reference)]).max(initial=0)
            tolerance = ulp * np.finfo(got.dtype).eps * scale
            np.testing.assert_allclose(member, reference, rtol=0, atol=tolerance)


def assert_same_bits(function, *arguments):
    with precision_of(arguments[0].dtype):
        ours, theirs = on_lanes(function, *arguments), by_vmap(function, *arguments)
    for got, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        if got.dtype.kind == "f":
            numbers = ~np.isnan(expected)
            signs = np.signbit(got[numbers]), np.signbit(expected[numbers])
            np.testing.assert_array_equal(*signs)
