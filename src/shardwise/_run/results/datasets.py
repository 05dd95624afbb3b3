"""A run as an xarray dataset. Importing this module needs the `store` extra."""

from collections.abc import Sequence

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from ..grid import Grid
from ..serialise import names
from ..serialise.leaves import LeafType, to_host, widened
from . import gridded, groups
from .lazy import LazyRows
from .records import Rows
from .statistics import Summary


class _Stored(BackendArray):
    """Lets xarray index stored rows lazily, and still have them checked."""

    def __init__(self, rows: LazyRows, leaf: LeafType, has_gaps: bool):
        self._rows = rows
        self._has_gaps = has_gaps
        self.shape = (*rows.shape, *leaf.words)
        self.dtype = np.dtype(float) if has_gaps else widened(leaf.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._read
        )

    def _read(self, index: tuple[object, ...]) -> np.ndarray:
        if self._has_gaps:
            return _with_nans(self._rows[index])
        return np.asarray(self._rows.data(index), self.dtype)


def _with_nans(masked: np.ma.MaskedArray) -> np.ndarray:
    """xarray has no masks. Like its own readers, this makes floats of such integers."""
    return np.ma.filled(np.ma.asarray(masked, float), np.nan)


def _variable(
    dimensions: list[str], leaf: LeafType, rows: Rows, has_gaps: bool = False
) -> xarray.Variable:
    if isinstance(rows, LazyRows):
        data = indexing.LazilyIndexedArray(_Stored(rows, leaf, has_gaps))
    elif isinstance(rows, np.ma.MaskedArray):
        data = _with_nans(rows)
    else:
        data = np.asarray(to_host(rows), widened(leaf.dtype))
    attributes = {"generator": leaf.generator} if leaf.is_key else {}
    return xarray.Variable(dimensions, data, attributes)


def _coordinates(grid: Grid) -> dict[str, object]:
    return {name: x.astype(widened(x.dtype)) for name, x in grid.coordinates.items()}


def of_members(
    labels: Sequence[str],
    leaves: Sequence[LeafType],
    rows: Sequence[Rows],
    failed: np.ndarray,
    grid: Grid,
    done: np.ndarray,
) -> xarray.Dataset:
    """Kept outputs, given how many members each point has run."""
    axes = grid.dimensions
    coordinates = _coordinates(grid) | {names.FAILED: (axes, failed)}
    if grid.shape:
        coordinates[names.RAN] = axes, gridded.have_run(grid, done)
        labels = names.apart_from(labels, *axes, names.RAN)
    variables = {
        name: _variable(
            [*axes, *names.dimensions(name, leaf)[1:]],
            leaf,
            gridded.masked(x, leaf, grid, done),
            gridded.needs_mask(leaf, grid, done),
        )
        for name, leaf, x in zip(labels, leaves, rows)
    }
    return xarray.Dataset(variables, coordinates)


def of_chains(
    labels: Sequence[str],
    leaves: Sequence[LeafType],
    rows: Sequence[Rows],
    failed: np.ndarray,
) -> xarray.Dataset | xarray.DataTree:
    """A tree if outputs lie under the names of ArviZ's groups, and else a dataset."""
    found = groups.sorted_into_groups(labels)
    if not found:
        return _of_draws(labels, leaves, rows, failed)
    datasets = {}
    for group, places in found.items():
        own = [leaves[i] for i in places.values()]
        arguments = list(places), own, [rows[i] for i in places.values()], failed
        if group in groups.OF_DATA:
            datasets[group] = _of_data(group, *arguments)
        elif group == "posterior" or any(x.shape and not x.is_key for x in own):
            datasets[group] = _of_draws(*arguments)
    return groups.joined(datasets)


def _of_data(
    group: str,
    labels: Sequence[str],
    leaves: Sequence[LeafType],
    rows: Sequence[Rows],
    failed: np.ndarray,
) -> xarray.Dataset:
    """What every chain returns alike, once."""
    variables, chains = {}, np.flatnonzero(~failed | failed.all())
    for name, leaf, x in zip(labels, leaves, rows):
        each = _variable(names.dimensions(name, leaf), leaf, x)
        variables[name] = first = each[chains[0]].load()
        if not all(first.equals(each[chain]) for chain in chains[1:]):
            raise ValueError(
                f"ArviZ's `{group}` is shared by all chains, but its `{name}` differs "
                "between them. Return it under another name, and read it from "
                "`to_xarray()`."
            )
    return xarray.Dataset(variables)


def _of_draws(
    labels: Sequence[str],
    leaves: Sequence[LeafType],
    rows: Sequence[Rows],
    failed: np.ndarray,
) -> xarray.Dataset:
    labels = names.apart_from(labels, "chain", "draw")
    sampled = [x for x in zip(labels, leaves, rows) if x[1].shape and not x[1].is_key]
    draws = {name: leaf.shape[0] for name, leaf, _ in sampled}
    if len(set(draws.values())) != 1:
        raise ValueError(
            "With chains=True, every output that is not a scalar must have the same "
            f"number of draws on its first axis, but they have {draws or 'no axes'}. "
            "Call `to_xarray()` and rename the dimensions that you need."
        )
    variables = {
        name: _variable(["chain", "draw", *names.dimensions(name, leaf)[1:-1]], leaf, x)
        for name, leaf, x in sampled
    }
    dataset = xarray.Dataset(variables, {names.FAILED: ("chain", failed)})
    return dataset.assign_coords(
        {d: np.arange(dataset.sizes[d]) for d in ("chain", "draw")}
    )


def of_statistics(
    labels: Sequence[str],
    leaves: Sequence[LeafType],
    summaries: Sequence[Summary],
    grid: Grid,
) -> xarray.Dataset:
    def stacked(summary: Summary) -> np.ndarray:
        mean = np.asarray(summary.mean)
        fields = [np.full(mean.shape, np.nan) if x is None else x for x in summary]
        return np.stack([np.asarray(x, mean.dtype) for x in fields])

    (statistic,) = names.apart_from(["statistic"], *grid.coordinates)
    axes = [statistic, *grid.coordinates]
    variables = {
        name: ([*axes, *names.dimensions(name, leaf)[1:]], stacked(summary))
        for name, leaf, summary in zip(
            names.apart_from(labels, *axes), leaves, summaries
        )
        if not leaf.is_key
    }
    coordinates = {statistic: list(Summary._fields)} | _coordinates(grid)
    return xarray.Dataset(variables, coordinates)
