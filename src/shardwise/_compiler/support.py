"""Says what cannot, or should not, run on lanes. Only one member's shapes count."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from jax.extend import core

from shardwise import _compat
from shardwise._jaxpr.sources import is_known, source_line

from .graph.definitions import define
from .lower.arrays import is_unrolled
from .math import ADVICE
from .parameters import read_by
from .unsupported import Unsupported

MAX_OPERATIONS = 200_000
_MAX_NESTING = 100


@dataclass(frozen=True)
class Obstacle:
    """Why an equation stays with XLA. It is advisory if lanes would only be slower."""

    primitive: str
    reason: str
    source: str
    advisory: bool = False


def _large_product(eqn: core.JaxprEqn) -> str | None:
    if eqn.primitive.name != "dot_general":
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    shapes: list[Any] = [getattr(v.aval, "shape", ()) for v in eqn.invars]
    rows, columns = (
        prod(n for axis, n in enumerate(shape) if axis not in (*inner, *outer))
        for shape, inner, outer in zip(shapes, contracted, batch)
    )
    depth = prod(shapes[0][axis] for axis in contracted[0])
    least, middle, _ = sorted((rows, columns, depth))
    if least >= 48 or middle >= 192:
        return f"XLA is faster at a matrix product of {rows} x {depth} x {columns}"
    return None


def _advice(eqn: core.JaxprEqn) -> str | None:
    if not is_known(eqn.primitive):
        return None
    if advise := ADVICE.get(eqn.primitive.name):
        return advise(*(v.aval for v in eqn.invars), **read_by(advise, eqn.params))
    return _large_product(eqn)


_found: WeakKeyDictionary[Any, dict[bool, Obstacle | None]] = WeakKeyDictionary()


def _within(closed: Any, insist: bool, depth: int) -> Obstacle | None:
    jaxpr = _compat.open_jaxpr(closed)[0]
    known = _found.setdefault(jaxpr, {})
    if insist not in known:
        found = (_obstacle(eqn, insist, depth + 1) for eqn in jaxpr.eqns)
        known[insist] = next(filter(None, found), None)
    return known[insist]


def _obstacle(eqn: core.JaxprEqn, insist: bool, depth: int) -> Obstacle | None:
    name = eqn.primitive.name
    if depth > _MAX_NESTING:
        return Obstacle(name, "its calls are nested too deeply", source_line(eqn))
    try:
        definition = define(eqn)
    except Unsupported as reason:
        return Obstacle(name, str(reason), source_line(eqn))
    if not insist and (reason := _advice(eqn)):
        return Obstacle(name, reason, source_line(eqn), advisory=True)
    for jaxpr in definition.jaxprs:
        if inner := _within(jaxpr, insist, depth):
            if any(True for _ in core.jaxprs_in_params(eqn.params)):
                return inner
            # The user wrote this equation, not the definition that stands for it.
            if inner.primitive != name:
                inner = replace(
                    inner, reason=f"it needs {inner.primitive}: {inner.reason}"
                )
            return replace(inner, primitive=name, source=source_line(eqn))
    return None


def obstacle(eqn: core.JaxprEqn, insist: bool = False) -> Obstacle | None:
    """Why an equation, or one inside it, stays with XLA. `insist` ignores advice."""
    return _obstacle(eqn, insist, 0)


_fallible: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def may_fail(closed: Any) -> bool:
    """Whether a jaxpr with no obstacle holds an `equinox.error_if`.

    One may be hidden in a primitive's definition, as in Lineax's solve.
    """
    jaxpr = _compat.open_jaxpr(closed)[0]
    if jaxpr not in _fallible:
        _fallible[jaxpr] = any(
            how.kind == "guard" or any(map(may_fail, how.jaxprs))
            for how in map(define, jaxpr.eqns)
        )
    return _fallible[jaxpr]


def _length(closed: Any, lengths: dict[Any, int]) -> int:
    """About how many scalar operations a jaxpr becomes. Counting stops at the limit."""
    jaxpr = _compat.open_jaxpr(closed)[0]
    if jaxpr not in lengths:
        total = 0
        for eqn in jaxpr.eqns:
            if total <= MAX_OPERATIONS:
                total += _equation_length(eqn, lengths)
        lengths[jaxpr] = total
    return lengths[jaxpr]


def _equation_length(eqn: core.JaxprEqn, lengths: dict[Any, int]) -> int:
    try:
        kind, jaxprs, _ = define(eqn)
    except Unsupported:
        kind, jaxprs = "call", tuple(core.jaxprs_in_params(eqn.params))
    inner = sum(_length(jaxpr, lengths) for jaxpr in jaxprs)
    if kind not in ("rule", "scalar", "draw"):
        return inner
    size = max((getattr(v.aval, "size", 1) for v in eqn.outvars), default=1)
    return max(inner, 1) * (size if is_unrolled(size, inner) else 2)


def too_large(jaxpr: Any) -> str | None:
    """Why a member would take too long to compile, if it would."""
    if _length(jaxpr, {}) <= MAX_OPERATIONS:
        return None
    return (
        f"its code is too long for lanes, where the limit is {MAX_OPERATIONS:,}"
        " operations; write its Python loops with lax.scan"
    )
