"""Counter-based generators as scalar JAX functions, and generators' names."""

from collections.abc import Callable

from . import philox, threefry
from .counter import CounterBased, Word, Words
from .names import add, name_of, names, resolve
from .threefry import BoundThreefry2x32

COUNTER_BASED: dict[str, CounterBased] = {
    "threefry2x32": threefry.Threefry2x32(),
    "threefry4x32": threefry.Threefry4x32(),
    "philox2x32": philox.Philox2x32(),
    "philox4x32": philox.Philox4x32(),
}

# By the name of JAX's primitive. Each takes the key's words, then the counter's.
BLOCK_FUNCTIONS: dict[str, Callable[..., Words]] = {
    "threefry2x32": threefry.threefry2x32,
    "threefry4x32": threefry.threefry4x32,
    "philox2x32": philox.philox2x32,
    "philox4x32": philox.philox4x32,
}

__all__ = [
    "BLOCK_FUNCTIONS",
    "COUNTER_BASED",
    "BoundThreefry2x32",
    "CounterBased",
    "Word",
    "Words",
    "add",
    "name_of",
    "names",
    "resolve",
]
