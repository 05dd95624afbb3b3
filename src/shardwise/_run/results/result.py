"""`Result`: what a run has computed."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from shardwise._jaxpr.types import PyTree

from .. import extras
from ..grid import Grid
from ..members import Members
from ..serialise import names, structure
from ..serialise.leaves import LeafType
from . import gridded
from .goal import Goal
from .records import Record
from .statistics import Summary

if TYPE_CHECKING:
    import xarray

_TABLE_ROWS = 12
_ROWS_PER_LEAF = 4


class Result:
    """The outputs and statistics of a run or a sweep.

    `mean`, `var`, `stderr`, `min` and `max` are pytrees shaped like one member's
    output, with None at keys. They leave out the members in `failed`. A sweep has
    these, `done`, `count` and `converged` for each point, along the grid's axes.

    Attributes:
        n: How many members were asked for, at each point of a sweep.
        done: How many have been run. They are the members `0` to `done - 1`.
        count: How many of those are in the statistics.
        converged: Whether `until_stderr` was met. None if it was not given.
        reproducible: Whether every member ran wholly on lanes, so that no bit
            depends on the chunks, the mesh or interruptions.
    """

    # For a pickle of 0.1.0, which lacks them.
    _grid = Grid()
    _is_complete: bool | None = None
    converged: np.ndarray | bool | None = None

    def __init__(
        self,
        record: Record,
        tree: structure.Structure,
        leaves: Sequence[LeafType],
        *,
        grid: Grid,
        goal: Goal,
        reproducible: bool,
        treedef: Any = None,
        recompute: Callable[[Members], Sequence[ArrayLike]] | None = None,
    ):
        def by_point(x: np.ndarray) -> Any:
            return x.reshape(grid.shape) if grid.shape else x.item()

        self.n = goal.n
        self.done = by_point(record.statistics.done_each())
        self.count = by_point(record.statistics.count_each())
        has_tolerance = goal.tolerances is not None
        self.converged = (
            by_point(goal.converged(record.statistics)) if has_tolerance else None
        )
        self._is_complete = goal.next(record.statistics) is None
        self._grid = grid
        self.reproducible = reproducible
        self._record = record
        self._leaves = leaves
        self._names = names.variables(tree)
        self._tree = tree
        self._treedef = treedef
        self._recompute = recompute
        self._rows = record.outputs()
        self._summaries = [record.statistics.summary(i) for i in range(len(leaves))]

    @property
    def complete(self) -> bool:
        """Whether nothing is left to run: each point has `n` members, or converged."""
        return self.done == self.n if self._is_complete is None else self._is_complete

    @property
    def grid(self) -> dict[str, np.ndarray]:
        """The values along each axis of a sweep, as they were given. Empty for a run."""
        return {name: x.copy() for name, x in self._grid.coordinates.items()}

    @property
    def outputs(self) -> PyTree:
        """Every member's outputs along axis 0, failed ones too; None without `keep`.

        With a store the leaves are lazy: index them, or pass them to `numpy.asarray`.
        A sweep's have the shape `(*grid, replicates, ...)`. Where a member has not
        run, they are NaN, or masked if their type has no NaN.
        """
        if self._rows is None:
            return None
        done, pairs = np.ravel(self.done), zip(self._rows, self._leaves)
        return self._unflatten([gridded.masked(*x, self._grid, done) for x in pairs])

    @property
    def mean(self) -> PyTree:
        """The mean over members, in float64."""
        return self._statistic("mean")

    @property
    def var(self) -> PyTree:
        """The sample variance, with `count - 1` as its divisor."""
        return self._statistic("var")

    @property
    def stderr(self) -> PyTree:
        """The standard error of the mean, `sqrt(var / count)`."""
        return self._statistic("stderr")

    @property
    def min(self) -> PyTree:
        """The least value, in the output's own type. None at complex leaves."""
        return self._statistic("min")

    @property
    def max(self) -> PyTree:
        """The greatest value, in the output's own type. None at complex leaves."""
        return self._statistic("max")

    @functools.cached_property
    def failed(self) -> np.ndarray:
        """The indices of the members that were invalid or raised, in order.

        A sweep has a row for each, as `numpy.argwhere` gives, which `replay` takes.
        """
        numbers = np.concatenate([np.empty(0, np.int64), *self._record.failures()])
        if not self._grid.shape:
            return numbers
        index = self._grid.index(numbers)
        return np.stack(index, axis=1)[np.lexsort(index[::-1])]

    def replay(self, i: int | Sequence[int] | np.ndarray) -> PyTree:
        """Run member `i` again and return its outputs, with the same bits on lanes.

        A member that raised during the run raises here, with its message. A result
        that was opened or unpickled has no function, so it returns the kept outputs.
        In a sweep, `i` has an index for each axis of the grid, and then the replicate.
        """
        index, member = self._grid.find(i, np.ravel(self.done))
        if self._recompute is not None:
            return self._unflatten(self._recompute(member))
        if self._rows is None:
            raise ValueError(
                "This result has no outputs (keep=False), and no function to run, as "
                "it was opened or unpickled. Repeat the call that made it, and "
                "replay from its result."
            )
        return self._unflatten([rows[index] for rows in self._rows])

    def to_xarray(self, *, chains: bool = False) -> "xarray.Dataset":
        """The outputs as an `xarray.Dataset`, with a variable for each leaf.

        Variables have a `member` dimension, and the coordinate `member_failed`. A
        store's are read lazily. Without `keep`, the dataset holds the statistics,
        along a `statistic` dimension. A sweep has its grid as coordinates, and in place
        of `member` the grid's dimensions and `replicate`.

        Args:
            chains: Name the dimensions as ArviZ wants them: members are `chain`, and
                each leaf's first axis is `draw`. Keys and scalars are left out.
        """
        extras.require("xarray", purpose="`to_xarray`")
        from . import datasets

        grid, done = self._grid, np.ravel(self.done)
        if chains and grid.shape:
            raise ValueError(
                "`chains` is for a run. For a sweep, call `to_xarray()`, select a "
                "point, and rename `replicate` to `chain`."
            )
        if self._rows is None:
            if chains:
                raise ValueError("`chains` needs every draw, so run with keep=True.")
            return datasets.of_statistics(
                self._names, self._leaves, self._summaries, grid
            )
        failed = np.zeros(grid.axes(int(done.max())), bool)
        failed[tuple(np.atleast_2d(self.failed.T))] = True
        if chains:
            return datasets.of_chains(self._names, self._leaves, self._rows, failed)
        return datasets.of_members(
            self._names, self._leaves, self._rows, failed, grid, done
        )

    def __repr__(self) -> str:
        grid, done, count = self._grid, np.sum(self.done), np.sum(self.count)
        most = self.n * grid.points
        members = f"{done:,}" + ("" if done == most else f" of {most:,}")
        notes = [f"Result: {members} members", f"{done - count:,} failed"]
        if grid.shape:
            axes = " x ".join(
                f"{len(x)} {name}" for name, x in grid.coordinates.items()
            )
            notes[0] += f" on a grid of {axes}"
        if self.converged is not None:
            missed = grid.points - np.count_nonzero(self.converged)
            where = f" at {missed:,} of {grid.points:,} points" * bool(grid.shape)
            notes.append(f"not converged{where}" if missed else "converged")
        notes += [] if self.complete else ["unfinished"]
        notes += [] if self.reproducible else ["bits may depend on layout"]
        rows = [["", "mean", "stderr", "min", "max"]]
        for name, leaf, summary in zip(self._names, self._leaves, self._summaries):
            rows += _table_rows(name, grid.shape + leaf.shape, summary)
        hidden = grid.points * sum(
            math.prod(x.shape) for x in self._leaves if not x.is_key
        )
        rows = rows[: 1 + _TABLE_ROWS]
        hidden -= len(rows) - 1
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        more = [f"and {hidden:,} more"] if hidden else []
        return "\n".join([", ".join(notes), *lines, *more])

    def __getstate__(self) -> object:
        # Compiled code cannot be pickled.
        return self.__dict__ | {"_recompute": None}

    def _unflatten(self, leaves: Sequence[object]) -> PyTree:
        if self._treedef is None:
            return structure.rebuild(self._tree, leaves)
        return self._treedef.unflatten(leaves)

    def _statistic(self, name: str) -> PyTree:
        return self._unflatten([getattr(s, name) for s in self._summaries])


def _table_rows(
    name: str, shape: tuple[int, ...], summary: Summary
) -> Iterator[list[str]]:
    columns = (summary.mean, 6), (summary.stderr, 2), (summary.min, 6), (summary.max, 6)
    shown = 0 if summary.mean is None else min(math.prod(shape), _ROWS_PER_LEAF)
    for position in range(shown):
        at = np.unravel_index(position, shape)
        cells = ["" if x is None else f"{x[at].item():.{d}g}" for x, d in columns]
        yield [name + (f"[{','.join(map(str, at))}]" if at else ""), *cells]
