"""Choices among items, by weights or by their logarithms."""

import functools
import math
from collections.abc import Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from shardwise._jaxpr.types import Params

from .._draw import (
    MOST_ELEMENTS,
    SMALL,
    Element,
    Formula,
    Positions,
    Whole,
    compute,
    counter_based,
    draw,
    has_lanes,
    suits_rows,
)
from .._requests import CLOSE, OPTIONS, Request, sampler
from .._variates import picks
from .._variates.numbers import as_chance
from .discrete import integers

# The most Gumbel variates to hold at once for draws that share their logits.
_MOST_NOISE = 2**24


def _noise(request: Request, logits: Array) -> Formula:
    mode = request.options.get("mode")
    return functools.partial(picks.gumbel_noise, dtype=logits.dtype, mode=mode)


def _require_enough(name: str, possible: np.ndarray, needed: int) -> None:
    if (possible < needed).any():
        raise ValueError(
            f"This draw needs {needed} or more items whose chance is above zero, but "
            f"`{name}` gives only {possible.min()}. Draw fewer, or weight more items."
        )


def _check_categorical(arguments: Params) -> None:
    if arguments.get("replace", True) or isinstance(arguments["logits"], Tracer):
        return
    logits = np.asarray(arguments["logits"])
    possible = (logits != -np.inf).sum(arguments.get("axis", -1))
    shape = arguments.get("shape", possible.shape)
    _require_enough("logits", possible, math.prod(shape[: len(shape) - possible.ndim]))


@sampler(jax.random.categorical, CLOSE, check=_check_categorical)
def categorical(request: Request) -> Array:
    key, logits = request.key, lax.stop_gradient(request.arrays["logits"])
    shape, size = request.result.shape, request.result.size
    noise = _noise(request, logits)
    axis = request.options.get("axis", -1) % logits.ndim - logits.ndim
    rows, width = jnp.moveaxis(logits, axis, -1), logits.shape[axis]
    if not request.options.get("replace", True):
        count = math.prod(shape[: len(shape) + 1 - logits.ndim])
        moved = jnp.moveaxis(noise(Whole(logits.shape), key), axis, -1)
        chosen = picks.best_few(moved, rows, count)
        return jnp.moveaxis(chosen, -1, 0).reshape(shape)
    split = len(shape) + 1 + axis
    full = (*shape[:split], width, *shape[split:])
    # JAX's noise has a value for each category of each draw.
    pairs = size * width
    bulky = isinstance(pairs, int) and pairs > max(_MOST_NOISE, logits.size)
    if bulky and (pairs > MOST_ELEMENTS or not counter_based(key)):
        return picks.rows_by_inversion(key, rows, shape)
    on_lanes = has_lanes(key, full) and pairs >= SMALL
    if on_lanes and (bulky or suits_rows(size, width)):
        positions = Positions(size, width, math.prod(shape[split:]))

        def one(index: Array, key: Array, row: Array) -> Array:
            site = Element(index, positions, (width,))
            return picks.best(noise(site, key), row, -1)

        return draw(one, shape, [key, rows], ranks=[0, 1])
    return picks.best(compute(noise, key, full), logits, axis)


def _choices_options(arguments: Params) -> Set[str]:
    """A scalar `a` is the number of items."""
    return OPTIONS | {"a"} if np.ndim(arguments.get("a", 0)) == 0 else OPTIONS


def _check_choice(arguments: Params) -> None:
    if "p" not in arguments or isinstance(arguments["p"], Tracer):
        return
    p, draws = np.asarray(arguments["p"]), math.prod(arguments.get("shape", ()))
    if not (p >= 0).all():
        raise ValueError(
            f"`p` of `choice` must hold weights of zero or more, but has {p.min()}. "
            "For log-probabilities, use `categorical`."
        )
    needed = min(draws, 1) if arguments.get("replace", True) else draws
    _require_enough("p", np.asarray((p > 0).sum()), needed)


@sampler(jax.random.choice, CLOSE, _choices_options, _check_choice)
def choice(request: Request) -> Array:
    key, items, p = request.key, request.arrays.get("a"), request.arrays.get("p")
    shape = request.options.get("shape", ())
    replace = request.options.get("replace", True)
    if math.prod(shape) == 0 or (p is None and not replace):
        return request.by_jax()
    axis = request.options.get("axis", 0)
    count = int(request.options["a"]) if items is None else items.shape[axis]
    if p is None:
        result = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(int))
        chosen = integers(key, jnp.asarray(0), jnp.asarray(count), result)
    elif replace:
        chosen = picks.by_inversion(key, as_chance(p), shape)
    else:
        logits = jnp.log(jnp.maximum(as_chance(p), 0))
        noise = _noise(request, logits)(Whole(logits.shape), key)
        chosen = picks.best_few(noise, logits, math.prod(shape)).reshape(shape)
    if items is None:
        return chosen
    # Out of range, `take` gives NaN or an extreme integer.
    return jnp.take(items, chosen, axis)
