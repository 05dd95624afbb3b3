"""The statistics of any set of members, which depend on that set alone.

A member is a replicate at a point of a grid, and a plain run's grid is `()`. Members
can be added, and sets merged, in any pieces and any order.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..serialise.leaves import LeafType, widened
from .moments import Forest, Moments, Nodes, Place, canonical, is_complex
from .order import has_order
from .sketch import Sketch


class Summary(NamedTuple):
    """The statistics of one leaf. Those that make no sense for it are None."""

    mean: np.ndarray | None = None
    var: np.ndarray | None = None
    stderr: np.ndarray | None = None
    min: np.ndarray | None = None
    max: np.ndarray | None = None


class Statistics:
    """Count, mean, variance and extremes of every leaf at every point, and a sketch.

    Attributes:
        done: How many members have been added, over all points.
        count: How many of those had not failed.
        sketch: With `quantiles`, the sketch of the leaves in `ordered`.
    """

    def __init__(
        self,
        leaves: Sequence[LeafType],
        grid: Sequence[int] = (),
        quantiles: bool = False,
    ):
        self.leaves = leaves
        self.grid = tuple(grid)
        self.quantiles = quantiles
        self.done = 0
        self.count = 0
        self._numeric = [i for i, leaf in enumerate(leaves) if not leaf.is_key]
        self.ordered = [i for i, leaf in enumerate(leaves) if has_order(leaf)]
        self._forest = Forest([leaves[i] for i in self._numeric])
        self.sketch = Sketch([leaves[i] for i in self.ordered]) if quantiles else None

    def empty(self) -> "Statistics":
        """Statistics of the same kind, of no members."""
        return Statistics(self.leaves, self.grid, self.quantiles)

    def add(
        self,
        rows: Sequence[np.ndarray],
        failed: np.ndarray,
        replicates: int | None = None,
        points: int = 0,
    ) -> None:
        """Take in one point's members from a replicate on: by default, from `done`."""
        first = self.done if replicates is None else replicates
        block = [x[:, None] for x in rows]
        self.add_block(block, failed[:, None], first, np.array([points]))

    def add_block(
        self,
        rows: Sequence[np.ndarray],
        failed: np.ndarray,
        first: int,
        points: np.ndarray | slice,
    ) -> None:
        """Take in `rows[leaf][replicate, point]`, but for the members that failed.

        The replicates are those from `first` on. The points rise, in C order.
        """
        if not failed.size:
            return
        if isinstance(points, slice):
            points = np.arange(*points.indices(math.prod(self.grid)))
        first, points = int(first), np.asarray(points, np.int64)
        self._forest.add([rows[i] for i in self._numeric], failed, first, points)
        if self.sketch:
            self.sketch.add([rows[i] for i in self.ordered], failed, first, points)
        self.done += failed.size
        self.count += failed.size - int(np.count_nonzero(failed))

    def merge(self, other: "Statistics") -> None:
        """Take in the statistics of other members."""
        if (self.grid, self.quantiles) != (other.grid, other.quantiles):
            raise ValueError("Only statistics of the same kind can be merged.")
        for place, nodes in other._forest.places().items():
            self._forest.graft(place, nodes)
        if self.sketch and other.sketch:
            self.sketch.merge(other.sketch)
        self.done += other.done
        self.count += other.count

    def done_each(self) -> np.ndarray:
        """`done` for each point, in the grid's shape."""
        return self._forest.counts(math.prod(self.grid))[0].reshape(self.grid)

    def count_each(self) -> np.ndarray:
        """`count` for each point, in the grid's shape."""
        return self._forest.counts(math.prod(self.grid))[1].reshape(self.grid)

    def summary(self, leaf: int) -> Summary:
        """One leaf's statistics, each with the grid's axes in front."""
        if leaf not in self._numeric:
            return Summary()
        root = self._forest.roots(self._numeric.index(leaf), math.prod(self.grid))
        with np.errstate(all="ignore"):
            fields = _summary(self.leaves[leaf], *root)
        shape = self.grid + self.leaves[leaf].shape
        return Summary(*(x if x is None else x.reshape(shape)[()] for x in fields))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The whole state, under the names that the store's format gives it."""
        arrays = {"members": np.array([self.done, self.count], np.int64)}
        places = self._forest.places()
        if not (self.grid or self.quantiles) and list(places) == _first(self.done):
            return arrays | self._to_stacks(list(places.values())[::-1])
        arrays |= self._to_levels(places)
        if self.sketch:
            sketch = self.sketch.to_arrays(list(map(str, self.ordered)))
            arrays |= {f"sketch/{name}": x for name, x in sketch.items()}
        return arrays

    @classmethod
    def from_arrays(
        cls, leaves: Sequence[LeafType], arrays: Mapping[str, np.ndarray]
    ) -> "Statistics":
        """The inverse of `to_arrays`."""
        grid = arrays["grid"].tolist() if "grid" in arrays else ()
        self = cls(leaves, grid, quantiles="sketch/ids" in arrays)
        self.done, self.count = arrays["members"].tolist()
        read = self._from_levels if "grid" in arrays else self._from_stacks
        for place, nodes in read(arrays):
            for i, moments in zip(self._numeric, nodes.leaves):
                types = [(x.dtype, x.shape[1:]) for x in Moments.empty(leaves[i], 0)]
                if [(x.dtype, x.shape[1:]) for x in moments] != types:
                    raise ValueError(f"These are no statistics of {leaves[i]}.")
            self._forest.graft(place, nodes)
        if self.sketch:
            names = (name for name in arrays if name.startswith("sketch/"))
            sketch = {name.removeprefix("sketch/"): arrays[name] for name in names}
            self.sketch.restore(list(map(str, self.ordered)), sketch)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_accumulators" in state:  # A pickle of 0.1.0, which had a stack a leaf.
            arrays = {"members": np.array([state["done"], state["count"]])}
            # Leaves that hold keys had no entry, and any key stands in for them.
            key = LeafType((), np.dtype(np.uint32), "threefry2x32", (2,))
            leaves = [key] * (max(state["_accumulators"], default=-1) + 1)
            for i, old in state["_accumulators"].items():
                leaves[i], arrays[f"{i}/extremes"] = old.leaf, old.extremes
                for depth, node in enumerate(old.stack):
                    for name, x in node._asdict().items():
                        arrays[f"{i}/{depth}/{name}"] = x[0]
            state = vars(Statistics.from_arrays(leaves, arrays))
        vars(self).update(state)

    def _to_levels(self, places: Mapping[Place, Nodes]) -> dict[str, np.ndarray]:
        """The nodes of each height, with ids that hold the point and then `k`."""
        heights = sorted({height for height, _ in places})
        arrays = {"grid": np.array(self.grid, np.int64)}
        arrays["heights"] = np.array(heights, np.int64)
        for height in heights:
            nodes = Nodes.followed_by(
                *(
                    x._replace(points=x.points.astype(np.uint64) << 32 | k)
                    for (h, k), x in places.items()
                    if h == height
                )
            )
            level = {"ids": nodes.points, "size": nodes.size}
            for i, moments in zip(self._numeric, nodes.leaves):
                level |= {
                    f"{i}/{k}": canonical(x) for k, x in moments._asdict().items()
                }
            arrays |= {f"nodes/{height}/{name}": x for name, x in level.items()}
        return arrays

    def _from_levels(
        self, arrays: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[Place, Nodes]]:
        for height in arrays["heights"].tolist():
            level = f"nodes/{height}"
            leaves = [
                Moments(*(arrays[f"{level}/{i}/{name}"] for name in Moments._fields))
                for i in self._numeric
            ]
            points, ks = np.divmod(arrays[f"{level}/ids"], 2**32)
            nodes = Nodes(points.astype(np.int64), arrays[f"{level}/size"], leaves)
            for k in np.unique(ks).tolist():
                yield (height, k), nodes.take(ks == k)

    def _to_stacks(self, stack: Sequence[Nodes]) -> dict[str, np.ndarray]:
        """A plain run's first members need no ids, and one pair of extremes."""
        arrays = {}
        for at, i in enumerate(self._numeric):
            leaf, nodes = self.leaves[i], [x.leaves[at] for x in stack]
            if self.count and has_order(leaf):
                low = np.concatenate([x.low for x in nodes]).min(0)
                high = np.concatenate([x.high for x in nodes]).max(0)
                arrays[f"{i}/extremes"] = canonical(np.stack([low, high]))
            else:
                none = Moments.empty(leaf, 0).total
                arrays[f"{i}/extremes"] = none.astype(widened(leaf.dtype))
            for depth, node in enumerate(nodes):
                arrays[f"{i}/{depth}/size"] = stack[depth].size
                arrays[f"{i}/{depth}/total"] = node.total[0]
                arrays[f"{i}/{depth}/squares"] = node.squares[0]
        return arrays

    def _from_stacks(
        self, arrays: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[Place, Nodes]]:
        for depth, place in enumerate(_first(self.done)[::-1]):
            # Where all leaves are keys, only the count of all the nodes is recorded.
            size, leaves = np.array([0.0 if depth else float(self.count)]), []
            for i in self._numeric:
                size, extremes = arrays[f"{i}/{depth}/size"], arrays[f"{i}/extremes"]
                sums = (arrays[f"{i}/{depth}/{x}"][None] for x in ("total", "squares"))
                unmet = Moments.empty(self.leaves[i], 1)[2:]
                leaves.append(
                    Moments(*sums, *(extremes[:, None] if len(extremes) else unmet))
                )
            yield place, Nodes(np.zeros(1, np.int64), size, leaves)


def _first(n: int) -> list[Place]:
    """The places of the nodes that a point's first members leave."""
    return [(h, (n >> h) - 1) for h in range(n.bit_length()) if n >> h & 1]


def _summary(leaf: LeafType, sizes: np.ndarray, root: Moments) -> Summary:
    count = sizes[:, None]
    mean = root.total / count
    var = np.where(np.isfinite(mean), root.squares, np.nan) / (count - 1)
    if is_complex(leaf):
        mean, var = canonical(mean).view(np.complex128), var[:, ::2] + var[:, 1::2]
        return Summary(mean, canonical(var), canonical(np.sqrt(var / count)))
    # A constant's mean is that constant, whatever its sums rounded to.
    constant = (root.low == root.high) & np.isfinite(root.low) & (count > 1)
    mean, var = np.where(constant, root.low, mean), np.where(constant, 0.0, var)
    extremes, dtype = [canonical(root.low), canonical(root.high)], leaf.dtype
    if not count.all():
        extremes = [np.where(count, x, np.nan) for x in extremes]
        dtype = dtype if root.low.dtype.kind == "f" else np.float64  # It needs a NaN.
    extremes = [x.astype(dtype) for x in extremes]
    return Summary(*map(canonical, (mean, var, np.sqrt(var / count))), *extremes)
