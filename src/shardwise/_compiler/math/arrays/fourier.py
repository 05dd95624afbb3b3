"""Fourier transforms, by Stockham's form of the Cooley-Tukey algorithm.

Each pass splits off one factor of the length, and none needs a permutation. A real
signal of even length is transformed as a complex one of half that length.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardwise._jaxpr.types import Aval

from ...registry import Advice, Unsupported, among, compound, harmless
from ..batches import along_axis
from ..floats import fma
from ..scalars import over_i, times_real
from ..workspace import Index, Workspace

LARGEST_PRIME = 31  # A butterfly's code grows as the square of its radix.
MOST_POINTS = 1024


def _radices(n: int) -> Iterator[int]:
    for radix in (4, *range(2, LARGEST_PRIME + 1)):
        while n % radix == 0:
            yield radix
            n //= radix
    if n > 1:
        raise Unsupported(f"the FFT's length has a prime factor above {LARGEST_PRIME}")


def _roots(steps: np.ndarray, n: int, dtype: np.dtype) -> np.ndarray:
    """exp(-2 pi i steps / n), exact on the axes."""
    quadrant = np.round(4 * steps / n).astype(int)
    roots = np.exp(-0.5j * np.pi * (4 * steps - quadrant * n) / n)
    return (roots * np.array([1, -1j, -1, 1j])[quadrant % 4]).astype(dtype)


def _scale_and_add(z: Array, factor: float, w: Array) -> Array:
    return lax.complex(
        *(fma(part(z), factor, part(w)) for part in (lax.real, lax.imag))
    )


def _butterfly(z: list[Array]) -> list[Array]:
    """The transform of two, four or an odd number of scalars."""
    n = len(z)
    if n == 2:
        return [z[0] + z[1], z[0] - z[1]]
    if n == 4:
        a, b, c, d = z[0] + z[2], z[0] - z[2], z[1] + z[3], over_i(z[1] - z[3])
        return [a + c, b + d, a - c, b - d]
    half = range(1, n // 2 + 1)
    pairs = [(z[j] + z[-j], over_i(z[j] - z[-j])) for j in half]
    result = [sum((total for total, _ in pairs), z[0])] * n
    for k in half:
        even, odd = z[0], times_real(pairs[0][1], math.sin(math.tau * k / n))
        for j, (total, difference) in zip(half, pairs):
            angle = math.tau * (j * k % n) / n
            even = _scale_and_add(total, math.cos(angle), even)
            odd = _scale_and_add(difference, math.sin(angle), odd) if j > 1 else odd
        result[k], result[-k] = even + odd, even - odd
    return result


def _pass(z: Array, radix: int, done: int) -> Array:
    """Split one more factor from a length of which `done` is split already."""
    rest = len(z) // done // radix
    work = Workspace(unrolled=len(z) <= 8)
    source = work.array(z.reshape(radix, rest, done))
    target = work.zeros((rest, radix, done), z.dtype)
    steps = np.outer(np.arange(rest), np.arange(radix))
    twiddles = work.array(jnp.asarray(_roots(steps, rest * radix, z.dtype)))

    @work.loop(0, rest, target)
    def _(j: Index) -> None:
        @work.loop(0, done, target)
        def _(i: Index) -> None:
            for k, y in enumerate(_butterfly([source[k, j, i] for k in range(radix)])):
                target[j, k, i] = y * twiddles[j, k] if k and rest > 1 else y

    return target.result().ravel()


def _forward(z: Array) -> Array:
    done = 1
    for radix in _radices(len(z)):
        z, done = _pass(z, radix, done), done * radix
    return z


def _backward(z: Array) -> Array:
    # Conjugating is exact, so one set of butterflies serves both directions.
    return lax.conj(_forward(lax.conj(z)))


def _untangle(z: Array, n: int, sign: int) -> Array:
    """Between a real signal's half spectrum, and twice that of its samples in pairs."""
    mirror = lax.conj(z[::-1])
    roots = _roots(sign * np.arange(len(z)), n, z.dtype)
    return (z + mirror) + over_i(z - mirror) * (sign * roots)


def _real_forward(x: Array) -> Array:
    n = len(x)
    if n % 2:
        return _forward(lax.complex(x, jnp.zeros_like(x)))[: n // 2 + 1]
    z = _forward(lax.complex(*x.reshape(-1, 2).T))
    return times_real(_untangle(jnp.concatenate([z, z[:1]]), n, 1), 0.5)


def _real_backward(z: Array, n: int) -> Array:
    # The imaginary parts that a real signal's spectrum cannot have are ignored.
    real = lambda ends: lax.real(ends).astype(z.dtype)
    inner = z[1 : (n + 1) // 2]
    if n % 2:
        whole = jnp.concatenate([real(z[:1]), inner, lax.conj(inner[::-1])])
        return lax.real(_backward(whole))
    half = jnp.concatenate([real(z[:1]), inner, real(z[-1:])])
    pairs = _backward(_untangle(half, n, -1)[:-1])
    return jnp.stack([lax.real(pairs), lax.imag(pairs)], axis=1).ravel()


def _too_long(z: Aval, *, fft_lengths: Sequence[int]) -> str | None:
    points = math.prod(fft_lengths)
    return (
        f"XLA is faster for an FFT of {points} points" if points > MOST_POINTS else None
    )


@compound(
    "fft",
    accepts=harmless(fft_type=among("FFT", "IFFT", "RFFT", "IRFFT")),
    advice=Advice(_too_long, f"{MOST_POINTS:,} points"),
)
def fft(z: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> Array:
    """Any of the four kinds of transform, over the last axes."""
    if not z.size or not all(fft_lengths):
        raise Unsupported("the array is empty")
    kinds = lax.FftType
    inverse = fft_type in (kinds.IFFT, kinds.IRFFT)
    usual = _backward if inverse else _forward
    last = {
        kinds.RFFT: _real_forward,
        kinds.IRFFT: partial(_real_backward, n=fft_lengths[-1]),
    }.get(fft_type, usual)
    axes = range(z.ndim - len(fft_lengths), z.ndim)
    # A real axis changes length: it goes first forwards, and last backwards.
    for axis in axes if inverse else reversed(axes):
        z = along_axis(last if axis == axes[-1] else usual, z, axis=axis)
    return times_real(z, 1 / math.prod(fft_lengths)) if inverse else z
