"""Members for checking a GPU. Each takes its own number, an int32."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import Array, lax

import shardwise as sw


def _key(number: Array) -> Array:
    return jr.fold_in(jr.key(0), number)


def arithmetic(number: Array) -> dict[str, Array]:
    """Operations on the default float, of every size, and on special values."""
    info = jnp.finfo(jnp.result_type(float))
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, info.max, info.tiny]
    special = jnp.array(
        [*special, -1.5 * info.tiny, info.smallest_subnormal], info.dtype
    )
    bits = jr.bits(_key(number), (2,))
    ordinary = (bits % 4096).astype(info.dtype) / 100 - 20
    both = jnp.stack([number // 3, number // 3 // len(special)]) % len(special)
    x, y = lax.select_n(number % 3, ordinary, bits.view(info.dtype), special[both])
    return {
        **{"sum": x + y, "product": x * y, "quotient": x / y, "fused": x * x + y},
        **{"root": jnp.sqrt(x), "least": jnp.minimum(x, y), "remainder": x % y},
        **{"less": x < y, "rounded": jnp.round(x), "integer": x.astype(np.int32)},
        **{"exp": jnp.exp(x), "log": jnp.log(x), "sin": jnp.sin(x), "power": x**y},
        **{
            "single": x.astype(np.float32),
            "integer quotient": bits[0] // (bits[1] % 9),
        },
    }


def draws(number: Array) -> dict[str, Array]:
    """Samplers with rejection loops, whose lengths differ among members."""
    first, second = jr.split(_key(number))
    return {
        "gamma": sw.random.gamma(first, 0.7, (2,)),
        "poisson": sw.random.poisson(second, 30.0),
    }


def matrices(number: Array) -> dict[str, Array]:
    """Arrays too large for registers, with a product, a solve and a sort."""
    x = jnp.cos(jnp.arange(256.0) * (number + 1)).reshape(16, 16)
    solution = jnp.linalg.solve(x @ x.T + jnp.eye(16), x[0])
    return {"solution": solution, "sorted": jnp.sort(solution)}


def heston(number: Array) -> Array:
    """A stochastic volatility model, in 250 steps."""
    key, dt = _key(number), 1 / 250

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        log_price, variance = state
        z = jr.normal(jr.fold_in(key, k), (2,)) * jnp.sqrt(variance * dt)
        log_price += z[0] - variance * dt / 2
        variance += 2 * (0.04 - variance) * dt + 0.3 * (0.7 * z[1] - 0.7 * z[0])
        return log_price, jnp.maximum(variance, 0)

    return jnp.exp(lax.fori_loop(0, 250, step, (0.0, 0.04))[0])


def epidemic(number: Array) -> tuple[Array, ...]:
    """Gillespie's method for an SIR model. Some outbreaks end at once."""
    key = _key(number)

    def event(state: tuple[Array, ...]) -> tuple[Array, ...]:
        healthy, ill, time, k = state
        infection, u = 2.0 * healthy * ill / 300, jr.uniform(jr.fold_in(key, k), (2,))
        rate = infection + ill
        new = (u[0] * rate < infection).astype(np.int32)
        return healthy - new, ill + 2 * new - 1, time - jnp.log1p(-u[1]) / rate, k + 1

    start = jnp.int32(299), jnp.int32(1), jnp.zeros(()), jnp.int32(0)
    return lax.while_loop(lambda state: state[1] > 0, event, start)[2:]


def lorenz(number: Array) -> Array:
    """The Lorenz system, by Heun's method with adaptive steps."""
    rho = 1 + (number % 1000) * 0.027

    def slope(y: Array) -> Array:
        rates = (
            10 * (y[1] - y[0]),
            y[0] * (rho - y[2]) - y[1],
            y[0] * y[1] - 2.67 * y[2],
        )
        return jnp.stack(rates)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        t, dt, y, tries = state
        first = slope(y)
        second = slope(y + dt * first)
        error = jnp.abs(second - first).max() * dt * 50
        t = jnp.where(error < 1, t + dt, t)
        y = jnp.where(error < 1, y + dt * (first + second) / 2, y)
        return t, dt * jnp.clip(0.9 * lax.rsqrt(error), 0.2, 2), y, tries + 1

    going = lambda state: (state[0] < 1) & (state[3] < 10_000)
    start = jnp.zeros(()), jnp.array(0.01), jnp.array([1.0, 0, 0]), jnp.int32(0)
    return lax.while_loop(going, attempt, start)[2]


def growth(number: Array, rates: Array) -> Array:
    """A short loop to differentiate, with a mean over members in it."""

    def step(x: Array, rate: Array) -> tuple[Array, None]:
        return x + rate * (lax.pmean(x * x, "members") - x), None

    return lax.scan(step, 1 / (1.0 + number), rates)[0]


def layer(number: Array, weights: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return jnp.tanh(weights @ (jnp.arange(len(weights)) % (number + 2) / 9))
