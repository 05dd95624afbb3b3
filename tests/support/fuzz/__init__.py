"""A seeded differential fuzzer: random members on lanes, against `jax.vmap`."""

from .check import batches, describe, disagreements, gpu_disagreements
from .programs import KINDS, random_case

__all__ = [
    "KINDS",
    "batches",
    "describe",
    "disagreements",
    "gpu_disagreements",
    "random_case",
]
