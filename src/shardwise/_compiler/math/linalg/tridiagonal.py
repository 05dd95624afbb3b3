"""Tridiagonal systems, by elimination with partial pivoting as in LAPACK's gtsv."""

import jax.numpy as jnp
from jax import Array, lax

from ...registry import Unsupported, compound
from ..batches import over_batch
from ..floats import where
from ..scalars import taxicab, undefined

_Row = tuple[Array, ...]  # Its entries from the diagonal on, then its right-hand side.


def _solve(below: Array, diagonal: Array, above: Array, right: Array) -> Array:
    zero = jnp.zeros_like(diagonal[0])
    above = jnp.concatenate([above[:-1], zero[None]])

    def eliminate(held: _Row, incoming: _Row) -> tuple[_Row, _Row]:
        """Finish the row with the larger leading entry, and hold the other."""
        held = (held[0], held[1], zero, held[2])
        swap = taxicab(held[0]) < taxicab(incoming[0])
        pivot = tuple(where(swap, new, old) for old, new in zip(held, incoming))
        other = tuple(where(swap, old, new) for old, new in zip(held, incoming))
        factor = other[0] / pivot[0]
        return tuple(o - factor * p for o, p in zip(other[1:], pivot[1:])), pivot

    def substitute(known: _Row, row: _Row) -> tuple[_Row, Array]:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return (x, known[0]), x

    rest = below[1:], diagonal[1:], above[1:], right[1:]
    (corner, _, end), rows = lax.scan(
        eliminate, (diagonal[0], above[0], right[0]), rest
    )
    last = end / corner
    _, x = lax.scan(substitute, (last, jnp.zeros_like(last)), rows, reverse=True)
    singular = (corner == 0) | (rows[0] == 0).any()
    return where(singular, undefined(right), jnp.concatenate([x, last[None]]))


@compound("tridiagonal_solve")
def tridiagonal_solve(
    below: Array, diagonal: Array, above: Array, right: Array, *, perturb_singular: bool
) -> Array:
    """The solution, or NaN throughout when the matrix is singular."""
    if perturb_singular:
        raise Unsupported("`perturb_singular` is not implemented on lanes")
    if not right.size:
        return right
    return over_batch(_solve, below, diagonal, above, right, rank=1)
