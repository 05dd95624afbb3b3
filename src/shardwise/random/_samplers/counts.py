"""Poisson, binomial and multinomial draws, in which each element has its own loop."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.types import is_rbg

from .._draw import draw
from .._requests import OWN, Request, sampler
from .._variates import counts
from .._variates.numbers import saturated


def _operands(request: Request, *parameters: Array) -> list[Array]:
    """A key for the counts' own streams, and the parameters as floats of one width."""
    if request.result.size >= 2**32:
        name, shape = request.reference.__name__, request.result.shape
        raise ValueError(
            f"`{name}` draws fewer than 2**32 values at once, but `shape` is {shape}. "
            "Draw it in parts, each with its own key."
        )
    wide = any(x.dtype.itemsize == 8 for x in (request.result, *parameters))
    dtype = np.float64 if wide else np.float32
    words = jax.random.bits(request.key, (2,), np.uint32)
    return [words, *(lax.stop_gradient(x).astype(dtype) for x in parameters)]


@sampler(jax.random.poisson, OWN)
def poisson(request: Request) -> Array:
    mean = request.arrays["lam"]
    if request.options.get("method", "exact") != "exact":
        finite = jnp.minimum(mean, counts.BEYOND_ANY_COUNT)
        return request.jax_sampler()(request.key, finite)
    element = functools.partial(counts.poisson, dtype=request.result.dtype)
    return draw(element, request.result.shape, _operands(request, mean), ranks=[1, 0])


def _jaxs_for_rbg(request: Request, ours: Array, categories: int) -> Array:
    """An rbg key keeps JAX's counts, except where many trials make them inexact."""
    if not is_rbg(request.key.dtype):
        return ours
    n = request.arrays["n"]
    few = n.astype(np.float32) < 2**16
    arrays = request.arrays | {"n": jnp.where(few, n, 0)}
    key = jax.random.clone(request.key)
    jaxs = dataclasses.replace(request, key=key, arrays=arrays)
    return jnp.where(few.reshape(few.shape + (1,) * categories), jaxs.by_jax(), ours)


@sampler(jax.random.binomial, OWN)
def binomial(request: Request) -> Array:
    element = lambda *args: counts.binomial(*args).astype(request.result.dtype)
    operands = _operands(request, request.arrays["n"], request.arrays["p"])
    drawn = draw(element, request.result.shape, operands, ranks=[1, 0, 0])
    return _jaxs_for_rbg(request, drawn, categories=0)


@sampler(jax.random.multinomial, OWN)
def multinomial(request: Request) -> Array:
    trials, p, dtype = request.arrays["n"], request.arrays["p"], request.result.dtype
    p = jnp.broadcast_to(p, (*p.shape[:-1], request.result.shape[-1]))
    words, n, p = _operands(request, trials, p)
    whole = jnp.issubdtype(dtype, jnp.integer)
    if whole and trials.dtype in (np.int32, np.int64):
        n = trials  # Floats would not add up to it.

    def element(*args: Array) -> Array:
        drawn = counts.multinomial(*args)
        return saturated(drawn, dtype) if whole else drawn.astype(dtype)

    operands = [words, n, *counts.shares(p)]
    drawn = draw(element, request.result.shape[:-1], operands, ranks=[1, 0, 1, 1])
    return _jaxs_for_rbg(request, drawn, categories=1)
