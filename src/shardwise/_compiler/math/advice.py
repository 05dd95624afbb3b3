"""When XLA would be faster than a definition, judged by one member's shapes.

Lanes hold every member's matrix at once, so past these sizes they fall out of the
caches, while XLA's libraries work through one blocked matrix at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

Advice = Callable[..., str | None]
LARGEST_MATRIX = {
    "cholesky": 64,
    **dict.fromkeys(["lu", "qr", "geqrf", "householder_product", "ormqr"], 48),
    # Past 25, LAPACK also changes its algorithm, and with it the vectors' signs.
    **dict.fromkeys(["eigh", "svd"], 25),
}
MOST_ENTRIES = 2**15
LARGEST_TRIANGLE, FEW_SIDES = 64, 8
MOST_CHANNEL_PAIRS = 16 * 16
MOST_FFT_POINTS = 1024


def _factorisation(largest: int) -> Advice:
    def advise(
        matrix: Any, *_: Any, full_matrices: bool = False, compute_uv: bool = True
    ) -> str | None:
        m, n = matrix.shape[-2:]
        entries = max(m, n) ** 2 if full_matrices and compute_uv else m * n
        if min(m, n) > largest or entries > MOST_ENTRIES:
            return f"XLA is faster for a {m} x {n} matrix"
        return None

    return advise


def _triangular_solve(a: Any, b: Any) -> str | None:
    n, entries = a.shape[-1], math.prod(b.shape[-2:])
    # A few right-hand sides read the matrix only once, whatever its size.
    if n > LARGEST_TRIANGLE and entries > FEW_SIDES * n:
        return f"XLA is faster for {entries // n} triangular systems of size {n}"
    return None


def _convolution(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> str | None:
    outputs, inputs = (rhs.shape[axis] for axis in dimension_numbers.rhs_spec[:2])
    groups = feature_group_count * batch_group_count
    if inputs * outputs // groups > MOST_CHANNEL_PAIRS:
        return f"XLA is faster for a convolution from {inputs} to {outputs} channels"
    return None


def _fft(z: Any, *, fft_lengths: Sequence[int]) -> str | None:
    points = math.prod(fft_lengths)
    if points > MOST_FFT_POINTS:
        return f"XLA is faster for an FFT of {points} points"
    return None


ADVICE: dict[str, Advice] = {
    **{name: _factorisation(size) for name, size in LARGEST_MATRIX.items()},
    "triangular_solve": _triangular_solve,
    "conv_general_dilated": _convolution,
    "fft": _fft,
    # Lanes would run the function itself, and its rule may compute something else.
    "custom_vmap_call": lambda *_: "it has a rule of its own for vmap",
}
