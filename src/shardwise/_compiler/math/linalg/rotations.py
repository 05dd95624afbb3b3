"""What the eigenvalue and singular value iterations share."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..floats import binary_scale, flip_sign, fma, hypot, where
from ..scalars import taxicab, times_real
from ..workspace import Buffer, Index, Workspace, transposed

UNROLLED = 3
# Past this size LAPACK changes its algorithm, and with it the vectors' signs.
LARGEST = 25
# Convergence is cubic, and takes about two sweeps for each value.
MOST_SWEEPS = 60


def normalised(matrix: Array) -> tuple[Array, Array]:
    """The matrix over a power of two near its largest entry, and that power."""
    scale, inverse = binary_scale(jnp.max(taxicab(matrix)))
    return times_real(matrix, inverse), scale


def givens(f: Array, g: Array) -> tuple[Array, Array, Array]:
    """c >= 0, s and r of the rotation that takes (f, g) to (r, 0)."""
    r = flip_sign(hypot(f, g), where(f == 0, 0, f))
    return where(g == 0, 1, f / r), where(g == 0, 0, g / r), r


def rotate_columns(work: Workspace, z: Buffer, j: Index, c: Array, s: Array) -> None:
    """Apply a rotation to columns j and j + 1."""

    @work.loop(0, z.shape[0], z)
    def _(i: Index) -> None:
        x, y = z[i, j], z[i, j + 1]
        z[i, j], z[i, j + 1] = fma(c, x, s * y), fma(c, y, -(s * x))


def mirrored(flip: Array, x: Array) -> Array:
    """`x`, with its last axis reversed in the members that `flip`."""
    return where(flip, lax.rev(x, (x.ndim - 1,)), x)


def sort_columns(
    work: Workspace, priority: Callable[[Array], Array], values: Array, *vectors: Array
) -> list[Array]:
    """Put the values of highest priority first, with their columns of `vectors`."""
    n = len(values)
    d, matrices = work.array(values), [work.array(z) for z in vectors]

    @work.loop(0, n - 1, d, *matrices)
    def _(k: Index) -> None:
        best = work.first_largest(k, n, lambda i: priority(d[i]))
        work.exchange(d, k, best, n)
        for z in matrices:
            work.exchange_rows(transposed(z), k, best, z.shape[::-1])

    return [x.result() for x in (d, *matrices)]
