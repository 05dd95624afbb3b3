"""Array primitives on complex operands, in terms of real ones."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jax import Array, lax

from ...registry import ANY_ORDER, Numbers, compound, harmless, in_own_precision
from ..arrays.reductions import fold_axes, running
from ..floats import INF, typed
from ..scalars import is_complex
from .arithmetic import parts

_on_complex = partial(compound, on=Numbers.COMPLEX)


@_on_complex(
    "dot_general",
    accepts=harmless(
        "out_sharding", precision=in_own_precision, reduction_order=ANY_ORDER
    ),
)
def dot_general(
    z: Array,
    w: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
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
    (a, b), (c, d) = parts(z), parts(w)
    return lax.complex(dot(a, c) - dot(b, d), dot(a, d) + dot(b, c))


@_on_complex("reduce_sum", accepts=harmless("out_sharding", reduction_order=ANY_ORDER))
def reduce_sum(z: Array, *, axes: tuple[int, ...]) -> Array:
    return lax.complex(*(lax.reduce_sum(part, axes) for part in parts(z)))


@_on_complex("cumsum")
def cumsum(z: Array, *, axis: int, reverse: bool) -> Array:
    return lax.complex(*(lax.cumsum(part, axis, reverse) for part in parts(z)))


def _define_totals(name: str, combine: Callable[..., Array], identity: float) -> None:
    @_on_complex(f"reduce_{name}", accepts=harmless("out_sharding"))
    def _(z: Array, *, axes: tuple[int, ...]) -> Array:
        start = [typed(identity, z.dtype)]
        return fold_axes(lambda a, b: [combine(a, b)], start, [z], axes)[0]

    @_on_complex(f"cum{name}")
    def _(z: Array, *, axis: int, reverse: bool) -> Array:
        return running(combine, z, axis, reverse)


_define_totals("prod", lax.mul, 1)
_define_totals("max", lax.max, -INF)
_define_totals("min", lax.min, INF)
