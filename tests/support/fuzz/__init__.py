"""A seeded differential fuzzer: random members on lanes, against `jax.vmap`."""

from .check import batches, describe, disagreements

__all__ = ["batches", "describe", "disagreements"]
