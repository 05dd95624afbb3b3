"""Calibrate an SDE by gradient descent through 100,000 simulated paths.

The SDE is the square-root diffusion of Cox, Ingersoll and Ross,

    dX = speed (level - X) dt + volatility sqrt(X) dW.

The data are its exact mean and standard deviation at four dates, so the fit should
recover the parameters that made them. All paths share the parameters, and their
gradient is a sum over the paths that has the same bits on any mesh.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import lax
from matplotlib.figure import Figure

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
NAMES = ("speed", "level", "volatility")
TRUTH, GUESS = np.array([1.2, 0.5, 0.35]), np.array([0.5, 0.8, 0.15])
START, DATES, STEPS_BETWEEN = 1.0, np.array([0.5, 1.0, 1.5, 2.0]), 32


def exact_moments(params, time):
    """The mean and the standard deviation."""
    speed, level, volatility = params
    decay = np.exp(-speed * time)
    spread = START * (decay - decay**2) + level * (1 - decay) ** 2 / 2
    return level + (START - level) * decay, volatility * np.sqrt(spread / speed)


def path(key, params):
    """One path by Euler's method: its value at each date."""
    speed, level, volatility = params
    dt = DATES[0].item() / STEPS_BETWEEN

    def step(x, noise):
        diffusion = volatility * jnp.sqrt(jnp.maximum(x, 1e-6) * dt)
        return x + speed * (level - x) * dt + diffusion * noise, None

    def until_next_date(x, noises):
        x, _ = lax.scan(step, x, noises)
        return x, x

    noises = jax.random.normal(key, (len(DATES), STEPS_BETWEEN))
    return lax.scan(until_next_date, jnp.float32(START), noises)[1]


def misfit(mean, square):
    """How far the paths' first two moments are from the data."""
    exact_mean, exact_deviation = exact_moments(TRUTH, DATES)
    errors = jnp.stack(
        [mean - exact_mean, jnp.sqrt(square - mean**2) - exact_deviation]
    )
    return 100 * jnp.sum(errors**2)


def member(key, params):
    """Every member gets the misfit, as `pmean` gives each the moments of all."""
    x = path(key, params)
    return misfit(*lax.pmean((x, x**2), "paths"))


def calibrate(paths, mesh=None):
    keys = jax.random.split(jax.random.key(0), paths)
    loss = sw.ensemble(member, (0, None), None, axis_name="paths", mesh=mesh)
    # The same keys in every evaluation make the loss a smooth function.
    objective = jax.jit(
        jax.value_and_grad(lambda logs, keys: loss(keys, jnp.exp(logs)))
    )
    fit = scipy.optimize.minimize(
        lambda logs: jax.tree.map(np.float64, objective(logs, keys)),
        np.log(GUESS),
        jac=True,
        method="L-BFGS-B",
    )
    return np.exp(fit.x)


def plot(fitted, file):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, time = figure.subplots(), np.linspace(0, DATES[-1], 100)
    for label, params in [("first guess", GUESS), ("fit", fitted)]:
        mean, deviation = exact_moments(params, time)
        axes.fill_between(
            time, mean - deviation, mean + deviation, alpha=0.4, label=label
        )
    axes.errorbar(DATES, *exact_moments(TRUTH, DATES), fmt="ko", label="data")
    axes.set(xlabel="time", ylabel="mean ± standard deviation")
    axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)


def main(paths=100_000, output=OUTPUT):
    fitted = calibrate(paths)
    print(f"{'':12}{'guess':>8}{'fit':>8}{'truth':>8}")
    for name, *values in zip(NAMES, GUESS, fitted, TRUTH):
        print(f"{name:12}" + "".join(f"{value:8.3f}" for value in values))
    plot(fitted, output / "calibrate_sde.png")
    print(f"\nSaved {output / 'calibrate_sde.png'}")
    return fitted


if __name__ == "__main__":
    main()
