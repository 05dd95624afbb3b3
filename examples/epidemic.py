"""A resumable study of how often an outbreak takes off, and how far it spreads.

One case enters a town. Each member simulates the outbreak event by event (Gillespie's
method on the SIR model): most take a handful of events, and some take thousands.

Stop the script whenever you like, even with `kill -9`, and start it again: it goes on
from its store. Give a larger count to extend a finished study:

    python examples/epidemic.py [OUTBREAKS]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from matplotlib.figure import Figure
from scipy.special import lambertw

import shardwise as sw

OUTPUT = Path(__file__).parent / "output"
POPULATION = 2000
R0 = np.linspace(1.5, 4.0, 11)


def outbreak(key, r0):
    """Time is counted in mean infectious periods."""

    def event(state):
        key, time, susceptible, infected = state
        key, wait_key, kind_key = jr.split(key, 3)
        infection_rate = r0 * susceptible * infected / POPULATION
        total_rate = infection_rate + infected
        infects = jr.uniform(kind_key) * total_rate < infection_rate
        time += jr.exponential(wait_key) / total_rate
        return key, time, susceptible - infects, infected + 2 * infects - 1

    start = key, jnp.float32(0), jnp.int32(POPULATION - 1), jnp.int32(1)
    _, time, susceptible, _ = jax.lax.while_loop(lambda s: s[3] > 0, event, start)
    return {"duration": time, "attack_rate": 1 - susceptible / POPULATION}


def study(outbreaks, store):
    """For each R0: the share of outbreaks that take off, and how many those infect."""
    # Cycling through the values gives a longer study the same first rows.
    r0 = np.resize(R0, outbreaks)
    result = sw.run(outbreak, outbreaks, key=jr.key(2020), inputs=r0, store=store)
    print(result)

    members = result.to_xarray().assign_coords(r0=("member", r0))
    attack_rate = members["attack_rate"].load()
    major = attack_rate > 0.2
    return major.groupby("r0").mean(), attack_rate.where(major).groupby("r0").mean()


def plot(takes_off, attack_rate, path):
    r0 = np.linspace(1.0, R0.max(), 200)[1:]
    panels = {
        "Chance of a major outbreak": (takes_off, 1 - 1 / r0, "$1 - 1/R_0$"),
        "Share infected in one": (
            attack_rate,
            1 + lambertw(-r0 * np.exp(-r0)).real / r0,
            "$z = 1 - e^{-R_0 z}$",
        ),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2), panels):
        simulated, theory, formula = panels[title]
        axes.plot(r0, theory, color="gray", label=formula)
        axes.plot(simulated["r0"], simulated, "o", label="simulated")
        axes.set(title=title, xlabel="$R_0$", ylim=(0, 1))
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=150)


def main(outbreaks=220_000, output=OUTPUT):
    takes_off, attack_rate = study(outbreaks, output / "epidemic.zarr")
    plot(takes_off, attack_rate, output / "epidemic.png")
    print(f"Saved {output / 'epidemic.png'}")
    return takes_off, attack_rate


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
