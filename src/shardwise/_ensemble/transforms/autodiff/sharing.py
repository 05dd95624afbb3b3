"""Which of a member's values are its own, and which have tangents.

A value that has a tangent is *moving*. Work that scales moving values which all members
share is *shared work*. Under vmap it is transposed once, after the sum over members.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise._compat import CustomVJPTraced, weakref_lru_cache
from shardwise._jaxpr.interpreter import evaluate
from shardwise._jaxpr.masks import Mask, invert
from shardwise._jaxpr.nesting import find, primitives, primitives_in
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import Atom, AxisName, avals_of, is_inexact
from shardwise._regions import DEPENDENCE, Variation

from ...layout import Layout
from .marks import own_p

_V = TypeVar("_V")

# These only move and add numbers, so a sum over members may as well come after them.
MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "tile"}
    | {"slice", "dynamic_slice", "gather", "split", "unstack", "stack", "concatenate"}
    | {"pad", "dynamic_update_slice", "scatter", "scatter-add", "select_n", "name"}
    | {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "stop_gradient"}
    | {"real", "imag", "conj", "complex", "sharding_constraint", "reshard"}
)


class _Ownership(Variation):
    """What varies, or is marked as though it did."""

    def other(self, eqn: JaxprEqn, ins: list[bool], control: bool) -> list[bool]:
        return [True] if eqn.primitive is own_p else super().other(eqn, ins, control)


class Roles(NamedTuple):
    """What the inputs of a jaxpr are, among `size` members along `axis`.

    Attributes:
        own: Which differ between members.
        moving: Which have tangents or, in a linear jaxpr, are tangents.
        as_vmap: Judge Equinox's `unvmap_*` as vmap does, to give a rule what it would.
    """

    own: Mask
    moving: Mask
    axis: AxisName
    size: int
    as_vmap: bool = False

    @classmethod
    def of(cls, layout: Layout, moving: Iterable[bool]) -> "Roles":
        return cls(layout.mapped, tuple(moving), layout.axis, layout.size)

    @property
    def variation(self) -> Variation:
        # A shared value that has passed a member's `error_if` is still shared work's.
        return _Ownership(self.axis, pooled=self.as_vmap, unchecked=not self.as_vmap)

    @property
    def shared_moving(self) -> Mask:
        return tuple(map(all, zip(invert(self.own), self.moving)))

    def given(self, own: Iterable[bool], moving: Iterable[bool]) -> "Roles":
        """The roles of another jaxpr's inputs, among the same members."""
        return self._replace(own=tuple(own), moving=tuple(moving))

    def trace(self, f: Callable[..., object], avals: Iterable[object]) -> ClosedJaxpr:
        return retrace(f, avals, self.axis, self.size)


class Work(NamedTuple):
    """An equation, with the roles of its operands and of its results."""

    eqn: JaxprEqn
    operands: Roles
    results: Roles

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_shared(self) -> bool:
        """Whether it involves shared values alone. A collective counts as an effect."""
        return not (any(self.operands.own + self.results.own) or self.eqn.effects)

    @property
    def is_shared_ensemble(self) -> bool:
        """Whether it is an ensemble that is one piece of work to all of our members."""
        return self.name == "ensemble" and not any(self.operands.own)

    def bodies(self) -> list[tuple[ClosedJaxpr, Roles]]:
        """The jaxprs of a call, scan, shared cond or inner ensemble, with roles."""
        eqn, roles = self.eqn, self.operands
        if self.name == "ensemble":  # Only what neither level maps is shared.
            inner = Roles.of(eqn.params["layout"], roles.moving)
            own = tuple(map(any, zip(roles.own, inner.own)))
            inner = inner._replace(own=own, as_vmap=roles.as_vmap)
            return [(eqn.params["jaxpr"], inner)]
        owned = roles.variation.inside(eqn, roles.own)
        pairs = zip(owned, DEPENDENCE.inside(eqn, roles.moving))
        return [(body, roles.given(own, moving)) for (body, own), (_, moving) in pairs]

    def scales_shared_values(self) -> bool:
        """Whether it, or work inside it, does more than move shared tangents."""
        if not any(self.results.moving):
            return False
        if not self.is_shared_ensemble and (bodies := self.bodies()):
            return any(has_shared_work(*body) for body in bodies)
        if self.name == "convert_element_type":  # A share may not fit a narrow type.
            before, after = avals_of([*self.eqn.invars, *self.eqn.outvars])
            return self.is_shared and before.dtype != after.dtype
        return self.is_shared and self.name not in MOVES


def _floats(atoms: Sequence[Atom], mask: Mask) -> Mask:
    return tuple(bit and is_inexact(atom.aval) for atom, bit in zip(atoms, mask))


def work_of(closed: ClosedJaxpr, roles: Roles) -> Iterator[Work]:
    owned = roles.variation.through(closed, roles.own)
    moved = DEPENDENCE.through(closed, roles.moving)
    for (eqn, own, own_results), (_, moving, moving_results) in zip(owned, moved):
        # A predicate may depend on a moving value, but has no tangent itself.
        operands = roles.given(own, _floats(eqn.invars, moving))
        results = roles.given(own_results, _floats(eqn.outvars, moving_results))
        yield Work(eqn, operands, results)


def evaluate_work(
    closed: ClosedJaxpr,
    roles: Roles,
    args: Sequence[_V],
    rule: Callable[[Work, list[_V]], Sequence[_V]],
) -> list[_V]:
    """`evaluate`, for a rule that needs the roles of each equation's values."""
    works = {id(work.eqn): work for work in work_of(closed, roles)}
    return evaluate(closed, args, lambda eqn, values: rule(works[id(eqn)], values))


def rewrite(
    closed: ClosedJaxpr,
    roles: Roles,
    rule: Callable[[Work, list[Array]], Sequence[Array]],
) -> ClosedJaxpr:
    """Trace `closed` again by `rule`."""
    again = lambda *args: evaluate_work(closed, roles, args, rule)
    return roles.trace(again, closed.in_avals)


@weakref_lru_cache
def has_shared_work(closed: ClosedJaxpr, roles: Roles) -> bool:
    return any(map(Work.scales_shared_values, work_of(closed, roles)))


def has_custom_vjp(closed: ClosedJaxpr) -> bool:
    return "custom_vjp_call" in primitives(closed.jaxpr)


def has_opaque_rules(closed: ClosedJaxpr) -> bool:
    """Whether it has a `custom_vjp` of `jax_custom_vjp3`, whose body is hidden."""
    calls = find(closed.jaxpr, {"call_hi_primitive"})
    return any(isinstance(x, CustomVJPTraced) for e in calls for x in e.params.values())


def sees_a_total(work: Work) -> bool:
    """Whether a `custom_vjp` in `work` may need the sum of members' cotangents."""
    if "custom_vjp_call" not in primitives_in(work.eqn):
        return False
    if bodies := work.bodies():
        return any(any(map(sees_a_total, work_of(*body))) for body in bodies)
    _, operands, results = work
    # A `custom_jvp` or a linear solve may pass one any of its shared operands.
    is_opaque = work.name not in ("custom_vjp_call", "cond")
    return (
        not any(operands.own + results.own)
        or any(results.shared_moving)
        or (is_opaque and any(operands.shared_moving))
    )


def has_shared_rules(closed: ClosedJaxpr, roles: Roles) -> bool:
    works = work_of(closed, roles._replace(as_vmap=True))
    return has_opaque_rules(closed) or (
        has_custom_vjp(closed) and any(map(sees_a_total, works))
    )


def needs_totals(closed: ClosedJaxpr, roles: Roles) -> bool:
    """Whether the gradient would change if the members were differentiated in parts."""
    return has_shared_work(closed, roles) or has_shared_rules(closed, roles)
