"""Meshes, inputs and comparisons for the tests of `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwise as sw


def auto_mesh(**sizes):
    return _mesh(sizes, AxisType.Auto)


def explicit_mesh(**sizes):
    return _mesh(sizes, AxisType.Explicit)


def _mesh(sizes, kind):
    sizes = sizes or {"i": 4}
    kinds = (kind,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)


def place(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def ramp(*shape):
    """Evenly spaced values, so that no two shards hold the same data."""
    return np.linspace(0.5, 2.0, np.prod(shape), dtype=np.float32).reshape(shape)


def mapped(fn, in_specs=None, out_specs=None, *, using=sw.shard_map, **options):
    """`fn` mapped over four shards, with everything split unless specs say not."""
    options.setdefault("mesh", auto_mesh())
    in_specs = P("i") if in_specs is None else in_specs
    out_specs = P("i") if out_specs is None else out_specs
    return using(fn, in_specs=in_specs, out_specs=out_specs, **options)


def running_total(xs):
    """The sum over axis 0, by a loop whose carry JAX refuses to let vary."""
    start = jnp.zeros(xs.shape[1:])
    return lax.scan(lambda total, x: (total + x, None), start, xs)[0]


def assert_close(actual, expected, tol=1e-5):
    """Compare two pytrees: floats to within `tol`, everything else exactly."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(got) == np.shape(want)
        if jnp.issubdtype(jax.typeof(want).dtype, jax.dtypes.prng_key):
            assert got.dtype == want.dtype
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        if np.asarray(want).dtype.kind in "fc":
            np.testing.assert_allclose(got, want, rtol=tol, atol=tol, equal_nan=False)
        else:
            np.testing.assert_array_equal(got, want)
