"""`Result`: what a run has computed."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from shardwise._jaxpr.types import PyTree

from .. import extras
from ..serialise import names, structure
from ..serialise.leaves import LeafType
from .records import Record
from .statistics import Summary

if TYPE_CHECKING:
    import xarray

_TABLE_ROWS = 12
_ROWS_PER_LEAF = 4


class Result:
    """The outputs and statistics of a run. `run` and `open_run` make these.

    `mean`, `var`, `stderr`, `min` and `max` are pytrees shaped like one member's
    output, with None at keys. They leave out the members in `failed`.

    Attributes:
        n: How many members were asked for.
        done: How many have been run. They are the members `0` to `done - 1`.
        count: How many of those are in the statistics.
        reproducible: Whether every member ran wholly on lanes, so that no bit
            depends on the chunks, the mesh or interruptions.
    """

    def __init__(
        self,
        record: Record,
        tree: structure.Structure,
        leaves: Sequence[LeafType],
        *,
        n: int,
        reproducible: bool,
        treedef: Any = None,
        recompute: Callable[[int], Sequence[ArrayLike]] | None = None,
    ):
        self.n = n
        self.done = record.statistics.done
        self.count = record.statistics.count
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
        """Whether all `n` members have been run."""
        return self.done == self.n

    @property
    def outputs(self) -> PyTree:
        """Every member's outputs along axis 0, failed ones too; None without `keep`.

        With a store the leaves are lazy: index them, or pass them to `numpy.asarray`.
        """
        return None if self._rows is None else self._unflatten(self._rows)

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
        """The indices of the members that were invalid or raised, in order."""
        return np.concatenate([np.empty(0, np.int64), *self._record.failures()])

    def replay(self, i: int) -> PyTree:
        """Run member `i` again and return its outputs, with the same bits on lanes.

        A member that raised during the run raises here, with its message. A result
        that was opened or unpickled has no function, so it returns the kept outputs.
        """
        if not hasattr(i, "__index__"):
            raise TypeError(f"`i` must be an integer, but got {type(i).__name__}.")
        index = operator.index(i)
        if not 0 <= index < self.done:
            raise IndexError(f"`i` must be in range({self.done}), but got {index}.")
        if self._recompute is not None:
            return self._unflatten(self._recompute(index))
        if self._rows is None:
            raise ValueError(
                "This result has no outputs (keep=False), and no function to run, as "
                "it was opened or unpickled. Repeat the call to `run`, and replay "
                "from its result."
            )
        return self._unflatten([rows[index] for rows in self._rows])

    def to_xarray(self, *, chains: bool = False) -> "xarray.Dataset":
        """The outputs as an `xarray.Dataset`, with a variable for each leaf.

        Variables have a `member` dimension, and the coordinate `member_failed`. A
        store's are read lazily. Without `keep`, the dataset holds the statistics,
        along a `statistic` dimension.

        Args:
            chains: Name the dimensions as ArviZ wants them: members are `chain`, and
                each leaf's first axis is `draw`. Keys and scalars are left out.
        """
        extras.require("xarray", purpose="`to_xarray`")
        from . import datasets

        if self._rows is None:
            if chains:
                raise ValueError("`chains` needs every draw, so run with keep=True.")
            return datasets.of_statistics(self._names, self._leaves, self._summaries)
        failed = np.zeros(self.done, bool)
        failed[self.failed] = True
        dataset = datasets.of_chains if chains else datasets.of_members
        return dataset(self._names, self._leaves, self._rows, failed)

    def __repr__(self) -> str:
        members = f"{self.done:,}" + ("" if self.complete else f" of {self.n:,}")
        notes = [f"Result: {members} members", f"{self.done - self.count:,} failed"]
        notes += [] if self.complete else ["unfinished"]
        notes += [] if self.reproducible else ["bits may depend on layout"]
        rows = [["", "mean", "stderr", "min", "max"]]
        for name, leaf, summary in zip(self._names, self._leaves, self._summaries):
            rows += _table_rows(name, leaf, summary)
        hidden = sum(math.prod(x.shape) for x in self._leaves if not x.is_key)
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


def _table_rows(name: str, leaf: LeafType, summary: Summary) -> Iterator[list[str]]:
    columns = (summary.mean, 6), (summary.stderr, 2), (summary.min, 6), (summary.max, 6)
    shown = 0 if leaf.is_key else min(math.prod(leaf.shape), _ROWS_PER_LEAF)
    for position in range(shown):
        at = np.unravel_index(position, leaf.shape)
        cells = ["" if x is None else f"{x[at].item():.{d}g}" for x, d in columns]
        yield [name + (f"[{','.join(map(str, at))}]" if at else ""), *cells]
