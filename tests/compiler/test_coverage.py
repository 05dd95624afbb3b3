"""Everyday JAX functions, and their gradients, run on lanes and agree with vmap.

These are the ones that reach lanes through JAX's own definitions or control flow. The
functions that have definitions of ours are tested in `math`.
"""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from support.lanes import Case, on_lanes, under_vmap

from shardwise import _compiler

KNOTS = np.linspace(0, 3, 20, dtype=np.float32)
ONES = np.ones(5, np.float32)
ROWS = np.random.default_rng(0).uniform(0.1, 2.9, (7, 5)).astype(np.float32)


@jax.custom_vjp
def _steep(x):
    return x


_steep.defvjp(lambda x: (x, x), lambda x, cotangent: (x * cotangent,))


def _root(x):
    solve = lambda f, guess: jnp.sqrt(x)
    return lax.custom_root(lambda y: y * y - x, x, solve, lambda g, y: y / g(ONES))


DIFFERENTIABLE = {
    "interp": lambda x: jnp.interp(x, KNOTS, KNOTS**2),
    "einsum": lambda x: jnp.einsum("i,j,j->i", x, x, x),
    "associative_scan": lambda x: lax.associative_scan(jnp.multiply, x),
    "checkpoint": jax.checkpoint(lambda x: _steep(x * x)),
    "custom_root": _root,
    "cg": lambda x: jax.scipy.sparse.linalg.cg(lambda y: x * y, x + 1)[0],
    "logsumexp": special.logsumexp,
    "frexp": lambda x: jnp.ldexp(jnp.frexp(x)[0], 2),
    "conj": lambda x: lax.conj(x).real,
    "approx_max_k": lambda x: lax.approx_max_k(x, 2)[0] + lax.approx_min_k(x, 2)[0],
}
DISCRETE = {
    "searchsorted": lambda x: jnp.searchsorted(KNOTS, x),
    "nonzero": lambda x: jnp.nonzero(x > 1, size=4),
    "bincount": lambda x: jnp.bincount(x.astype(int), length=3),
    "repeat": lambda x: jnp.repeat(x, x.astype(int), total_repeat_length=6),
    "packbits": lambda x: jnp.unpackbits(jnp.packbits(x > 1)),
}
SAMPLERS = {
    "gamma": jr.gamma,
    "gamma's gradient": jax.grad(lambda key, a: jr.loggamma(key, a[0]), 1),
    "poisson": lambda key, rate: jr.poisson(key, 9 * rate[:2]),
    "categorical": jr.categorical,
}


def assert_runs_on_lanes(member, *args):
    case = Case(member, args)
    assert not any(map(_compiler.obstacle, case.jaxpr.eqns))
    for found, expected in zip(on_lanes(case)[0][0], under_vmap(case)[0], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_function_and_its_gradient(name):
    f = DIFFERENTIABLE[name]
    assert_runs_on_lanes(jax.value_and_grad(lambda x: jnp.sum(f(x) ** 2)), ROWS)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_function_with_no_gradient(name):
    assert_runs_on_lanes(DISCRETE[name], ROWS)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_jaxs_draws(name):
    assert_runs_on_lanes(SAMPLERS[name], jr.split(jr.key(0), len(ROWS)), ROWS)
