"""A sweep's grid: reading it, and each point's values and key inside a member."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardwise._machine import available_memory

from ..grid import Grid
from ..serialise import names
from ..serialise.leaves import is_numeric, refuse_masked, to_host, widened

# A point's index has 32 bits, and one of those may be a sign.
MOST_POINTS = 2**31
# About what one value of an axis needs while it is checked and hashed.
_VALUE_BYTES = 96
# Asking for the free memory takes longer than checking so many.
_FEW_VALUES = 2**14
_RESERVED = re.compile(rf"{names.FAILED}|{names.RAN}|.*_dim_\d+")
_BY_INDEX = (
    "For other values, sweep over range(len(values)) and index an array of them."
)


def read(grid: object, replicated: bool) -> Grid:
    """Check a user's grid. Its product is never built."""
    if not isinstance(grid, Mapping):
        raise TypeError(
            "`grid` must be a dict from names to 1-D values, but got "
            f"{type(grid).__name__}. For a table's rows, use `run` with `inputs`."
        )
    if not grid:
        raise ValueError(
            "`grid` is empty. Give it a name and its values, as in "
            "{'rate': [0.1, 0.2]}, or use `run`."
        )
    for name in grid:
        _check_name(name)
    # A range or a file can be too long to read.
    lengths = [_length(f"grid[{name!r}]", values) for name, values in grid.items()]
    if (points := math.prod(lengths)) > MOST_POINTS:
        raise ValueError(
            f"`grid` must have at most 2**31 points, but it has {points:,}. Sweep over "
            "parts of it: a point draws the same numbers in any grid."
        )
    if sum(lengths) > _FEW_VALUES and sum(lengths) * _VALUE_BYTES > available_memory():
        raise MemoryError(
            f"The axes of `grid` have {sum(lengths):,} values, which need more memory "
            "than this process can have. Sweep over parts of them: a point draws the "
            "same numbers in any grid."
        )
    return Grid({k: _values(f"grid[{k!r}]", v) for k, v in grid.items()}, replicated)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"The names in `grid` must be strings, as `member` gets them as keywords, "
            f"but one is {name!r}."
        )
    if not name.isidentifier() or _RESERVED.fullmatch(name):
        raise ValueError(
            f"`grid` cannot have the name {name!r}: a name must be an identifier, but "
            f"not {names.FAILED} or {names.RAN}, and not end like x_dim_0. Rename it."
        )


def _length(where: str, values: object) -> int:
    shape = getattr(values, "shape", None)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        shape = (len(values),)
    if not shape or len(shape) > 1:
        found = f"an array of shape {shape}" if shape else type(values).__name__
        raise (ValueError if shape else TypeError)(
            f"`{where}` must be a list, a range or a 1-D array, but got {found}. Let "
            "`member` close over what all points share."
        )
    if not shape[0]:
        raise ValueError(f"`{where}` is empty. Give it at least one value.")
    return shape[0]


def _values(where: str, given: object) -> np.ndarray:
    refuse_masked(where, given)
    if isinstance(given, jax.Array) and not is_numeric(given.dtype):
        raise TypeError(
            f"`{where}` must hold numbers, but got keys. Pass one as `key`."
        )
    if isinstance(given, range):
        values = np.arange(given.start, given.stop, given.step)
    elif isinstance(given, Sequence) and any(map(_is_nested, given)):
        raise ValueError(
            f"`{where}` must be 1-D, with one number for each point, but it is nested "
            f"or ragged. {_BY_INDEX}"
        )
    else:
        values = to_host(given)
    if not is_numeric(values.dtype):
        odd = (x for x in values.tolist() if not isinstance(x, float | complex))
        odd = [x for x in odd if not (isinstance(x, int) and abs(x) < 2**63)]
        found = f"it has {odd[0]!r}" if odd else f"its dtype is {values.dtype}"
        raise TypeError(f"`{where}` must hold numbers, but {found}. {_BY_INDEX}")
    # A copy, as the caller may change theirs.
    values = values.astype(values.dtype.newbyteorder("="))
    if (values != values).any():
        raise ValueError(f"`{where}` has a NaN, which cannot label a point. Remove it.")
    _check_distinct(where, values)
    return values


def _is_nested(x: object) -> bool:
    if isinstance(x, int | float | str | bytes):
        return False
    return isinstance(x, Sequence) or bool(getattr(x, "shape", ()))


def _check_distinct(where: str, values: np.ndarray) -> None:
    seen = _as_seen(values)
    x64 = 'To keep 64 bits, call jax.config.update("jax_enable_x64", True) first.'
    if values.dtype.kind in "iu":
        lost = seen != values
    else:
        lost = (np.isinf(seen) & np.isfinite(values)) | ((seen == 0) & (values != 0))
    if lost.any():
        raise ValueError(
            f"`{where}` has {values[lost][0]}, which does not fit in {seen.dtype}. "
            f"{x64}"
        )
    order = np.argsort(seen.astype(widened(seen.dtype)), kind="stable")
    if len(repeats := np.flatnonzero(seen[order[1:]] == seen[order[:-1]])):
        a, b = values[order[repeats[0] : repeats[0] + 2]]
        if a == b:
            raise ValueError(
                f"`{where}` has the repeated value {a}. Give each value once, and use "
                "`replicates` to run a point again."
            )
        raise ValueError(
            f"`{where}` has a repeated value: {a} and {b} are the same in "
            f"{seen.dtype}, which `member` gets. {x64}"
        )


def _as_seen(values: np.ndarray) -> np.ndarray:
    """Values in the type that the member gets."""
    with np.errstate(all="ignore"):
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))


def require_takes(member: Callable[..., object], grid: Grid, has_key: bool) -> None:
    """Raise unless `member` can be called at a point."""
    try:
        # A decorator may take other arguments than the function that it wraps.
        signature = inspect.signature(
            member, follow_wrapped=not inspect.isfunction(member)
        )
    except ValueError:  # A built-in function may have none. Tracing will tell.
        return
    try:
        keys, point = [None] * has_key, dict.fromkeys(grid.coordinates)
        signature.bind_partial(*keys, **point)  # An unknown name comes first.
        signature.bind(*keys, **point)
    except TypeError as error:
        call = ", ".join(["key"] * has_key + [f"{x}=..." for x in grid.coordinates])
        takes = ", ".join(signature.parameters)
        raise TypeError(
            f"`sweep` calls `member({call})`, but `member` takes ({takes}): {error}. "
            "The names in `grid` must be those of its parameters, after the first if "
            "`key` is given. Fix any others with functools.partial."
        ) from None


class Axis(NamedTuple):
    """One axis as a member reads it: each value, and two words that stand for it."""

    values: np.ndarray
    words: tuple[np.ndarray, np.ndarray]


def axes(grid: Grid) -> list[Axis]:
    seen = {name: _as_seen(values) for name, values in grid.coordinates.items()}
    return [Axis(values, _words(name, values)) for name, values in seen.items()]


def look_up(
    axes: Sequence[Axis], point: jax.Array
) -> tuple[list[jax.Array], list[jax.Array]]:
    """A point's values, and the words that its key is made from.

    Those are sums of one term for each name and value. So neither the order of the axes
    nor the other values on them matter.
    """
    values, words = [], [np.uint32(0)] * 2
    for axis in reversed(axes):
        at = point
        if axis is not axes[0]:
            size = np.uint32(len(axis.values))
            point, at = jax.lax.div(point, size), jax.lax.rem(point, size)
        value, *terms = (
            jnp.asarray(x).at[at].get(mode="promise_in_bounds")
            for x in (axis.values, *axis.words)
        )
        values.insert(0, value)
        words = [word + term for word, term in zip(words, terms)]
    return values, [jnp.asarray(word) for word in words]


def _words(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each value, whatever its type. Stores depend on it never changing."""
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    exact = values.astype(np.complex128)
    # Adding zero makes -0.0 into 0.0.
    real, other = ((x + 0.0).view(np.uint64) for x in (exact.real, exact.imag))
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # What float64 rounds off is in the lowest 11 bits.
        low = values.view(np.uint64) & np.uint64(0xFFF)
        other = low - np.mod(exact.real, 0x1000).astype(np.uint64)
    mixed = _mix(_mix(real ^ np.uint64(seed)) + other)
    return (mixed >> np.uint64(32)).astype(np.uint32), mixed.astype(np.uint32)


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood), which is a bijection."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
