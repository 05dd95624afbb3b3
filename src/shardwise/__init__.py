"""Run one plain JAX function on every SIMD lane, core, device and host."""

# This comes first, so that an unsupported JAX is named before an import fails on it.
from shardwise import _compat  # noqa: F401

# isort: split
from shardwise import random
from shardwise._ensemble import ensemble
from shardwise._jit import jit
from shardwise._run import Result, load, open_run, run, save, sweep
from shardwise._shard_map import shard_map

__all__ = [
    "Result",
    "ensemble",
    "jit",
    "load",
    "open_run",
    "random",
    "run",
    "save",
    "shard_map",
    "sweep",
]

__version__ = "0.1.0"
