"""Array primitives on complex operands, in terms of real ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from ..parameters import ANY_ORDER, accepts, in_own_precision
from .complex_arithmetic import parts
from .floats import INF
from .reductions import fold_axes, running
from .scalars import is_complex


def _reduction(
    combine: Callable[..., Array], identity: complex
) -> Callable[..., Array]:
    @accepts("out_sharding")
    def definition(z: Array, *, axes: tuple[int, ...]) -> Array:
        start = [np.asarray(identity, z.dtype)]
        return fold_axes(lambda a, b: [combine(a, b)], start, [z], axes)[0]

    return definition


def _cumulative(combine: Callable[..., Array]) -> Callable[..., Array]:
    def definition(z: Array, *, axis: int, reverse: bool) -> Array:
        return running(combine, z, axis, reverse)

    return definition


@accepts("out_sharding", precision=in_own_precision, reduction_order=ANY_ORDER)
def dot_general(
    z: Array, w: Array, *, dimension_numbers: Any, preferred_element_type: Any
) -> Array:
    """Up to four real products."""
    dtype = np.dtype(preferred_element_type or np.result_type(z.dtype, w.dtype))
    real = np.finfo(dtype).dtype

    def dot(x: Array, y: Array) -> Array:
        return lax.dot_general(x.astype(real), y.astype(real), dimension_numbers)

    if not is_complex(z):
        return lax.complex(dot(z, lax.real(w)), dot(z, lax.imag(w)))
    if not is_complex(w):
        return lax.complex(dot(lax.real(z), w), dot(lax.imag(z), w))
    a, b, c, d = lax.real(z), lax.imag(z), lax.real(w), lax.imag(w)
    return lax.complex(dot(a, c) - dot(b, d), dot(a, d) + dot(b, c))


@accepts("out_sharding", reduction_order=ANY_ORDER)
def reduce_sum(z: Array, *, axes: tuple[int, ...]) -> Array:
    return lax.complex(*(lax.reduce_sum(part, axes) for part in parts(z)))


def cumsum(z: Array, *, axis: int, reverse: bool) -> Array:
    return lax.complex(*(lax.cumsum(part, axis, reverse) for part in parts(z)))


reduce_prod = _reduction(lax.mul, 1)
reduce_max = _reduction(lax.max, -INF)
reduce_min = _reduction(lax.min, INF)
cumprod, cummax, cummin = map(_cumulative, (lax.mul, lax.max, lax.min))
