"""Prices and Greeks of European calls under Heston's stochastic volatility.

Each member simulates one path, and differentiates its discounted payoffs with
`jax.jacfwd`. `sw.run` keeps only the running means and their standard errors, so memory
does not grow with the number of paths. Heston's formula gives the exact answers.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import quad_vec

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
STRIKES = np.linspace(70.0, 130.0, 7)
MATURITY, STEPS = 1.0, 256

# The variance follows dv = REVERSION (LONG_RUN - v) dt + VOL_OF_VOL sqrt(v) dW.
REVERSION, LONG_RUN, VOL_OF_VOL, CORRELATION = 2.0, 0.04, 0.3, -0.7
MARKET = {"spot": 100.0, "volatility": 0.2, "rate": 0.03}
GREEKS = {"delta": "spot", "vega": "volatility", "rho": "rate"}


def payoffs(market, key):
    """One path's discounted payoff at each strike."""
    dt = MATURITY / STEPS

    def step(state, key):
        log_price, volatility = state
        own, shared = dt**0.5 * jax.random.normal(key, (2,))
        shock = CORRELATION * shared + (1 - CORRELATION**2) ** 0.5 * own
        log_price += (market["rate"] - volatility**2 / 2) * dt + volatility * shock
        # An implicit Euler step for sqrt(v) is a quadratic's positive root. It never
        # reaches zero, where the path would have no derivative.
        a = 1 + REVERSION * dt / 2
        b = volatility + VOL_OF_VOL * shared / 2
        c = (REVERSION * LONG_RUN - VOL_OF_VOL**2 / 4) * dt / 2
        return (log_price, (b + jnp.sqrt(b**2 + 4 * a * c)) / (2 * a)), None

    start = jnp.zeros(()), jnp.asarray(market["volatility"])
    (log_price, _), _ = jax.lax.scan(step, start, jax.random.split(key, STEPS))
    payoff = jnp.maximum(market["spot"] * jnp.exp(log_price) - STRIKES, 0.0)
    return jnp.exp(-market["rate"] * MATURITY) * payoff


def path(key):
    """One member: its payoffs, and their derivatives by each input in `MARKET`."""
    slopes, price = jax.jacfwd(lambda m: (payoffs(m, key),) * 2, has_aux=True)(MARKET)
    return {"price": price} | {greek: slopes[name] for greek, name in GREEKS.items()}


def formula(spot, volatility, rate):
    """The exact prices, as one integral of the log-price's characteristic function."""
    discounted = STRIKES * np.exp(-rate * MATURITY)

    def integrand(u):
        z = u - 0.5j
        drift = REVERSION - 1j * CORRELATION * VOL_OF_VOL * z
        root = np.sqrt(drift**2 + VOL_OF_VOL**2 * (z**2 + 1j * z))
        ratio, decay = (drift - root) / (drift + root), np.exp(-root * MATURITY)
        growth = (drift - root) * MATURITY - 2 * np.log(
            (1 - ratio * decay) / (1 - ratio)
        )
        slope = (drift - root) * (1 - decay) / (1 - ratio * decay)
        exponent = (
            REVERSION * LONG_RUN * growth + volatility**2 * slope
        ) / VOL_OF_VOL**2
        return np.exp(exponent + 1j * u * np.log(spot / discounted)).real / (
            u**2 + 0.25
        )

    return spot - np.sqrt(spot * discounted) / np.pi * quad_vec(integrand, 0, 200)[0]


def exact():
    """What `path` estimates. The Greeks are central differences of the formula."""

    def slope(name, bump=1e-4):
        up, down = (formula(**MARKET | {name: MARKET[name] + h}) for h in (bump, -bump))
        return (up - down) / (2 * bump)

    return {"price": formula(**MARKET)} | {g: slope(x) for g, x in GREEKS.items()}


def plot(result, expected, file):
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 4), expected):
        axes.plot(STRIKES, expected[name], color="gray", label="Heston's formula")
        axes.plot(STRIKES, result.mean[name], "o", label="simulated")
        axes.set(title=name, xlabel="strike")
    figure.axes[0].legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=150)


def main(paths=1_000_000, output=OUTPUT):
    result = sw.run(path, paths, key=jax.random.key(1993), keep=False)
    expected = exact()

    i = len(STRIKES) // 2
    print(f"{paths:,} paths of {STEPS} steps, at a strike of {STRIKES[i]:.0f}\n")
    print(f"{'':6}{'simulated':>17}{'formula':>10}")
    for name, values in expected.items():
        mean, error = result.mean[name][i], result.stderr[name][i]
        print(f"{name:6}{mean:9.3f} ± {error:.3f}{values[i]:10.3f}")
    plot(result, expected, output / "heston.png")
    print(f"\nSaved {output / 'heston.png'}")
    return result, expected


if __name__ == "__main__":
    main()
