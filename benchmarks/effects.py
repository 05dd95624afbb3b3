"""What a print, a callback or a progress meter costs an ensemble.

python benchmarks/effects.py [SCALE]
"""

import contextlib
import io
import sys
from collections.abc import Callable
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import best

import shardwise as sw

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
Warn = Callable[[jax.Array, jax.Array], object]


def walk(warn: Warn, key: jax.Array) -> jax.Array:
    """A counted loop: a noisy particle in a double well."""

    def step(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        noise = jax.random.normal(key)
        drift = 0.01 * (x - x**3)
        warn(noise > 5.2, drift)
        return x + drift + 0.1 * noise, None

    return lax.scan(step, 0.0, jax.random.split(key, 1000))[0]


def passage(warn: Warn, key: jax.Array) -> jax.Array:
    """A loop whose length varies: the time for a random walk to leave an interval."""

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trips, x = state
        noise = jax.random.normal(jax.random.fold_in(key, trips))
        warn(noise > 5.2, x)
        return trips + 1, x + 0.03 * noise

    return lax.while_loop(lambda state: abs(state[1]) < 1, step, (0, 0.0))[0]


def lorenz(warn: Warn, key: jax.Array) -> jax.Array:
    """A step of only a few operations, of which the test is a large part."""

    def rate(u: jax.Array) -> jax.Array:
        x, y, z = u
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def step(_: jax.Array, u: jax.Array) -> jax.Array:
        warn(u[2] > 100, u)
        return u + 0.002 * rate(u + 0.001 * rate(u))

    return lax.fori_loop(0, 4000, step, jax.random.normal(key, (3,)))


def warning(is_odd: jax.Array, value: jax.Array) -> None:
    lax.cond(is_odd, lambda: jax.debug.print("odd: {}", value), lambda: None)


def solve(meter: diffrax.AbstractProgressMeter, key: jax.Array) -> jax.Array:
    damping = jax.random.uniform(key, minval=1, maxval=3)

    def rate(t: float, u: jax.Array, _: None) -> jax.Array:
        return jnp.stack([u[1], damping * (1 - u[0] ** 2) * u[1] - u[0]])

    return diffrax.diffeqsolve(
        *(diffrax.ODETerm(rate), diffrax.Tsit5(), 0, 50, None, jnp.ones(2)),
        stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
        progress_meter=meter,
    ).ys


def compare(name: str, quiet: Callable, loud: Callable, members: int) -> None:
    keys = jax.random.split(jax.random.key(0), int(members * SCALE))
    runs = [partial(sw.ensemble(member), keys) for member in (quiet, loud)]
    with contextlib.redirect_stdout(out := io.StringIO()):
        same = np.asarray(runs[0]()).tobytes() == np.asarray(runs[1]()).tobytes()
        lines = out.getvalue().count("\n")
        without, with_it = best(*runs, seconds=2 * min(SCALE, 1))
    print(
        f"{name:<22}{without * 1e3:8.1f} ms {with_it / without - 1:+7.1%}"
        f" for {lines} lines; {'same' if same else 'OTHER'} bits"
    )


def flood(members: int, steps: int) -> None:
    def member(x: jax.Array) -> jax.Array:
        step = lambda _, x: (jax.debug.callback(id, x), x + 1)[1]
        return lax.fori_loop(0, steps, step, x)

    xs = jnp.arange(float(members))
    mappers = sw.ensemble(member), jax.jit(jax.vmap(member))
    ours, theirs = best(*(partial(f, xs) for f in mappers), seconds=min(SCALE, 1))
    each = 1e6 / (members * steps)
    print(
        f"a flood from {members:<9}{ours * each:8.1f} us a call,"
        f" and {theirs * each:.1f} under jit(vmap)"
    )


if __name__ == "__main__":
    for member in walk, passage, lorenz:
        silent = partial(member, lambda *_: None)
        compare(member.__name__, silent, partial(member, warning), 32768)
    meters = diffrax.NoProgressMeter(), diffrax.TextProgressMeter()
    compare("Diffrax's text meter", *(partial(solve, m) for m in meters), 131072)
    flood(64, 20)
    flood(1, 500)
