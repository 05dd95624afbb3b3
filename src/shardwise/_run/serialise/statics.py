"""The static fields of a pytree's nodes, as text that is the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import re
import types
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, Sharding

from shardwise._jaxpr.closures import Place, parts_of
from shardwise._jaxpr.types import PyTree

from . import structure
from .leaves import as_bytes, to_host

_LONGEST = 200
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
# Where a value lives may change from one run of a program to the next.
PLACEMENT = Sharding, Mesh, AbstractMesh, jax.Device


def text(value: object) -> str:
    """How a value prints, without addresses."""
    return _ADDRESS.sub("", repr(value))


def describe(
    tree: PyTree, path: tuple[object, ...] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """The path and the static fields of each node that is no plain container."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return
    children = structure.children(tree)
    if fields := _fields(tree, [key for key, _ in children]):
        shown = {name: _abridged(_show(x, ())) for name, x in fields.items()}
        yield structure.show("", path), shown
    for key, child in children:
        yield from describe(child, (*path, key))


def _fields(node: PyTree, keys: list[object]) -> dict[str, object]:
    # By name where possible: how a library packs its fields changes with its version.
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
        if all(key in names for key in keys):
            return {x: getattr(node, x, None) for x in names if x not in keys}
    if type(node).__module__ in ("builtins", "collections"):
        return {}
    _, data = jax.tree_util.flatten_one_level(node)
    return {} if data is None or data is type(node) else {"data": data}


def _abridged(shown: str) -> str:
    if len(shown) <= _LONGEST:
        return shown
    digest = hashlib.sha256(shown.encode(errors="surrogatepass")).hexdigest()
    return f"{shown[:_LONGEST]}... ({digest[:32]})"


def _show(value: object, outer: tuple[int, ...]) -> str:
    if id(value) in outer or isinstance(value, PLACEMENT):
        return "..."
    show = functools.partial(_show, outer=(*outer, id(value)))
    match value:
        case np.generic():
            return repr(value.item())
        case None | int() | float() | complex() | str() | bytes() | enum.Enum():
            return repr(value)
        case type() | types.ModuleType():
            return value.__name__
        case np.ndarray() if value.dtype.hasobject:
            return show(value.tolist())
        case np.ndarray() | jax.Array():
            digest = hashlib.sha256(as_bytes(to_host(value)).data).hexdigest()
            return f"{value.dtype}{list(value.shape)} ({digest[:32]})"
        case tuple() | list():
            return f"({', '.join(map(show, value))})"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(show, value)))}}}"
        case Mapping():
            items = (f"{show(key)}: {show(x)}" for key, x in value.items())
            return f"{{{', '.join(sorted(items))}}}"
        case functools.partial():
            return show((value.func, value.args, value.keywords))
        case types.MethodType():
            return f"{show(value.__self__)}.{value.__name__}"
        case types.FunctionType():
            return value.__name__ + show(_settings_of(value))
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    return type(value).__name__ + (show(x) if (x := _state(value)) else text(value))


def _settings_of(f: types.FunctionType) -> list[object]:
    """What a function of the user's was made with, less any caches that it holds."""
    # Only a lambda or a local function is made anew, with values of its own.
    if "<" not in f.__qualname__:
        return []
    held = [x.value for x in parts_of(f) if x.place in (Place.CELL, Place.DEFAULT)]
    kinds = int, float, complex, str, tuple, np.generic, np.ndarray, jax.Array
    return [x for x in held if isinstance(x, (*kinds, types.FunctionType))]


def _state(value: object) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
    elif type(value).__repr__ is not object.__repr__:
        # A class that prints itself keeps its caches under private names.
        names = [x for x in getattr(value, "__dict__", ()) if not x.startswith("_")]
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return {x: getattr(value, x, None) for x in names if not x.startswith("__")}
