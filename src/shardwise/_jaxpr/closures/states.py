"""A key that is equal for two sets of objects only if they hold the same.

JAX's caches go by `==`, which cannot tell an object from its former self, nor 1 from
1.0. This is for arguments, which may be new at each call.
"""

import array
import enum
import functools
import logging
import pathlib
import types
import zlib
from collections.abc import Hashable, Iterable
from typing import cast

import jax
import jax.core
import numpy as np

from .parts import referents

ATOMS = frozenset({type(None), bool, int, str, bytes})
Buffer = np.ndarray | bytearray | array.array
# An array of more bytes than this is remembered by a checksum, rather than a copy.
_MOST_COPIED = 1 << 26


def contents(buffer: Buffer) -> Hashable:
    x = np.asarray(buffer)
    if x.nbytes <= _MOST_COPIED or x.dtype.hasobject:
        return x.dtype, x.shape, x.tobytes()
    return x.dtype, x.shape, x.strides, zlib.crc32(x.ravel("K").view(np.uint8).data)


def is_frozen(value: object) -> bool:
    """Whether this is a NumPy array that no other array can change either."""
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return not isinstance(value, Buffer)


class Sort(enum.IntEnum):
    """How to look at the instances of a type."""

    NUMBER = enum.auto()
    CODE = enum.auto()
    BUFFER = enum.auto()
    ARRAY = enum.auto()
    # What it holds changes for reasons of its own, and leads far afield.
    CLOSED = enum.auto()
    # It holds caches, beside the functions and arrays that count.
    WRAPPER = enum.auto()
    OPEN = enum.auto()


_SORTS = {
    Sort.CLOSED: (
        *(types.ModuleType, types.CodeType, types.FrameType, types.GeneratorType),
        *(enum.Enum, pathlib.PurePath, logging.Logger, np.dtype, np.ufunc),
    ),
    Sort.NUMBER: (float, complex, np.generic),
    Sort.CODE: (types.FunctionType, type),
    Sort.BUFFER: Buffer,
    Sort.ARRAY: (jax.Array, jax.core.Tracer, jax.Ref),
    Sort.WRAPPER: type(functools.cache(abs)),
    Sort.OPEN: (tuple, dict, functools.partial),
}


@functools.lru_cache(maxsize=1024)
def sort_of(kind: type) -> Sort:
    is_ours = str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "shardwise")
    found = (sort for sort, bases in _SORTS.items() if issubclass(kind, bases))
    return next(found, Sort.WRAPPER if is_ours else Sort.OPEN)


class State:
    """Equal to another if the objects held the same then, down to types and signs.

    Attributes:
        code: The functions and classes that were met. Only their identity counts here.
    """

    def __init__(self, objects: Iterable[object]):
        self.code: list[object] = []
        # Holding an object keeps its id from going to another.
        self._held: dict[int, tuple[int, object]] = {}
        pending: list[object] = list(objects)
        self._marks = marks = []
        for value in pending:  # The list grows on the way.
            if type(value) is tuple:
                pending += value
                marks.append(len(value))
            elif type(value) in ATOMS:
                marks.append(value)
            elif id(value) in self._held:
                marks.append(self._held[id(value)][0])
            else:
                marks.append((self._mark(value, pending),))
        self._kinds = tuple(map(type, pending))
        self._hash = hash((self._kinds, *marks))

    def _mark(self, value: object, pending: list[object]) -> Hashable:
        kind, sort = type(value), sort_of(type(value))
        if sort is Sort.NUMBER:
            return np.asarray(value).tobytes()
        self._held[id(value)] = len(self._held), value
        if sort is Sort.OPEN:
            parts = referents(value)
            pending += parts
            if kind.__eq__ is object.__eq__:
                return len(parts), id(value)
            # Its own value is the best mark of what shows little of itself, as a date.
            is_sealed = len(parts) < 2 or isinstance(value, int | str)
            return len(parts), value if is_sealed and _can_hash(value) else None
        if sort is Sort.BUFFER:
            pending += referents(value)
            return id(value) if is_frozen(value) else contents(cast(Buffer, value))
        self.code += [value] if callable(value) else []
        return value if sort is not Sort.ARRAY and _can_hash(value) else id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        is_state = isinstance(other, State)
        return is_state and self._kinds == other._kinds and self._marks == other._marks


def _can_hash(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
