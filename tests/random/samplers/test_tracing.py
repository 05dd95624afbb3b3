"""Every sampler has JAX's type under each transformation and strict setting."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardwise.random as jr

SHAPE = (4, 3)
# Each takes a module, a key and three floats between zero and one.
CALLS = {
    **{
        name: lambda m, key, x, name=name: getattr(m, name)(key, x, shape=SHAPE)
        for name in (
            *("gamma", "loggamma", "chisquare", "t", "generalized_normal", "wald"),
            *("rayleigh", "pareto", "lognormal", "bernoulli", "geometric", "poisson"),
            *("dirichlet", "categorical"),
        )
    },
    **{
        name: lambda m, key, x, name=name: getattr(m, name)(key, x, x + 1, SHAPE)
        for name in ("beta", "truncated_normal", "weibull_min")
    },
    "f": lambda m, key, x: m.f(key, x, x + 1),
    "uniform": lambda m, key, x: m.uniform(key, SHAPE, maxval=x),
    "randint": lambda m, key, x: m.randint(key, SHAPE, 0, (9 * x).astype(int)),
    "triangular": lambda m, key, x: m.triangular(key, 0.0, x, 1.0, SHAPE),
    "ball": lambda m, key, x: m.ball(key, 3, x[0]),
    "binomial": lambda m, key, x: m.binomial(key, 9.0, x),
    "multinomial": lambda m, key, x: m.multinomial(key, 9.0, x),
    "choice": lambda m, key, x: m.choice(key, x, SHAPE, p=x),
    "distinct": lambda m, key, x: m.choice(key, 3, (2,), replace=False, p=x),
}
X = np.float32([0.2, 0.3, 0.5])


@pytest.mark.parametrize("name", CALLS)
def test_sampler_traces_wherever_jaxs_does(name):
    key, draw = jr.key(0), functools.partial(CALLS[name], jr)
    expected = jax.eval_shape(functools.partial(CALLS[name], jax.random), key, X)
    total = lambda key, x: draw(key, x).astype(float).sum()
    with jax.debug_key_reuse(True), jax.numpy_dtype_promotion("strict"):
        result = jax.jit(draw).trace(key, X).out_info
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    shard = lambda keys, x: jax.value_and_grad(total, 1)(keys[0], x)[0][None]
    mapped = jax.shard_map(shard, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    assert jax.eval_shape(mapped, jr.split(key), jnp.asarray(X)).shape == (2,)
