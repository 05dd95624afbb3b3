"""The constants of Fourier transforms."""

import math

import numpy as np

# Taylor's series, past their first terms, as polynomials in x^2.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9, 0, -1)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9, 0, -1)]


def roots_of_unity(steps: np.ndarray, n: int, dtype: np.dtype) -> np.ndarray:
    """exp(-2 pi i steps / n), exact on the axes.

    The C library's sine differs between platforms in its last bit, so this has its own.
    """
    quadrant = np.round(4 * steps / n).astype(int)
    x = 0.5 * np.pi * (4 * steps - quadrant * n) / n
    square = x * x
    sine = x + x * square * np.polyval(_SINE, square)
    cosine = 1 + square * np.polyval(_COSINE, square)
    turns = np.array([1, -1j, -1, 1j])[quadrant % 4]
    return ((cosine - 1j * sine) * turns).astype(dtype)
