"""The calls that wrote tests/run/store/later_formats.tar.gz. Never write it again.

`second` was run by the last release whose only format was 2, with 20 members. The
others are of format 3: `sweep` with a tolerance of 3, and `sketch` with 20,000 members.
Blocks had at most 64 rows, except in `sketch`.
"""

import jax.numpy as jnp
import jax.random as jr
import numpy as np

import shardwise as sw

GRID = {"sides": [2, 40, 150], "shift": [0.5, -1.0]}


def die(key, sides=100):
    """Its draws are the generator's own bits, which no release changes."""
    return (jr.bits(key) % jnp.uint32(sides)).astype(jnp.int32)


def second(n, **options):
    member = lambda key, x: {"y": jnp.where(x == 17, jnp.nan, x / 2), "die": die(key)}
    return sw.run(member, n, key=jr.key(2), inputs=np.arange(n), **options)


def sweep(tolerance, **options):
    def member(key, sides, shift):
        throw = die(key, sides)
        return {"die": throw, "y": jnp.where(throw == 37, jnp.nan, throw + shift)}

    options |= {"replicates": 1000, "until_stderr": tolerance, "quantiles": True}
    return sw.sweep(member, GRID, key=jr.key(3), **options)


def sketch(n, **options):
    return sw.run(die, n, key=jr.key(4), keep=False, quantiles=True, **options)
