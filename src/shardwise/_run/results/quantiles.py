"""Quantiles and histograms of one output, from its kept values or from its sketch."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from ..serialise.leaves import LeafType, is_numeric, refuse_masked, widened
from . import order
from .bins import Distribution
from .selection import Passes, order_statistics


@dataclasses.dataclass(frozen=True)
class Values:
    """What is known of one output at every point.

    Attributes:
        counts: How many valid members each point has.
        passes: Gives the values of the points that are `exact`.
        exact: Which points have all their values.
        estimates: Gives the other points: each with a column, and its distribution.
    """

    leaf: LeafType
    counts: np.ndarray
    passes: Passes
    exact: np.ndarray | bool = True
    estimates: Callable[[], Iterable[tuple[int, int, Distribution]]] = tuple

    @property
    def columns(self) -> int:
        return math.prod(self.leaf.shape)

    def quantiles(self, q: np.ndarray, is_weak: bool) -> np.ndarray:
        """NumPy's, as `[i, point, column]`. A weak `q` was a Python number."""
        dtype, last = widened(self.leaf.dtype), np.maximum(self.counts - 1, 0)[:, None]
        # NumPy finds positions in the type of `q`, even if that cannot count so far.
        can_count = q.dtype == np.float32 and last.max() <= 2**24
        position = last.astype(np.float32 if can_count else np.float64) * q.ravel()
        below = position.astype(np.int64)
        # One more rank, as a NaN is last and spoils every quantile.
        ranks = np.concatenate([below, np.minimum(below + 1, last), last], axis=1)
        counts = self.counts * self.exact
        codes = order_statistics(self.passes, counts, ranks, self.columns, dtype)
        for point, column, distribution in self.estimates():
            codes[point, column] = distribution.at(ranks[point])
        low, high, greatest = np.split(codes, [q.size, 2 * q.size], axis=2)

        has_none = (self.counts == 0)[:, None, None]
        if q.dtype.kind == "f" or dtype.kind == "b" or has_none.any():
            weight = 1.0 if is_weak or q.dtype.kind != "f" else q.dtype
            result = np.result_type(dtype, weight)
            fraction = (position - below.astype(position.dtype))[:, None]
            found = _between(low, high, fraction, dtype, result)
        else:
            found = order.decode(low, dtype)
        if found.dtype.kind == "f":
            is_nan = has_none | np.isnan(order.decode(greatest, dtype))
            np.copyto(found, np.nan, where=is_nan)
        return np.ascontiguousarray(np.moveaxis(found, 2, 0))

    def histograms(self, edges: np.ndarray) -> np.ndarray:
        """NumPy's counts, as `[bin, point, column]`."""
        common = np.result_type(widened(self.leaf.dtype), edges.dtype)
        # A value on the last edge is in the last bin. Two more bins take the rest.
        bounds, cells = edges.astype(common), len(self.counts) * self.columns
        tally = np.zeros((len(edges) + 1) * cells, np.int64)
        for points, values in self.passes():
            values = values.astype(common, copy=False)
            at = np.searchsorted(bounds, values, "right") - (values == bounds[-1])
            at *= cells
            at += points[:, None] * self.columns + np.arange(self.columns)
            np.add.at(tally, at.ravel(), 1)
        found = tally.reshape(len(edges) + 1, len(self.counts), self.columns)[1:-1]
        for point, column, distribution in self.estimates():
            found[:, point, column] = distribution.histogram(edges)
        return found


def _between(
    low: np.ndarray,
    high: np.ndarray,
    fraction: np.ndarray,
    dtype: np.dtype,
    result: np.dtype,
) -> np.ndarray:
    """A fraction of the way between two codes' values, rounded as NumPy rounds it."""
    a, b = order.decode(low, dtype), order.decode(high, dtype)
    t, rest = fraction.astype(result), (1 - fraction).astype(result)
    with np.errstate(all="ignore"):
        # The difference of two integers' codes cannot overflow, as theirs can.
        gap = (b - a if dtype.kind == "f" else high - low).astype(result)
        a, b = a.astype(result), b.astype(result)
        near = np.where(fraction < 0.5, a + gap * t, b - gap * rest)
        # Where the gap overflows or a value is infinite, NumPy's way may make a NaN.
        far = a * (1 - fraction) + b * fraction
        far = np.where((fraction == 0) | (a == b), a, far).astype(result)
    return np.where(np.isfinite(gap), near, far)


def _numbers(name: str, x: object, remedy: str) -> np.ndarray:
    refuse_masked(name, x)
    try:
        array = np.asarray(x)
    except ValueError:  # Ragged lists.
        array = np.asarray(None)
    if not is_numeric(array.dtype) or array.dtype.kind == "c":
        raise TypeError(f"`{name}` must hold real numbers, but got {x!r:.80}. {remedy}")
    return array.astype(widened(array.dtype))


def read_q(q: ArrayLike) -> np.ndarray:
    """The user's `q`, checked."""
    array = _numbers("q", q, "Pass, say, 0.5 or [0.05, 0.95].")
    if len(outside := array[~((array >= 0) & (array <= 1))]):
        is_percent = ((outside > 1) & (outside <= 100)).all()
        hint = " Divide percentiles by 100." if is_percent else ""
        raise ValueError(f"`q` must be between 0 and 1, but got {outside[0]}.{hint}")
    return array


def read_edges(bins: ArrayLike) -> np.ndarray:
    """The user's `bins`, checked."""
    remedy = "For ten even bins, pass numpy.linspace(low, high, 11)."
    edges = _numbers("bins", bins, remedy)
    if edges.ndim != 1 or len(edges) < 2:
        found = (
            f"an array of shape {edges.shape}" if edges.ndim else f"the number {edges}"
        )
        raise ValueError(
            f"`bins` must hold the edges of the bins, two or more along one axis, but "
            f"got {found}. {remedy}"
        )
    if len(wrong := np.flatnonzero(~(edges[:-1] <= edges[1:]))):
        raise ValueError(
            f"`bins` must rise and have no NaN, but {edges[wrong[0]]} is followed by "
            f"{edges[wrong[0] + 1]}. Sort the edges."
        )
    return edges
