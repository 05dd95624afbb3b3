"""Time `shardwise.random` beside `jax.random` and NumPy, for large and small draws.

python benchmarks/samplers.py [NAME ...]
"""

import argparse
import functools
import statistics
import timeit

import jax
import numpy as np

import shardwise.random as jr

LARGE, SMALL = 2**20, 8
P = np.float32([0.1, 0.2, 0.3, 0.4])
rng = np.random.default_rng(0)

# name: (parameters, NumPy's way to make n draws, if it has one)
SAMPLERS = {
    "bits": ({}, lambda n: rng.integers(0, 2**32, n, np.uint32)),
    "uniform": ({}, lambda n: rng.random(n, np.float32)),
    "randint": ({"minval": 0, "maxval": 1000}, lambda n: rng.integers(0, 1000, n)),
    "bernoulli": ({"p": 0.3}, lambda n: rng.random(n, np.float32) < 0.3),
    "normal": ({}, lambda n: rng.standard_normal(n, np.float32)),
    "truncated_normal": ({"lower": -1.0, "upper": 2.0}, None),
    "exponential": ({}, lambda n: rng.standard_exponential(n, np.float32)),
    "categorical": ({"logits": np.log(P)}, lambda n: rng.choice(4, n, p=P)),
    "gamma": ({"a": 2.5}, lambda n: rng.standard_gamma(2.5, n, np.float32)),
    "beta": ({"a": 2.0, "b": 0.7}, lambda n: rng.beta(2.0, 0.7, n)),
    "t": ({"df": 5.0}, lambda n: rng.standard_t(5.0, n)),
    "poisson": ({"lam": 25.0}, lambda n: rng.poisson(25.0, n)),
    "binomial": ({"n": 100, "p": 0.3}, lambda n: rng.binomial(100, 0.3, n)),
}


def seconds(draw, calls=1, repeats=2):
    """The best time for one call, after a first call that compiles."""
    run = lambda: jax.block_until_ready(draw())
    run()
    return min(timeit.repeat(run, number=calls, repeat=repeats)) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SAMPLERS), metavar="NAME")
    key, over_jax, over_numpy = jr.key(0), [], []
    print(
        f"{'':16} {'ns a value':>10} {'x JAX':>7} {'x NumPy':>8} {'small, x JAX':>13}"
    )
    for name in parser.parse_args().names:
        parameters, with_numpy = SAMPLERS[name]
        pair = [
            functools.partial(getattr(module, name), key, **parameters)
            for module in (jr, jax.random)
        ]
        ours, theirs = (seconds(functools.partial(f, shape=(LARGE,))) for f in pair)
        small = [seconds(functools.partial(f, shape=(SMALL,)), 100, 5) for f in pair]
        over_jax.append(theirs / ours)
        numpy = "-"
        if with_numpy:
            over_numpy.append(seconds(functools.partial(with_numpy, LARGE)) / ours)
            numpy = f"{over_numpy[-1]:.1f}"
        print(
            f"{name:16} {1e9 * ours / LARGE:10.2f} {over_jax[-1]:7.1f} {numpy:>8} "
            f"{small[1] / small[0]:13.1f}",
            flush=True,
        )
    for peer, ratios in (("jax.random", over_jax), ("NumPy", over_numpy)):
        if ratios:
            print(f"Geometric mean: {statistics.geometric_mean(ratios):.1f}x {peer}")


if __name__ == "__main__":
    main()
