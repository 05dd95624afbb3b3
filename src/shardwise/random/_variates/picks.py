"""Choosing indices by weight.

An index of weight zero is never chosen. Where no other is left, or a weight is NaN, the
result is `_NO_PICK`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._draw import Site, Whole
from .numbers import near_one, unsigned
from .spare import spare_bits

# Out of every array's range. Indexing by -1 would quietly give the last item.
_NO_PICK = -(2**31)
# Added to a larger logit, a float32 Gumbel variate keeps fewer than 16 bits.
_LARGE_LOGIT = 2.0**7


def gumbel_noise(site: Site, key: Array, *, dtype: np.dtype, mode: str | None) -> Array:
    """JAX's Gumbel variates, with an upper tail that lets rare categories win."""
    by_default = jax.config.jax_high_dynamic_range_gumbel  # pyright: ignore
    if dtype != np.float32 or (mode != "low" if mode else by_default):
        return site.draw(jax.random.gumbel, key, dtype=dtype, mode=mode)
    bits = site.draw(jax.random.bits, key, dtype=np.uint32)
    u = jnp.maximum((bits >> 9).astype(np.int32).astype(dtype) * 2.0**-23, 2.0**-25)
    # Next to one, -log(u) is 1 - u, to which the nine bits that JAX drops contribute.
    rest = ((~bits).astype(np.int32).astype(dtype) + 0.5) * 2.0**-32
    return -jnp.log(jnp.where(~bits < 2**16, rest, -jnp.log(u)))


def _from_top(logits: Array, top: Array) -> Array:
    # Infinite logits tie, where their difference would be NaN.
    return jnp.where(logits == top, 0, logits - top)


def best(noise: Array, logits: Array, axis: int) -> Array:
    """A category by the Gumbel-max trick. `axis` counts from the end."""
    top = logits.max(axis, keepdims=True)
    # Shifting rounds, so ordinary rows are left as JAX has them.
    logits = jnp.where(abs(top) > _LARGE_LOGIT, _from_top(logits, top), logits)
    winner = jnp.argmax(noise + logits, axis)
    return jnp.where(top.squeeze(axis) > -np.inf, winner, _NO_PICK)


def best_few(noise: Array, logits: Array, count: int) -> Array:
    """`count` distinct categories of the last axis, in the order of their drawing."""
    scores = noise + logits
    chosen, indices = lax.top_k(scores, count)
    possible = (chosen != -np.inf) & ~jnp.isnan(logits).any(-1, keepdims=True)

    def sort_exactly(_: tuple[Array, Array]) -> tuple[Array, Array]:
        lost = jnp.where(jnp.isinf(logits), noise, noise - (scores - logits))
        numbers = lax.broadcasted_iota(indices.dtype, scores.shape, scores.ndim - 1)
        order = lax.sort((-scores, -lost, numbers), num_keys=2)[2]
        return swamped & False, order[..., :count]

    # No one shift suits every pick. Under `vmap` a loop is skipped, unlike a `cond`.
    swamped = (possible & (abs(chosen) > _LARGE_LOGIT)).any()
    _, indices = lax.while_loop(lambda x: x[0], sort_exactly, (swamped, indices))
    return jnp.where(possible, indices, _NO_PICK)


# A number of 64 bits, as its high and low uint32.
_Long = tuple[Array, Array]


def _plus(x: _Long, word: Array) -> _Long:
    low = x[1] + word
    return x[0] + (low < word), low


def _running_totals(weights: Array) -> _Long:
    """Cumulative weights in units of 2**-63 of their sum. Integers add up exactly."""
    endless = weights == np.inf
    weights = near_one(
        jnp.where(endless.any(), endless, jnp.where(weights > 0, weights, 0))
    )
    total = weights.sum()
    scaled = weights * (2.0**31 / jnp.where(total > 0, total, 1))
    whole = jnp.floor(scaled)
    parts = ((scaled - whole) * 2.0**32).astype(np.uint32)
    low = lax.cumsum(parts)
    return lax.cumsum(whole.astype(np.uint32) + (low < parts)), low


def by_inversion(key: Array, weights: Array, shape: tuple[int, ...]) -> Array:
    """Indices into a vector of weights, from the uniforms of JAX's `choice`."""
    high, low = _running_totals(weights)
    # JAX looks up 1 - u, and the complement of the bits is that.
    bits = ~jax.random.bits(key, shape, unsigned(weights.dtype))
    if bits.dtype == np.uint32:
        u = bits, spare_bits(key, Whole(shape).index)
    else:
        u = (bits >> 32).astype(np.uint32), bits.astype(np.uint32)
    total = [jnp.broadcast_to(x[-1], shape) for x in (high, low)]
    target = lax.mulhi(u[0], total[0]), u[0] * total[0]
    target = _plus(_plus(target, lax.mulhi(u[0], total[1])), lax.mulhi(u[1], total[0]))
    (size,) = weights.shape

    def halve(step: Array, passed: Array) -> Array:
        """Count the totals that do not exceed the target, one binary digit a step."""
        trial = jnp.minimum(passed + (1 << (steps - 1 - step)), size) - 1
        x, y = (part.at[trial].get(mode="promise_in_bounds") for part in (high, low))
        reached = (x < target[0]) | (x == target[0]) & (y <= target[1])
        return jnp.where(reached, trial + 1, passed).astype(passed.dtype)

    steps = max(size - 1, 1).bit_length() if isinstance(size, int) else 31
    index = lax.fori_loop(0, steps, halve, jnp.zeros_like(target[0], int))
    return jnp.where((high[-1] > 0) & ~jnp.isnan(weights).any(), index, _NO_PICK)


def rows_by_inversion(key: Array, logits: Array, shape: tuple[int, ...]) -> Array:
    """Categories of the last axis, without a variate for each category of each draw."""
    top = logits.max(-1, keepdims=True)
    weights = jnp.where(top == -np.inf, 0, jnp.exp(_from_top(logits, top)))
    lengths = (1,) * (len(shape) + 1 - logits.ndim) + logits.shape[:-1]
    own = [axis for axis, length in enumerate(lengths) if length > 1]
    shared = tuple(n for axis, n in enumerate(shape) if axis not in own)
    rows = weights.reshape(-1, weights.shape[-1])
    keys = jax.random.split(key, len(rows))
    picks = jax.vmap(lambda key, row: by_inversion(key, row, shared))(keys, rows)
    picks = picks.reshape(*(shape[axis] for axis in own), *shared)
    return jnp.moveaxis(picks, range(len(own)), own)
