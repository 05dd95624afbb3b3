"""A digest of what a traced function computes, the same in every process.

It covers primitives, their wiring and parameters, types and constants. It leaves out
what cannot change a result: names, source lines, addresses and placement.
"""

import dataclasses
import enum
import hashlib
import random
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend import core
from jax.extend.core import ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]

from shardwise._compat import was_partitionable
from shardwise._run import references
from shardwise._run.leaves import as_bytes, to_host

# Parameters of equations that name, place or differentiate, but do not compute.
_IGNORED_PARAMS = frozenset(
    {
        "bwd",
        "ctx_mesh",
        "fwd_jaxpr_thunk",
        "in_layouts",
        "in_shardings",
        "jvp_jaxpr_fun",
        "name",
        "out_layouts",
        "out_sharding",
        "out_shardings",
        "out_trees",
        "policy",
        "rule",
        "sharding",
    }
)
# Settings that change draws without showing in a jaxpr.
_SETTINGS = ("jax_threefry_partitionable", "jax_random_seed_offset")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def function_digest(jaxpr: ClosedJaxpr) -> str:
    """SHA-256 of a jaxpr and the values that it closes over, in hexadecimal."""
    settings = [getattr(jax.config, name, None) for name in _SETTINGS]
    return _Hasher().digest([settings, jaxpr]).hex()


class _Hasher:
    def __init__(self) -> None:
        # Holding each value keeps its id from being reused by a temporary.
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            rule = next(rule for kinds, rule in _RULES if isinstance(value, kinds))
            state = hashlib.sha256(rule.__name__.encode())
            for part in rule(value):
                state.update(part if type(part) is memoryview else self.digest(part))
            self._seen[id(value)] = value, state.digest()
        return self._seen[id(value)][1]


# Each rule lists the parts that identify a value. A memoryview is hashed as it is.


def _jaxpr(value: Any) -> Iterable[Any]:
    yield from getattr(value, "consts", ())
    jaxpr = getattr(value, "jaxpr", value)
    numbers: dict[Any, int] = {}

    def define(variables: Iterable[Any]) -> str:
        numbers.update((v, len(numbers)) for v in variables)
        return " ".join(_type_of(v.aval) for v in variables)

    def use(atoms: Iterable[Any]) -> list[Any]:
        return [
            (_type_of(a.aval), a.val) if isinstance(a, core.Literal) else numbers[a]
            for a in atoms
        ]

    yield define([*jaxpr.constvars, *jaxpr.invars])
    for eqn in _needed(jaxpr):
        params = {k: v for k, v in eqn.params.items() if k not in _IGNORED_PARAMS}
        yield eqn.primitive.name, use(eqn.invars), params, define(eqn.outvars)
        if was_partitionable(eqn) != getattr(jax.config, _SETTINGS[0]):
            yield "the other Threefry"
    yield use(jaxpr.outvars)


def _needed(jaxpr: Any) -> list[core.JaxprEqn]:
    """The equations, but for prints and what is computed only to be printed."""
    live, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        is_used = not live.isdisjoint(map(id, eqn.outvars))
        if is_used or (eqn.effects and not _only_reports(eqn)):
            live.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _only_reports(eqn: core.JaxprEqn) -> bool:
    """A print, or a callback with no results, can come and go."""
    return not eqn.outvars and eqn.primitive.name.endswith(("callback", "print"))


def _type_of(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def _abstract(value: Any) -> Iterable[Any]:
    return [_type_of(getattr(value, "aval", value))]


def _array(value: Any) -> Iterable[Any]:
    data = to_host(value)
    if data.dtype.hasobject:
        return data.ravel().tolist()
    return _type_of(value), as_bytes(data).data


def _sequence(value: Any) -> Iterable[Any]:
    return value


def _mapping(value: Any) -> Iterable[Any]:
    return sorted(value.items(), key=lambda item: _text(item[0]))


def _set(value: Any) -> Iterable[Any]:
    return sorted(value, key=_text)


def _treedef(value: Any) -> Iterable[Any]:
    kind, data = value.node_data() or (None, None)
    return getattr(kind, "__name__", None), data, value.children()


def _nothing(value: Any) -> Iterable[Any]:
    return ()


def _text(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))


def _printed(value: Any) -> Iterable[Any]:
    return [_text(value)]


def _object(value: Any) -> Iterable[Any]:
    kind = type(value)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return kind, [getattr(value, field.name, None) for field in fields]
    if hasattr(value, "__wrapped__"):
        return kind, value.__wrapped__
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return kind, np.asarray(value)
    if not references.is_plumbing(kind):
        return kind, references.of_instance(value)
    if kind.__repr__ is not object.__repr__:
        return _printed(value)
    attributes = getattr(value, "__dict__", {})
    return kind, references.constants(attributes[k] for k in sorted(attributes))


_PLACEMENT = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh)
# SciPy's distributions hold NumPy's global generator, which each process seeds anew.
_STREAMS = (np.random.RandomState, np.random.Generator, random.Random)
_RULES: list[tuple[Any, Callable[[Any], Iterable[Any]]]] = [
    ((core.Jaxpr, ClosedJaxpr), _jaxpr),
    ((Tracer, ShapedArray, jax.ShapeDtypeStruct), _abstract),
    ((np.ndarray, np.generic, jax.Array), _array),
    ((enum.Enum, np.dtype), _printed),
    ((tuple, list), _sequence),
    (Mapping, _mapping),
    ((set, frozenset), _set),
    (jax.tree_util.PyTreeDef, _treedef),
    ((*_PLACEMENT, jax.Device, *_STREAMS), _nothing),
    *references.RULES,
    (object, _object),
]
