"""Traces the JAX functions that define primitives."""

from collections.abc import Sequence
from functools import lru_cache

import jax
import numpy as np

from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.types import Aval, Params

from ..registry.parameters import Function

# Each operand's shape and dtype, and whether it is weakly typed.
Signature = tuple[tuple[tuple[int, ...], np.dtype, bool], ...]
_SETTINGS = "jax_threefry_partitionable", "jax_default_matmul_precision"


def signature(avals: Sequence[Aval], scalar: bool = False) -> Signature:
    return tuple((() if scalar else a.shape, a.dtype, a.weak_type) for a in avals)


def _is_wide(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.itemsize > (
        8 if dtype.kind == "c" else 4
    )


def is_hashable(value: object) -> bool:
    """Whether it can key a cache. A primitive's parameters need not."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


@lru_cache(maxsize=2048)
def _trace(
    function: Function,
    operands: Signature,
    params: tuple[tuple[str, object], ...],
    x64: bool,
    settings: tuple[object, ...],
) -> ClosedJaxpr:
    del settings  # Functions read these themselves; here they key the cache.
    args = [jax.ShapeDtypeStruct(s, d, weak_type=weak) for s, d, weak in operands]
    # The user's choices of these are for the user's code. With `disable_jit`, every
    # loop of a definition would be unrolled or fail.
    with (
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return jax.make_jaxpr(lambda *xs: function(*xs, **dict(params)))(*args)


def trace(
    function: Function,
    operands: Signature,
    params: Params,
    results: Sequence[Aval] = (),
) -> ClosedJaxpr:
    """The jaxpr of `function(*operands, **params)`, which returns `results`."""
    dtypes = [dtype for _, dtype, _ in operands] + [aval.dtype for aval in results]
    # An equation may have been traced inside an `enable_x64` that has since ended.
    x64 = jax.enable_x64.value or any(map(_is_wide, dtypes))
    items = tuple(params.items())
    settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
    tracer = _trace if is_hashable(items) else _trace.__wrapped__
    return tracer(function, operands, items, x64, settings)
