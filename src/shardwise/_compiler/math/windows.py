"""Pooling, its derivatives, and convolution.

All loop over the offsets within a window. Each step is a whole-array operation on the
elements that lie at that offset in every window.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..parameters import accepts, among, in_own_precision
from .floats import INF, where
from .reductions import as_function
from .scalars import multiply_add
from .workspace import Index, Variable, Workspace, int32

UNROLLED = 9
Sizes = Sequence[int]


class Layout(TypedDict):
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

    def pad(self, x: Array, fill: Any) -> Array:
        fill = fill if hasattr(fill, "dtype") else np.asarray(fill, x.dtype)
        return lax.pad(x, fill, self.padding)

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
            return lax.slice(
                padded, corner, [i + n for i, n in zip(corner, self.extent)]
            )
        return lax.dynamic_slice(
            padded, [*map(int32, corner)], self.extent, allow_negative_indices=False
        )

    def elements(self, padded: Array, offset: Index) -> Array:
        """Each window's element at `offset`."""
        span = self.span(padded, offset)
        return lax.slice(span, (0,) * span.ndim, span.shape, self.strides)

    def fold(self, step: Callable[[Any, Index], Any], start: Any) -> Any:
        """Apply `step(state, offset)` for every offset."""
        count = math.prod(self.window) if math.prod(self.shape) else 0
        state = Variable(start)

        @Workspace(unrolled=count <= UNROLLED).loop(0, count, state)
        def _(offset: Index) -> None:
            state.value = step(state.value, offset)

        return state.value


def _extreme(dtype: np.dtype, highest: bool) -> Any:
    if dtype == np.bool_:
        return highest
    if np.issubdtype(dtype, np.integer):
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return INF if highest else -INF


def _pool(
    combine: Callable[..., Array], x: Array, identity: Any, layout: Layout
) -> Array:
    windows = Windows(x.shape, **layout)
    padded = windows.pad(x, identity)
    return windows.fold(
        lambda total, offset: combine(total, windows.elements(padded, offset)),
        lax.full(windows.shape, np.asarray(identity, x.dtype)),
    )


def reduce_window_sum(x: Array, **layout: Unpack[Layout]) -> Array:
    return _pool(lax.add, x, 0, layout)


def reduce_window_max(x: Array, **layout: Unpack[Layout]) -> Array:
    return _pool(lax.max, x, _extreme(x.dtype, highest=False), layout)


def reduce_window_min(x: Array, **layout: Unpack[Layout]) -> Array:
    return _pool(lax.min, x, _extreme(x.dtype, highest=True), layout)


def reduce_window(
    *operands: Array, jaxpr: Any, consts: Any, **layout: Unpack[Layout]
) -> list:
    """Pooling with the user's own operation."""
    count = len(operands) // 2
    arrays, starts = operands[:count], operands[count:]
    windows = Windows(arrays[0].shape, **layout)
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
    windows: Windows, x: Array, select_prim: Any, label: Callable[[Index], Array]
) -> Array:
    """`label(offset)` at each window's first largest, or first smallest, element."""
    padded = windows.pad(x, _extreme(x.dtype, highest=select_prim is lax.le_p))

    def step(best: tuple[Array, Array], offset: Index) -> tuple[Array, Array]:
        element = windows.elements(padded, offset)
        keep = select_prim.bind(best[0], element)
        return where(keep, best[0], element), where(keep, best[1], label(offset))

    return windows.fold(step, (windows.elements(padded, 0), label(0)))[1]


@accepts(select_prim=among("le", "ge"))
def select_and_gather_add(
    tangent: Array, x: Array, *, select_prim: Any, **layout: Unpack[Layout]
) -> Array:
    """The forward derivative of max or min pooling."""
    windows = Windows(x.shape, **layout)
    if not math.prod(windows.shape):
        return jnp.zeros(windows.shape, tangent.dtype)
    # In XLA a window starts from the padding's value, which wins a tie and is flat.
    fill = _extreme(x.dtype, highest=select_prim is lax.le_p)
    padded = windows.pad(where(x == fill, 0, tangent), 0)
    return _select(windows, x, select_prim, lambda k: windows.elements(padded, k))


@accepts(select_prim=among("le", "ge"))
def select_and_scatter_add(
    source: Array, x: Array, *, select_prim: Any, **layout: Unpack[Layout]
) -> Array:
    """The reverse derivative of max or min pooling."""
    if not source.size:
        return jnp.zeros_like(x)
    windows = Windows(x.shape, **layout)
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


@accepts("out_sharding", precision=in_own_precision)
def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
) -> Array:
    """A sum over offsets of products that contract the input channels."""
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    dtype = preferred_element_type or lhs.dtype
    x, w = lhs.transpose(lhs_spec).astype(dtype), rhs.transpose(rhs_spec).astype(dtype)
    outputs, inputs, *window = w.shape
    groups = feature_group_count * batch_group_count
    # Axes from here on: group, channel, batch, then space.
    batch, space = len(x) // batch_group_count, x.shape[2:]
    x = x.reshape(batch_group_count, batch, feature_group_count, inputs, *space)
    x = jnp.moveaxis(x, 1, 3).reshape(groups, inputs, batch, *space)
    w = w.reshape(groups, outputs // groups, inputs, math.prod(window))
    whole = (1, 1, 1)
    windows = Windows(
        x.shape,
        (*whole, *window),
        (*whole, *window_strides),
        (*[(0, 0)] * 3, *padding),
        (*whole, *lhs_dilation),
        (*whole, *rhs_dilation),
    )
    padded = windows.pad(x, 0)
    shape = (groups, outputs // groups, *windows.shape[2:])

    def step(total: Array, offset: Index) -> Array:
        weights = lax.dynamic_index_in_dim(
            w, int32(offset), 3, keepdims=False, allow_negative_indices=False
        )
        elements = windows.elements(padded, offset)
        if inputs > 1:
            return total + lax.dot_general(
                weights, elements, (((2,), (1,)), ((0,), (0,)))
            )
        weights = lax.broadcast_in_dim(weights[..., 0], shape, (0, 1))
        return multiply_add(weights, jnp.broadcast_to(elements, shape), total)

    total = windows.fold(step, jnp.zeros(shape, dtype))
    total = jnp.swapaxes(total.reshape(outputs, *shape[2:]), 0, 1)
    return total.transpose(np.argsort(out_spec).tolist())
