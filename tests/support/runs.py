"""Members and comparisons that the tests of `run` share."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from support.processes import child_environment

import shardwise as sw

STATISTICS = ("mean", "var", "stderr", "min", "max")


def walk(key):
    """Floats, integers and a key, cheaply."""
    steps = jr.uniform(key, (3,)) - 0.5
    return {
        "end": steps.sum(),
        "path": {"ups": (steps > 0).astype(jnp.int32)},
        "key": key,
    }


def identity(x):
    return x


def scaled(key, scale):
    return scale * jr.uniform(key)


@functools.partial(jax.jit, static_argnums=1)
def keys_of(key, n):
    return jax.vmap(functools.partial(jr.fold_in, key))(np.arange(n, dtype=np.uint32))


def plain(x):
    """A NumPy copy of an array, of typed keys, or of lazy rows of either."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jr.key_data(x if isinstance(x, jax.Array) else x[:])
    return np.array(x)


def bits(tree):
    """Something that is equal for two trees only if all their bits are."""
    arrays = map(plain, jax.tree.leaves(tree))
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


def result_bits(result):
    fields = ("outputs", "failed", *STATISTICS)
    return np.asarray(result.count).tolist(), {
        name: bits(getattr(result, name)) for name in fields
    }


@functools.cache
def unbroken(n):
    """The bits of `walk` with key 0, with no store."""
    return result_bits(sw.run(walk, n, key=jr.key(0), chunk=20))


def snapshot(folder):
    """Every file under a folder, with its contents."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def python(script, *args, env=(), **options):
    """Start a Python process that can import these helpers."""
    env = child_environment() | dict(env)
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, env=env, text=True, **options)
