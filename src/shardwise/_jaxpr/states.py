"""Notice that a Python object has changed since a member was traced.

JAX's caches go by `==`, which cannot tell an object from its former self, nor 1 from
1.0. `State` is a key for arguments, which may be new at each call. `Watch` looks after
functions, which are not, and so need only be checked.
"""

import array
import contextlib
import dis
import enum
import functools
import gc
import logging
import pathlib
import sys
import sysconfig
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import jax
import jax.core
import numpy as np

from shardwise._compat import weakref_lru_cache

_LIBRARIES = (
    *map(sysconfig.get_path, ("purelib", "platlib", "stdlib")),
    str(pathlib.Path(__file__).parents[1]),
)
ATOMS = frozenset({type(None), bool, int, str, bytes})
Buffer = np.ndarray | bytearray | array.array
# Python's flag of a type whose attributes cannot be set.
_IMMUTABLE = 1 << 8
# An array of more bytes than this is remembered by a checksum, rather than a copy.
_MOST_COPIED = 1 << 26
# The most functions and classes that later calls' arguments may add to a watch.
_MOST_ADDED = 128


def _contents(buffer: Buffer) -> Hashable:
    x = np.asarray(buffer)
    if x.nbytes <= _MOST_COPIED or x.dtype.hasobject:
        return x.dtype, x.shape, x.tobytes()
    return x.dtype, x.shape, x.strides, zlib.crc32(x.ravel("K").view(np.uint8).data)


def _is_frozen(value: object) -> bool:
    """Whether this is a NumPy array that no other array can change either."""
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return not isinstance(value, Buffer)


class _Sort(enum.IntEnum):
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
    _Sort.CLOSED: (
        *(types.ModuleType, types.CodeType, types.FrameType, types.GeneratorType),
        *(enum.Enum, pathlib.PurePath, logging.Logger, np.dtype, np.ufunc),
    ),
    _Sort.NUMBER: (float, complex, np.generic),
    _Sort.CODE: (types.FunctionType, type),
    _Sort.BUFFER: Buffer,
    _Sort.ARRAY: (jax.Array, jax.core.Tracer, jax.Ref),
    _Sort.WRAPPER: type(functools.cache(abs)),
    _Sort.OPEN: (tuple, dict, functools.partial),
}


@functools.lru_cache(maxsize=1024)
def _sort(kind: type) -> _Sort:
    is_ours = str(kind.__module__).partition(".")[0] in ("jax", "jaxlib", "shardwise")
    found = (sort for sort, bases in _SORTS.items() if issubclass(kind, bases))
    return next(found, _Sort.WRAPPER if is_ours else _Sort.OPEN)


def _parts(value: object) -> list[object]:
    """What an object refers to, be it in a `__dict__`, in slots or in C."""
    if isinstance(value, np.ndarray):
        mask: Any = [value.mask] if isinstance(value, np.ma.MaskedArray) else []
        return list(value.flat) if value.dtype == object else mask
    own = [getattr(value, "__dict__", None)] if type(value).__dictoffset__ else []
    keys = value if isinstance(value, dict) else ()
    return [*own, *keys, *gc.get_referents(value)]


class State:
    """Equal to another if the objects held the same then, down to types and signs.

    Attributes:
        code: The functions and classes that were met. Only their identity counts here.
    """

    def __init__(self, objects: Iterable[object]):
        self.code: list[object] = []
        # Holding an object keeps its id from going to another.
        self._held: dict[int, tuple[int, object]] = {}
        pending: list[Any] = list(objects)
        self._marks = marks = []
        for value in pending:  # The list grows on the way.
            kind = type(value)
            if kind is tuple:
                pending += value
                marks.append(len(value))
            elif kind in ATOMS:
                marks.append(value)
            elif id(value) in self._held:
                marks.append(self._held[id(value)][0])
            else:
                marks.append((self._mark(value, pending),))
        self._kinds = tuple(map(type, pending))
        self._hash = hash((self._kinds, *marks))

    def _mark(self, value: Any, pending: list[object]) -> Hashable:
        kind, sort = type(value), _sort(type(value))
        if sort is _Sort.NUMBER:
            return np.asarray(value).tobytes()
        self._held[id(value)] = len(self._held), value
        if sort is _Sort.OPEN:
            parts = _parts(value)
            pending += parts
            if kind.__eq__ is object.__eq__:
                return len(parts), id(value)
            # Its own value is the best mark of what shows little of itself, as a date.
            is_sealed = len(parts) < 2 or isinstance(value, int | str)
            return len(parts), value if is_sealed and _can_hash(value) else None
        if sort is _Sort.BUFFER:
            pending += _parts(value)
            return id(value) if _is_frozen(value) else _contents(value)
        self.code += [value] if callable(value) else []
        return value if sort is not _Sort.ARRAY and _can_hash(value) else id(value)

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


@weakref_lru_cache
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and those with every attribute's name too."""
    inner = [_names(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    steps = dis.get_instructions(code)
    read = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return (
        read.union(*(names for names, _ in inner)),
        frozenset(code.co_names).union(*(names for _, names in inner)),
    )


def _is_users(module: object) -> bool:
    if not isinstance(module, types.ModuleType):
        return False
    file = vars(module).get("__file__")
    if file is None:  # A notebook, or a module that is built in.
        return module.__name__ not in sys.builtin_module_names
    return not file.startswith(_LIBRARIES)


Scope = dict[str, object]


def _attributes(
    values: Iterable[object], names: frozenset[str]
) -> Iterator[tuple[Scope, str]]:
    """Where `config.RATE` or `package.config.RATE` may be, in modules among these."""
    pending, seen = list(values), set()
    while pending:
        module = pending.pop()
        if _is_users(module) and id(module) not in seen:
            seen.add(id(module))
            for name in names & vars(module).keys():
                pending.append(vars(module)[name])
                yield vars(module), name


class _Reading:
    """Every place that can be reached from some objects, and what it held."""

    def __init__(self, roots: Iterable[object], ignored: frozenset[int] = frozenset()):
        self.holders: list[object] = []
        self._dicts: list[dict[object, object]] = []
        self._lists: list[list[object]] = []
        self._buffers: list[Buffer] = []
        self._scopes: list[Scope] = []
        self._names: list[str] = []
        pending, seen = list(roots), dict.fromkeys(ignored, object())
        while pending:
            value = pending.pop()
            is_plain = type(value) in ATOMS or _sort(type(value)) is _Sort.NUMBER
            if not is_plain and id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
        self._objects, self._values = self._read()

    def _named(self, places: Iterable[tuple[Scope, str]]) -> list[object]:
        found = [(scope, name) for scope, name in places if name in scope]
        self._scopes += (scope for scope, _ in found)
        self._names += (name for _, name in found)
        return [scope[name] for scope, name in found]

    def _visit(self, value: object) -> list[object]:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        sort = _sort(type(value))
        if sort in (_Sort.CLOSED, _Sort.ARRAY):
            return []
        if sort is _Sort.WRAPPER:
            scope = getattr(value, "__dict__", {})
            counts = lambda x: callable(x) or _sort(type(x)) is _Sort.ARRAY
            is_jaxs = str(scope.get("__module__")).startswith("jax.")
            names = [] if is_jaxs else [k for k, x in scope.items() if counts(x)]
            return self._named((scope, name) for name in names)
        parts = _parts(value)
        if isinstance(value, Buffer):
            self._buffers += [] if _is_frozen(value) else [value]
        elif not isinstance(value, tuple | frozenset):
            self.holders.append(value)
            self._dicts += [value] if isinstance(value, dict) else []
            self._lists += [value] if isinstance(value, list) else []
        return parts

    def _function(self, f: types.FunctionType) -> list[object]:
        cells = f.__closure__ or ()
        parts = [*cells, f.__defaults__, f.__kwdefaults__]
        if f.__code__.co_filename.startswith(_LIBRARIES):
            return parts
        read, names = _names(f.__code__)
        found = self._named((f.__globals__, name) for name in read)
        modules = [*found, *gc.get_referents(*cells)]
        own = ((vars(f), name) for name in vars(f))
        return [*parts, *found, *self._named(chain(own, _attributes(modules, names)))]

    def _class(self, kind: type) -> list[object]:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        if kind.__flags__ & _IMMUTABLE or file.startswith(_LIBRARIES):
            return []
        (scope,) = gc.get_referents(vars(kind))
        self._dicts.append(scope)  # A new attribute may hide one of a base class.
        # Of Python's own entries, only methods that the user wrote can matter.
        names = [
            name
            for name, x in scope.items()
            if not name.startswith(("__", "_abc_"))
            or (
                isinstance(x, types.FunctionType)
                and x.__code__.co_filename != "<string>"
            )
        ]
        return [*kind.__bases__, *self._named((scope, name) for name in names)]

    def _read(self) -> tuple[list[object], list[Hashable]]:
        """What counts by its identity, and what by its value."""
        objects = gc.get_referents(*self.holders)
        objects += map(dict.get, self._scopes, self._names)
        # JAX leaves these two settings out of the keys of its caches.
        values = [len(objects), jax.default_prng_impl.value, jax.legacy_prng_key.value]
        if self._dicts or self._lists or self._buffers:
            objects += chain.from_iterable(self._dicts)
            values += chain(map(len, self._lists), map(_contents, self._buffers))
            values.append(len(objects))
        return objects, values

    def holds(self) -> bool:
        objects, values = self._read()
        return values == self._values and all(map(is_, objects, self._objects))


class Watch:
    """Tells whether anything that a member could read has changed since its trace."""

    def __init__(self) -> None:
        self._roots: dict[int, object] = {}
        self._room = sys.maxsize
        self._reading: _Reading | None = None
        self._logs: dict[int, object] = {}

    def has_changed(self) -> bool:
        reading = self._reading
        return reading is not None and (
            len(self._roots) > self._room or not reading.holds()
        )

    @contextlib.contextmanager
    def tracing(self, *roots: object) -> Iterator[None]:
        """Watch `roots` as a trace leaves them: what it changes itself is no change."""
        self._roots = self._roots | {id(root): root for root in roots}
        self._room = min(self._room, len(self._roots) + _MOST_ADDED)
        holders = _Reading(self._roots.values()).holders
        lists = [(x, len(x)) for x in holders if isinstance(x, list)]
        yield
        # A list that the member adds to is its log, which others may write to as well.
        self._logs |= {id(x): x for x, length in lists if len(x) > length}
        self._reading = _Reading(self._roots.values(), frozenset(self._logs))
