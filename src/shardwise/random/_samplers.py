"""Which way each sampler draws, for each generator, dtype and size."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwise import _generators, _lanes
from shardwise.random import _counts
from shardwise.random._calls import Call, sampler
from shardwise.random._draw import draw
from shardwise.random._elements import (
    Positions,
    counter_based,
    element_of,
    with_gammas_on_lanes,
)

# For fewer values than this, compiling a kernel for a sampler with no loop never pays.
_SMALL = 4096
# An element's position is a uint32, and some modes use two or four values for each.
_LARGE = 2**30 - 1
# A lane makes a whole row of categories if there are enough rows, and not too long.
_FEWEST_ROWS, _LONGEST_ROW = 256, 1024


def _is_rbg(key: Any) -> bool:
    return _generators.name_of(key) in ("rbg", "unsafe_rbg")


def _stays_with_jax(call: Call) -> bool:
    """Whether lanes cannot make this draw, or it is not one of the exact methods."""
    arrays = [*jax.tree.leaves(call.result), *call.arrays.values()]
    narrow = any(
        jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in arrays
    )
    return (
        narrow
        or _is_rbg(call.key)
        or call.options.get("method", "exact") != "exact"
        or call.options.get("num_streams") is not None
        or not all(isinstance(n, int) for n in call.result.shape)
        or not 0 < call.result.size <= _LARGE
        or jax.default_backend() != "cpu"
        or _lanes.unsupported_platform() is not None
    )


def _by_element(call: Call) -> Any:
    element = element_of(call.jax_sampler(shape=()), Positions(call.result.size))
    return draw(element, call.result.shape, call.operands)


def _suits_elements(call: Call) -> bool:
    """Whether to use lanes for a sampler that takes a fixed number of random bits."""
    return (
        not _stays_with_jax(call)
        and call.result.size >= _SMALL
        and counter_based(call.key) is not None
        # `uniform` accepts bounds with extra axes of length one.
        and all(x.ndim <= call.result.ndim for x in call.arrays.values())
    )


def _direct(call: Call) -> Any:
    return _by_element(call) if _suits_elements(call) else call.by_jax()


def _truncated_normal(call: Call) -> Any:
    if not _suits_elements(call) or call.options.get("mode", "low") != "low":
        return _direct(call)
    dtype, root = call.result.dtype, math.sqrt(2)
    bounds = [call.arrays[name].astype(dtype) for name in ("lower", "upper")]

    def one(key: Any, first: Any, last: Any, least: Any, most: Any) -> Any:
        x = root * lax.erf_inv(jax.random.uniform(key, (), dtype, first, last))
        return jnp.clip(x, least, most)

    # In a tail, the last bit of a bound's `erf` moves every draw, so XLA computes it.
    levels = [lax.erf(bound / root) for bound in bounds]
    lower, upper = map(lax.stop_gradient, bounds)
    inside = jnp.nextafter(lower, np.inf), jnp.nextafter(upper, -np.inf)
    operands = [call.key, *levels, *inside]
    return draw(
        element_of(one, Positions(call.result.size)), call.result.shape, operands
    )


def _from_gammas(call: Call) -> Any:
    if _stays_with_jax(call):
        return call.by_jax()
    if counter_based(call.key):
        return _by_element(call)
    return with_gammas_on_lanes(call.jax_sampler())(*call.operands)


def _suits_rows(call: Call, rows: int, width: int) -> bool:
    fits = rows >= _FEWEST_ROWS and width <= _LONGEST_ROW
    return fits and counter_based(call.key) is not None


def _dirichlet(call: Call) -> Any:
    if _stays_with_jax(call):
        return call.by_jax()
    *shape, width = call.result.shape
    rows = math.prod(shape)
    in_steps = with_gammas_on_lanes(call.jax_sampler())
    if not _suits_rows(call, rows, width):
        return in_steps(*call.operands)

    @jax.custom_jvp
    def by_row(*operands: Any) -> Any:
        element = element_of(call.jax_sampler(shape=()), Positions(rows, width))
        return draw(element, tuple(shape), operands, ranks=[0, 1])

    # `draw` differentiates by scalars only.
    by_row.defjvp(functools.partial(jax.jvp, in_steps))
    return by_row(*call.operands)


def _categorical(call: Call) -> Any:
    if _stays_with_jax(call) or not call.options.get("replace", True):
        return call.by_jax()
    logits, shape = call.arrays["logits"], call.result.shape
    axis = call.options.get("axis", -1) % logits.ndim
    width, split = logits.shape[axis], len(shape) + 1 - logits.ndim + axis
    if not _SMALL <= call.result.size * width <= _LARGE:
        return call.by_jax()
    if _suits_rows(call, call.result.size, width):
        positions = Positions(call.result.size, width, math.prod(shape[split:]))
        element = element_of(call.jax_sampler(shape=(), axis=-1), positions)
        rows = jnp.moveaxis(logits, axis, -1)
        return draw(element, shape, [call.key, rows], ranks=[0, 1])
    full = jax.ShapeDtypeStruct((*shape[:split], width, *shape[split:]), logits.dtype)
    options = {
        "shape": full.shape,
        "dtype": full.dtype,
        "mode": call.options.get("mode"),
    }
    noise = _direct(Call(jax.random.gumbel, call.key, {}, options, full))
    return jnp.argmax(noise + jnp.broadcast_to(logits, full.shape), split)


def _count_operands(call: Call, *parameters: Any) -> list[Any]:
    """A key for the counts' own streams, and the parameters as floats of one width."""
    if call.result.size >= 2**32:
        raise ValueError(
            f"`{call.reference.__name__}` draws fewer than 2**32 values at once, but "
            f"`shape` is {call.result.shape}. Draw it in parts, each with its own key."
        )
    wide = any(x.dtype.itemsize == 8 for x in (call.result, *parameters))
    dtype = np.float64 if wide else np.float32
    words = jax.random.bits(call.key, (2,), np.uint32)
    return [words, *(lax.stop_gradient(x).astype(dtype) for x in parameters)]


def _poisson(call: Call) -> Any:
    if call.options.get("method", "exact") != "exact":
        return call.by_jax()
    element = functools.partial(_counts.poisson, dtype=call.result.dtype)
    operands = _count_operands(call, call.arrays["lam"])
    return draw(element, call.result.shape, operands, ranks=[1, 0])


def _by_jax_without_hanging(call: Call, p: Any) -> Any:
    """JAX's loop never ends for infinitely many trials with a certain outcome."""
    n = call.arrays["n"]
    if jnp.issubdtype(n.dtype, jnp.floating):
        n, p = jnp.broadcast_arrays(n, p)
        n = jnp.where(jnp.isinf(n) & ((p == 0) | (p == 1)), np.nan, n)
    return dataclasses.replace(call, arrays=call.arrays | {"n": n}).by_jax()


def _binomial(call: Call) -> Any:
    if _is_rbg(call.key):
        return _by_jax_without_hanging(call, call.arrays["p"])
    element = lambda *args: _counts.binomial(*args).astype(call.result.dtype)
    operands = _count_operands(call, call.arrays["n"], call.arrays["p"])
    return draw(element, call.result.shape, operands, ranks=[1, 0, 0])


def _shares(p: Any) -> Any:
    """Each category's chance, given that the outcome is none of those before it."""
    onward = lax.cumsum(p, p.ndim - 1, reverse=True)
    return jnp.clip(p / jnp.where(onward == 0, 1, onward), 0, 1)


def _multinomial(call: Call) -> Any:
    n, p = call.arrays["n"], call.arrays["p"]
    p = jnp.broadcast_to(p, (*p.shape[:-1], call.result.shape[-1]))
    if _is_rbg(call.key):
        return _by_jax_without_hanging(call, _shares(p)[..., 0])
    element = lambda *args: _counts.multinomial(*args).astype(call.result.dtype)
    words, n, p = _count_operands(call, n, p)
    return draw(
        element, call.result.shape[:-1], [words, n, _shares(p)], ranks=[1, 0, 1]
    )


_EQUAL = "The values equal JAX's."
_CLOSE = "The values agree with JAX's to rounding."
_OWN = "The distribution is JAX's, but the values are not."

bits = sampler(jax.random.bits, _direct, _EQUAL)
randint = sampler(jax.random.randint, _direct, _EQUAL)
uniform = sampler(jax.random.uniform, _direct, _EQUAL)
bernoulli = sampler(jax.random.bernoulli, _direct, _EQUAL)
normal = sampler(jax.random.normal, _direct, _CLOSE)
truncated_normal = sampler(jax.random.truncated_normal, _truncated_normal, _CLOSE)
exponential = sampler(jax.random.exponential, _direct, _CLOSE)
categorical = sampler(
    jax.random.categorical, _categorical, "Only near-ties can differ."
)
gamma = sampler(jax.random.gamma, _from_gammas, _CLOSE)
loggamma = sampler(jax.random.loggamma, _from_gammas, _CLOSE)
beta = sampler(jax.random.beta, _from_gammas, _CLOSE)
chisquare = sampler(jax.random.chisquare, _from_gammas, _CLOSE)
t = sampler(jax.random.t, _from_gammas, _CLOSE)
dirichlet = sampler(jax.random.dirichlet, _dirichlet, _CLOSE)
poisson = sampler(jax.random.poisson, _poisson, _OWN)
binomial = sampler(jax.random.binomial, _binomial, _OWN)
multinomial = sampler(jax.random.multinomial, _multinomial, _OWN)
