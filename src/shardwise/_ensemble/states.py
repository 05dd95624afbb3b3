"""Notice that a Python object has changed since a member was traced.

JAX's caches go by `==`, which cannot tell an object from its former self, nor 1 from
1.0. `State` is a key for arguments, which may be new at each call. `Watch` looks after
functions, which are not, and so need only be checked.
"""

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

import jax
import jax.core
import numpy as np

from .._compat import weakref_lru_cache

_LIBRARIES = (
    *map(sysconfig.get_path, ("purelib", "platlib", "stdlib")),
    str(pathlib.Path(__file__).parents[1]),
)
ATOMS = frozenset({type(None), bool, int, str, bytes})
_NUMBERS = (float, complex, np.generic)
_BUFFERS = (np.ndarray, bytearray)
_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref)
_CODE = (types.FunctionType, type)
# What these hold changes for reasons of their own, and leads far afield.
_CLOSED = (
    *(types.ModuleType, types.CodeType, types.FrameType, types.GeneratorType),
    *(enum.Enum, pathlib.PurePath, logging.Logger, np.dtype, np.ufunc, *_ARRAYS),
)
_CACHED = type(functools.cache(abs))
# An array of more bytes than this is remembered by a checksum, rather than a copy.
_MOST_COPIED = 1 << 26
# The most functions and classes that later calls' arguments may add to a watch.
_MOST_ADDED = 128


def _contents(buffer: np.ndarray | bytearray) -> Hashable:
    array = np.asarray(buffer)
    if array.nbytes <= _MOST_COPIED or array.dtype.hasobject:
        return array.dtype, array.shape, array.tobytes()
    words = array.ravel("K").view(np.uint8)
    return array.dtype, array.shape, array.strides, zlib.crc32(words.data)


def _is_frozen(value: object) -> bool:
    """Whether this is a NumPy array that no other array can change either."""
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return not isinstance(value, bytearray)


@functools.lru_cache(maxsize=4096)
def _is_wrapper(kind: type) -> bool:
    """Whether its instances hold caches, beside the functions and arrays that count."""
    package = str(kind.__module__).partition(".")[0]
    is_ours = package in ("jax", "jaxlib", "shardwise") or kind is _CACHED
    return is_ours and not issubclass(kind, tuple | dict | functools.partial)


def _parts(value: object) -> list[object]:
    """What an object refers to, be it in a `__dict__`, in slots or in C."""
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    attributes = (
        getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    )
    keys = list(value) if isinstance(value, dict) else []
    return [attributes, type(value), *keys, *gc.get_referents(value)]


class State:
    """Equal to another if the objects held the same then, down to types and signs.

    Attributes:
        code: The functions and classes that were met. Only their identity counts here.
    """

    def __init__(self, objects: Iterable[object]):
        self.code: list[object] = []
        # Holding an object keeps its id from going to another.
        self._held: dict[int, tuple[int, object]] = {}
        pending, marks = list(objects), []
        while pending:
            marks.append(self._mark(pending.pop(), pending))
        self._marks = tuple(marks)

    def _mark(self, value: object, pending: list[object]) -> Hashable:
        kind = type(value)
        if kind in ATOMS:
            return kind, value
        if isinstance(value, tuple) and kind is tuple:
            if ATOMS.issuperset(kinds := tuple(map(type, value))):
                return kinds, value
            pending += value
            return kind, len(value)
        if isinstance(value, _NUMBERS):
            return kind, np.asarray(value).tobytes()
        if id(value) in self._held:
            return self._held[id(value)][0]
        self._held[id(value)] = len(self._held), value
        if isinstance(value, _CODE):
            self.code.append(value)
            return kind, id(value)
        if isinstance(value, _BUFFERS):
            pending += _parts(value)
            return (kind, id(value)) if _is_frozen(value) else _contents(value)
        if isinstance(value, _CLOSED) or _is_wrapper(kind):
            self.code += [value] if callable(value) else []
            by_value = kind.__hash__ is not None and not isinstance(value, _ARRAYS)
            return kind, value if by_value else id(value)
        parts = _parts(value)
        pending += parts
        if kind.__eq__ is object.__eq__:
            return kind, len(parts), id(value)
        # An object that shows nothing of itself, as a date, is its own best mark.
        is_sealed = kind.__hash__ and parts[0] is None and len(parts) == 2
        return kind, value if is_sealed or isinstance(value, int | str) else len(parts)

    def __hash__(self) -> int:
        return hash(self._marks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._marks == other._marks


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
        self._buffers: list[np.ndarray | bytearray] = []
        self._scopes: list[Scope] = []
        self._names: list[str] = []
        pending, seen = list(roots), dict.fromkeys(ignored, object())
        while pending:
            value = pending.pop()
            is_plain = type(value) in ATOMS or isinstance(value, _NUMBERS)
            if not is_plain and id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
        self._objects, self._values = list(self._read_objects()), self._read_values()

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
        if isinstance(value, _CLOSED):
            return []
        if _is_wrapper(type(value)):
            scope = getattr(value, "__dict__", {})
            counts = lambda x: callable(x) or isinstance(x, _ARRAYS)
            is_jaxs = str(scope.get("__module__")).startswith("jax.")
            names = [] if is_jaxs else [k for k, x in scope.items() if counts(x)]
            return self._named((scope, name) for name in names)
        parts = _parts(value)
        if isinstance(value, _BUFFERS):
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
        own = ((vars(f), name) for name in names)
        return [*parts, *found, *self._named(chain(own, _attributes(modules, names)))]

    def _class(self, kind: type) -> list[object]:
        if not _is_users(sys.modules.get(kind.__module__)):
            return []
        (scope,) = gc.get_referents(vars(kind))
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

    def _read_objects(self) -> Iterator[object]:
        named = map(dict.get, self._scopes, self._names)
        return chain(gc.get_referents(*self.holders), named, *self._dicts)

    def _read_values(self) -> list[Hashable]:
        return [
            # JAX leaves this one out of the keys of its caches.
            jax.default_prng_impl.value,
            *map(len, self._lists),
            *map(_contents, self._buffers),
        ]

    def holds(self) -> bool:
        now = list(self._read_objects())
        return (
            len(now) == len(self._objects)
            and all(map(is_, now, self._objects))
            and self._read_values() == self._values
        )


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
