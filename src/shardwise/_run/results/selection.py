"""Exact order statistics of every point and column, in bounded memory.

Values that fit are sorted, a part at a time if need be. Otherwise each wanted value's
code is found digit by digit, from a pass that counts the next digit of every value that
agrees with it so far. Whichever takes fewer passes is used.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from shardwise._machine import available_memory

from . import order

# Each call starts a pass over the same members: their points, and a row for each.
Passes: TypeAlias = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]

# Memory to work in: this much, or a share of larger data so that passes stay few.
_LEAST_BYTES = 2**27
_SHARE = 16
_LONGEST_DIGIT = 22
# For each value of a digit: its count, and the node that it leads to.
_DIGIT_BYTES = 16


def order_statistics(
    passes: Passes, counts: np.ndarray, ranks: np.ndarray, columns: int, dtype: np.dtype
) -> np.ndarray:
    """The codes at `ranks[point, i]` among a point's values, as `[point, column, i]`.

    `counts` says how many members each point has. Those with none get zeros.
    """
    code = order.code_type(dtype)
    found = np.zeros((len(counts), columns, ranks.shape[1]), code)
    if not (found.size and counts.any()):
        return found
    room = _room(int(counts.sum()) * columns * code.itemsize)
    # Several points' members must be put in order, which takes indices and a copy.
    spare, each = (0, code.itemsize) if len(counts) == 1 else (24, 2 * code.itemsize)
    width = min((room // int(counts.max()) - spare) // each, columns)
    digit = _digit(room, found.size)
    if width > 0:
        groups = _groups(counts, room // (spare + width * each))
        parts = list(itertools.product(groups, range(0, columns, width)))
        if len(parts) <= -(-8 * code.itemsize // digit):
            for points, start in parts:
                part = points, slice(start, start + width)
                _by_sorting(passes, counts[points], ranks[points], part, found[part])
            return found
    _by_digits(passes, counts, ranks, room, found)
    return found


def _room(data: int) -> int:
    """The bytes to work in, for so many bytes of values."""
    return max(min(max(_LEAST_BYTES, data // _SHARE), available_memory() // 4), 2**20)


def _digit(room: int, nodes: int) -> int:
    """The most bits that one pass can count for each of so many nodes."""
    return min(
        max((room // (_DIGIT_BYTES * nodes)).bit_length() - 1, 1), _LONGEST_DIGIT
    )


def _groups(counts: np.ndarray, most: int) -> list[slice]:
    """Consecutive points that have at most so many members together."""
    before, stops = np.append(0, np.cumsum(counts)), [0]
    while stops[-1] < len(counts):
        stops.append(
            int(np.searchsorted(before, before[stops[-1]] + most, "right")) - 1
        )
    return list(itertools.starmap(slice, itertools.pairwise(stops)))


def _by_sorting(
    passes: Passes,
    counts: np.ndarray,
    ranks: np.ndarray,
    part: tuple[slice, slice],
    found: np.ndarray,
) -> None:
    (group, columns), width, filled = part, found.shape[1], 0
    # Points with equal counts go side by side, so that one call sorts them all.
    by_count = np.argsort(counts, kind="stable")
    place = np.argsort(by_count).astype(np.min_scalar_type(len(counts)))
    codes = np.empty((width, counts.sum()), found.dtype)
    places = np.empty(counts.sum() * (len(counts) > 1), place.dtype)
    for points, values in passes():
        values, is_in = (
            values[:, columns],
            (group.start <= points) & (points < group.stop),
        )
        if not is_in.all():
            points, values = points[is_in], values[is_in]
        span = slice(filled, filled := filled + len(values))
        codes[:, span] = order.encode(values).T
        if len(places):
            places[span] = place[points - group.start]
    if len(places):
        codes = codes.take(np.argsort(places, kind="stable"), axis=1)
    start = 0
    for points in np.split(by_count, np.flatnonzero(np.diff(counts[by_count])) + 1):
        if count := counts[points[0]]:
            span = slice(start, start := start + len(points) * count)
            order.sort(alike := codes[:, span].reshape(width, len(points), count))
            taken = np.take_along_axis(alike, ranks[None, points], axis=2)
            found[points] = taken.swapaxes(0, 1)


def _by_digits(
    passes: Passes, counts: np.ndarray, ranks: np.ndarray, room: int, found: np.ndarray
) -> None:
    """A node is a cell with some leading digits. `steps` lead from cells to nodes."""
    (live,), (points, columns, _) = np.nonzero(counts), found.shape
    cells = live[:, None, None] * columns + np.arange(columns)[:, None]
    node, rank = np.broadcast_arrays(cells, ranks[live, None])
    codes = np.zeros(node.shape, np.uint64)
    nodes, left = points * columns, 8 * found.itemsize
    steps: list[tuple[int, int, np.ndarray]] = []
    while left:
        bits = min(_digit(room, nodes), left)
        left -= bits
        tally = np.zeros((nodes << bits) + 1, np.int64)
        for at, values in passes():
            flat = order.encode(values).ravel()
            at = (at[:, None] * columns + np.arange(columns)).ravel()
            for shift, length, leads_to in steps:
                at = leads_to[_branch(at, flat, shift, length)]
                (kept,) = np.nonzero(at >= 0)
                at, flat = at[kept], flat[kept]
            np.add.at(tally[1:], _branch(at, flat, left, bits), 1)
        before = np.cumsum(tally, out=tally)
        rank = rank + before[node << bits]
        branch = np.searchsorted(before, rank, "right") - 1
        rank -= before[branch]
        del tally, before
        codes = codes << bits | (branch & ((1 << bits) - 1)).astype(np.uint64)
        taken, node = np.unique(branch, return_inverse=True)
        leads_to = np.full(nodes << bits, -1, np.min_scalar_type(-len(taken) - 1))
        leads_to[taken] = np.arange(len(taken))
        steps.append((left, bits, leads_to))
        nodes, node = len(taken), node.reshape(branch.shape)
    found[live] = codes


def _branch(node: np.ndarray, codes: np.ndarray, shift: int, bits: int) -> np.ndarray:
    digits = (codes >> shift).astype(np.int64)
    digits &= (1 << bits) - 1
    digits |= node.astype(np.int64, copy=False) << bits
    return digits
