"""Differentiate plain vmap, for members that multiply by large shared weights.

A weight's gradient is then one matrix product, where a sum over members would need an
outer product for each. XLA's regions forfeit equal bits anyway.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from shardwise._compat import is_key_dtype, key_generator
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import has_effects, primitives_in, walk
from shardwise._regions import (
    collectives_of,
    disturbed_by_vmap,
    plan_for,
)

from ..devices.placement import without_sharded_types
from ..layout import Layout
from .custom_gradients import has_opaque_rules, has_shared_rules
from .hoisting import split_shared

# With more shared parameters than this, an outer product for each member is too dear.
_MANY = 1024
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
# vmap may still make a gradient for each member, as it does in Diffrax's loop. So it
# takes members in groups with about this many numbers, yet enough for a fast product.
_GROUP_NUMBERS = 1 << 24
_GROUP_MEMBERS = 64


def _parameters(jaxpr: ClosedJaxpr, layout: Layout, moving: Mask) -> int:
    avals: Any = jaxpr.in_avals
    return sum(a.size for a, t, m in zip(avals, moving, layout.mapped) if t and not m)


def better_left_to_jax(jaxpr: ClosedJaxpr, layout: Layout, moving: Mask) -> bool:
    """Whether many of the `moving` inputs are shared, and XLA runs the products."""
    if not layout.size:  # No member is there to take a shared result's cotangent.
        return True
    if has_opaque_rules(jaxpr):
        return True
    if layout.record or _parameters(jaxpr, layout, moving) <= _MANY:
        return False
    if disturbed_by_vmap(jaxpr.jaxpr):
        return False
    plan = plan_for(layout.job(jaxpr), layout.platform)
    return not plan.lanes or any(
        not _PRODUCTS.isdisjoint(primitives_in(eqn)) for eqn in plan.left_to_xla()
    )


def _independent(jaxpr: ClosedJaxpr, layout: Layout, moving: Mask) -> bool:
    """Whether a member's results are the same in any batch. rbg's draws are not."""
    atoms = (a for eqn in jaxpr.eqns for inner in walk(eqn) for a in inner.invars)
    dtypes = {getattr(atom.aval, "dtype", None) for atom in atoms} - {None}
    rbg = any(is_key_dtype(t) and key_generator(t).name.endswith("rbg") for t in dtypes)
    talking = has_shared_rules(jaxpr, layout, moving) or collectives_of(
        jaxpr.jaxpr, layout.axis
    )
    return all(layout.out_mapped) and not (rbg or talking or has_effects(jaxpr))


def _in_groups(
    jaxpr: ClosedJaxpr, layout: Layout, moving: Mask
) -> Callable[..., list[Any]]:
    mapped, size = layout.mapped, layout.size
    most = _GROUP_NUMBERS // max(_parameters(jaxpr, layout, moving), 1)
    most = max(most, _GROUP_MEMBERS)
    most *= layout.placement.devices if layout.placement else 1
    groups = -(-size // most)
    if (
        groups < 2
        or layout.platform != "cpu"
        or not _independent(jaxpr, layout, moving)
    ):
        return layout.job(jaxpr).as_vmap()
    each, left = divmod(size, groups)
    # Work on shared values alone is differentiated once, not once for each group.
    parts = split_shared(jaxpr, mapped, moving, layout.axis, size)
    inner = layout.replace(mapped=(False,) * parts.count + mapped)
    over = lambda n: inner.replace(size=n).job(parts.rest).as_vmap()

    def grouped(*args: Any) -> list[Any]:
        shared = list(compress(args, invert(mapped)))
        own, (once, _) = list(compress(args, mapped)), parts.shared_work(shared)
        run = lambda n: lambda rows: over(n)(*once, *merge(mapped, shared, rows))
        # A group takes members at a stride, so that it has some on each device.
        stacks = [x[left:].reshape(each, groups, *x.shape[1:]) for x in own]
        step = jax.checkpoint(run(each))  # pyright: ignore[reportPrivateImportUsage]
        outs = lax.scan(
            lambda _, rows: (None, step(rows)),
            None,
            [jnp.swapaxes(x, 0, 1) for x in stacks],
            length=groups,
        )[1]
        outs = [lax.collapse(jnp.swapaxes(x, 0, 1), 0, 2) for x in outs]
        if not left:
            return outs
        first = run(left)([x[:left] for x in own])
        return [jnp.concatenate(pair) for pair in zip(first, outs)]

    return grouped


def through_vmap(
    jaxpr: ClosedJaxpr, layout: Layout, moving: Mask
) -> Callable[..., list[Any]]:
    """The ensemble as plain JAX code, whose backward pass holds one group at a time."""
    return without_sharded_types(_in_groups(jaxpr, layout, moving), layout)
