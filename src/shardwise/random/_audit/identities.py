"""Value numbering: what is known about each element of an array without running.

Every element gets a 64-bit identity, and elements with equal identities are equal in
any run. A small integer that is known is its own identity. All others are hashes of
how the element was computed.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import Tracer
from numpy.typing import ArrayLike

from shardwise._jaxpr.types import Aval, is_key

Ids = np.ndarray

# A larger array is followed as a whole, to bound the audit's time and memory.
_MOST_KEYS, _MOST_INTEGERS = 2**20, 2**12
# A hash falls below this once in 2**30 times, and any 32-bit integer does.
_KNOWN_BELOW = 2**33
_STRIDE = np.int64(0x2545F4914F6CDD1D)


def mix(*parts: ArrayLike) -> Ids:
    """Hash integer arrays together, element by element, with SplitMix64's steps."""
    state = np.uint64(0x9E3779B97F4A7C15)
    with np.errstate(over="ignore"):
        for part in parts:
            state = state + np.asarray(part, np.int64).view(np.uint64)
            state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
            state = state ^ (state >> 31)
    return np.asarray(state).view(np.int64)


def digest(data: bytes | str) -> int:
    """An identity for some bytes or text."""
    data = data.encode() if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def positions(shape: tuple[int, ...]) -> Ids:
    """Each element's flat index."""
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def is_known(ids: Ids) -> bool:
    """Whether the identities are the values themselves."""
    return bool(np.all((ids > -_KNOWN_BELOW) & (ids < _KNOWN_BELOW)))


def is_followed(aval: Aval) -> bool:
    """Whether values of this type have an identity for each element."""
    dtype = getattr(aval, "dtype", None)
    if is_key(aval) or dtype == np.uint32:
        return aval.size <= _MOST_KEYS
    is_integer = isinstance(dtype, np.dtype) and dtype.kind in "biu"
    return is_integer and aval.size <= _MOST_INTEGERS


class Numbering(NamedTuple):
    """An array's identities: one for each element, or one for all if not followed."""

    ids: Ids
    followed: bool
    # A bit for each use of a key that the array may depend on.
    sources: int = 0

    @staticmethod
    def of(ids: ArrayLike) -> "Numbering":
        return Numbering(np.asarray(ids, np.int64), True)

    @staticmethod
    def opaque(identity: ArrayLike, aval: Aval) -> "Numbering":
        """An array of which nothing is known but one identity."""
        if is_followed(aval):
            return Numbering.of(mix(identity, positions(aval.shape)))
        return Numbering(np.asarray(identity, np.int64), False)

    @staticmethod
    def constant(data: object, aval: Aval) -> "Numbering":
        """A literal, or an array that the function closes over."""
        array = cast(jax.Array, data)
        readable = getattr(array, "is_fully_addressable", True)
        if isinstance(array, Tracer) or not readable:
            return Numbering.opaque(id(array), aval)
        if not is_followed(aval):
            small = np.ndim(array) == 0 and not is_key(aval)
            return Numbering.opaque(digest(repr(array)) if small else id(array), aval)
        if is_key(aval):
            with jax.ensure_compile_time_eval():
                words = np.asarray(jax.random.key_data(array))
            return Numbering.of(wrap(words.astype(np.int64), aval.shape))
        return Numbering.of(np.asarray(array).astype(np.int64))

    @property
    def known(self) -> bool:
        return self.followed and is_known(self.ids)

    def whole(self) -> int:
        """One identity for the whole array."""
        return digest(self.ids.tobytes())

    def part(self, index: tuple[int | slice, ...], aval: Aval) -> "Numbering":
        """The subarray `self[index]`, of type `aval`."""
        if self.followed:
            return self._replace(ids=np.asarray(self.ids[index]))
        part = Numbering.opaque(mix(self.ids, digest(repr(index))), aval)
        return part._replace(sources=self.sources)


def sources_of(values: Iterable[Numbering]) -> int:
    """The uses of keys that any of some arrays may depend on."""
    return functools.reduce(operator.or_, (value.sources for value in values), 0)


def unwrap(keys: Ids, shape: tuple[int, ...]) -> Ids:
    """The words of keys, as an array of `shape`, in a form that `wrap` inverts."""
    words = shape[keys.ndim :]
    return keys.reshape(keys.shape + (1,) * len(words)) + positions(words) * _STRIDE


def wrap(words: Ids, shape: tuple[int, ...]) -> Ids:
    """The keys, of logical `shape`, that are made of some words."""
    flat = words.reshape(*shape, math.prod(words.shape[len(shape) :]))
    place = positions(flat.shape[-1:])
    altered = flat - flat[..., :1] - place * _STRIDE
    changes = np.where(altered == 0, 0, mix(altered, place))
    return (flat[..., :1] + changes.sum(-1, keepdims=True))[..., 0]
