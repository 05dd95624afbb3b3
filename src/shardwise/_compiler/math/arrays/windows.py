"""Pooling and its derivatives.

All loop over the offsets within a window. Each step is a whole-array operation on the
elements that lie at that offset in every window.
"""

import math
from collections.abc import Callable, Sequence
from typing import NotRequired, TypedDict, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from shardwise._jaxpr.types import AnyJaxpr

from ...registry import among, compound, harmless
from ..floats import INF, typed, where
from ..scalars import is_complex
from ..workspace import Index, Variable, Workspace, int32
from .reductions import as_function

UNROLLED = 9
_S = TypeVar("_S")
Sizes = Sequence[int]


class Pooling(TypedDict):
    """The parameters that all pooling primitives share."""

    window_dimensions: Sizes
    window_strides: Sizes
    padding: Sequence[tuple[int, int]]
    base_dilation: NotRequired[Sizes]
    window_dilation: NotRequired[Sizes]


class Windows:
    """Where the windows over an array of some shape lie."""

    def __init__(
        self,
        shape: Sizes,
        window_dimensions: Sizes,
        window_strides: Sizes,
        padding: Sequence[tuple[int, int]],
        base_dilation: Sizes | None = None,
        window_dilation: Sizes | None = None,
    ):
        ones = (1,) * len(shape)
        self.window, self.strides = tuple(window_dimensions), tuple(window_strides)
        self.dilation = window_dilation or ones
        self.padding = [
            (*ends, d - 1) for ends, d in zip(padding, base_dilation or ones)
        ]
        self.padded_shape = tuple(
            low + high + n + max(n - 1, 0) * gap
            for n, (low, high, gap) in zip(shape, self.padding)
        )
        self.shape = tuple(
            max((n - (w - 1) * d - 1) // s + 1, 0)
            for n, w, d, s in zip(
                self.padded_shape, self.window, self.dilation, self.strides
            )
        )
        self.extent = [(n - 1) * s + 1 for n, s in zip(self.shape, self.strides)]

    def pad(self, x: Array, fill: Array | float) -> Array:
        return lax.pad(x, typed(fill, x.dtype), self.padding)

    def corner(self, offset: Index) -> list[Index]:
        """The first window's element at a flat offset."""
        corner = []
        for size, dilation in zip(self.window[::-1], self.dilation[::-1]):
            if isinstance(offset, int):
                offset, position = divmod(offset, size)
            elif size == 1:
                position = 0
            else:
                offset, position = (
                    lax.div(offset, int32(size)),
                    lax.rem(offset, int32(size)),
                )
            corner.append(position * dilation)
        return corner[::-1]

    def span(self, padded: Array, offset: Index) -> Array:
        """From the first window's element at `offset` to the last window's."""
        corner = self.corner(offset)
        if isinstance(offset, int):
            first = list(map(int, corner))
            return lax.slice(padded, first, [i + n for i, n in zip(first, self.extent)])
        return lax.dynamic_slice(
            padded, [*map(int32, corner)], self.extent, allow_negative_indices=False
        )

    def elements(self, padded: Array, offset: Index) -> Array:
        """Each window's element at `offset`."""
        span = self.span(padded, offset)
        return lax.slice(span, (0,) * span.ndim, span.shape, self.strides)

    def fold(self, step: Callable[[_S, Index], _S], start: _S) -> _S:
        """Apply `step(state, offset)` for every offset."""
        count = math.prod(self.window) if math.prod(self.shape) else 0
        # A total starts from zero in XLA too, so the graph must not drop that sum.
        unknown = lambda x: lax.complex(x.real, x.imag) if is_complex(x) else x
        state = Variable(jax.tree.map(unknown, start))

        @Workspace(unrolled=count <= UNROLLED).loop(0, count, state)
        def _(offset: Index) -> None:
            state.value = step(state.value, offset)

        return state.value


def _extreme(dtype: np.dtype, highest: bool) -> float:
    if dtype == np.bool_:
        return highest
    if np.issubdtype(dtype, np.integer):
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return INF if highest else -INF


def _pool(
    combine: Callable[..., Array], x: Array, identity: float, pooling: Pooling
) -> Array:
    windows = Windows(x.shape, **pooling)
    padded = windows.pad(x, identity)
    return windows.fold(
        lambda total, offset: combine(total, windows.elements(padded, offset)),
        lax.full(windows.shape, np.asarray(identity, x.dtype)),
    )


@compound("reduce_window_sum")
def reduce_window_sum(x: Array, **pooling: Unpack[Pooling]) -> Array:
    return _pool(lax.add, x, 0, pooling)


@compound("reduce_window_max")
def reduce_window_max(x: Array, **pooling: Unpack[Pooling]) -> Array:
    return _pool(lax.max, x, _extreme(x.dtype, highest=False), pooling)


@compound("reduce_window_min")
def reduce_window_min(x: Array, **pooling: Unpack[Pooling]) -> Array:
    return _pool(lax.min, x, _extreme(x.dtype, highest=True), pooling)


@compound("reduce_window")
def reduce_window(
    *operands: Array,
    jaxpr: AnyJaxpr,
    consts: Sequence[object],
    **pooling: Unpack[Pooling],
) -> list[Array]:
    """Pooling with the user's own operation."""
    count = len(operands) // 2
    arrays, starts = operands[:count], operands[count:]
    windows = Windows(arrays[0].shape, **pooling)
    padded = [windows.pad(x, start) for x, start in zip(arrays, starts)]
    combine = as_function(jaxpr, consts)
    for _ in windows.shape:
        combine = jax.vmap(combine)

    present = windows.pad(jnp.ones(arrays[0].shape, bool), False)

    def step(totals: list[Array], offset: Index) -> list[Array]:
        combined = combine(*totals, *(windows.elements(x, offset) for x in padded))
        # XLA skips the padding, which shows when the start is not an identity.
        inside = windows.elements(present, offset)
        return [where(inside, new, old) for new, old in zip(combined, totals)]

    return windows.fold(step, [lax.broadcast(x, windows.shape) for x in starts])


def _select(
    windows: Windows, x: Array, select_prim: Primitive, label: Callable[[Index], Array]
) -> Array:
    """`label(offset)` at each window's first largest, or first smallest, element."""
    padded = windows.pad(x, _extreme(x.dtype, highest=select_prim is lax.le_p))

    def step(best: tuple[Array, Array], offset: Index) -> tuple[Array, Array]:
        element = windows.elements(padded, offset)
        keep = select_prim.bind(best[0], element)
        return where(keep, best[0], element), where(keep, best[1], label(offset))

    return windows.fold(step, (windows.elements(padded, 0), label(0)))[1]


@compound("select_and_gather_add", accepts=harmless(select_prim=among("le", "ge")))
def select_and_gather_add(
    tangent: Array, x: Array, *, select_prim: Primitive, **pooling: Unpack[Pooling]
) -> Array:
    """The forward derivative of max or min pooling."""
    windows = Windows(x.shape, **pooling)
    if not math.prod(windows.shape):
        return jnp.zeros(windows.shape, tangent.dtype)
    # In XLA a window starts from the padding's value, which wins a tie and is flat.
    fill = _extreme(x.dtype, highest=select_prim is lax.le_p)
    padded = windows.pad(where(x == fill, 0, tangent), 0)
    return _select(windows, x, select_prim, lambda k: windows.elements(padded, k))


@compound("select_and_scatter_add", accepts=harmless(select_prim=among("le", "ge")))
def select_and_scatter_add(
    source: Array, x: Array, *, select_prim: Primitive, **pooling: Unpack[Pooling]
) -> Array:
    """The reverse derivative of max or min pooling."""
    if not source.size:
        return jnp.zeros_like(x)
    windows = Windows(x.shape, **pooling)
    label = lambda offset: lax.broadcast(int32(offset), windows.shape)
    chosen = _select(windows, x, select_prim, label)
    zero = np.zeros((), source.dtype)

    def step(total: Array, offset: Index) -> Array:
        share = where(chosen == offset, source, 0)
        share = lax.pad(share, zero, [(0, 0, stride - 1) for stride in windows.strides])
        corner = [*map(int32, windows.corner(offset))]
        return lax.dynamic_update_slice(
            total,
            windows.span(total, offset) + share,
            corner,
            allow_negative_indices=False,
        )

    total = windows.fold(step, jnp.zeros(windows.padded_shape, source.dtype))
    return lax.pad(total, zero, [(-low, -high, 0) for low, high, _ in windows.padding])
