"""The `inputs` of a run, read a few rows at a time."""

import dataclasses
from typing import Any

import jax
import numpy as np

from shardwise._run import structure
from shardwise._run.leaves import Leaf, is_key, is_numeric, refuse_masked, to_host


class Inputs:
    """A pytree whose leaves have `n` rows: arrays, memory maps or Zarr arrays."""

    def __init__(self, tree: Any, n: int):
        self.given = tree is not None
        self.structure = structure.describe(tree)
        self.names = [
            structure.show("inputs", path) for path in structure.paths(self.structure)
        ]
        sources, self.treedef = jax.tree.flatten(tree)
        for name, source in zip(self.names, sources):
            _check(name, source, n)
        self.leaves = [_row_type(source) for source in sources]
        # These are in memory already, and slicing one on its device would compile.
        self._sources = [to_host(x) if isinstance(x, jax.Array) else x for x in sources]

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Rows of each leaf, in the type that the member gets."""
        return [
            _convert(name, source[start:stop], leaf.dtype)
            for name, source, leaf in zip(self.names, self._sources, self.leaves)
        ]


def _check(name: str, source: Any, n: int) -> None:
    if not all(hasattr(source, a) for a in ("shape", "dtype", "__getitem__")):
        raise TypeError(
            f"`{name}` must be an array with {n} rows, but got "
            f"{type(source).__name__}. Convert a list with numpy.asarray and a table "
            "with dict, and let `member` close over what all members share."
        )
    if not (is_numeric(source.dtype) or is_key(source)):
        raise TypeError(
            f"`{name}` must hold numbers or keys, but its dtype is {source.dtype}."
        )
    if tuple(source.shape[:1]) != (n,):
        found = f"has {source.shape[0]}" if source.shape else "is a scalar"
        raise ValueError(
            f"`{name}` must have n={n} rows, one for each member, but it {found}. "
            "Let `member` close over what all members share."
        )


def _row_type(source: Any) -> Leaf:
    leaf = Leaf.of(source, skip=1)
    return dataclasses.replace(leaf, dtype=jax.dtypes.canonicalize_dtype(leaf.dtype))


def _convert(name: str, found: Any, dtype: np.dtype) -> np.ndarray:
    refuse_masked(name, found)
    rows = to_host(found)
    if rows.dtype == object:
        raise TypeError(
            f"`{name}` must be a dense array, but its rows are {type(found).__name__}."
        )
    narrowed = np.ascontiguousarray(rows, dtype)
    if rows.dtype != dtype and dtype.kind in "iu" and (narrowed != rows).any():
        raise ValueError(
            f"`{name}` has values that do not fit in {dtype}. To keep 64-bit "
            'integers, call jax.config.update("jax_enable_x64", True) first.'
        )
    return narrowed
