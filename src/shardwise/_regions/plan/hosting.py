"""Choose the callbacks that kernels make by themselves, and who makes each.

The others end a kernel, as a collective does, and XLA makes them. Those are the ones
that are written for all members at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.extend.core.primitives import copy_p

from shardwise import _compat, _compiler
from shardwise._compiler.graph.host import host_call_p, observe_p
from shardwise._compiler.ir.messages import Caller
from shardwise._jaxpr.callbacks import with_callbacks
from shardwise._jaxpr.control import CALLBACKS, CONTROL_FLOW
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import (
    constants_of,
    equations,
    map_children,
    primitives,
    primitives_in,
    variables,
)
from shardwise._jaxpr.sources import is_known
from shardwise._jaxpr.types import AxisName, avals_of, is_key

from ..analysis.callbacks import (
    callbacks_for_all,
    calls_host,
    is_meters_step,
    takes_batches,
)
from ..analysis.guards import is_guard
from ..analysis.pools import POOLS
from ..analysis.variation import Variation, bodies_of
from ..callbacks import Callback, words_of
from .barriers import opens
from .calls import flattened

_LIGHT = 2**14  # elements, in all of a member's values
_MOST_WORDS = 2**30  # A message is one array of a kernel's.


class _Place(NamedTuple):
    """Whether only some members may get here, and whether it is inside a loop."""

    ragged: bool = False
    looped: bool = False


def hosted(
    closed: ClosedJaxpr, mapped: Mask, axis: AxisName, insist: bool
) -> ClosedJaxpr:
    """The member, with a `host_call` for each callback that a kernel is to make."""
    if not any(map(calls_host, closed.eqns)):
        return closed
    return _hosted(closed, mapped, axis, insist)


@_compat.weakref_lru_cache
def _hosted(
    closed: ClosedJaxpr, mapped: Mask, axis: AxisName, insist: bool
) -> ClosedJaxpr:
    return _Chooser(axis, insist, is_light(closed)).jaxpr(closed, mapped, _Place())


def hosted_alone(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same for a program that is no member, and makes each of its calls itself."""
    change = lambda e: [_host_call(e, Caller.EACH, e.outvars) if fits(e) else e]
    return with_callbacks(closed, change, lambda e: opens(e) and not is_guard(e))


def fits(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a callback of JAX's, whose values a message can hold."""
    if eqn.primitive.name not in CALLBACKS or not is_known(eqn.primitive):
        return False
    model = eqn.replace(primitive=host_call_p)
    if eqn.params.get("sharding") or _compiler.obstacle(model):
        return False
    operands, results = avals_of(eqn.invars), avals_of(eqn.outvars)
    empty = any(aval.dtype == jax.dtypes.float0 for aval in (*operands, *results))
    return not (empty or any(map(is_key, results))) and words_of(eqn) <= _MOST_WORDS


def _host_call(
    eqn: JaxprEqn, caller: Caller, outvars: Sequence[Var], batched: Mask | None = None
) -> JaxprEqn:
    # Even a pure callback may raise, so it keeps its place among the others.
    effects = frozenset(eqn.effects or [_compat.debug_effect])
    params = {
        "site": Callback(eqn, caller, batched),
        "caller": caller,
        "results": tuple(avals_of(outvars)),
        "effects": effects,
    }
    return eqn.replace(
        primitive=host_call_p, outvars=list(outvars), params=params, effects=effects
    )


def is_light(closed: ClosedJaxpr) -> bool:
    """Whether a member takes less time than one of its callbacks would."""
    made = avals_of(var for eqn in equations(closed.jaxpr) for var in eqn.outvars)
    loops = not primitives(closed.jaxpr).isdisjoint({"scan", "while"})
    return not loops and sum(getattr(aval, "size", 0) for aval in made) <= _LIGHT


def _observed(eqn: JaxprEqn, inputs: Sequence[Var]) -> list[JaxprEqn]:
    """A callback that is left to XLA, with operands that change no rounding."""
    made = [] if eqn.outvars else [v for v in variables(eqn.invars) if v not in inputs]
    copies = {var: Var(var.aval) for var in made}
    plain = {"primitive": observe_p, "params": {}, "effects": frozenset()}
    invars = [copies.get(a, a) if isinstance(a, Var) else a for a in eqn.invars]
    return [
        *(eqn.replace(invars=[a], outvars=[b], **plain) for a, b in copies.items()),
        eqn.replace(invars=invars),
    ]


class _Chooser:
    """Goes through a member in its order."""

    def __init__(self, axis: AxisName, insist: bool, light: bool) -> None:
        self.light = light
        self.variation, self.insist = Variation(axis, pooled=False), insist
        self.after_own = False  # whether members have made calls of their own by now

    def jaxpr(self, closed: ClosedJaxpr, mapped: Mask, place: _Place) -> ClosedJaxpr:
        flat = flattened(
            closed, lambda e: calls_host(e) or not POOLS.isdisjoint(primitives_in(e))
        )
        for_all, eqns = set(map(id, callbacks_for_all(flat.jaxpr))), []
        for eqn, ins, _ in self.variation.through(flat, mapped):
            if eqn.primitive.name in CONTROL_FLOW and opens(eqn) and calls_host(eqn):
                eqns.append(self.control(eqn, ins, place))
            elif not fits(eqn):
                eqns.append(eqn)
            elif is_meters_step(eqn):
                # It hands on the number of its bar, just to keep the calls in order.
                same = eqn.replace(primitive=copy_p, invars=eqn.invars[1:], params={})
                eqns += [_host_call(eqn, Caller.IN_RANGE, []), same]
            elif id(eqn) in for_all:
                eqns.append(eqn)
            else:
                new = self.callback(eqn, ins, place)
                eqns += _observed(eqn, flat.jaxpr.invars) if new is eqn else [new]
        jaxpr = flat.jaxpr
        return build(jaxpr, constants_of(flat), jaxpr.invars, eqns, jaxpr.outvars)

    def control(self, eqn: JaxprEqn, mapped: Mask, place: _Place) -> JaxprEqn:
        bodies, ragged = bodies_of(eqn, mapped, self.variation)
        loops = eqn.primitive.name != "cond"
        inside = _Place(place.ragged or ragged, place.looped or loops)
        new = {
            id(body): self.jaxpr(body, tuple(inputs), inside)
            for body, inputs in bodies
            if any(map(calls_host, body.eqns))
        }
        effects = frozenset(eqn.effects).union(*(x.effects for x in new.values()))
        params = map_children(eqn, lambda body: new.get(id(body), body))
        return eqn.replace(params=params, effects=effects)

    def callback(self, eqn: JaxprEqn, mapped: Mask, place: _Place) -> JaxprEqn:
        ordered = any(map(_compat.is_ordered, eqn.effects))
        if takes_batches(eqn) and any(mapped):
            # A block is a small batch, and outside a branch the callback may need all.
            in_blocks = self.insist and place.ragged
            return (
                _host_call(eqn, Caller.EACH, eqn.outvars, mapped) if in_blocks else eqn
            )
        if any(mapped) or (place.ragged and eqn.effects):
            self.after_own |= bool(eqn.effects)
            # As under vmap, members make this in their order. That takes one thread,
            # which a heavy member cannot afford, and outside a loop XLA costs nothing.
            if ordered and not (self.light or place.ragged or place.looped):
                return eqn
            return _host_call(eqn, Caller.EACH, eqn.outvars)
        # It is made once for all. The first member to get here would be ahead of the
        # others' earlier calls. In a loop that is allowed, rather than lose the lanes.
        waits = self.after_own and (ordered or not place.looped)
        if waits or eqn.outvars or not eqn.effects:
            return eqn
        return _host_call(eqn, Caller.FIRST, [])
