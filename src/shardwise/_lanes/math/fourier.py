"""Fourier transforms, by Stockham's form of the Cooley-Tukey algorithm.

Each pass splits off one factor of the length, with whole-array operations on the real
and imaginary parts. No pass needs a permutation by index.
"""

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .floats import fma
from .unsupported import Unsupported

LARGEST, LARGEST_PRIME = 2**14, 127
Pair = tuple[Array, Array]


def _radices(n: int) -> Iterator[int]:
    for radix in (4, *range(2, LARGEST_PRIME + 1)):
        while n % radix == 0:
            yield radix
            n //= radix
    if n > 1:
        raise Unsupported(
            f"the length of this FFT has a prime factor above {LARGEST_PRIME}"
        )


def _roots(rows: int, columns: int, n: int, dtype: np.dtype) -> Sequence[np.ndarray]:
    """The parts of exp(-2 pi i j k / n), exact on the axes."""
    steps = np.outer(np.arange(rows), np.arange(columns)) % n
    quadrant = np.round(4 * steps / n).astype(int)
    roots = np.exp(-0.5j * np.pi * (4 * steps - quadrant * n) / n)
    roots *= np.array([1, -1j, -1, 1j])[quadrant % 4]
    return np.real(roots).astype(dtype), np.imag(roots).astype(dtype)


def _butterfly(x: Array, y: Array) -> Pair:
    """The transform of x + iy along a short first axis."""
    radix = len(x)
    if radix == 2:
        return jnp.stack([x[0] + x[1], x[0] - x[1]]), jnp.stack(
            [y[0] + y[1], y[0] - y[1]]
        )
    if radix == 4:
        a, b, c, d = x[0] + x[2], x[0] - x[2], x[1] + x[3], x[1] - x[3]
        e, f, g, h = y[0] + y[2], y[0] - y[2], y[1] + y[3], y[1] - y[3]
        return jnp.stack([a + c, b + h, a - c, b - h]), jnp.stack(
            [e + g, f - d, e - g, f + d]
        )
    c, s = _roots(radix, radix, radix, x.dtype)
    dot = lambda matrix, part: jnp.tensordot(matrix, part, 1)
    return dot(c, x) - dot(s, y), dot(c, y) + dot(s, x)


def _forward(x: Array, y: Array, axis: int) -> Pair:
    """The transform of x + iy along one axis."""
    x, y = jnp.moveaxis(x, axis, 0), jnp.moveaxis(y, axis, 0)
    shape, remaining = x.shape, len(x)
    for radix in _radices(len(x)):
        n, remaining = remaining, remaining // radix
        x, y = _butterfly(
            x.reshape(radix, remaining, -1), y.reshape(radix, remaining, -1)
        )
        if remaining > 1:
            roots = _roots(radix, remaining, n, x.dtype)
            c, s = (lax.broadcast_in_dim(part, x.shape, (0, 1)) for part in roots)
            x, y = fma(x, c, -(y * s)), fma(x, s, y * c)
        x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
    return jnp.moveaxis(x.reshape(shape), 0, axis), jnp.moveaxis(
        y.reshape(shape), 0, axis
    )


def _complete(x: Array, y: Array, n: int) -> Pair:
    """The whole spectrum of a real signal of length `n`, from its first half."""
    inner = slice(1, (n + 1) // 2)
    zero = jnp.zeros_like(y[..., :1])
    middle = [zero] if n % 2 == 0 else []
    return (
        jnp.concatenate([x, jnp.flip(x[..., inner], -1)], -1),
        jnp.concatenate(
            [zero, y[..., inner], *middle, -jnp.flip(y[..., inner], -1)], -1
        ),
    )


def fft(z: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> Array:
    """Any of the four kinds of transform, over the last axes."""
    count, last = math.prod(fft_lengths), fft_lengths[-1]
    if count > LARGEST or not z.size or not count:
        raise Unsupported(f"lanes take FFTs of 1 to {LARGEST} points")
    inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    x, y = jnp.real(z), jnp.imag(z)
    axes = range(z.ndim - len(fft_lengths), z.ndim)
    for axis in axes if inverse else reversed(axes):
        if fft_type == lax.FftType.IRFFT and axis == axes[-1]:
            x, y = _complete(x, y, last)
        # Exchanging the parts before and after reverses the direction.
        x, y = _forward(y, x, axis)[::-1] if inverse else _forward(x, y, axis)
        if fft_type == lax.FftType.RFFT and axis == axes[-1]:
            x, y = x[..., : last // 2 + 1], y[..., : last // 2 + 1]
    if inverse:
        x, y = x * (1 / count), y * (1 / count)
    return x if fft_type == lax.FftType.IRFFT else lax.complex(x, y)
