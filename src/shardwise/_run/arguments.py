"""Checks on the plain arguments of `run` and `sweep`."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import jax
import numpy as np
from jax.sharding import Mesh

from shardwise._ensemble import Ensemble
from shardwise._jaxpr.types import PyTree

from .serialise import structure
from .serialise.leaves import LeafType, widened

# A member's key comes from `fold_in`, which takes 32 bits.
MOST_MEMBERS = 2**32


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        hint = " Write 10**6, not 1e6." if isinstance(value, float) else ""
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.{hint}")
    return operator.index(value)


def member_count(n: object) -> int:
    n = _integer("n", n)
    if not 0 <= n <= MOST_MEMBERS:
        hint = " Split the work into runs with different keys." if n > 0 else ""
        raise ValueError(f"`n` must be between 0 and 2**32, but got {n}.{hint}")
    return n


def replicate_count(replicates: object, key: object, until_stderr: object) -> int:
    """The members at each point of a sweep."""
    if replicates is None:
        if until_stderr is not None:
            raise ValueError(
                "`until_stderr` needs `replicates`, the most members that a point may "
                "take, and `key`. One member has no stderr."
            )
        return 1
    count = _integer("replicates", replicates)
    if not 1 <= count <= MOST_MEMBERS:
        raise ValueError(
            f"`replicates` must be between 1 and 2**32, but got {count}. Leave it out "
            "to run each point once."
        )
    if key is None and count > 1:
        raise ValueError(
            "With no `key`, all the replicates of a point would be the same. Pass "
            "key=jax.random.key(seed), or leave `replicates` out."
        )
    return count


def tolerances(
    until_stderr: PyTree,
    tree: structure.Structure,
    treedef: PyTree,
    leaves: Sequence[LeafType],
) -> list[np.ndarray | None] | None:
    """The tolerance of each output leaf, from a prefix of the outputs."""
    if until_stderr is None:
        return None
    given, prefix = jax.tree.flatten(until_stderr, is_leaf=lambda x: x is None)
    checked = [x if x is None else _tolerance(x) for x in given]
    try:
        parts = prefix.flatten_up_to(treedef.unflatten(range(len(leaves))))
    except ValueError as error:
        raise ValueError(
            "`until_stderr` must be a number, or a prefix of the outputs with None for "
            f"those that do not matter. It has the structure {prefix}, and the outputs "
            f"have {treedef}."
        ) from error
    found: list[np.ndarray | None] = [None] * len(leaves)
    labels = structure.labels("outputs", tree)
    for tolerance, part in zip(checked, parts):
        for i in jax.tree.leaves(part):
            if tolerance is not None and not leaves[i].is_key:
                _require_fit(tolerance, labels[i], leaves[i].shape)
                found[i] = tolerance
    if all(x is None for x in found):
        raise ValueError(
            "`until_stderr` gives no numeric output a tolerance, so there is nothing "
            "to wait for. Give one a positive number, or leave `until_stderr` out."
        )
    return found


def _tolerance(given: object) -> np.ndarray:
    array = np.asarray(given)
    if widened(array.dtype).kind not in "iuf":
        raise TypeError(
            f"`until_stderr` must hold positive numbers or None, but got {given!r}."
        )
    array = array.astype(np.float64)
    if len(bad := array[~((array > 0) & (array < np.inf))]):
        raise ValueError(
            f"`until_stderr` must be positive and finite, but got {bad[0]}. For an "
            "output that does not matter, give None."
        )
    return array


def _require_fit(tolerance: np.ndarray, name: str, shape: tuple[int, ...]) -> None:
    try:
        np.broadcast_to(tolerance, shape)
    except ValueError:
        raise ValueError(
            f"`until_stderr` has an array of shape {tolerance.shape} for `{name}`, "
            f"which must broadcast to that output's shape in one member, {shape}."
        ) from None


def chunk_size(chunk: int | None) -> int | None:
    if chunk is not None and (chunk := _integer("chunk", chunk)) < 1:
        raise ValueError(
            f"`chunk` must be at least 1, but got {chunk}. Leave it out to have it "
            "chosen for you."
        )
    return chunk


def check_member(member: object, has_inputs: bool) -> None:
    if not callable(member):
        raise TypeError(
            f"`member` must be a function, but got {type(member).__name__}."
        )
    if isinstance(member, Ensemble) and not has_inputs:
        raise TypeError(
            "`member` gets one key or one point, but this one is an ensemble, which "
            "maps over many. Pass the function itself: a run makes its own ensemble."
        )


def check_variety(key: object, inputs: object) -> None:
    if key is None and inputs is None:
        raise ValueError(
            "With neither `key` nor `inputs`, all members would be the same. Pass "
            "key=jax.random.key(seed), or inputs with one row for each member."
        )


def check_mesh(mesh: object) -> None:
    if not (mesh is None or isinstance(mesh, Mesh)):
        raise TypeError(
            f"`mesh` must be a jax.sharding.Mesh, but got {type(mesh).__name__}. "
            "Make one with jax.make_mesh."
        )
    if mesh is not None and not mesh.local_devices:
        raise ValueError(
            f"`mesh` has no device of process {jax.process_index()}. Make the call "
            "only on the processes of the mesh, or make it from all of jax.devices()."
        )


def check_options(valid: object, on_error: object) -> None:
    if not (valid is None or callable(valid)):
        raise TypeError(
            "`valid` must be a function of one member's outputs, but got "
            f"{type(valid).__name__}."
        )
    if on_error not in ("raise", "record"):
        raise ValueError(
            f'`on_error` must be "raise" or "record", but got {on_error!r}.'
        )
