"""One gamma variate by Marsaglia and Tsang's method (2000), with JAX's use of keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .spare import spare_uniform

# JAX annotates a `dtype` parameter that the function does not take.
_gamma_grad: Callable[..., Array] = lax.random_gamma_grad
_Pair = tuple[Array, Array]


def _proposal(key: Array, spread: Array) -> tuple[Array, Array]:
    """A normal variate `x` for which `1 + spread * x` is positive, and that sum."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, own = jax.random.split(state[0])
        x = jax.random.normal(own, (), spread.dtype)
        return key, x, 1 + x * spread

    zero = jnp.zeros_like(spread)
    return lax.while_loop(lambda state: state[2] <= 0, attempt, (key, zero, zero))[1:]


def _cube(key: Array, mode: Array) -> Array:
    """The factor by which a gamma variate of shape `mode + 1/3` exceeds `mode`."""
    # XLA's reciprocal square root of minus infinity is zero, not NaN.
    spread = jnp.where(jnp.isinf(mode), 0, (1 / 3) / jnp.sqrt(mode))

    def attempt(state: tuple[Array, Array, ArrayLike]) -> tuple[Array, Array, Array]:
        key, normal_key, uniform_key = jax.random.split(state[0], 3)
        x, root = _proposal(normal_key, spread)
        square, cube = x * x, root * root * root
        u = jax.random.uniform(uniform_key, (), mode.dtype)
        bound = square / 2 + mode * (1 - cube + jnp.log(cube))
        # A NaN fails both tests, so an invalid shape ends the loop.
        return key, cube, (u >= 1 - 0.0331 * (square * square)) & (jnp.log(u) >= bound)

    start = key, jnp.ones_like(mode), np.True_
    return lax.while_loop(lambda state: state[2], attempt, start)[1]


def _parts(key: Array, a: Array) -> tuple[Array, Array, Array]:
    """A small shape is raised by one, and the variate scaled by a uniform ** (1 / a).

    Returns the mode, its factor, and the key of that uniform.
    """
    key, boost_key = jax.random.split(key)
    # A shape between -2/3 and zero would pass for a valid one once it is raised.
    mode = jnp.where(a >= 1, a, jnp.where(a < 0, np.nan, a + 1)) - 1 / 3
    return mode, _cube(key, mode), boost_key


def _log_in_last_step(key: Array, dtype: np.dtype) -> Array:
    """The log of a uniform that rounds to one. A tiny shape's whole mass lies there."""
    return spare_uniform(key, np.uint32(0), dtype) * -jnp.finfo(dtype).eps


def unit(a: Array) -> Array:
    """What `log_ratio` measures a variate by."""
    return jnp.where(a >= 1, a, 1)


@jax.custom_jvp
def gamma(key: Array, a: Array) -> Array:
    """A variate of shape `a`."""
    mode, cube, key = _parts(key, a)

    def scale() -> Array:
        u = jax.random.uniform(key, (), a.dtype)
        last = jnp.exp(_log_in_last_step(key, a.dtype) * (1 / a))
        return jnp.where(u == 0, last, (1 - u) ** (1 / a))

    return lax.cond(a >= 1, lambda: mode * cube, lambda: mode * cube * scale())


@jax.custom_jvp
def log_ratio(key: Array, a: Array) -> Array:
    """log(gamma(key, a) / unit(a)).

    It neither underflows for a small shape nor loses a huge one's narrow spread.
    """
    mode, cube, key = _parts(key, a)
    unscaled = jnp.log(cube * jnp.where(a >= 1, 1 - (1 / 3) / a, mode))

    def log_scale() -> Array:
        log_u = -jax.random.exponential(key, (), a.dtype)
        return jnp.where(log_u == 0, _log_in_last_step(key, a.dtype), log_u) * (1 / a)

    return lax.cond(a >= 1, lambda: unscaled, lambda: unscaled + log_scale())


def _slope(a: Array, log: Array) -> Array:
    """`unit(a)` times the derivative of `log_ratio` by `a`, at a fixed quantile."""
    info = jnp.finfo(a.dtype)
    x = unit(a) * jnp.exp(log)
    is_large, is_small = a > (256 if info.bits == 32 else 1e5), x < info.eps
    # JAX's series serves in between. It cancels for large shapes, and needs x itself.
    usual = ~(is_large | is_small)
    b, y = jnp.where(usual, a, 1), jnp.where(usual, x, 1)
    by_series = _gamma_grad(b, y) / y * unit(b) - (b >= 1).astype(a.dtype)
    # From Temme's uniform expansion of the quantile, to within about 1 / a**2.
    large = log * (log / 12 - 0.5) - log**4 / 720 + (2 - log) / (12 * a)
    # Near zero the distribution function is x**a / Gamma(a + 1).
    small = (lax.digamma(a + 1) - log - jnp.log(unit(a))) / jnp.minimum(a, 1)
    # Kept finite, since what has underflowed downstream multiplies it by zero.
    small = jnp.minimum(small - (a >= 1).astype(a.dtype), info.max)
    slope = jnp.where(usual, by_series, jnp.where(is_large, large, small))
    return jnp.where(a < 0, np.nan, slope)


@log_ratio.defjvp
def _log_ratio_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    key, a = primals
    log = log_ratio(key, a)
    return log, tangents[1] * (_slope(a, log) / unit(a))


@gamma.defjvp
def _gamma_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    key, a = primals
    x = gamma(key, a)
    ratio = jnp.where(a == np.inf, 1, x / unit(a))
    slope = _slope(a, jnp.log(jnp.where(x == 0, 1, ratio)))
    return x, tangents[1] * (ratio * (slope + (a >= 1).astype(a.dtype)))
