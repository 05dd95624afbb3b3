"""Checks on the plain arguments of `run`."""

import operator
from typing import SupportsIndex

from jax.sharding import Mesh

from shardwise._ensemble import Ensemble

# A member's key comes from `fold_in`, which takes 32 bits.
MOST_MEMBERS = 2**32


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        hint = " Write 10**6, not 1e6." if isinstance(value, float) else ""
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.{hint}")
    return operator.index(value)


def member_count(n: object) -> int:
    n = _integer("n", n)
    if not 0 <= n <= MOST_MEMBERS:
        hint = " Split the work into runs with different keys." if n > 0 else ""
        raise ValueError(f"`n` must be between 0 and 2**32, but got {n}.{hint}")
    return n


def chunk_size(chunk: int | None) -> int | None:
    if chunk is not None and (chunk := _integer("chunk", chunk)) < 1:
        raise ValueError(
            f"`chunk` must be at least 1, but got {chunk}. Leave it out to have it "
            "chosen for you."
        )
    return chunk


def check(
    member: object,
    key: object,
    inputs: object,
    mesh: object,
    valid: object,
    on_error: object,
) -> None:
    if not callable(member):
        raise TypeError(
            f"`member` must be a function, but got {type(member).__name__}."
        )
    if key is None and inputs is None:
        raise ValueError(
            "With neither `key` nor `inputs`, all members would be the same. Pass "
            "key=jax.random.key(seed), or inputs with one row for each member."
        )
    if isinstance(member, Ensemble) and inputs is None:
        raise TypeError(
            "`member` gets one key, but this one is an ensemble, which maps over many. "
            "Pass the function itself: `run` makes its own ensemble."
        )
    if not (mesh is None or isinstance(mesh, Mesh)):
        raise TypeError(
            f"`mesh` must be a jax.sharding.Mesh, but got {type(mesh).__name__}. "
            "Make one with jax.make_mesh."
        )
    if not (valid is None or callable(valid)):
        raise TypeError(
            "`valid` must be a function of one member's outputs, but got "
            f"{type(valid).__name__}."
        )
    if on_error not in ("raise", "record"):
        raise ValueError(
            f'`on_error` must be "raise" or "record", but got {on_error!r}.'
        )
