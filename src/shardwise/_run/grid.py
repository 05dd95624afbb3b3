"""The axes along which a study's members lie."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from .members import Members
from .serialise import names


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The coordinates of a sweep. `run` has none, which makes one point.

    Attributes:
        coordinates: Each axis's values, exactly as the user gave them.
        replicated: Whether outputs have an axis for a point's members.
    """

    coordinates: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    replicated: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coordinates.values()))

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    @property
    def dimensions(self) -> list[str]:
        """The names of the axes that kept outputs have in front."""
        if not self.coordinates:
            return [names.MEMBER]
        last = names.apart_from(["replicate"], *self.coordinates)
        return [*self.coordinates, *last[: self.replicated]]

    def axes(self, replicates: int) -> tuple[int, ...]:
        """The lengths of those axes."""
        return (*self.shape, replicates) if self.replicated else self.shape

    def index(self, numbers: np.ndarray) -> tuple[np.ndarray, ...]:
        """Where the members with these numbers are, along each of those axes."""
        replicates, points = np.divmod(numbers, self.points)
        at = np.unravel_index(points, self.shape) if self.shape else ()
        return (*at, replicates) if self.replicated else at

    def find(self, i: Any, done: np.ndarray) -> tuple[tuple[int, ...], Members]:
        """The index and the member that a user means, among those that have run."""
        parts = list(i) if self.shape and np.iterable(i) else [i]
        dimensions = self.dimensions
        if len(parts) != len(dimensions) or not all(map(_is_integer, parts)):
            wanted = f"an index along each of ({', '.join(dimensions)}), but got {i!r}"
            wanted = wanted if self.shape else f"an integer, but got {type(i).__name__}"
            raise TypeError(f"`i` must be {wanted}.")
        index = tuple(map(operator.index, parts))
        at, replicate = (index[:-1], index[-1]) if self.replicated else (index, 0)
        for name, x, size in zip(dimensions, at, self.shape):
            if not 0 <= x < size:
                raise IndexError(
                    f"`i` must have its index of {name} in range({size}), but got {x}."
                )
        point = int(np.ravel_multi_index(at, self.shape)) if at else 0
        if not 0 <= replicate < done[point]:
            raise IndexError(
                f"`i` must be a member that has run, but got {index}, and "
                f"{self.show_point(point)} has range({done[point]})."
                if at
                else f"`i` must be in range({done[point]}), but got {replicate}."
            )
        return index, Members.of(
            range(point, point + 1), range(replicate, replicate + 1), self.points
        )

    def show_point(self, point: int) -> str:
        """A point as `a=1, b=0.5`."""
        pairs = zip(self.coordinates.items(), np.unravel_index(point, self.shape))
        return ", ".join(f"{name}={values[i]!s}" for (name, values), i in pairs)

    def show_member(self, point: int, replicate: int) -> str:
        """A member's index, as `replay` takes it, and its point."""
        if not self.coordinates:
            return str(replicate)
        index = self.index(np.asarray(replicate * self.points + point))
        return f"{tuple(map(int, index))} at {self.show_point(point)}"


def _is_integer(x: object) -> bool:
    return hasattr(x, "__index__")
