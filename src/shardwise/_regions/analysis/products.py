"""Products that are better made for all members at once than by each alone."""

from math import prod

from jax.extend.core import JaxprEqn

from shardwise._jaxpr.nesting import primitives_in, walk
from shardwise._jaxpr.types import avals_of

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
# A product is large if all its three sizes are thick, or two are wide.
_THICK, _WIDE = 48, 192
_CHANNEL_PAIRS = 16 * 16
TOO_LARGE = "it is too large for one thread of a GPU"


def is_large_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in PRODUCTS:
        return False
    operands, numbers = avals_of(eqn.invars), eqn.params["dimension_numbers"]
    if eqn.primitive.name == "conv_general_dilated":
        pairs = prod(operands[1].shape[axis] for axis in numbers.rhs_spec[:2])
        groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
        return pairs // groups > _CHANNEL_PAIRS
    rows, columns = (
        prod(n for axis, n in enumerate(x.shape) if axis not in (*summed, *batch))
        for x, summed, batch in zip(operands, *numbers)
    )
    depth = prod(operands[0].shape[axis] for axis in numbers[0][0])
    least, middle, _ = sorted((rows, columns, depth))
    return least >= _THICK or middle >= _WIDE


def large_product_in(eqn: JaxprEqn) -> JaxprEqn | None:
    """The first large product that `eqn` is or holds."""
    if PRODUCTS.isdisjoint(primitives_in(eqn)):
        return None
    return next(filter(is_large_product, walk(eqn)), None)
