"""What `quantiles=True` costs, how close it comes, and the speed of exact quantiles.

    python benchmarks/quantiles.py [PATHS]

Exits with an error if the sketch adds over 15% to a run of heston, or if the rank of
one of its quantiles is off by over 0.01, or by over a tenth of its tail.
"""

import functools
import sys
import tempfile

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import timing
from workloads import heston

import shardwise as sw

MEMBERS = 10**6
TAIL = np.geomspace(0.001, 0.1, 50)
LEVELS = np.concatenate([TAIL, np.linspace(0.1, 0.9, 161), 1 - TAIL])
run = functools.partial(sw.run, key=jr.key(0), progress=False)


def overhead(paths):
    member, _ = heston(1)
    plain, sketched = timing.best(
        lambda: run(member, paths, keep=False).mean,
        lambda: run(member, paths, keep=False, quantiles=True).quantile(0.99),
    )
    print(f"heston, {paths:,} paths, keep=False")
    print(f"  {'run':<20}{plain:6.2f} s")
    print(f"  {'quantiles=True':<20}{sketched:6.2f} s {sketched / plain:6.2f}x")
    return sketched <= 1.15 * plain


def awkward(key):
    keys = jr.split(key, 3)
    z, c, u = jr.normal(keys[0]), jr.cauchy(keys[1]), jr.uniform(keys[2])
    return {
        "normal": z,
        "Cauchy": c,
        "small integers": (3 * z).astype(int),
        "1000 +- 1": 1000 + z,
        "1000 + Cauchy": 1000 + c,
        "point mass": jnp.where(u < 0.3, 0.7, z),
        "two distant modes": jnp.where(u < 0.5, 1000, 0) + z,
        "narrow peak": jnp.where(u < 0.9, 1.1 + 1e-4 * z, c),
        "tanh": jnp.tanh(2 * z),
    }


def accuracy():
    found = run(awkward, MEMBERS, keep=False, quantiles=True).quantile(LEVELS)
    print(f"the largest error in rank, and over its tail, of {MEMBERS:,} members")
    passed = True
    for name, values in run(awkward, MEMBERS).outputs.items():
        ranks = functools.partial(np.searchsorted, np.sort(values), found[name])
        below, up_to = ranks("left") / MEMBERS, ranks("right") / MEMBERS
        error = np.maximum(np.maximum(below - LEVELS, LEVELS - up_to), 0)
        relative = error / np.minimum(LEVELS, 1 - LEVELS)
        passed &= error.max() <= 0.01 and relative.max() <= 0.1
        print(f"  {name:<20}{error.max():8.4f}{relative.max():8.3f}")
    return passed


def exact(members):
    q = [0.05, 0.5, 0.95]
    with tempfile.TemporaryDirectory() as store:
        stored = run(jr.normal, members, store=store)
        values = stored.outputs[:]
        ours, numpys = timing.best(
            lambda: stored.quantile(q), lambda: np.quantile(values, q)
        )
    print(f"three exact quantiles of {members:,} members")
    print(f"  {'NumPy, in memory':<20}{numpys:6.2f} s")
    print(f"  {'from a store':<20}{ours:6.2f} s {ours / numpys:6.2f}x")


if __name__ == "__main__":
    paths = int(sys.argv[1]) if sys.argv[1:] else 2**21
    passed = [overhead(paths), accuracy()]
    exact(20 * paths)
    if not all(passed):
        sys.exit("A target was missed.")
