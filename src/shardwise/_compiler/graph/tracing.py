"""Traces the JAX functions that define compound primitives."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

Signature = tuple[tuple[tuple[int, ...], Any, bool], ...]


def signature(avals: Sequence[Any], scalar: bool = False) -> Signature:
    return tuple((() if scalar else a.shape, a.dtype, a.weak_type) for a in avals)


def _is_wide(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.itemsize > (
        8 if dtype.kind == "c" else 4
    )


def _trace(
    function: Callable[..., Any],
    operands: Signature,
    params: tuple[tuple[str, Any], ...],
    x64: bool,
    settings: tuple[object, ...],
) -> Any:
    del settings  # Functions read these themselves; here they key the cache.
    args = [jax.ShapeDtypeStruct(s, d, weak_type=weak) for s, d, weak in operands]
    with (
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return jax.make_jaxpr(lambda *xs: function(*xs, **dict(params)))(*args)


_cached_trace = lru_cache(maxsize=2048)(_trace)


def trace(
    function: Callable[..., Any],
    operands: Signature,
    params: dict[str, Any],
    results: Sequence[Any] = (),
) -> Any:
    """The closed jaxpr of `function(*operands, **params)`, with avals `results`."""
    config: Any = jax.config
    dtypes = [dtype for _, dtype, _ in operands] + [aval.dtype for aval in results]
    x64 = config.jax_enable_x64 or any(map(_is_wide, dtypes))
    items = tuple(params.items())
    try:
        hash(items)
    except TypeError:
        tracer = _trace
    else:
        tracer = _cached_trace
    settings = config.jax_threefry_partitionable, config.jax_default_matmul_precision
    return tracer(function, operands, items, x64, settings)
