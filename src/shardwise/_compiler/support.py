"""Says what cannot, or should not, run on lanes. Only one member's shapes count."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._jaxpr.nesting import cached_per_jaxpr, children, opened
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.types import AnyJaxpr

from .graph.definitions import Kind, define
from .lower.arrays import is_unrolled
from .registry import Unsupported, lookup

MAX_OPERATIONS = 200_000
_MAX_NESTING = 100  # Each level takes several of Python's frames, here and later.


@dataclass(frozen=True)
class Obstacle:
    """Why an equation stays with XLA."""

    primitive: str
    reason: str
    source: str


def _advice(eqn: JaxprEqn) -> str | None:
    if (entry := lookup(eqn)) is None or entry.advice is None:
        return None
    return entry.advice.on(eqn)


# Not `cached_per_jaxpr`, which would look again at each depth.
_found: WeakKeyDictionary[Jaxpr, dict[bool, Obstacle | None]] = WeakKeyDictionary()


def _within(closed: AnyJaxpr, insist: bool, depth: int) -> Obstacle | None:
    jaxpr = opened(closed)
    known = _found.setdefault(jaxpr, {})
    if insist not in known:
        found = (_obstacle(eqn, insist, depth + 1) for eqn in jaxpr.eqns)
        known[insist] = next(filter(None, found), None)
    return known[insist]


def _obstacle(eqn: JaxprEqn, insist: bool, depth: int) -> Obstacle | None:
    name = eqn.primitive.name
    if depth > _MAX_NESTING:
        return Obstacle(name, "its calls are nested too deeply", source_line(eqn))
    try:
        definition = define(eqn)
    except Unsupported as reason:
        return Obstacle(name, str(reason), source_line(eqn))
    if not insist and (reason := _advice(eqn)):
        return Obstacle(name, reason, source_line(eqn))
    for jaxpr in definition.jaxprs:
        if inner := _within(jaxpr, insist, depth):
            if children(eqn):
                return inner
            # The user wrote this equation, not the definition that stands for it.
            if inner.primitive != name:
                inner = replace(
                    inner, reason=f"it needs {inner.primitive}: {inner.reason}"
                )
            return replace(inner, primitive=name, source=source_line(eqn))
    return None


def obstacle(eqn: JaxprEqn, insist: bool = False) -> Obstacle | None:
    """Why an equation, or one inside it, stays with XLA. `insist` ignores advice."""
    return _obstacle(eqn, insist, 0)


@cached_per_jaxpr
def may_fail(jaxpr: AnyJaxpr) -> bool:
    """Whether a jaxpr with no obstacle holds an `equinox.error_if`, or calls the host.

    A check may be hidden in a primitive's definition, as in Lineax's solve.
    """
    return any(
        how.kind in (Kind.GUARD, Kind.HOST) or any(map(may_fail, how.jaxprs))
        for how in map(define, opened(jaxpr).eqns)
    )


def _length(closed: AnyJaxpr, lengths: dict[Jaxpr, int]) -> int:
    """About how many scalar operations a jaxpr becomes. Counting stops at the limit."""
    jaxpr = opened(closed)
    if jaxpr not in lengths:
        total = 0
        for eqn in jaxpr.eqns:
            if total <= MAX_OPERATIONS:
                total += _equation_length(eqn, lengths)
        lengths[jaxpr] = total
    return lengths[jaxpr]


def _equation_length(eqn: JaxprEqn, lengths: dict[Jaxpr, int]) -> int:
    try:
        kind, jaxprs, *_ = define(eqn)
    except Unsupported:
        kind, jaxprs = Kind.CALL, children(eqn)
    inner = sum(_length(jaxpr, lengths) for jaxpr in jaxprs)
    if kind not in (Kind.RULE, Kind.SCALAR, Kind.DRAW):
        return inner
    size = max((getattr(v.aval, "size", 1) for v in eqn.outvars), default=1)
    return max(inner, 1) * (size if is_unrolled(size, inner) else 2)


def too_large(jaxpr: AnyJaxpr) -> str | None:
    """Why a member would take too long to compile, if it would."""
    if _length(jaxpr, {}) <= MAX_OPERATIONS:
        return None
    return (
        f"its code is too long for lanes, where the limit is {MAX_OPERATIONS:,}"
        " operations; write its Python loops with lax.scan"
    )
