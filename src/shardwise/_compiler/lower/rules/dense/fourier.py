"""Fourier transforms, by Stockham's form of the Cooley-Tukey algorithm.

Each pass splits off one factor of the length, and none needs a permutation. Between
passes the numbers form a matrix, with a column for each transform that is left to do.
Lanes run down its columns while those are long, and along its rows afterwards.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ....math.arrays.roots import roots_of_unity
from ...arrays import SMALL, Array, Scalars, Stored
from ...loops import in_memory
from .notation import (
    Code,
    Complex,
    Grid,
    Index,
    Position,
    Scalar,
    from_parts,
    multiply_add,
)
from .operands import turned_over
from .routines import routine


def _turning(even: Scalar, odd: Scalar) -> tuple[Scalar, Scalar]:
    """even - i odd, and even + i odd."""
    assert isinstance(even, Complex)
    assert isinstance(odd, Complex)
    return (
        Complex(even.real + odd.imag, even.imag - odd.real),
        Complex(even.real - odd.imag, even.imag + odd.real),
    )


def _butterfly(z: Sequence[Scalar]) -> list[Scalar]:
    """The transform of two, four or an odd number of scalars."""
    n = len(z)
    if n == 2:
        return [z[0] + z[1], z[0] - z[1]]
    if n == 4:
        even, odd = z[0] + z[2], z[1] + z[3]
        first, last = _turning(z[0] - z[2], z[1] - z[3])
        return [even + odd, first, even - odd, last]
    half = range(1, n // 2 + 1)
    pairs = [(z[j] + z[-j], z[j] - z[-j]) for j in half]
    found = [sum((total for total, _ in pairs), z[0])] * n
    roots = roots_of_unity(-np.arange(n), n, np.dtype(complex)).tolist()
    for k in half:
        even, odd = z[0], pairs[0][1] * roots[k].imag
        for j, (total, difference) in zip(half, pairs):
            root = roots[j * k % n]
            even = multiply_add(total, root.real, even)
            odd = multiply_add(difference, root.imag, odd) if j > 1 else odd
        found[k], found[-k] = _turning(even, odd)
    return found


def _twiddled(
    code: Code, radix: int, rest: int
) -> Callable[[Sequence[Scalar], Position], list[Scalar]]:
    """One step of a pass: a function of a butterfly's inputs and its row."""
    steps = np.outer(np.arange(1, radix), np.arange(rest))
    roots = code.table(roots_of_unity(steps, radix * rest, np.dtype(np.complex128)))

    def step(z: Sequence[Scalar], j: Position) -> list[Scalar]:
        first, *others = _butterfly(z)
        if rest == 1 or (isinstance(j, int) and j == 0):
            return [first, *others]
        return [first, *(y * roots[k, j] for k, y in enumerate(others))]

    return step


def _unrolled(code: Code, z: Array, radices: Sequence[int]) -> Array:
    (rest, done), items = z.shape, [from_parts(code.b, x) for x in z.elements()]
    for radix in radices:
        rest, source, items = rest // radix, items, list(items)
        step = _twiddled(code, radix, rest)
        for j, i in np.ndindex(rest, done):
            start = j * radix * done + i
            found = step(source[j * done + i :: rest * done], int(j))
            items[start : start + radix * done : done] = found
        done *= radix
    return Scalars(code.b, z.shape, z.dtype, [x.parts for x in items])


def _pass(
    code: Code, source: Grid, radix: int, rest: int, done: int, down: bool
) -> Grid:
    """From `radix * rest` rows of `done` columns, to `rest` of `radix * done`."""
    target = (
        code.matrix(radix * done, rest).T if down else code.matrix(rest, radix * done)
    )
    outer, inner = (done, rest) if down else (rest, done)
    step = _twiddled(code, radix, rest)

    @code.loop(0, outer, target)
    def _(line: Index) -> None:
        # One vector at a time: a butterfly's values fill the registers.
        @code.vectors(inner, target)
        def _(lane: Index) -> None:
            j, i = (lane, line) if down else (line, lane)
            found = step([source[j + k * rest, i] for k in range(radix)], j)
            for k, y in enumerate(found):
                target[j, i + k * done] = y

    return target


@routine
def fourier(code: Code, z: Array, *, radices: tuple[int, ...]) -> list[Array]:
    """The forward transform of each column, whose length is the radices' product."""
    if z.size <= SMALL:
        return [_unrolled(code, z, radices)]
    rest, done = z.shape
    x, was_down = Grid(code.b, list(in_memory(z).parts), done, 1), False
    for radix in radices:
        down = code.within and done < min(code.vector_length, rest // radix)
        if down and not was_down and done > 1:
            x = turned_over(code, x.T, done, rest, rest).T
        elif was_down and not down:
            x = turned_over(code, x, rest, done, done)
        rest //= radix
        x, was_down = _pass(code, x, radix, rest, done, down), down
        done *= radix
    return [Stored(code.b, z.shape, z.dtype, x.values)]
