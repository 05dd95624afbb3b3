"""vmap of an ensemble, which is also how one ensemble runs inside another."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr
from jax.interpreters import batching

from shardwise._compat import NamedAxisEffect
from shardwise._compiler import MAX_MEMBERS
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.tracing import retrace, struct
from shardwise._jaxpr.types import AxisName, avals_of, is_inexact
from shardwise._regions import DEPENDENCE, collectives_of

from ..keys import unused
from ..layout import Layout
from ..primitive import bind, ensemble_p
from .autodiff import Roles, needs_totals

# An ensemble this large fills the lanes of a few cores by itself.
_FULL = 256
# The most numbers that are copied to make one large ensemble of many small ones.
_MOST_COPIED = 1 << 26


class _VmapAxis(Protocol):
    """What JAX tells a batching rule about the axis that vmap adds."""

    name: AxisName
    size: int
    explicit_mesh_axis: AxisName


def _for_each_member(x: Array, layout: Layout) -> Array:
    """Copies of a shared value, whose cotangents have the same sum on any layout."""
    copy = lambda x: lax.broadcast(x, (layout.size,))
    if not is_inexact(x):
        return copy(x)

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Array, Array]:
        avals = list(map(jax.typeof, tangents))
        identity = retrace(lambda x: [x], avals, layout.axis, layout.size)
        spread = layout.replace(
            mapped=(False,), out_mapped=(True,), record=False, sites=None, tangents=()
        )
        return copies(*primals), bind(identity, spread, tangents)[0]

    copies = jax.custom_jvp(copy)
    copies.defjvp(rule)
    return copies(x)


def _flattened(
    jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Array], batched: Mask, count: int
) -> list[Array]:
    """One ensemble with a member for each pair of indices."""

    def flatten(x: Array, outer: bool, inner: bool) -> Array:
        if not (outer or inner):
            return x
        if not outer:
            x = lax.broadcast(x, (count,))
        if not inner:
            x = jnp.swapaxes(_for_each_member(x, layout), 0, 1)
        return lax.collapse(x if inner else unused(x), 0, 2)

    mapped = tuple(map(any, zip(batched, layout.mapped)))
    large = layout.replace(size=count * layout.size, mapped=mapped)
    outs = bind(jaxpr, large, list(map(flatten, args, batched, layout.mapped)))
    return [x.reshape(count, layout.size, *x.shape[1:]) for x in outs]


def _in_turn(
    jaxpr: ClosedJaxpr, layout: Layout, args: Sequence[Array], batched: Mask
) -> list[Array]:
    """One ensemble after another."""
    shared = list(compress(args, invert(batched)))
    each = lambda own: bind(jaxpr, layout, merge(batched, map(unused, shared), own))
    return lax.map(each, list(compress(args, batched)))


def _inside(
    jaxpr: ClosedJaxpr,
    layout: Layout,
    args: Sequence[Array],
    batched: Mask,
    axis: _VmapAxis,
) -> list[Array]:
    """One ensemble whose member is vmapped."""
    member = jax.vmap(
        lambda *args: run_jaxpr(jaxpr, *args),
        in_axes=tuple(0 if bit else None for bit in batched),
        axis_name=axis.name,
        axis_size=axis.size,
    )
    in_avals = avals_of(jaxpr.jaxpr.invars)
    avals = [
        struct(a, (axis.size, *a.shape)) if b else a for a, b in zip(in_avals, batched)
    ]
    args = [
        unused(jnp.swapaxes(x, 0, 1)) if outer and inner else x
        for x, outer, inner in zip(args, batched, layout.mapped)
    ]
    outs = bind(retrace(member, avals, layout.axis, layout.size), layout, args)
    return [
        unused(jnp.swapaxes(x, 0, 1)) if m else x
        for x, m in zip(outs, layout.out_mapped)
    ]


def _differentiated_inside(
    quick: Callable[..., list[Array]],
    inside: Callable[..., list[Array]],
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> Callable[..., list[Array]]:
    """`quick`, unless that would transpose shared work for each copy or turn."""
    is_needed = lambda moving: needs_totals(jaxpr, Roles.of(layout, moving))

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        moving = [type(t) is not SymbolicZero for t in tangents]
        f = inside if is_needed(moving) else quick
        g = lambda *xs: f(*merge(moving, compress(primals, invert(moving)), xs))
        return jax.jvp(g, [*compress(primals, moving)], [*compress(tangents, moving)])

    if not is_needed(map(is_inexact, jaxpr.in_avals)):
        return quick
    f = jax.custom_jvp(quick)
    f.defjvp(rule, symbolic_zeros=True)
    return f


def _led_by(x: Array, mesh_axes: AxisName) -> Array:
    """Reshard `x` so that its leading axis, and no other, lies along `mesh_axes`."""
    sharding = jax.typeof(x).sharding.update(spec=jax.sharding.PartitionSpec(mesh_axes))
    return jax.sharding.reshard(x, sharding)


def _batch(
    axis: _VmapAxis,
    args: Sequence[Array],
    dims: Sequence[int | None],
    *,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> tuple[list[Array], list[int | None]]:
    batched = tuple(dim is not None for dim in dims)
    args = [unused(jnp.moveaxis(x, dim, 0)) if dim else x for x, dim in zip(args, dims)]
    # The loop of `_in_turn` cannot run along a sharded axis.
    if axis.explicit_mesh_axis:
        args = [_led_by(x, None) if bit else x for x, bit in zip(args, batched)]
    independent = all(layout.out_mapped) and not collectives_of(
        jaxpr.jaxpr, layout.axis
    )
    in_avals = avals_of(jaxpr.jaxpr.invars)
    copied = sum(a.size for a, b, m in zip(in_avals, batched, layout.mapped) if b != m)
    typed = layout.placement and layout.placement.is_typed  # Reshapes need a spec.
    pairs = axis.size * layout.size
    cheap = pairs <= MAX_MEMBERS and copied * pairs <= _MOST_COPIED and not typed
    talking = axis.name != layout.axis and NamedAxisEffect(axis.name) in jaxpr.effects
    # As under `jacfwd`: the values, and so the member's callbacks, are wanted once.
    directions = axis.size and set(compress(layout.tangents, batched)) == {True}
    inside = lambda *args: _inside(jaxpr, layout, args, batched, axis)
    if talking or directions:
        outs = inside(*args)
    elif not any(batched):
        outs = ensemble_p.bind(*args, jaxpr=jaxpr, layout=layout)
        return outs, [None] * len(outs)
    else:
        if independent and cheap and layout.size < _FULL:
            quick = lambda *args: _flattened(jaxpr, layout, args, batched, axis.size)
        else:
            quick = lambda *args: _in_turn(jaxpr, layout, args, batched)
        outs = _differentiated_inside(quick, inside, jaxpr, layout)(*args)
    if axis.explicit_mesh_axis:
        outs = [_led_by(x, axis.explicit_mesh_axis) for x in outs]
    if directions and not talking:  # JAX 0.10's `jacfwd` refuses batched values.
        moved = DEPENDENCE(jaxpr, batched)
        outs = [x if bit else x[0] for x, bit in zip(outs, moved)]
        return outs, [0 if bit else None for bit in moved]
    return outs, [0] * len(outs)


batching.fancy_primitive_batchers[ensemble_p] = _batch
