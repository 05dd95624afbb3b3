"""Real values of any type as unsigned integers that sort as the values do."""

import numpy as np

from ..serialise.leaves import LeafType, widened
from .moments import is_complex


def has_order(leaf: LeafType) -> bool:
    return not (leaf.is_key or is_complex(leaf))


def code_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{widened(dtype).itemsize}")


def encode(values: np.ndarray) -> np.ndarray:
    """Both zeros get one code, and every NaN gets the greatest."""
    values = np.asarray(values, widened(values.dtype))
    unsigned = code_type(values.dtype)
    if values.dtype.kind in "bu":
        return values.astype(unsigned)
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    if values.dtype.kind == "i":
        return values.view(unsigned) ^ sign
    bits = values.view(f"i{unsigned.itemsize}")
    negative = bits >> (8 * unsigned.itemsize - 1)
    codes = (bits & np.iinfo(bits.dtype).max) ^ negative
    codes -= negative
    codes = codes.view(unsigned)
    codes ^= sign
    codes[np.isnan(values)] = np.iinfo(unsigned).max
    return codes


def decode(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The values that have these codes, in the widened type."""
    dtype = widened(dtype)
    if dtype.kind in "bu":
        return codes.astype(dtype)
    sign = codes.dtype.type(1 << (8 * codes.itemsize - 1))
    if dtype.kind == "i":
        return (codes ^ sign).view(dtype)
    return np.where(codes < sign, (sign - codes) | sign, codes ^ sign).view(dtype)


def sort(codes: np.ndarray) -> None:
    """Sort along the last axis, in place."""
    # NumPy's stable sort of narrow integers is a radix sort.
    codes.sort(kind="stable" if codes.itemsize <= 2 else None)
