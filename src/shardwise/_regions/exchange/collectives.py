"""Collectives over all members, whose results do not depend on the layout."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from shardwise._jaxpr.types import AxisName

from ..analysis.pools import POOLS
from ..analysis.variation import axes_of
from .shard import Shard, on_words, select_rows
from .sums import Sum, across_devices


def has_rule(eqn: JaxprEqn, axis: AxisName) -> bool:
    """Whether `eqn` is an exchange between members that this module carries out."""
    name = eqn.primitive.name
    return name in POOLS or (
        (name in RULES or name == "psum")
        and axes_of(eqn) == {axis}
        and eqn.params.get("axis_index_groups") is None
    )


def psum(shard: Shard, terms: Sequence[jax.Array | Sum]) -> list[jax.Array]:
    """Add up each of `terms`: rows of members, or this device's sum of them."""
    sums = [
        x if isinstance(x, Sum) else Sum.of(shard.without_padding(x, 0), shard.lanes)
        for x in terms
    ]
    if shard.devices > 1:
        sums = across_devices(sums, shard.axes)
    return [total.value() for total in sums]


def _flip(bits: jax.Array) -> jax.Array:
    """Map the bits of floats to integers in the same order, and back."""
    info = jnp.iinfo(bits.dtype)
    return bits ^ ((bits >> (info.bits - 1)) & info.max)


def _least(dtype: np.dtype) -> np.ndarray:
    """The value that changes no maximum."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    return np.array(False if dtype == np.bool_ else -np.inf, dtype)


def _pmax(shard: Shard, x: jax.Array, **_: object) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        # Integers order NaN and the two zeros in the same way on every device.
        positive_nan = jnp.where(jnp.isnan(x), np.nan, x)
        bits = lax.bitcast_convert_type(positive_nan, f"int{jnp.finfo(x.dtype).bits}")
        return lax.bitcast_convert_type(_flip(_pmax(shard, _flip(bits))), x.dtype)
    least = _least(x.dtype)
    return shard.maximum(shard.without_padding(x, least).max(axis=0, initial=least))


def _pmin(shard: Shard, x: jax.Array, **_: object) -> jax.Array:
    reverse = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    return reverse(_pmax(shard, reverse(x)))


def _all_gather(
    shard: Shard, x: jax.Array, *, all_gather_dimension: int, tiled: bool, **_: object
) -> jax.Array:
    at = all_gather_dimension
    stacked = jnp.moveaxis(shard.all_members(x), 0, at)
    return lax.collapse(stacked, at, at + 2) if tiled else stacked


def _reduce_scatter(
    shard: Shard, x: jax.Array, *, scatter_dimension: int, tiled: bool, **_: object
) -> jax.Array:
    at = scatter_dimension
    (total,) = psum(shard, [x])
    if tiled:
        pieces = (shard.size, total.shape[at] // shard.size)
        total = total.reshape(*total.shape[:at], *pieces, *total.shape[at + 1 :])
    return shard.own_rows(jnp.moveaxis(total, at, 0))


def _ppermute(
    shard: Shard, x: jax.Array, *, perm: Sequence[tuple[int, int]], **_: object
) -> jax.Array:
    pairs = np.array(perm, np.int32).reshape(-1, 2) % max(shard.size, 1)
    if any(len(set(column)) < len(pairs) for column in pairs.T.tolist()):
        raise ValueError("`ppermute` needs distinct sources and distinct destinations.")
    sender = np.full(shard.size, -1, np.int32)
    sender[pairs[:, 1]] = pairs[:, 0]
    mine = shard.own_rows(jnp.asarray(sender))

    def receive(x: jax.Array) -> jax.Array:
        received = shard.all_members(x)[jnp.maximum(mine, 0)]
        return select_rows(mine >= 0, received, jnp.zeros_like(received))

    return on_words(receive, x)


RULES: dict[str, Callable[..., jax.Array]] = {
    "pmax": _pmax,
    "pmin": _pmin,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "ppermute": _ppermute,
    "axis_index": lambda shard, **_: shard.indices(),
}


def pool(
    shard: Shard, name: str, x: jax.Array, counted: jax.Array, everywhere: bool
) -> jax.Array:
    """One of Equinox's `unvmap_*`, over the `counted` rows of one device or of all."""
    if name == "unvmap_all":
        return ~pool(shard, "unvmap_any", ~x.astype(bool), counted, everywhere)
    x = x.astype(bool) if name == "unvmap_any" else x
    least = _least(x.dtype)
    result = select_rows(counted, x, jnp.full_like(x, least)).max(initial=least)
    return shard.maximum(result) if everywhere else result
