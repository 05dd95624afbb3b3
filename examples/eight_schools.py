"""The eight-schools posterior from 1,024 BlackJAX chains, with ArviZ diagnostics.

Each chain is one member: it adapts its own step size and mass matrix, and then draws
with NUTS. The same function also runs under `jax.jit(jax.vmap(...))`, for the time.

The data (Rubin, 1981) and the reference means are posteriordb's, for the posterior
`eight_schools_noncentered`. Copyright (c) 2011-2024, Stan Developers and their
Assignees, under the BSD 3-Clause licence in `posteriordb_LICENSE`.
"""

import time
from pathlib import Path

import arviz
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import xarray
from matplotlib.figure import Figure

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
EFFECT = np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32)
ERROR = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)

# Each parameter's mean, and the Monte Carlo standard error of that mean.
REFERENCE = {
    "mu": (4.4105, 0.0330),
    "tau": (3.6021, 0.0319),
    "theta[1]": (6.1505, 0.0557),
    "theta[2]": (4.9396, 0.0462),
    "theta[3]": (3.9059, 0.0542),
    "theta[4]": (4.7960, 0.0475),
    "theta[5]": (3.6144, 0.0461),
    "theta[6]": (4.0511, 0.0485),
    "theta[7]": (6.3172, 0.0499),
    "theta[8]": (4.8840, 0.0543),
}
WARMUP, DRAWS = 200, 200


def parameters(position):
    """The model's mu, tau and theta at a point of the unconstrained space."""
    mu, tau = position[0], jnp.exp(position[1])
    return mu, tau, mu + tau * position[2:]


def log_density(position):
    mu, tau, theta = parameters(position)
    log_jacobian, unit = position[1], position[2:]
    # mu ~ Normal(0, 5), tau ~ HalfCauchy(5), and theta ~ Normal(mu, tau).
    prior = -((mu / 5) ** 2) / 2 - jnp.log1p((tau / 5) ** 2) - unit @ unit / 2
    return prior + log_jacobian - jnp.sum(((EFFECT - theta) / ERROR) ** 2) / 2


def chain(key):
    """One chain, as plain JAX: a row for each draw, in the order of `REFERENCE`."""
    start_key, warmup_key, draw_key = jax.random.split(key, 3)
    start = jax.random.uniform(start_key, (10,), minval=-2, maxval=2)
    warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = warmup.run(warmup_key, start, num_steps=WARMUP)
    nuts = blackjax.nuts(log_density, **tuned)

    def draw(state, key):
        state, _ = nuts.step(key, state)
        return state, jnp.hstack(parameters(state.position))

    return jax.lax.scan(draw, state, jax.random.split(draw_key, DRAWS))[1]


def timed(function, keys):
    """The function's result, the seconds to compile it, and the seconds to run it."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(keys).compile()
    ready = time.perf_counter()
    result = compiled(keys).block_until_ready()
    return result, ready - start, time.perf_counter() - ready


def as_posterior(draws):
    """Draws of shape (chain, draw, parameter), labelled as ArviZ reads them."""
    columns = np.moveaxis(np.asarray(draws, np.float64), -1, 0)
    return xarray.Dataset(
        {name: (("chain", "draw"), x) for name, x in zip(REFERENCE, columns)}
    )


def report(posterior):
    r_hat, ess = arviz.rhat(posterior), arviz.ess(posterior)
    print(f"{'':9}{'mean':>7}{'posteriordb':>15}{'R-hat':>8}{'ESS':>10}")
    for name, (mean, error) in REFERENCE.items():
        print(
            f"{name:9}{posterior[name].mean().item():7.2f}{mean:8.2f} ± {error:.2f}"
            f"{r_hat[name].item():8.3f}{ess[name].item():10,.0f}"
        )


def plot(posterior, path):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, (name, (mean, _)) in zip(figure.subplots(2, 5).flat, REFERENCE.items()):
        draws = posterior[name].values.ravel()
        shown = tuple(np.quantile(draws, [0.001, 0.995]))
        axes.stairs(*np.histogram(draws, 60, shown), fill=True)
        axes.axvline(mean, color="black", label="posteriordb's mean")
        axes.set(title=name, yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(chains=1024, output=OUTPUT, compare=True):
    keys = jax.random.split(jax.random.key(0), chains)
    print(f"{chains:,} NUTS chains of {WARMUP} warm-up steps and {DRAWS} draws\n")

    draws, compiling, running = timed(sw.ensemble(chain), keys)
    posterior = as_posterior(draws)
    report(posterior)
    plot(posterior, output / "eight_schools.png")
    print(f"\nSaved {output / 'eight_schools.png'}")

    print(f"\n{'':12}{'compile':>9}{'run':>9}")
    print(f"{'sw.ensemble':12}{compiling:7.1f} s{running:7.1f} s", flush=True)
    if compare:
        _, compiling, baseline = timed(jax.vmap(chain), keys)
        print(f"{'jit(vmap)':12}{compiling:7.1f} s{baseline:7.1f} s")
        print(f"\nsw.ensemble ran {baseline / running:.1f} times as fast.")
    return posterior


if __name__ == "__main__":
    main()
