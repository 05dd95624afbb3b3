"""Have a finished program report its progress.

Each kernel adds its share of the estimated time to a meter as it runs. Where XLA does
much of a loop's work, a checkpoint in each trip does, and also hears Ctrl-C. No value
passes through those, so no result changes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.core.primitives import jit_p

from shardwise import _compat
from shardwise._compiler.cpu import TALLY, Meter, kernel_p, mark_p
from shardwise._jaxpr.editing import with_children
from shardwise._jaxpr.nesting import children, equations, opened, variables

from ..job import job_of, with_job

# All in nanoseconds.
_EQUATION, _ELEMENT, _TERM = 50, 0.3, 0.03
_WORTH_A_CHECKPOINT = 10_000
_WHILE_TRIPS = 16
_LANES = 8
_CALLS = frozenset({"closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map"})
_CALLS |= {"checkpoint", "remat2"}
# The parameter that holds each loop's trips. A `while` has none.
_TRIPS = {"scan": "length", "tasks": "tasks", "while": None}


class _Time(NamedTuple):
    """The time that is `shown` as it passes, and the rest."""

    shown: float = 0
    silent: float = 0


def _own_time(eqn: JaxprEqn) -> float:
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sizes = [math.prod(getattr(aval, "shape", ())) for aval in avals]
    if eqn.primitive.name == "dot_general":  # m * k * n, for matrices
        return math.sqrt(math.prod(sizes)) * _TERM
    if eqn.primitive.name in ("dynamic_update_slice", "scatter", "scatter-add"):
        return max(sizes[1:-1]) * _ELEMENT
    return max(sizes[len(eqn.invars) :], default=0) * _ELEMENT


def _trips(eqn: JaxprEqn) -> float:
    name = _TRIPS.get(eqn.primitive.name, "")
    return _WHILE_TRIPS if name is None else eqn.params.get(name, 1)


def whole_time(eqn: JaxprEqn, each: float = 1) -> float:
    """Roughly, if every equation costs `each` nanoseconds beside its arithmetic."""
    if not (bodies := children(eqn)):
        return each + _own_time(eqn)
    return _trips(eqn) * sum(whole_time(e, each) for body in bodies for e in body.eqns)


class _Metering:
    def __init__(self) -> None:
        self.of_jaxpr = functools.cache(self._of_jaxpr)

    def _of_jaxpr(self, jaxpr: Jaxpr) -> _Time:
        return _Time(*map(sum, zip(*map(self._time, jaxpr.eqns))))

    def _time(self, eqn: JaxprEqn) -> _Time:
        name = eqn.primitive.name
        if eqn.primitive is kernel_p:
            return _Time(shown=eqn.params["nanoseconds"])
        if job := job_of(eqn):
            return _Time(shown=1 + whole_time(eqn) * job.size / _LANES)
        # Any other primitive may look into its jaxpr, and would not know a checkpoint.
        if not (name in {*_CALLS, *_TRIPS, "cond"} or eqn.primitive is jit_p):
            return _Time(silent=whole_time(eqn, _EQUATION))
        shown, silent = map(max, zip(*map(self.of_jaxpr, children(eqn))))
        if name not in _TRIPS:
            return _Time(shown, silent)
        if silent >= _WORTH_A_CHECKPOINT or shown:
            shown, silent = shown + silent * (silent >= _WORTH_A_CHECKPOINT), 0
        if name == "while":  # It shows only that it is under way.
            return _Time(min(shown, 1), (shown + silent) * _WHILE_TRIPS)
        return _Time(shown * _trips(eqn), silent * _trips(eqn))

    def metered(self, closed: ClosedJaxpr, rate: Meter) -> ClosedJaxpr:
        """`rate` is worth one nanosecond."""
        eqns = [self._equation(eqn, rate) for eqn in closed.jaxpr.eqns]
        return ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts)

    def _equation(self, eqn: JaxprEqn, rate: Meter) -> JaxprEqn:
        name, shown = eqn.primitive.name, self._time(eqn).shown
        if not shown:
            return eqn
        if eqn.primitive is kernel_p:
            return eqn.replace(params=eqn.params | {"meter": _times(rate, shown)})
        if job := job_of(eqn):
            return with_job(eqn, job._replace(meter=_times(rate, shown)), eqn.outvars)
        rate = _times(rate, name != "while")

        def child(closed: ClosedJaxpr) -> ClosedJaxpr:
            own = self.of_jaxpr(opened(closed))
            # Every branch adds as much as the longest.
            rest = {"cond": shown - own.shown}.get(name, own.silent * (name in _TRIPS))
            inner = self.metered(closed, rate)
            if rest < _WORTH_A_CHECKPOINT:
                return inner
            return _marked(inner, eqn, "checkpoint", _times(rate, rest))

        return with_children(eqn, child)


def _times(meter: Meter, factor: float) -> Meter:
    return meter._replace(worth=meter.worth * factor, ends=False)


def _marked(
    closed: ClosedJaxpr, like: JaxprEqn, name: str, meter: Meter
) -> ClosedJaxpr:
    jaxpr = closed.jaxpr
    mark = like.replace(
        primitive=mark_p,
        invars=[*variables(jaxpr.outvars)] if name == "finish" else [],
        outvars=[],
        params={"name": name, "meter": meter},
        effects=frozenset(),
    )
    return ClosedJaxpr(jaxpr.replace(eqns=[*jaxpr.eqns, mark]), closed.consts)


def with_meter(closed: ClosedJaxpr, meter: Meter) -> ClosedJaxpr:
    """The same program, which adds `meter.worth` to that meter as it runs."""
    if not closed.eqns:
        return closed
    metering = _Metering()
    total = sum(metering.of_jaxpr(closed.jaxpr))
    metered = metering.metered(closed, _times(meter, 1 / max(total, 1)))
    return _marked(metered, closed.eqns[-1], "finish", meter) if meter.ends else metered


def with_checkpoints(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, in whose longer loops Ctrl-C is heard."""
    if any(isinstance(e.params.get("meter"), Meter) for e in equations(closed.jaxpr)):
        return closed
    return with_meter(closed, Meter(TALLY, 0, ends=False))


def metered(
    meter: Meter | None, f: Callable[..., Sequence[Array]], *args: Array
) -> Sequence[Array]:
    """`f(*args)`, as it is traced for a lowering."""
    if meter is None:
        return f(*args)
    closed = with_meter(jax.make_jaxpr(f)(*args), meter)
    jaxpr, consts = _compat.lift_consts(closed)
    return _compat.inline(jaxpr, [*consts, *args])
