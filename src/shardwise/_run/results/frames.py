"""A result as a table, with a row for each member. It needs the `tables` extra."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import narwhals as nw
import numpy as np

from shardwise._machine import available_memory

from .. import extras
from ..serialise import names
from ..serialise.leaves import LeafType, widened
from .kept import Kept
from .records import Rows

Library: TypeAlias = Literal["pandas", "polars"]
# A DataFrame, or columns by name.
Table: TypeAlias = nw.DataFrame[Any] | Mapping[Any, np.ndarray]


def as_table(inputs: Any) -> Table:
    table = nw.from_native(inputs, eager_only=True, pass_through=True)
    if isinstance(table, Mapping):
        return {name: np.asarray(x) for name, x in table.items()}
    if isinstance(table, nw.DataFrame):
        return table
    raise TypeError(
        "`inputs` must be a DataFrame or a dict of columns, but got "
        f"{type(inputs).__name__}."
    )


def require_rows(table: Table, n: int) -> None:
    if isinstance(table, nw.DataFrame):
        shapes = {"`inputs`": (len(table),)}
    else:
        shapes = {f"`inputs[{name!r}]`": x.shape for name, x in table.items()}
    for name, shape in shapes.items():
        if shape != (n,):
            raise ValueError(
                f"{name} must have one entry for each of the n={n} members, but it has "
                f"{' x '.join(map(str, shape)) or 'no axis'}."
            )


def of_members(
    kept: Kept,
    outputs: Sequence[tuple[str, LeafType, Rows]],
    inputs: Table,
    library: Library | None,
) -> Any:
    """The inputs or the point of each member that ran, and its scalar outputs."""
    if library not in (None, "pandas", "polars"):
        raise ValueError(
            f'`library` must be "pandas" or "polars", but got {library!r}.'
        )
    grid, members = kept.grid, int(kept.done.sum())
    scalars = [x for x in outputs if not (x[1].shape or x[1].is_key)]
    _require_room(members, len(scalars) + len(grid.dimensions))

    # A sweep's rows go point by point, but its members are read in order of number.
    starts = np.cumsum(kept.done) - kept.done

    def rows_of(numbers: np.ndarray) -> np.ndarray:
        replicates, points = np.divmod(numbers, grid.points)
        return starts[points] + replicates

    columns = {}
    for name, leaf, rows in scalars:
        columns[name] = np.empty(members, widened(leaf.dtype))
        for numbers in kept.numbers(leaf):
            columns[name][rows_of(numbers)] = kept.take(rows, numbers)[:, 0]
    failed = np.zeros(members, bool)
    for numbers in kept.failures():
        failed[rows_of(numbers)] = True
    if failed.any():
        columns[names.FAILED] = failed

    if grid.shape:
        points = np.repeat(np.arange(grid.points), kept.done)
        along = zip(grid.coordinates.values(), np.unravel_index(points, grid.shape))
        axes = [*(x[i] for x, i in along), np.arange(members) - starts[points]]
        inputs = dict(zip(grid.dimensions, axes))
    if isinstance(inputs, nw.DataFrame):
        return _beside(_converted(inputs.head(members), library), columns)
    library = library or "pandas"
    extras.require(library, purpose="`to_dataframe`", extra="tables")
    given = {name: x[:members] for name, x in inputs.items()}
    columns = given | dict(zip(_apart(columns, given), columns.values()))
    return nw.from_dict(_fit(columns, library == "pandas"), backend=library).to_native()


def _require_room(members: int, columns: int) -> None:
    # A column is made, and the library copies it.
    if (size := 16 * members * columns) > available_memory():
        raise MemoryError(
            f"A table of {members:,} members needs about {size / 2**30:,.1f} GiB, "
            "which is more memory than this process can have. `to_xarray()` reads a "
            "store lazily, so select from that."
        )


def _converted(table: nw.DataFrame[Any], library: Library | None) -> nw.DataFrame[Any]:
    if library is None or str(table.implementation) == library:
        return table.clone()
    extras.require(library, purpose="`to_dataframe`", extra="tables")
    converted = table.to_pandas() if library == "pandas" else table.to_polars()
    return nw.from_native(converted, eager_only=True)


def _beside(table: nw.DataFrame[Any], columns: Mapping[str, np.ndarray]) -> Any:
    backend = table.implementation
    columns = dict(zip(_apart(columns, dict.fromkeys(table.columns)), columns.values()))
    fitted = _fit(columns, backend.is_pandas(), table.columns)
    series = (nw.new_series(name, x, backend=backend) for name, x in fitted.items())
    return table.with_columns(*series).to_native()


def _apart(wanted: Mapping[str, object], taken: Mapping[Any, object]) -> list[str]:
    """Names that clash get a suffix, as a dataset's variables do."""
    used, chosen = {*wanted, *taken}, []
    for name in wanted:
        if name in taken:
            name = next(
                x for i in range(2, len(used) + 2) if (x := f"{name}~{i}") not in used
            )
            used.add(name)
        chosen.append(name)
    return chosen


def _fit(
    columns: Mapping[Any, np.ndarray], is_pandas: bool, taken: Sequence[Hashable] = ()
) -> dict[Any, np.ndarray]:
    """Only pandas has complex columns, and names that are no strings."""
    fitted: dict[Any, np.ndarray] = {}
    used = dict.fromkeys([*columns, *taken])
    for name, x in columns.items():
        x = x.astype(widened(x.dtype).newbyteorder("="), copy=False)
        if is_pandas:
            fitted[name] = x
        elif np.iscomplexobj(x):
            parts = {f"{name}.real": np.real(x), f"{name}.imag": np.imag(x)}
            fitted |= dict(zip(_apart(parts, used), parts.values()))
        else:
            (label,) = [name] if isinstance(name, str) else _apart({str(name): x}, used)
            fitted[label] = x
    return fitted
