"""A member with its tangents, marked so that their transpose is vmap's."""

from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Var

from shardwise._compat import ad, extend_axis_env_nd, no_mesh, weakref_lru_cache
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.interpreter import rebind, run_jaxpr
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import children, map_children, primitives_in

from .custom_vjps import MixedRule
from .marks import for_first_member, on_tangent, own_p, unmarked, with_own_tangent
from .sharing import MOVES, Roles, Work, rewrite, sees_a_total, work_of


def _joining(work: Work) -> Mask:
    """The results in which a shared tangent becomes that of a member's own value.

    A product needs no mark, since its tangent reads the member's own factor.
    """
    joins = work.name in MOVES or (work.name == "cond" and not work.operands.own[0])
    joins = joins and any(work.operands.shared_moving)
    own, moving = work.results.own, work.results.moving
    return tuple(joins and all(bits) for bits in zip(own, moving))


def _entering(work: Work) -> Mask:
    """The shared, moving operands that start a scan's carry of own values."""
    if work.name != "scan":
        return (False,) * len(work.eqn.invars)
    ((_, inside),) = work.bodies()
    return tuple(map(all, zip(work.operands.shared_moving, inside.own)))


def _has_rules(work: Work) -> bool:
    return any(work.operands.moving) and "custom_vjp_call" in primitives_in(work.eqn)


def _bodies(work: Work) -> list[tuple[ClosedJaxpr, Roles]]:
    # An inner ensemble marks its own member, when it is differentiated in turn.
    is_open = any(work.operands.moving) and work.name != "ensemble"
    return work.bodies() if is_open else []


@weakref_lru_cache
def _needs_marks(closed: ClosedJaxpr, roles: Roles) -> bool:
    return any(
        _has_rules(work)
        or any(_joining(work) + _entering(work))
        or any(_needs_marks(*body) for body in _bodies(work))
        for work in work_of(closed, roles)
    )


def _custom_vjp(work: Work, args: list[Array]) -> Sequence[Array]:
    eqn = work.eqn
    invars = [Var(atom.aval) for atom in eqn.invars]
    outvars = [Var(var.aval) for var in eqn.outvars]
    copy = eqn.replace(invars=[*invars], outvars=outvars)
    alone = build(children(eqn)[0], {}, invars, [copy], outvars)
    return MixedRule(alone, work.operands, work.results.own)(args)


def _ensemble(work: Work, args: list[Array]) -> Sequence[Array]:
    eqn, roles = work.eqn, work.operands
    if not sees_a_total(work):  # Keep its rules out of our shared work.
        return rebind(eqn, list(map(with_own_tangent, args)))
    # Its rules need a sum over both levels of members. As vmap, it has only ours.
    job = eqn.params["layout"].job(eqn.params["jaxpr"])
    plain = roles.trace(job.as_vmap(), (atom.aval for atom in eqn.invars))
    return run_jaxpr(_marked(plain, roles), *args)


def _linear_solve(work: Work, args: list[Array]) -> Sequence[Array]:
    """Only the product is differentiated: by its constants, at the solution."""
    params, roles = work.eqn.params, work.operands
    product, count = params["jaxprs"].matvec, params["const_lengths"].matvec
    width = len(product.in_avals) - count
    own = roles.own[:count] + (True,) * width
    product = _marked(
        product, roles.given(own, roles.moving[:count] + (False,) * width)
    )
    return rebind(work.eqn, args, jaxprs=params["jaxprs"]._replace(matvec=product))


# For equations that hold a `custom_vjp`, and have some values that vary.
_RULES = {
    "custom_vjp_call": _custom_vjp,
    "custom_linear_solve": _linear_solve,
    "ensemble": _ensemble,
}


def _mark(work: Work, args: list[Array]) -> Sequence[Array]:
    eqn, axis = work.eqn, work.operands.axis
    if _has_rules(work) and not any(work.operands.own + work.results.own):
        # Going backward: sum the cotangents, apply the rule, and keep one member's.
        args = [on_tangent(for_first_member, x, axis) for x in args]
        return [on_tangent(lax.psum, x, axis) for x in rebind(eqn, args)]
    if _has_rules(work) and work.name in _RULES:
        return _RULES[work.name](work, args)
    owned = lambda xs, mask: [own_p.bind(x) if bit else x for x, bit in zip(xs, mask)]
    inside = [roles for _, roles in _bodies(work)]  # Branches all take the same roles.
    params = map_children(eqn, lambda body: _marked(body, inside[0])) if inside else {}
    return owned(rebind(eqn, owned(args, _entering(work)), **params), _joining(work))


def _marked(closed: ClosedJaxpr, roles: Roles) -> ClosedJaxpr:
    """`closed`, with the same results, to be differentiated as it is under vmap."""
    return rewrite(closed, roles, _mark) if _needs_marks(closed, roles) else closed


@weakref_lru_cache
def with_tangents(closed: ClosedJaxpr, roles: Roles) -> tuple[ClosedJaxpr, Mask]:
    """The member with its tangents, and which of its results have one."""
    if roles.size > 1:  # One member's share is the total.
        closed = _marked(closed, roles._replace(as_vmap=True))
    with no_mesh(), extend_axis_env_nd([(roles.axis, roles.size)]):
        both, moved = ad.jvp_jaxpr(closed, roles.moving, False)
        return unmarked(both), tuple(moved)
