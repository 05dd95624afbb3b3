"""Sums whose bits do not depend on the order or the grouping of their terms.

These are binned sums, after Demmel and Nguyen, "Parallel reproducible summation"
(2015), kept in integers. The exponent range is cut into fixed bins of 16 bits. Each
term is cut into digits along the bins, and the digits of the few bins at the top of
the largest term are added exactly. What a term contributes then depends only on
itself and on that top bin, and integer addition has no order.

A term loses less than 2**-48 of the largest term in float32, and 2**-80 in float64.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WIDTH = 16
_DIGITS = {4: 4, 8: 6}  # By the size of the float, in bytes.
_BLOCK = 1 << 14  # So many digits can be added in an int32.
# Columns with a NaN or an infinity get a bin far above the real ones. Its first digit
# counts the terms that are +inf or NaN, and its second those that are -inf or NaN.
_NOT_FINITE = 1 << 10


class Total(NamedTuple):
    """A running sum of floats, for each of `columns` columns.

    Attributes:
        top: `int32[columns]`, the bin of the largest term so far.
        low: `int32[digits, columns]`, the low 16 bits of each bin's sum, top first.
        high: The remaining bits of those sums.
    """

    top: jax.Array
    low: jax.Array
    high: jax.Array


def _carried(top: jax.Array, low: jax.Array, high: jax.Array) -> Total:
    return Total(top, low & (2**_WIDTH - 1), high + (low >> _WIDTH))


def _scale(top: jax.Array, dtype: Any) -> jax.Array:
    """The power of two that puts the first digit of bin `top` before the point."""
    info = jnp.finfo(dtype)
    exponent = jnp.maximum(2 * (info.maxexp - 1) - _WIDTH * top, 1)
    bits = exponent.astype(f"int{info.bits}") << info.nmant
    return lax.bitcast_convert_type(bits, dtype)


def _bins(terms: jax.Array) -> jax.Array:
    info = jnp.finfo(terms.dtype)
    bits = lax.bitcast_convert_type(terms, f"int{info.bits}")
    full = 2**info.nexp - 1
    exponents = ((bits >> info.nmant) & full).astype(np.int32)
    largest = exponents.max(axis=0, initial=0)
    return jnp.where(largest == full, _NOT_FINITE, largest // _WIDTH)


def _digits(terms: jax.Array, top: jax.Array) -> list[jax.Array]:
    finite = (top != _NOT_FINITE)[None]
    rest = terms * _scale(top, terms.dtype)[None]
    flags = [~(terms < np.inf), ~(terms > -np.inf)]
    digits = []
    for place in range(_DIGITS[terms.dtype.itemsize]):
        digit = jnp.where(finite, rest, 0).astype(np.int32)
        rest = (rest - digit.astype(terms.dtype)) * 2**_WIDTH
        if place < len(flags):
            digit = jnp.where(finite, digit, flags[place].astype(np.int32))
        digits.append(digit)
    return digits


def _total(terms: jax.Array) -> Total:
    """Sum `float[rows, columns]` over its rows."""
    rows, columns = terms.shape
    top = _bins(terms)
    blocks = max(1, -(-rows // _BLOCK))
    length = -(-rows // blocks)
    terms = jnp.pad(terms, [(0, blocks * length - rows), (0, 0)])
    sums = jnp.stack(
        [
            digit.reshape(blocks, length, columns).sum(axis=1, dtype=np.int32)
            for digit in _digits(terms, top)
        ]
    )
    parts = _carried(top, sums, jnp.zeros_like(sums))
    return _carried(top, *(x.sum(axis=1, dtype=np.int32) for x in parts[1:]))


def _raised(total: Total, top: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The digits of `total` under a higher top bin. The lowest ones fall off."""
    count = total.low.shape[0]
    shift = (top - total.top)[None]

    def move(digits: jax.Array) -> jax.Array:
        moved = jnp.zeros_like(digits)
        for by in range(count):
            shifted = jnp.pad(digits[: count - by], [(by, 0), (0, 0)])
            moved = jnp.where(shift == by, shifted, moved)
        return moved

    return move(total.low), move(total.high)


def _rounded(total: Total, dtype: Any) -> jax.Array:
    """The float nearest to `total`, or one next to it."""

    def normalised(sign: Any) -> list[jax.Array]:
        """Base 2**16 digits, lowest first. Only the last can be negative."""
        digits, carry = [], 0
        for low, high in zip(total.low[::-1], total.high[::-1]):
            word = sign * low + carry
            digits.append(word & (2**_WIDTH - 1))
            carry = sign * high + (word >> _WIDTH)
        return [*digits, carry & (2**_WIDTH - 1), carry >> _WIDTH]  # pyright: ignore

    # With digits of one sign, nothing cancels after a rounding.
    sign = jnp.where(normalised(1)[-1] < 0, np.int32(-1), np.int32(1))
    value = jnp.zeros(total.top.shape, dtype)
    for digit in normalised(sign):
        value = value * 2.0**-_WIDTH + digit.astype(dtype)
    value = value * 2.0 ** (2 * _WIDTH) * sign.astype(dtype) / _scale(total.top, dtype)
    up, down = ((total.low[i] | total.high[i]) != 0 for i in range(2))
    special = jnp.where(up & down, np.nan, jnp.where(up, np.inf, -np.inf))
    return jnp.where(total.top == _NOT_FINITE, special.astype(dtype), value)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["state"],
    meta_fields=["shape", "dtype"],
)
class Sum:
    """An order-independent sum of arrays of one shape and numeric dtype. A pytree."""

    def __init__(self, state: Total | jax.Array, shape: tuple[int, ...], dtype: Any):
        self.state, self.shape, self.dtype = state, shape, dtype

    @classmethod
    def of(cls, terms: jax.Array) -> "Sum":
        """The sum of `terms` over its leading axis."""
        shape, dtype = terms.shape[1:], terms.dtype
        terms = terms.reshape(terms.shape[0], math.prod(shape))
        if not jnp.issubdtype(dtype, jnp.inexact):
            return cls(terms.sum(axis=0, dtype=dtype), shape, dtype)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            terms = jnp.concatenate([terms.real, terms.imag], axis=1)
        return cls(_total(terms.astype(_working(dtype))), shape, dtype)

    def __add__(self, other: "Sum") -> "Sum":
        a, b = self.state, other.state
        if not (isinstance(a, Total) and isinstance(b, Total)):
            return Sum(jnp.add(a, b), self.shape, self.dtype)  # pyright: ignore
        top = jnp.maximum(a.top, b.top)
        low, high = map(jnp.add, _raised(a, top), _raised(b, top))
        return Sum(_carried(top, low, high), self.shape, self.dtype)

    def value(self) -> jax.Array:
        if not isinstance(self.state, Total):
            return self.state.reshape(self.shape)
        value = _rounded(self.state, _working(self.dtype))
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            value = lax.complex(*jnp.split(value, 2))
        return value.astype(self.dtype).reshape(self.shape)


def _working(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)


def across_devices(sums: Sequence[Sum], axes: tuple[Hashable, ...]) -> list[Sum]:
    """Add each sum over mesh axes, with two collectives for all the floats."""
    totals = [s.state for s in sums if isinstance(s.state, Total)]
    tops = _packed(lax.pmax, [total.top for total in totals], axes)
    digits = [x for total, top in zip(totals, tops) for x in _raised(total, top)]
    digits = _packed(lax.psum, digits, axes)
    merged = map(_carried, tops, digits[::2], digits[1::2])
    states = (
        next(merged) if isinstance(s.state, Total) else lax.psum(s.state, axes)
        for s in sums
    )
    return [Sum(state, s.shape, s.dtype) for state, s in zip(states, sums)]


def _packed(collective: Any, arrays: list[jax.Array], axes: Any) -> list[jax.Array]:
    if not arrays:
        return []
    flat = collective(jnp.concatenate([x.ravel() for x in arrays]), axes)
    pieces = jnp.split(flat, np.cumsum([x.size for x in arrays[:-1]], dtype=int))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, arrays)]
