"""One gamma variate by Marsaglia and Tsang's method (2000), with JAX's use of keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# JAX annotates a `dtype` parameter that the function does not take.
_gamma_grad: Any = lax.random_gamma_grad


def _proposal(key: jax.Array, spread: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A normal variate `x` for which `1 + spread * x` is positive, and that sum."""

    def attempt(state: Any) -> Any:
        key, own = jax.random.split(state[0])
        x = jax.random.normal(own, (), spread.dtype)
        return key, x, 1 + x * spread

    zero = jnp.zeros_like(spread)
    return lax.while_loop(lambda state: state[2] <= 0, attempt, (key, zero, zero))[1:]


def _cube(key: jax.Array, mode: jax.Array) -> jax.Array:
    """The factor by which a gamma variate of shape `mode + 1/3` exceeds `mode`."""
    # XLA's reciprocal square root of minus infinity is zero, not NaN.
    spread = jnp.where(jnp.isinf(mode), 0, (1 / 3) / jnp.sqrt(mode))

    def attempt(state: Any) -> Any:
        key, normal_key, uniform_key = jax.random.split(state[0], 3)
        x, root = _proposal(normal_key, spread)
        square, cube = x * x, root * root * root
        u = jax.random.uniform(uniform_key, (), mode.dtype)
        bound = square / 2 + mode * (1 - cube + jnp.log(cube))
        # A NaN fails both tests, so an invalid shape ends the loop.
        return key, cube, (u >= 1 - 0.0331 * (square * square)) & (jnp.log(u) >= bound)

    start = key, jnp.ones_like(mode), np.True_
    return lax.while_loop(lambda state: state[2], attempt, start)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def gamma(key: jax.Array, a: jax.Array, log_space: bool) -> jax.Array:
    """A variate of shape `a`, or its logarithm."""
    key, boost_key = jax.random.split(key)
    # A small shape is raised by one, and the variate scaled by a uniform ** (1 / a).
    is_large = a >= 1
    mode = jnp.where(is_large, a, a + 1) - 1 / 3
    cube = _cube(key, mode)
    if log_space:

        def log_scale() -> jax.Array:
            log_u = -jax.random.exponential(boost_key, (), mode.dtype)
            return jnp.where(log_u == 0, 0, log_u * (1 / a))

        unscaled = jnp.log(mode) + jnp.log(cube)
        return lax.cond(is_large, lambda: unscaled, lambda: unscaled + log_scale())

    def scale() -> jax.Array:
        return (1 - jax.random.uniform(boost_key, (), mode.dtype)) ** (1 / a)

    return lax.cond(is_large, lambda: mode * cube, lambda: mode * cube * scale())


@gamma.defjvp
def _implicit_derivative(log_space: bool, primals: Any, tangents: Any) -> Any:
    key, a = primals
    result = gamma(key, a, log_space)
    if not log_space:
        return result, tangents[1] * _gamma_grad(a, result)
    x = jnp.exp(result)
    x = jnp.where(x == 0, jnp.finfo(x.dtype).tiny, x)
    return result, tangents[1] * (_gamma_grad(a, x) / x)
