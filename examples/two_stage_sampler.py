"""Hamiltonian Monte Carlo in two stages, with 4,096 chains that adapt together.

In the first stage the chains share one step size and one diagonal mass matrix, which
they tune at every step from means over all chains. So many chains give good estimates
at once, and the warm-up is short. The second stage closes over the first one's result,
and its chains draw independently.

The target is a twisted Gaussian, whose variances are known. The draws have the same
bits on any mesh: try `JAX_NUM_CPU_DEVICES=3`.
"""

from pathlib import Path
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
SCALE = np.array([4, 1, 0.05, 0.1, 0.3, 0.5, 2, 5, 10, 20], np.float32)
TWIST = 0.05
VARIANCE = SCALE**2 + 2 * TWIST**2 * SCALE[0] ** 4 * (np.arange(len(SCALE)) == 1)
WARMUP, DRAWS, LEAPFROGS, ACCEPTANCE = 150, 50, 10, 0.8


class Tuning(NamedTuple):
    step_size: jax.Array
    variance: jax.Array


def log_density(x):
    untwisted = x.at[1].add(TWIST * (SCALE[0] ** 2 - x[0] ** 2))
    return -jnp.sum((untwisted / SCALE) ** 2) / 2


def transition(key, state, tuning):
    """One HMC step. A random step size keeps trajectories from being periodic."""
    jitter_key, step_key = jax.random.split(key)
    step_size = tuning.step_size * jax.random.uniform(jitter_key, minval=0.2)
    hmc = blackjax.hmc(log_density, step_size, tuning.variance, LEAPFROGS)
    return hmc.step(step_key, state)


def adapt(key, axis_name="chains"):
    """One chain of the first stage: its last state, and the tuning that all share."""
    start_key, run_key = jax.random.split(key)

    def step(carry, key):
        state, info = transition(key, *carry)
        x = state.position
        accepted, mean, square = lax.pmean((info.acceptance_rate, x, x**2), axis_name)
        step_size = carry[1].step_size * jnp.exp(accepted - ACCEPTANCE)
        return (state, Tuning(step_size, square - mean**2)), None

    state = blackjax.hmc.init(jax.random.normal(start_key, SCALE.shape), log_density)
    tuning = Tuning(jnp.float32(0.02), jnp.ones_like(SCALE))
    return lax.scan(step, (state, tuning), jax.random.split(run_key, WARMUP))[0]


def sample(chains, mesh=None):
    """The tuning, and draws of shape (chain, draw, dimension)."""
    adapt_keys, draw_keys = jax.random.split(jax.random.key(0), (2, chains))
    first = sw.ensemble(adapt, out_axes=(0, None), axis_name="chains", mesh=mesh)
    states, tuning = first(adapt_keys)

    def draw(key, state):
        def step(state, key):
            state, _ = transition(key, state, tuning)
            return state, state.position

        return lax.scan(step, state, jax.random.split(key, DRAWS))[1]

    return tuning, sw.ensemble(draw, mesh=mesh)(draw_keys, states)


def plot(draws, path):
    figure = Figure(figsize=(9, 4), layout="constrained")
    cloud, spread = figure.subplots(1, 2)
    cloud.plot(*draws[:, -1, :2].T, ".", markersize=2)
    cloud.set(title="Each chain's last draw", xlabel="x[0]", ylabel="x[1]")
    spread.loglog(VARIANCE, draws.var(axis=(0, 1)), "o")
    spread.axline((1, 1), (10, 10), color="black", linewidth=0.5)
    spread.set(title="Variances", xlabel="exact", ylabel="sampled")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(chains=4096, output=OUTPUT):
    tuning, draws = sample(chains, jax.make_mesh((jax.device_count(),), ("devices",)))
    draws = np.asarray(draws, np.float64)
    print(f"{chains:,} chains agreed on a step size of {tuning.step_size:.3f}\n")
    print(f"{'':6}{'variance':>10}{'exact':>10}")
    for i, (found, exact) in enumerate(zip(draws.var(axis=(0, 1)), VARIANCE)):
        print(f"x[{i}]  {found:10.4f}{exact:10.4f}")
    plot(draws, output / "two_stage_sampler.png")
    print(f"\nSaved {output / 'two_stage_sampler.png'}")
    return draws


if __name__ == "__main__":
    main()
