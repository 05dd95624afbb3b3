"""`Result`: what a run has computed."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax.typing import ArrayLike

from shardwise._jaxpr.types import PyTree

from .. import extras
from ..grid import Grid
from ..members import Members
from ..serialise import names, structure
from ..serialise.leaves import LeafType
from . import display, gridded, quantiles
from .goal import Goal
from .kept import Kept
from .lazy import LazyRows
from .order import has_order
from .records import Record
from .sources import GLIMPSE, KeptValues, SketchedValues
from .statistics import Summary

if TYPE_CHECKING:
    import xarray

# Showing a result reads about this many of its store's blocks, however large it is.
_SHOWN_BLOCKS = 48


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
        inputs: Callable[[], object] = dict,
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
        self._inputs = inputs

    @property
    def complete(self) -> bool:
        """Whether nothing is left to run: each point has `n` members, or converged."""
        return self._is_complete

    @property
    def grid(self) -> dict[str, np.ndarray]:
        """The values along each axis of a sweep, as given. Empty for a run."""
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

    def quantile(self, q: ArrayLike | Sequence[float]) -> PyTree:
        """Quantiles over members: like `mean`, with the shape of `q` in front.

        With kept outputs they are those of `numpy.quantile`, but right where its
        arithmetic overflows or meets an infinity. Otherwise they come from the sketch
        of `quantiles=True`. Keys and complex values have None.

        Args:
            q: A number from 0 to 1, or an array of them.
        """
        levels, is_weak = quantiles.read_q(q), type(q) is float
        return self._of_each(
            "quantile", levels.shape, lambda x: x.quantiles(levels, is_weak)
        )

    def histogram(self, bins: ArrayLike | Sequence[float]) -> PyTree:
        """How many members are in each bin: like `mean`, with the bins in front.

        With kept outputs these are the counts of `numpy.histogram`. Otherwise they
        come from the sketch of `quantiles=True`. Keys and complex values have None.

        Args:
            bins: The edges, rising. A bin has its left edge, and the last has both.
        """
        edges = quantiles.read_edges(bins)
        return self._of_each(
            "histogram", (len(edges) - 1,), lambda x: x.histograms(edges)
        )

    def to_dataframe(
        self,
        *,
        inputs: object = None,
        library: Literal["pandas", "polars"] | None = None,
    ) -> Any:
        """A row for each member that ran: its inputs, and its scalar outputs.

        A sweep's inputs are its grid and `replicate`. If members failed, a last column,
        `member_failed`, marks them. An output named like an input gets a suffix.

        Args:
            inputs: A DataFrame or a dict of columns, with a row for each of a run's
                `n` members, to show in place of its own. A store holds no inputs.
            library: By default that of the inputs if they are a table, else pandas.
        """
        if self._rows is None:
            raise ValueError(
                "`to_dataframe` has a row for each member, so run with keep=True. For "
                "a table of the statistics, call `to_xarray().to_dataframe()`."
            )
        if inputs is not None and self._grid.shape:
            raise ValueError("`inputs` is for a run. A sweep's table shows its grid.")
        extras.require("narwhals", purpose="`to_dataframe`", extra="tables")
        from . import frames

        if inputs is None:
            table = frames.as_table(self._inputs())
        else:
            frames.require_rows(table := frames.as_table(inputs), self.n)
        outputs = list(zip(self._names, self._leaves, self._rows))
        return frames.of_members(self._kept(), outputs, table, library)

    def to_xarray(self, *, chains: bool = False) -> "xarray.Dataset | xarray.DataTree":
        """The outputs as an `xarray.Dataset`, with a variable for each leaf.

        Variables have a `member` dimension, and the coordinate `member_failed`. A
        store's are read lazily. Without `keep`, the dataset holds the statistics,
        along a `statistic` dimension. A sweep has its grid as coordinates, and in place
        of `member` the grid's dimensions and `replicate`.

        Args:
            chains: Name the dimensions as ArviZ wants them: members are `chain`, and
                each leaf's first axis is `draw`. Keys and scalars are left out. If
                outputs lie under `posterior`, `sample_stats` or another of ArviZ's
                group names, the result is a tree of those groups.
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
        return self._table(display.TEXT_ROWS).text()

    def _repr_html_(self) -> str:
        table = self._table(display.HTML_ROWS)
        blocks = _SHOWN_BLOCKS // max(len({row.leaf for row in table.rows}), 1)
        samples, is_partial = [], False
        for leaf, rows in itertools.groupby(table.rows, lambda row: row.leaf):
            cells = [(row.point, row.column) for row in rows]
            found = [np.empty(0)] * len(cells)
            # A store that is damaged or gone still has its statistics to show.
            with contextlib.suppress(OSError):
                if source := self._sketched(leaf) or self._source(leaf):
                    found = source.glimpse(cells, blocks)
                    counts = (source.counts[point] for point, _ in cells)
                    is_partial |= any(len(x) < n for x, n in zip(found, counts))
            samples += found
        note = f"Each histogram shows at most {GLIMPSE:,} members." * is_partial
        return table.html(samples, note)

    def _table(self, rows: int) -> display.Table:
        outputs = list(zip(self._names, self._leaves, self._summaries))
        counts = np.ravel(self.count)
        return display.Table.of(self._title(), outputs, self._grid, counts, rows)

    def _title(self) -> str:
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
        return ", ".join(notes)

    def __getstate__(self) -> object:
        # Compiled code cannot be pickled. Inputs go along where the outputs do, if
        # they can still be read as they were.
        inputs = dict
        if self._rows and not any(isinstance(x, LazyRows) for x in self._rows):
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                inputs = functools.partial(copy.copy, self._inputs())
        return self.__dict__ | {"_recompute": None, "_inputs": inputs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_grid" not in state:  # A pickle of 0.1.0.
            vars(self).update(converged=None, _grid=Grid(), _inputs=dict)
            self._is_complete = state["done"] == state["n"]
        vars(self).update(state)

    @functools.cached_property
    def _summaries(self) -> list[Summary]:
        return list(map(self._record.statistics.summary, range(len(self._leaves))))

    def _kept(self) -> Kept:
        return Kept(self._grid, np.ravel(self.done), self._record.failures)

    def _sketched(self, i: int) -> SketchedValues | None:
        leaf, statistics = self._leaves[i], self._record.statistics
        if statistics.sketch is None or not has_order(leaf):
            return None
        at = statistics.ordered.index(i)
        return SketchedValues(leaf, np.ravel(self.count), statistics.sketch, at)

    def _source(self, i: int) -> KeptValues | SketchedValues | None:
        """The best that is known of a leaf's distribution."""
        if self._rows is None or not has_order(leaf := self._leaves[i]):
            return self._sketched(i)
        counts = np.ravel(self.count)
        return KeptValues(leaf, counts, self._kept(), self._rows[i], self._record)

    def _of_each(
        self,
        method: str,
        front: tuple[int, ...],
        compute: Callable[[quantiles.Values], np.ndarray],
    ) -> PyTree:
        """Something of each leaf's distribution, which has some axes in front."""
        if self._leaves and not any(map(has_order, self._leaves)):
            found = ", ".join(dict.fromkeys(map(str, self._leaves)))
            raise TypeError(
                f"`{method}` needs an output of real numbers, but keys and complex "
                f"values have no order, and the outputs are {found}. Make `member` "
                "return, say, `z.real` or `abs(z)`."
            )
        if self._rows is None and not self._record.statistics.quantiles:
            raise ValueError(
                f"`{method}` needs the outputs or a sketch of them, but this result "
                "has neither. Run with quantiles=True, or with keep=True."
            )

        def of(i: int) -> np.ndarray | None:
            if (source := self._source(i)) is None:
                return None
            shape = front + self._grid.shape + source.leaf.shape
            return compute(source.values()).reshape(shape)[()]

        return self._unflatten(list(map(of, range(len(self._leaves)))))

    def _unflatten(self, leaves: Sequence[object]) -> PyTree:
        if self._treedef is None:
            return structure.rebuild(self._tree, leaves)
        return self._treedef.unflatten(leaves)

    def _statistic(self, name: str) -> PyTree:
        return self._unflatten([getattr(s, name) for s in self._summaries])
