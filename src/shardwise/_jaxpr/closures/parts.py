"""What a function or an object holds, and how to copy it with other parts."""

import copy
import dis
import enum
import functools
import gc
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.core
import numpy as np

from shardwise._compat import weakref_lru_cache

from ..sources import is_library

_JITTED = type(jax.jit(abs))
# What these refer to is the interpreter's or JAX's, and leads to everything else.
_OPAQUE = (
    *(type, types.ModuleType, types.CodeType, types.FrameType),
    *(jax.Array, jax.core.Tracer, jax.Ref),
)
_CALLEES = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    _JITTED: ("__wrapped__",),
}


class Place(enum.Enum):
    """Where a part is kept."""

    CELL = enum.auto()
    DEFAULT = enum.auto()
    GLOBAL = enum.auto()
    ATTRIBUTE = enum.auto()
    # An item or a key of a container, or whatever else a type written in C holds.
    INSIDE = enum.auto()


class Holding(NamedTuple):
    """Something that an object holds. Its name is a position where it has no other."""

    place: Place
    name: str | int
    value: object


def parts_of(value: object) -> list[Holding]:
    """What `value` holds itself, one step deep, and in the same order in any process.

    A function holds its assigned cells and its defaults, in that order. One that the
    user wrote also holds the globals that it reads, and its attributes. A method, a
    partial and a jitted function hold what they call and the arguments that they add.
    Classes, modules and JAX's arrays hold nothing.
    """
    if isinstance(value, types.FunctionType):
        return list(_of_function(value))
    if isinstance(value, _OPAQUE):
        return []
    for kind, names in _CALLEES.items():
        if isinstance(value, kind):
            return [Holding(Place.ATTRIBUTE, x, getattr(value, x)) for x in names]
    own = getattr(value, "__dict__", {})
    attributes = {**_slots(value), **own}
    named = {id(own), id(type(value)), *map(id, attributes.values())}
    rest = (x for x in referents(value) if id(x) not in named)
    return [
        *_at(Place.ATTRIBUTE, attributes.items()),
        *_at(Place.INSIDE, enumerate(rest)),
    ]


def referents(value: object) -> list[object]:
    """An object's `__dict__` and all else that it holds, unnamed but at C's speed."""
    if isinstance(value, np.ndarray):  # The collector does not look into arrays.
        mask = [value.mask] if isinstance(value, np.ma.MaskedArray) else []
        return list[object](value.flat if value.dtype == object else mask)
    # Python makes a `__dict__` only when asked, which changes the collector's answer.
    own = [getattr(value, "__dict__", None)] if type(value).__dictoffset__ else []
    keys = value if isinstance(value, dict) else ()  # It leaves out keys that are text.
    return [*own, *keys, *gc.get_referents(value)]


def with_parts(value: object, changes: Sequence[Holding]) -> object:
    """A copy of `value` with other parts in some places, none of them `INSIDE`."""
    new: dict[Place, dict[str | int, object]] = {place: {} for place in Place}
    for place, name, part in changes:
        new[place][name] = part
    if isinstance(value, types.FunctionType):
        value = _function_with(value, new)
    elif isinstance(value, tuple(_CALLEES)):
        now = {name: part for _, name, part in parts_of(value)}
        return _callable_like(value, *(now | new[Place.ATTRIBUTE]).values())
    else:
        value = copy.copy(value)
    for name, part in new[Place.ATTRIBUTE].items():
        object.__setattr__(value, str(name), part)  # It may be a frozen dataclass.
    return value


@weakref_lru_cache
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code reads, and those with every attribute's name too."""
    inner = [names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    steps = dis.get_instructions(code)
    # The body of a class reads its globals by `LOAD_NAME`.
    read = frozenset(
        x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return (
        read.union(*(names for names, _ in inner)),
        frozenset(code.co_names).union(*(names for _, names in inner)),
    )


def _at(place: Place, named: Iterable[tuple[str | int, object]]) -> Iterator[Holding]:
    return (Holding(place, name, value) for name, value in named)


def _of_function(f: types.FunctionType) -> Iterator[Holding]:
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or ()):
        # There is none while the variable is not assigned.
        yield from (Holding(Place.CELL, name, x) for x in gc.get_referents(cell))
    yield from _at(Place.DEFAULT, enumerate(f.__defaults__ or ()))
    yield from _at(Place.DEFAULT, (f.__kwdefaults__ or {}).items())
    if not is_library(f.__code__.co_filename):
        read = sorted(names_in(f.__code__)[0] & f.__globals__.keys())
        yield from (Holding(Place.GLOBAL, name, f.__globals__[name]) for name in read)
        yield from _at(Place.ATTRIBUTE, vars(f).items())


def _slots(value: object) -> dict[str, object]:
    return {
        name: getattr(value, name)
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }


def _function_with(
    f: types.FunctionType, new: Mapping[Place, Mapping[str | int, object]]
) -> types.FunctionType:
    cells, defaults, shared = new[Place.CELL], new[Place.DEFAULT], new[Place.GLOBAL]
    closure = tuple(
        types.CellType(cells[name]) if name in cells else cell
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or ())
    )
    # With the same scope, the copy's writes to globals are still seen by others.
    scope = f.__globals__ | {str(k): x for k, x in shared.items()}
    result = types.FunctionType(
        f.__code__, scope if shared else f.__globals__, closure=closure
    )
    positional, keywords = enumerate(f.__defaults__ or ()), f.__kwdefaults__ or {}
    result.__defaults__ = tuple(defaults.get(k, x) for k, x in positional)
    result.__kwdefaults__ = {k: defaults.get(k, x) for k, x in keywords.items()}
    functools.update_wrapper(result, f)
    return result


def _callable_like(value: object, function: object, *rest: object) -> object:
    assert callable(function)
    if isinstance(value, functools.partial):
        args, keywords = cast(tuple[tuple[object, ...], dict[str, object]], rest)
        return type(value)(function, *args, **keywords)
    # Inside a trace, a jitted function means what it wraps.
    return types.MethodType(function, *rest) if rest else function
