"""Differentiate plain vmap, for members that multiply by large shared weights.

A weight's gradient is then one matrix product, where a sum over members would need an
outer product for each. That forfeits equal bits, which `backend="lanes"` keeps.
"""

from collections.abc import Callable
from itertools import compress

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import equations, has_effects, primitives_in
from shardwise._jaxpr.types import avals_of, is_rbg
from shardwise._regions import collectives_of, disturbed_by_vmap, plan_for
from shardwise._regions.analysis.products import PRODUCTS, is_large_product

from ...devices.placement import without_sharded_types
from ...layout import Layout
from ...strays import has_stray_loop, refuse_stray_callbacks
from .hoisting import split_shared
from .sharing import Roles, has_opaque_rules, has_shared_rules

# With more shared parameters than this, an outer product for each member is too dear.
_MANY = 1024
# vmap may still make a gradient for each member, as it does in Diffrax's loop. So it
# takes members in groups with about this many numbers, yet enough for a fast product.
_GROUP_NUMBERS = 1 << 24
_GROUP_MEMBERS = 64


def _parameters(jaxpr: ClosedJaxpr, roles: Roles) -> int:
    shared = compress(avals_of(jaxpr.jaxpr.invars), roles.shared_moving)
    return sum(aval.size for aval in shared)


def better_left_to_jax(jaxpr: ClosedJaxpr, layout: Layout, moving: Mask) -> bool:
    """Whether many of the `moving` inputs are shared, and meet large products."""
    # Without members, none is there to take a shared result's cotangent.
    if not layout.size or has_opaque_rules(jaxpr):
        return True
    if layout.record or _parameters(jaxpr, Roles.of(layout, moving)) <= _MANY:
        return False
    if disturbed_by_vmap(jaxpr.jaxpr):
        return False
    plan = plan_for(layout.job(jaxpr), layout.platform)
    products = (PRODUCTS & primitives_in(eqn) for eqn in plan.left_to_xla())
    large = layout.backend == "auto" and any(
        map(is_large_product, equations(jaxpr.jaxpr))
    )
    is_faster = large or not plan.lanes or any(products)
    return is_faster and not has_stray_loop(jaxpr, layout.mapped, layout.axis)


def _independent(jaxpr: ClosedJaxpr, layout: Layout, roles: Roles) -> bool:
    """Whether a member's results are the same in any batch. rbg's draws are not."""
    avals = (aval for eqn in equations(jaxpr.jaxpr) for aval in avals_of(eqn.invars))
    return all(layout.out_mapped) and not (
        has_effects(jaxpr)
        or collectives_of(jaxpr.jaxpr, layout.axis)
        or has_shared_rules(jaxpr, roles)
        or any(is_rbg(getattr(aval, "dtype", None)) for aval in avals)
    )


def _in_groups(
    jaxpr: ClosedJaxpr, layout: Layout, roles: Roles
) -> Callable[..., list[Array]]:
    most = max(_GROUP_NUMBERS // max(_parameters(jaxpr, roles), 1), _GROUP_MEMBERS)
    groups, mapped = -(-layout.size // (most * layout.devices)), layout.mapped
    if groups < 2 or layout.platform != "cpu" or not _independent(jaxpr, layout, roles):
        return layout.job(jaxpr).as_vmap()
    each, left = divmod(layout.size, groups)
    # Shared work is differentiated once, not once for each group.
    halves = split_shared(jaxpr, roles)
    inner = layout.replace(mapped=(False,) * len(halves.handed) + mapped)
    over = lambda n: inner.replace(size=n).job(halves.rest).as_vmap()

    def grouped(*args: Array) -> list[Array]:
        shared = list(compress(args, invert(mapped)))
        own, (once, _) = list(compress(args, mapped)), halves.shared_work(shared)
        run = lambda n: lambda rows: over(n)(*once, *merge(mapped, shared, rows))
        # A group takes members at a stride, so that it has some on each device.
        stacks = [x[left:].reshape(each, groups, *x.shape[1:]) for x in own]
        step = jax.checkpoint(run(each))
        _, outs = lax.scan(
            lambda _, rows: (None, step(rows)),
            None,
            [jnp.swapaxes(x, 0, 1) for x in stacks],
            length=groups,
        )
        outs = [lax.collapse(jnp.swapaxes(x, 0, 1), 0, 2) for x in outs]
        if not left:
            return outs
        first = run(left)([x[:left] for x in own])
        return [jnp.concatenate(pair) for pair in zip(first, outs)]

    return grouped


def _in_turn(jaxpr: ClosedJaxpr, layout: Layout) -> Callable[..., list[Array]]:
    """One member after another, so that each makes only its own callbacks."""
    mapped = layout.mapped

    def run(*args: Array) -> list[Array]:
        shared, own = (list(compress(args, bits)) for bits in (invert(mapped), mapped))
        step = lambda _, rows: (None, run_jaxpr(jaxpr, *merge(mapped, shared, rows)))
        _, outs = lax.scan(step, None, own, length=layout.size)
        return [x if bit else x[0] for x, bit in zip(outs, layout.out_mapped)]

    return run


def through_vmap(
    jaxpr: ClosedJaxpr, layout: Layout, moving: Mask
) -> Callable[..., list[Array]]:
    """The ensemble as plain JAX code, whose backward pass holds one group at a time."""
    if layout.size and has_effects(jaxpr) and disturbed_by_vmap(jaxpr.jaxpr):
        if not collectives_of(jaxpr.jaxpr, layout.axis):
            return without_sharded_types(_in_turn(jaxpr, layout), layout)
        reason = "it is differentiated, with `jax_custom_vjp3` and a collective"
        refuse_stray_callbacks(jaxpr, layout.mapped, layout.axis, reason)
    grouped = _in_groups(jaxpr, layout, Roles.of(layout, moving))
    return without_sharded_types(grouped, layout)
