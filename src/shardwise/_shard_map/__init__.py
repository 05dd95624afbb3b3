"""A `shard_map` that accepts ordinary JAX code."""

from .api import shard_map

__all__ = ["shard_map"]
