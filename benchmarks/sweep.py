"""What `sweep` costs beside a bare ensemble, and whether its memory stays flat.

    python benchmarks/sweep.py

Exits with an error if a sweep takes over 1.1 times as long as an ensemble that is
handed the same members' keys and values, or if peak memory grows by 15% with ten times
the members.
"""

import functools
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import timing

import shardwise as sw

sweep = functools.partial(sw.sweep, key=jr.key(0), progress=False)


def price(key, volatility, strike):
    """An Asian option on 256 dates: every member takes the same time."""

    def step(i, state):
        log, total = state
        log += volatility / 16 * jr.normal(jr.fold_in(key, i)) - volatility**2 / 512
        return log, total + jnp.exp(log)

    _, total = jax.lax.fori_loop(0, 256, step, (0.0, 0.0))
    return jnp.maximum(total / 256 - strike, 0)


def passage(key, volatility, strike):
    """The steps until a walk leaves an interval: from a few to thousands, by point."""

    def step(state):
        i, x = state
        return i + 1, x + volatility / 4 * jr.normal(jr.fold_in(key, i))

    return jax.lax.while_loop(lambda s: abs(s[1]) < strike, step, (0, 0.0))[0]


def grid_of(side):
    return {
        "volatility": np.linspace(0.1, 0.5, side),
        "strike": np.linspace(0.5, 1.5, side),
    }


def overhead(member, side, replicates, **options):
    """The ratio of a sweep's time to that of an ensemble of its members."""
    grid = grid_of(side)
    study = functools.partial(sweep, member, grid, replicates=replicates, **options)
    done = study().done
    given = lambda key, volatility, strike: (key, volatility, strike)
    rows = sweep(given, grid, replicates=int(done.max())).outputs
    ran = np.arange(done.max()) < done[..., None]
    arguments = [jnp.asarray(x[ran]) for x in rows]
    members = sw.ensemble(member)
    assert np.array_equal(members(*arguments), study().outputs[ran])
    # Taking turns spreads the machine's noise over both.
    runs = [lambda: members(*arguments), study]
    bare, swept = np.min([list(map(timing.once, runs)) for _ in range(5)], axis=0)
    what = f"{member.__name__}, {side**2:,} points"
    print(f"  {what:<36}{done.sum():>11,} members {bare:6.2f} s {swept / bare:6.2f}x")
    return swept / bare


def noise(key, volatility, strike):
    return strike + volatility * jr.normal(key)


def stream(side, replicates):
    """Seconds and peak bytes for the statistics of a sweep."""
    start, grid = time.perf_counter(), grid_of(side)
    study = sweep(noise, grid, replicates=replicates, keep=False)
    seconds = time.perf_counter() - start
    assert (abs(study.mean - grid["strike"]) < 6 * study.stderr).all(), study
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def growth(side, replicates):
    """The ratio of peak memory with ten times the replicates, each in a new process."""
    peaks = []
    for count in (replicates, 10 * replicates):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(stream, side, count).result()
        peaks.append(peak)
        what = f"{side**2:,} points, {count:,} replicates"
        size = f"{peak / 2**20:6.0f} MiB {peak / peaks[0]:6.2f}x"
        print(f"  {what:<36}{seconds:6.2f} s {size}")
    return peaks[1] / peaks[0]


if __name__ == "__main__":
    # Memory goes first: on Linux a child's peak starts from its parent's.
    print("Peak memory with keep=False, from 10^7 to 10^8 members")
    growths = [growth(100, 10**3), growth(2, 25 * 10**5)]
    print("The time of a bare ensemble, and a sweep's beside it")
    ratios = [
        overhead(price, 2, 400_000),
        overhead(price, 400, 10),
        overhead(passage, 10, 10_000),
    ]
    print("With until_stderr, which also waits and decides at each count of its series")
    overhead(passage, 10, 10**6, until_stderr=12.0)
    if max(growths) > 1.15 or max(ratios) > 1.1:
        sys.exit("A target was missed.")
