"""Notice that something which a function can read has changed since its trace.

The function is walked once, for the places that hold things. Each later call only
reads those places again, with no Python step for each of them.
"""

import contextlib
import gc
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from operator import is_

import jax

from ..sources import is_library
from .parts import Place, names_in, parts_of, referents
from .states import ATOMS, Buffer, Sort, contents, is_frozen, sort_of

Scope = dict[str, object]
# Python's flag of a type whose attributes cannot be set.
_IMMUTABLE = 1 << 8
# The most functions and classes that later calls' arguments may add to a watch.
_MOST_ADDED = 128


def _is_users(module: object) -> bool:
    if not isinstance(module, types.ModuleType):
        return False
    file = vars(module).get("__file__")
    if file is None:  # A notebook, or a module that is built in.
        return module.__name__ not in sys.builtin_module_names
    return not is_library(file)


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
            is_plain = type(value) in ATOMS or sort_of(type(value)) is Sort.NUMBER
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
        sort = sort_of(type(value))
        if sort in (Sort.CLOSED, Sort.ARRAY):
            return []
        if sort is Sort.WRAPPER:
            scope = getattr(value, "__dict__", {})
            counts = lambda x: callable(x) or sort_of(type(x)) is Sort.ARRAY
            is_jaxs = str(scope.get("__module__")).startswith("jax.")
            names = [] if is_jaxs else [k for k, x in scope.items() if counts(x)]
            return self._named((scope, name) for name in names)
        parts = referents(value)
        if isinstance(value, Buffer):
            self._buffers += [] if is_frozen(value) else [value]
        elif not isinstance(value, tuple | frozenset):
            self.holders.append(value)
            self._dicts += [value] if isinstance(value, dict) else []
            self._lists += [value] if isinstance(value, list) else []
        return parts

    def _function(self, f: types.FunctionType) -> list[object]:
        parts = parts_of(f)
        values = [part.value for part in parts]
        scopes = {Place.GLOBAL: f.__globals__, Place.ATTRIBUTE: vars(f)}
        self._named((scopes[x.place], str(x.name)) for x in parts if x.place in scopes)
        if not is_library(f.__code__.co_filename):
            values += self._named(_attributes(values, names_in(f.__code__)[1]))
        return [*(f.__closure__ or ()), f.__kwdefaults__, *values]

    def _class(self, kind: type) -> list[object]:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        if kind.__flags__ & _IMMUTABLE or is_library(file):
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
            values += chain(map(len, self._lists), map(contents, self._buffers))
            values.append(len(objects))
        return objects, values

    def holds(self) -> bool:
        objects, values = self._read()
        return values == self._values and all(map(is_, objects, self._objects))


def buffers_in(roots: Iterable[object]) -> list[Buffer]:
    """The arrays that can be reached from some objects, and can change in place."""
    return _Reading(roots)._buffers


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
