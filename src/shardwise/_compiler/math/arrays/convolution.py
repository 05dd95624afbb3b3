"""Convolution, as a loop over the offsets within a window."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.types import Aval

from ...registry import Advice, compound, harmless, in_own_precision
from ..scalars import multiply_add
from ..workspace import Index, int32
from .windows import Sizes, Windows

MOST_PAIRS = 16 * 16


def _too_wide(
    lhs: Aval,
    rhs: Aval,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
) -> str | None:
    outputs, inputs = (rhs.shape[axis] for axis in dimension_numbers.rhs_spec[:2])
    if inputs * outputs // (feature_group_count * batch_group_count) > MOST_PAIRS:
        return f"XLA is faster for a convolution from {inputs} to {outputs} channels"
    return None


@compound(
    "conv_general_dilated",
    accepts=harmless("out_sharding", precision=in_own_precision),
    advice=Advice(_too_wide, f"{MOST_PAIRS} pairs of channels in a group"),
)
def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sizes,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sizes,
    rhs_dilation: Sizes,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: np.dtype | None,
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
        # One channel needs no sum of its own, and so fuses into the total.
        if inputs > 1:
            return total + lax.dot_general(
                weights, elements, (((2,), (1,)), ((0,), (0,)))
            )
        weights = lax.broadcast_in_dim(weights[..., 0], shape, (0, 1))
        return multiply_add(weights, jnp.broadcast_to(elements, shape), total)

    total = windows.fold(step, jnp.zeros(shape, dtype))
    total = jnp.swapaxes(total.reshape(outputs, *shape[2:]), 0, 1)
    return total.transpose(np.argsort(out_spec).tolist())
