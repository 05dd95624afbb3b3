"""The digest that format 1 holds, so that its stores resume without `force`.

It differs from today's in the functions and objects that JAX and Equinox put in a
jaxpr, such as a generator or the callback of `error_if`. It proves nothing about a
user's, and is asked only about programs that have none.
"""

import dataclasses
import dis
import functools
import types
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.closures import Place, parts_of
from shardwise._jaxpr.sources import is_library
from shardwise._regions import MapJob, job_of

from ..serialise.statics import text
from ..tracing.digest import IGNORED_PARAMS, LIBRARIES, Hasher, Tagged, home

_CONSTANTS = (int, float, complex, str, tuple, np.ndarray, np.generic, jax.Array)


def first_digest(jaxpr: ClosedJaxpr) -> str:
    return _FirstHasher().of_function(jaxpr)


class _FirstHasher(Hasher):
    def _params(self, eqn: JaxprEqn, within: Jaxpr) -> object:
        if job := job_of(eqn):
            return {"jaxpr": job.jaxpr, "layout": _layout(job, eqn)}
        return {k: v for k, v in eqn.params.items() if k not in IGNORED_PARAMS}

    def _other(self, value: object) -> Tagged:
        match value:
            case type():
                return "_class", [value.__name__]
            case types.ModuleType():
                return "_module", [value.__name__]
            case functools.partial():
                held = _constants([*value.args, *value.keywords.values()])
                return "_partial", (value.func, held)
            case types.CodeType():
                return "_code", (value.co_code, value.co_consts, value.co_names)
            case types.FunctionType():
                return "_function", _function(value)
        return "_object", _object(value)


def _layout(job: MapJob, eqn: JaxprEqn) -> object:
    """An inner ensemble's parameter, in the classes that it had then."""
    at = eqn.params["layout"].placement
    placement = at and _instance("Placement", at.mesh, at.axes, at.may_shard)
    mapping = job.size, job.mapped, job.out_mapped, job.axis, job.backend
    settings = _instance("Settings", None, None, None)
    return _instance(
        "Layout", *mapping, placement, settings, job.recompute, False, None
    )


def _instance(name: str, *values: object) -> object:
    """Of a dataclass, only the name and the values of the fields are digested."""
    fields = [f"field_{i}" for i in range(len(values))]
    return dataclasses.make_dataclass(name, fields)(*values)


def _constants(values: Iterable[object]) -> list[object]:
    def is_frozen(value: object) -> bool:
        return getattr(getattr(value, "__dataclass_params__", None), "frozen", False)

    return [
        x for x in values if isinstance(x, _CONSTANTS) or callable(x) or is_frozen(x)
    ]


def _function(f: types.FunctionType) -> Iterable[object]:
    parts = parts_of(f)
    places = Place.DEFAULT, Place.CELL
    held = [x.value for place in places for x in parts if x.place is place]
    named = list(map(f.__globals__.get, dict.fromkeys(_globals_read(f.__code__))))
    if home(f) in LIBRARIES:
        held = _constants(held)
    elif not is_library(f.__code__.co_filename):
        # A reduction's function. The last list held what it read in the user's modules.
        return f.__code__, held, named, []
    own = f.__module__
    near = (x for x in named if not callable(x) or getattr(x, "__module__", 0) == own)
    return f.__code__, held, _constants(near)


def _globals_read(code: types.CodeType) -> Iterator[str]:
    """In the order of the code, which the digest depends on."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)


def _object(value: object) -> Iterable[object]:
    kind = type(value)
    if dataclasses.is_dataclass(value):
        return kind, [getattr(value, x.name, None) for x in dataclasses.fields(value)]
    if wrapped := getattr(value, "__wrapped__", None):
        return kind, wrapped
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        return kind, np.asarray(value)
    if kind in (object, slice, types.EllipsisType):
        reduced = value.__reduce_ex__(4)
        return kind, reduced if isinstance(reduced, str) else list(reduced[1:5])
    if kind.__repr__ is not object.__repr__:
        return [text(value)]
    attributes = getattr(value, "__dict__", {})
    return kind, _constants(attributes[name] for name in sorted(attributes))
