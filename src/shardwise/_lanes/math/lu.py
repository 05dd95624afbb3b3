"""LU factorisation with partial pivoting.

Members choose different pivots, so rows are exchanged by selects over the candidate
rows. At these sizes that is cheaper than a gather and a scatter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .floats import where
from .workspace import (
    Buffer,
    Index,
    Variable,
    Workspace,
    int32,
    is_complex,
    multiply_add,
    over_batch,
    require_small,
)

UNROLLED, LARGEST = 5, 96


def pivot_size(x: Array) -> Array:
    """The magnitude by which LAPACK ranks pivots."""
    return lax.abs(lax.real(x)) + lax.abs(lax.imag(x)) if is_complex(x) else lax.abs(x)


def _find_pivot(work: Workspace, a: Buffer, k: Index) -> Array:
    row, largest = Variable(int32(k)), Variable(pivot_size(a[k, k]))

    @work.loop(k + 1, a.shape[0], row, largest)
    def _(i: Index) -> None:
        size = pivot_size(a[i, k])
        better = size > largest.value
        row.value = where(better, int32(i), row.value)
        largest.value = where(better, size, largest.value)

    return row.value


def _exchange(work: Workspace, x: Buffer, k: Index, row: Array, *column: Index) -> None:
    """Exchange element `k` of a vector or a column with the later element `row`."""
    old = x[k, *column]
    new = Variable(old)

    @work.loop(k + 1, x.shape[0], x, new)
    def _(i: Index) -> None:
        chosen, element = row == i, x[i, *column]
        new.value = where(chosen, element, new.value)
        x[i, *column] = where(chosen, old, element)

    x[k, *column] = new.value


def _factor(matrix: Array) -> tuple[Array, Array, Array]:
    m, n = matrix.shape
    work = Workspace(unrolled=max(m, n) <= UNROLLED)
    a = work.array(matrix)
    pivots = work.zeros((min(m, n),), np.int32)
    order = work.array(jnp.arange(m, dtype=np.int32))

    @work.loop(0, min(m, n), a, pivots, order)
    def _(k: Index) -> None:
        pivots[k] = row = _find_pivot(work, a, k)
        _exchange(work, order, k, row)
        work.loop(0, n, a)(lambda j: _exchange(work, a, k, row, j))
        # Below a zero pivot the column is all zeros, and LAPACK leaves it so.
        pivot = where(a[k, k] == 0, 1, a[k, k])

        @work.loop(k + 1, m, a)
        def _(i: Index) -> None:
            a[i, k] = multiplier = a[i, k] / pivot
            negated = -multiplier

            @work.loop(k + 1, n, a)
            def _(j: Index) -> None:
                a[i, j] = multiply_add(negated, a[k, j], a[i, j])

    return a.result(), pivots.result(), order.result()


def lu(matrix: Array) -> tuple[Array, Array, Array]:
    """The packed factors, the row exchanges and the permutation that they make."""
    require_small(matrix, LARGEST)
    return over_batch(_factor, matrix, rank=2)


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """Apply row exchanges to the identity permutation."""

    def permute(rows: Array) -> Array:
        positions = jnp.arange(permutation_size, dtype=np.int32)

        def exchange(order: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            k, row = step
            here, there = order[k], order[row]
            row = where(row < 0, row + permutation_size, row)
            order = jnp.where(positions == k, there, order)
            return jnp.where(positions == row, here, order), None

        return lax.scan(exchange, positions, (positions[: len(rows)], rows))[0]

    return over_batch(permute, pivots, rank=1)
