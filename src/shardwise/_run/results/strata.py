"""A sample of one point's values that is densest in the tails, and merges exactly.

A member's scrambled replicate number puts it in a stratum: half of them in the first, a
quarter in the second, and so on. A stratum keeps all its values while it has at most
`WHOLE`, and then only the `ENDS` least and the `ENDS` greatest of each column. So of
any distribution, the sample has over a thousand values beyond each quantile or else all
of them, and about `WHOLE` or more that are spread over the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import order

WHOLE = 2**14
ENDS = 2**10
# The last takes all the rest, and stays whole among 2**32 members.
STRATA = 19


def scrambled(replicates: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser, which is one-to-one."""
    x = replicates.astype(np.uint32)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x ^= x >> shift
        x *= np.uint32(factor)
    return x ^ (x >> 16)


def split(numbers: np.ndarray) -> list[np.ndarray]:
    """Where each stratum's members are: it is the count of their leading zeros."""
    found, rest = [], np.arange(len(numbers))
    for stratum in range(STRATA - 1):
        is_in = numbers >= 2 ** (31 - stratum)
        found.append(rest.compress(is_in))
        rest, numbers = rest.compress(~is_in), numbers.compress(~is_in)
    return [*found, rest]


def most_kept(members: int) -> int:
    """About how many values of a column the strata keep at most."""
    trimmed = max((members // WHOLE).bit_length() - 1, 0)
    return min(members, 2 * WHOLE + 2 * ENDS * trimmed)


class Stratum(NamedTuple):
    """How many members it has, and the sorted codes that it keeps of each column."""

    size: int
    codes: np.ndarray

    @classmethod
    def of(cls, size: int, codes: np.ndarray) -> "Stratum":
        """From codes in any order, which it takes over."""
        order.sort(codes)
        if size > WHOLE:
            codes = np.concatenate([codes[:, :ENDS], codes[:, -ENDS:]], axis=1)
        return cls(size, codes)

    @staticmethod
    def kept(size: int) -> int:
        return size if size <= WHOLE else 2 * ENDS

    def merged(self, other: "Stratum") -> "Stratum":
        if not (self.size and other.size):
            return self if self.size else other
        codes = np.concatenate([self.codes, other.codes], axis=1)
        return Stratum.of(self.size + other.size, codes)


class Sample(NamedTuple):
    """Sorted codes of one column.

    Attributes:
        weights: How many members each of `codes` stands for.
        least: The `ENDS` least of all the members' codes.
        greatest: The `ENDS` greatest.
    """

    codes: np.ndarray
    weights: np.ndarray
    least: np.ndarray
    greatest: np.ndarray


def sample(strata: Sequence[Stratum], column: int) -> Sample:
    least = np.sort(np.concatenate([x.codes[column, :ENDS] for x in strata]))
    greatest = np.sort(np.concatenate([x.codes[column, -ENDS:] for x in strata]))
    parts = [x.codes[column] for x in strata if x.size <= WHOLE]
    whole, gaps = sum(map(len, parts)), []
    for size, codes in (x for x in strata if x.size > WHOLE):
        # Values that tie with the last one kept may have been dropped.
        low, high = codes[column, ENDS - 1 : ENDS + 1]
        parts.append(codes[column, (codes[column] < low) | (codes[column] > high)])
        gaps.append((size, low, high))
    order.sort(codes := np.concatenate(parts))
    # A value is sure to be kept if it is in one of the strata that have no gap there.
    covered = np.full(len(codes), whole)
    for size, low, high in gaps:
        covered[: np.searchsorted(codes, low)] += size
        covered[np.searchsorted(codes, high, "right") :] += size
    weights = sum(x.size for x in strata) / covered
    return Sample(codes, weights, least[:ENDS], greatest[-ENDS:])
