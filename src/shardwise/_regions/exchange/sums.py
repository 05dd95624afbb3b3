"""Sums over members that have the same bits in any order and any grouping."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from shardwise import _compiler
from shardwise._jaxpr.types import AxisName

from . import binned
from .shard import pad_rows

# With up to this many columns, each lane adds up a run of whole rows. With more, each
# lane takes one column, at the price of a transpose.
_NARROW = 64
# The numbers in one lane's run: few enough for a block of lanes to stay in cache.
_RUN = 4096
_OfRow = Callable[[jax.Array], jax.Array]


# Kernels are cached by their jaxpr's identity.
@functools.lru_cache(maxsize=256)
def _traced(f: _OfRow, row: jax.ShapeDtypeStruct) -> ClosedJaxpr:
    return jax.make_jaxpr(f)(row)


def _each(f: _OfRow, rows: jax.Array, lanes: bool) -> jax.Array:
    """`jax.vmap(f)(rows)`. A kernel compiles and runs these many times faster."""
    if not lanes:
        return jax.vmap(f)(rows)
    jaxpr = _traced(f, jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype))
    return _compiler.run_kernel(jaxpr, [rows], [True], len(rows))[0][0]


def _column_totals(terms: jax.Array) -> jax.Array:
    return lax.map(binned.total, terms.T)


def _rounded_sum(totals: jax.Array) -> jax.Array:
    return binned.rounded(binned.merged(totals))


def _totals(terms: jax.Array, lanes: bool) -> jax.Array:
    """From `float[rows, columns]`, each column's totals for some runs of rows."""
    rows, columns = terms.shape
    narrow = lanes and columns <= _NARROW
    length = min(_RUN // columns, max(rows // 32, 16)) if narrow else _RUN
    runs = min(-(-rows // length), binned.MOST_TERMS)
    length = -(-rows // runs)
    if length > binned.MOST_TERMS:
        raise ValueError(f"One device can add up 2**30 members, but it has {rows:,}.")
    terms = pad_rows(terms, runs * length)
    if narrow:
        totals = _each(_column_totals, terms.reshape(runs, length, columns), lanes)
        return jnp.swapaxes(totals, 0, 1)
    totals = _each(binned.total, terms.T.reshape(-1, length), lanes)
    return totals.reshape(columns, runs, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """A sum of arrays of one shape and dtype, to which more can be added.

    Attributes:
        state: For floats, `int32[columns, parts, words]`: binned totals that are yet to
            be merged. For integers, the sum itself.
        lanes: Whether to do the arithmetic in kernels. The bits are the same.
    """

    state: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    lanes: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, terms: jax.Array, lanes: bool) -> "Sum":
        """The sum of `terms` over its leading axis."""
        shape, dtype = terms.shape[1:], terms.dtype
        terms = terms.reshape(len(terms), math.prod(shape))
        if not jnp.issubdtype(dtype, jnp.inexact):
            # Integers wrap in the same way in any order.
            return cls(terms.sum(axis=0, dtype=dtype), shape, dtype, lanes)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            terms = jnp.concatenate([terms.real, terms.imag], axis=1)
        terms = terms.astype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)
        if terms.size:
            return cls(_totals(terms, lanes), shape, dtype, lanes)
        nothing = (terms.shape[1], 1, binned.words_in_total(terms.dtype))
        return cls(jnp.zeros(nothing, np.int32), shape, dtype, lanes)

    @property
    def is_binned(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def holding(self, state: jax.Array) -> "Sum":
        return dataclasses.replace(self, state=state)

    def compact(self) -> "Sum":
        """The same sum in one part, so that its shape does not show its history."""
        if not self.is_binned or self.state.shape[1] == 1:
            return self
        return self.holding(_each(binned.merged, self.state, self.lanes)[:, None])

    def __add__(self, other: "Sum") -> "Sum":
        if not self.is_binned:
            return self.holding(self.state + other.state)
        return self.holding(jnp.concatenate([self.state, other.state], 1)).compact()

    def value(self) -> jax.Array:
        if not self.is_binned:
            return self.state.reshape(self.shape)
        value = _each(_rounded_sum, self.state, self.lanes)
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            value = lax.complex(*jnp.split(value, 2))
        return value.astype(self.dtype).reshape(self.shape)


def across_devices(sums: Sequence[Sum], axes: tuple[AxisName, ...]) -> list[Sum]:
    """Add each sum over mesh axes, with two collectives for all the floats.

    The first agrees on each column's top bin, and the second adds the digits under it.
    """
    floats = [s.compact() for s in sums if s.is_binned]
    tops = _packed(lax.pmax, [s.state[..., :1] for s in floats], axes)
    digits = []
    for s, top in zip(floats, tops):
        # Adding a zero with the agreed top bin moves our digits under that bin.
        zero = jnp.zeros_like(s.state).at[..., :1].set(top)
        digits.append((s + s.holding(zero)).state[..., 1:])
    states = (
        jnp.concatenate(pair, axis=-1)
        for pair in zip(tops, _packed(lax.psum, digits, axes))
    )
    return [
        s.holding(next(states) if s.is_binned else lax.psum(s.state, axes))
        for s in sums
    ]


def _packed(
    collective: Callable[..., jax.Array],
    arrays: list[jax.Array],
    axes: tuple[AxisName, ...],
) -> list[jax.Array]:
    """A collective of several arrays, in one message."""
    if not any(x.size for x in arrays):
        return arrays
    flat = collective(jnp.concatenate([x.ravel() for x in arrays]), axes)
    pieces = jnp.split(flat, np.cumsum([x.size for x in arrays[:-1]], dtype=int))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, arrays)]
