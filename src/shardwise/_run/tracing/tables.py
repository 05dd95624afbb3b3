"""Tables among a run's inputs, as dicts of NumPy columns. narwhals reads them."""

import collections
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from shardwise._jaxpr.types import PyTree

from .. import extras
from ..serialise import names, structure
from ..serialise.leaves import is_numeric

if TYPE_CHECKING:
    import narwhals as nw

_LIBRARIES = {"pandas", "polars", "pyarrow"}
_COLUMNS_NAMED = 5


def read(inputs: PyTree) -> tuple[PyTree, object]:
    """The inputs with columns in place of tables, and a copy if they are one table."""
    leaves, treedef = jax.tree.flatten(inputs)
    if not any(map(_is_tabular, leaves)):
        return inputs, None
    shown = structure.labels("inputs", structure.describe(inputs))
    extras.require("narwhals", purpose="A table in `inputs`", extra="tables")
    found, tables = zip(*map(_read_leaf, shown, leaves))
    return treedef.unflatten(found), tables[0] if leaves[0] is inputs else None


def labels(tree: structure.Structure) -> list[str]:
    """A distinct name for each leaf of the inputs, as a column of a table."""
    paths = structure.paths(tree)
    named = (x if x and isinstance(x[0], str) else ("input", *x) for x in paths)
    found = list(map(names.label, named))
    return found if len(set(found)) == len(found) else names.apart_from(found)


def _is_tabular(x: object) -> bool:
    """A pandas Series of plain numbers is an array already, and needs no narwhals."""
    homes = {kind.__module__.partition(".")[0] for kind in type(x).__mro__}
    return bool(homes & _LIBRARIES) and not is_numeric(getattr(x, "dtype", None))


def _read_leaf(name: str, leaf: Any) -> tuple[PyTree, object]:
    import narwhals as nw

    if not _is_tabular(leaf):
        return leaf, None
    try:
        table = nw.from_native(leaf, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise _repeated(name, getattr(leaf, "column_names", leaf.columns)) from None
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"`{name}` is a lazy table. Pass `{name}.collect()`.")
    if isinstance(table, nw.Series):
        return _arrays({name: table})[0], None
    if not isinstance(table, nw.DataFrame):
        return leaf, None
    if not table.columns:
        raise ValueError(f"`{name}` must have a column, but this table has none.")
    if len(set(table.columns)) < len(table.columns):  # narwhals lets NaN repeat.
        raise _repeated(name, table.columns)
    # The user may change theirs before `replay` or `to_dataframe` reads it again.
    table = table.clone()
    shown = (structure.show(name, [label]) for label in table.columns)
    columns = _arrays(dict(zip(shown, table.iter_columns())))
    return _row(dict(zip(table.columns, columns))), table.to_native()


def _repeated(name: str, columns: Iterable[Hashable]) -> ValueError:
    ((label, _),) = collections.Counter(columns).most_common(1)
    return ValueError(
        f"`{name}` has several columns named {label!r}, so its row cannot be a dict. "
        "Rename or drop all but one."
    )


def _row(columns: dict[Hashable, np.ndarray]) -> PyTree:
    """JAX sorts a plain dict's keys, which it cannot do with, say, 0 and "a"."""
    try:
        sorted(columns)  # pyright: ignore[reportArgumentType]
    except TypeError:
        return collections.OrderedDict(columns)
    return columns


def _arrays(columns: dict[str, "nw.Series[Any]"]) -> list[np.ndarray]:
    """Each column as an array, or one error that names the faulty ones."""
    arrays, faults = [], []
    for name, column in columns.items():
        try:
            arrays.append(_array(name, column))
        except (TypeError, ValueError) as fault:
            faults.append(fault)
    if faults:
        lines, more = faults[:_COLUMNS_NAMED], len(faults) - _COLUMNS_NAMED
        rest = [f"{more:,} more columns are refused too."] if more > 0 else []
        raise type(faults[0])("\n".join([*map(str, lines), *rest])) from None
    return arrays


def _array(name: str, column: "nw.Series[Any]") -> np.ndarray:
    import narwhals as nw

    native, kind = column.to_native(), column.dtype
    while isinstance(kind, nw.Array):
        kind = kind.inner
    is_whole = kind.is_integer() or kind == nw.Boolean
    # narwhals has no name for some of NumPy's types, such as complex ones.
    is_known = (is_whole or kind.is_float() or kind == nw.Unknown) and not (
        kind == nw.Int128 or kind == nw.UInt128
    )
    if is_whole and (missing := column.null_count()):
        raise _missing(name, kind, f"{missing:,} of its values")
    array = column.to_numpy() if is_known else np.empty(0, object)
    if is_known and array.dtype == object and column.dtype == nw.Array:
        # Arrow gives an array of arrays. Only floats can stand for what is missing.
        if missing := column.null_count():
            raise _missing(name, column.dtype, f"{missing:,} of its values")
        array = np.array(column.to_list(), None if is_whole else float)
    if is_whole and is_known and array.dtype.kind not in "biu":
        raise _missing(name, kind, "some entries of its arrays")
    if not is_numeric(array.dtype):
        raise TypeError(
            f"`{name}` must hold numbers or booleans, but its type is "
            f"{getattr(native, 'dtype', kind)}. Drop that column, or {_remedy(kind)}."
        )
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and narrow.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        for extreme in int(array.min()), int(array.max()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"`{name}` has values that do not fit in {narrow}, such as "
                    f"{extreme}. To keep 64-bit integers, call "
                    'jax.config.update("jax_enable_x64", True) first.'
                )
    return array


def _missing(name: str, kind: object, which: str) -> ValueError:
    return ValueError(
        f"`{name}` holds {kind}, which has no NaN, but {which} are missing. Fill them, "
        "drop those rows, or cast the column to floats."
    )


def _remedy(kind: object) -> str:
    """No number is chosen for the user: codes and epochs differ from table to table."""
    import narwhals as nw

    if isinstance(kind, nw.String | nw.Categorical | nw.Enum):
        return "replace its labels with integer codes"
    if isinstance(kind, nw.Datetime | nw.Date | nw.Duration | nw.Time):
        return "convert it to a number, such as the days since a start"
    if isinstance(kind, nw.List):
        return "cast it to arrays of one size"
    return "cast it to floats or integers"
