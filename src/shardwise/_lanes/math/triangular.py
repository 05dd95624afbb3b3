"""Triangular and tridiagonal systems, and the Cholesky factorisation."""

import jax.numpy as jnp
from jax import Array, lax

from .floats import NAN, constant, where
from .unsupported import Unsupported
from .workspace import (
    Index,
    Variable,
    Workspace,
    conjugate,
    is_complex,
    over_batch,
    real_part,
    require_small,
)

UNROLLED, LARGEST = 6, 96


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Solve op(a) x = b or x op(a) = b by substitution."""
    n = a.shape[-1]
    count = b.shape[-1 if left_side else -2]
    if n * n * count > LARGEST**3:
        raise Unsupported(
            f"a triangular system of size {n} with {count} right-hand sides is too "
            "large for lanes"
        )
    # x a = b is the transpose of a^T x^T = b^T.
    transposed = transpose_a == left_side
    forward = lower != transposed

    def solve(matrix: Array, right: Array) -> Array:
        work = Workspace(unrolled=n * n * count <= 128 and count <= UNROLLED)
        t = work.array(conjugate(matrix) if conjugate_a else matrix)
        x = work.array(right)
        entry = lambda i, j: t[j, i] if transposed else t[i, j]

        @work.loop(0, n, x, reverse=not forward)
        def _(i: Index) -> None:
            solved = (0, i) if forward else (i + 1, n)

            @work.loop(0, count, x)
            def _(c: Index) -> None:
                at = lambda row: (row, c) if left_side else (c, row)
                rest = work.sum(*solved, lambda j: (-entry(i, j), x[at(j)]), x[at(i)])
                x[at(i)] = rest if unit_diagonal else rest / entry(i, i)

        return x.result()

    return over_batch(solve, a, b, rank=2) if b.size else b


def _cholesky(matrix: Array) -> Array:
    n = len(matrix)
    work = Workspace(unrolled=n <= UNROLLED)
    a = work.array(matrix)
    definite = Variable(jnp.array(True))

    @work.loop(0, n, a, definite)
    def _(j: Index) -> None:
        def remainder(i: Index) -> Array:
            return work.sum(0, j, lambda k: (-a[i, k], conjugate(a[j, k])), a[i, j])

        square = real_part(remainder(j))
        definite.value &= ~(square <= 0)
        root = lax.sqrt(square)
        a[j, j] = root.astype(a.dtype)
        reciprocal = (1 / root).astype(a.dtype)

        @work.loop(j + 1, n, a)
        def _(i: Index) -> None:
            a[i, j] = remainder(i) * reciprocal
            a[j, i] = 0

    return where(definite.value, a.result(), undefined(matrix))


def undefined(like: Array) -> Array:
    """What JAX gives in place of a factorisation that failed."""
    return constant(like, complex(NAN, NAN) if is_complex(like) else NAN)


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN throughout when the matrix is not positive definite."""
    require_small(matrix, LARGEST)
    return over_batch(_cholesky, matrix, rank=2)
