"""Match partition specs to arguments and outputs, and say what is wrong with them."""

import dataclasses
import functools
import math
from typing import Literal, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.tree_util import KeyPath, keystr

from shardwise import _compat
from shardwise._jaxpr.types import Aval, AxisName, PyTree, is_key, plain_type

Axes: TypeAlias = frozenset[AxisName]
Specs: TypeAlias = tuple[PartitionSpec, ...]
_Side: TypeAlias = Literal["in", "out"]
_Entry: TypeAlias = AxisName | tuple[AxisName, ...]


class NestedCall(RuntimeError):
    """An inner `shard_map` needs the mesh that the outer one has hidden."""


@dataclasses.dataclass(frozen=True)
class ManualMesh:
    """A mesh, and the axes of it that one call makes manual."""

    mesh: Mesh | AbstractMesh
    axes: frozenset

    @functools.cached_property
    def sizes(self) -> dict[AxisName, int]:
        """The size of each axis that is manual in the body, in the mesh's order."""
        manual = self.axes | set(self.mesh.manual_axes)
        return {axis: n for axis, n in self.mesh.shape.items() if axis in manual}

    @functools.cached_property
    def split_axes(self) -> Axes:
        """The call's axes that have more than one shard."""
        return frozenset(axis for axis in self.axes if self.mesh.shape[axis] > 1)

    @property
    def gradient_sizes(self) -> dict[AxisName, int]:
        """The size of each axis along which a gradient inside has to be judged.

        An enclosing call's axes count if it has types. Without them it is unchecked,
        or is one of ours, which looks inside this call for itself.
        """
        is_typed = _compat.types_track_variance()
        sizes = self.sizes.items()
        return {a: n for a, n in sizes if n > 1 and (is_typed or a in self.axes)}

    @property
    def is_partial(self) -> bool:
        return len(self.axes) < len(self.mesh.axis_names)


@dataclasses.dataclass(frozen=True)
class Port:
    """One array that enters or leaves the mapped function, with its spec."""

    side: _Side
    path: KeyPath
    spec: PartitionSpec
    aval: Aval

    def describe(self) -> str:
        root = "args" if self.side == "in" else "output"
        return (
            f"`{root}{keystr(self.path)}` has shape {self.aval.shape} and "
            f"{self.side}_specs gives it {self.spec}"
        )


def entry_axes(entry: _Entry) -> tuple[AxisName, ...]:
    """The mesh axes in one entry of a spec."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def spec_axes(spec: PartitionSpec) -> Axes:
    """The mesh axes that a spec splits an array over."""
    return frozenset(axis for entry in spec.partitions for axis in entry_axes(entry))


def block_type(port: Port, manual: ManualMesh) -> Aval:
    """The type of the block that one shard gets of an argument."""
    shape = list(port.aval.shape)
    for dim, entry in enumerate(port.spec.partitions):
        shape[dim] //= _shard_count(entry, manual)
    return plain_type(port.aval, tuple(shape))


def _shard_count(entry: _Entry, manual: ManualMesh) -> int:
    return math.prod(manual.mesh.shape[axis] for axis in entry_axes(entry))


def spec_for_each_leaf(
    side: _Side, specs: PyTree, tree: PyTree
) -> list[PartitionSpec | None]:
    """Spread a prefix tree of specs over the leaves of `tree`."""
    flat = []

    def spread(path: KeyPath, spec: object, subtree: PyTree) -> None:
        if spec is not None and not isinstance(spec, PartitionSpec):
            raise TypeError(
                f"shard_map {side}_specs{keystr(path)} must be a "
                f"`jax.sharding.PartitionSpec`, but it is {spec!r}. "
                "Write P('i') to split axis 0 over mesh axis 'i', or P() to share."
            )
        flat.extend([spec] * len(jax.tree.leaves(subtree)))

    def is_static(spec: object) -> bool:
        return spec is None and side == "in"

    try:
        jax.tree.map_with_path(spread, specs, tree, is_leaf=is_static)
    except ValueError:  # JAX's other message names the place where the trees differ.
        make_error, *_ = _compat.prefix_errors(specs, tree, is_static)
        raise make_error(f"shard_map {side}_specs") from None
    return flat


def check_port(port: Port, manual: ManualMesh, function: str) -> None:
    """Raise a ValueError if a spec does not fit its array or the mesh."""
    for find in (_unknown_axis, _repeated_axis, _too_long, _indivisible):
        if problem := find(port, manual):
            raise ValueError(
                f"In shard_map applied to the function '{function}', "
                f"{port.describe()}, {problem}"
            )


def _unknown_axis(port: Port, manual: ManualMesh) -> str | None:
    for axis in spec_axes(port.spec) - manual.axes:
        remedy = (
            "Add it to axis_names, or take it out of the spec."
            if axis in manual.mesh.axis_names
            else "Use one of those names."
        )
        return (
            f"so {port.side}_specs refers to {axis!r}. This call's manual mesh axes "
            f"are {sorted(manual.axes, key=str)}.\n{remedy}"
        )
    return None


def _repeated_axis(port: Port, manual: ManualMesh) -> str | None:
    named = [axis for entry in port.spec.partitions for axis in entry_axes(entry)]
    if len(named) == len(set(named)):
        return None
    return "which names a mesh axis twice.\nSplit only one array axis over it."


def _too_long(port: Port, manual: ManualMesh) -> str | None:
    length, rank = len(port.spec.partitions), port.aval.ndim
    if length <= rank:
        return None
    if is_key(port.aval):
        remedy = (
            "These are typed keys: unlike raw uint32 keys, they hide their trailing "
            "axis of words, which is never split. Drop its entry from the spec."
        )
    elif rank > 0:
        remedy = f"Shorten the spec to at most {rank} entries."
    elif port.side == "in":
        remedy = "For a scalar, consider using an in_specs entry of `P()`."
    else:
        remedy = "Return `x[None]` for one value a shard, or use `P()` if it is shared."
    return (
        f"which has length {length}: too long for an array which has rank {rank}.\n"
        + remedy
    )


def _indivisible(port: Port, manual: ManualMesh) -> str | None:
    if port.side == "out":
        return None
    for dim, (size, entry) in enumerate(zip(port.aval.shape, port.spec.partitions)):
        count = _shard_count(entry, manual)
        if size % count:
            return (
                f"but its axis {dim}, of size {size}, is not evenly divisible by the "
                f"{count} shards of mesh axis {entry!r}.\nPad it to "
                f"{size + -size % count}, or use sw.ensemble, which takes any count."
            )
    return None
