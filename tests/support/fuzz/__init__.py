"""A seeded differential fuzzer: random members on lanes, against `jax.vmap`."""

from .check import batches, describe, disagreements
from .programs import random_case

__all__ = ["batches", "describe", "disagreements", "random_case"]
