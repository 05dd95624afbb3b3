"""The `draw` primitive: an array whose elements each come from their own index.

`element(index, *values)` is one element's jaxpr. Each operand has an axis for each
axis of `shape`, of the same length or of length one, and then the axes of one value.
The first `batch` axes come from `vmap`, and do not count towards `index`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from shardwise import _compiler
from shardwise._compat import apply_primitive, auto_insert_reshard, no_mesh
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.tracing import struct
from shardwise._jaxpr.types import Aval, avals_of

from . import execution

draw_p = Primitive("draw")
draw_p.multiple_results = True
draw_p.def_impl(functools.partial(apply_primitive, draw_p))
mlir.register_lowering(draw_p, execution.lower)
_compiler.expand(draw_p)(execution.in_sequence)


def like(x: ArrayLike, rank: int | None = None) -> jax.ShapeDtypeStruct:
    """The type of `x`, or of its last `rank` axes, without a mesh."""
    aval = jax.typeof(x)
    return struct(aval, None if rank is None else aval.shape[aval.ndim - rank :])


def draw(
    element: Callable[..., Array],
    shape: tuple[int, ...],
    operands: Sequence[Array],
    ranks: Sequence[int] | None = None,
) -> Array:
    """The array of `element(index, *values)` for each flat uint32 index of `shape`.

    One value is the last `ranks[i]` axes of operand `i`, by default none. The
    operands' other axes are broadcast against `shape`.
    """
    ranks = ranks or [0] * len(operands)
    types = map(like, operands, ranks)
    with no_mesh():
        jaxpr = jax.make_jaxpr(element)(jax.ShapeDtypeStruct((), np.uint32), *types)
    aligned = [
        x.reshape((1,) * (len(shape) + rank - x.ndim) + x.shape)
        for x, rank in zip(operands, ranks)
    ]
    (result,) = draw_p.bind(
        *auto_insert_reshard(*aligned),
        element=jaxpr,
        shape=shape,
        batch=0,
        settings=_compiler.current_settings(),
    )
    return result


@draw_p.def_abstract_eval
def _abstract_eval(
    key: Aval, *_: Aval, element: ClosedJaxpr, shape: tuple[int, ...], **__: object
) -> list[Aval]:
    # From the key's type, a result has the operands' mesh and their varying axes.
    def result(value: Aval) -> Aval:
        full = (*shape, *value.shape)
        sharding = key.sharding.update(spec=jax.P(*[None] * len(full)))
        return key.update(shape=full, dtype=value.dtype, sharding=sharding)

    return list(map(result, avals_of(element.jaxpr.outvars)))


def _batch(
    args: Sequence[Array],
    axes: Sequence[int | None],
    *,
    shape: tuple[int, ...],
    batch: int,
    **params: object,
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
    leading = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes)
    ]
    results = draw_p.bind(*leading, shape=(size, *shape), batch=batch + 1, **params)
    return results, [0] * len(results)


batching.primitive_batchers[draw_p] = _batch


@functools.lru_cache(maxsize=256)
def _with_slopes(element: ClosedJaxpr, moving: tuple[int, ...]) -> ClosedJaxpr:
    """An element's results, then their derivatives by each moving scalar value."""

    def results_and_slopes(index: Array, *values: Array) -> list[Array]:
        def vary(i: int, value: Array) -> list[Array]:
            return run_jaxpr(element, index, *values[:i], value, *values[i + 1 :])

        pairs = [
            jax.jvp(
                functools.partial(vary, i), (values[i],), (jnp.ones_like(values[i]),)
            )
            for i in moving
        ]
        return [*pairs[0][0], *(slope for _, slopes in pairs for slope in slopes)]

    with no_mesh():
        return jax.make_jaxpr(results_and_slopes)(*element.in_avals)


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    element: ClosedJaxpr,
    shape: tuple[int, ...],
    **params: object,
) -> tuple[list[Array], Sequence[Array | ad.Zero]]:
    moving = {
        i: t
        for i, t in enumerate(tangents)
        if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0
    }
    bind = functools.partial(draw_p.bind, *primals, shape=shape, **params)
    outputs = avals_of(element.jaxpr.outvars)
    if not moving or not all(jnp.issubdtype(a.dtype, jnp.floating) for a in outputs):
        results = bind(element=element)
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    if any(primals[i].ndim > len(shape) for i in moving):
        raise NotImplementedError("`draw` has derivatives by scalar values only.")
    count = len(outputs)
    # The tangents stay outside the draw, so it needs no rule for transposing.
    both = bind(element=_with_slopes(element, tuple(moving)))
    results, slopes = both[:count], both[count:]

    def tangent(slopes: Sequence[Array]) -> Array:
        terms = (s * t.astype(s.dtype) for s, t in zip(slopes, moving.values()))
        return functools.reduce(jnp.add, terms)

    return results, [tangent(slopes[i::count]) for i in range(count)]


ad.primitive_jvps[draw_p] = _jvp
