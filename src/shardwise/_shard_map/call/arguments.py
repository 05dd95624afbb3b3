"""Pick out the arrays among a call's arguments and results, each with its spec."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.types import PyTree

from .specs import ManualMesh, Port, Specs, spec_for_each_leaf

NUMBERS = (bool, int, float, complex)


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A pytree, with its arrays picked out from the leaves that stay in Python."""

    tree: PyTree
    leaves: list[object]
    ports: dict[int, Port]

    @property
    def arrays(self) -> list[jax.Array]:
        return [cast(jax.Array, self.leaves[index]) for index in self.ports]

    @property
    def statics(self) -> list[object]:
        return [x for index, x in enumerate(self.leaves) if index not in self.ports]

    @property
    def specs(self) -> Specs:
        return tuple(port.spec for port in self.ports.values())

    def emptied(self) -> "Leaves":
        """The same tree without its arrays, which may be tracers that must not leak."""
        leaves = [None if k in self.ports else x for k, x in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=leaves)

    def with_static_numbers(self) -> "Leaves":
        """The same tree with its Python numbers left untraced."""
        is_traced = lambda index: type(self.leaves[index]) not in NUMBERS
        ports = {index: port for index, port in self.ports.items() if is_traced(index)}
        return dataclasses.replace(self, ports=ports)

    def only_arrays(self) -> PyTree:
        """The pytree with None for each leaf that stays in Python."""
        leaves = [x if k in self.ports else None for k, x in enumerate(self.leaves)]
        return self.tree.unflatten(leaves)

    def rebuild(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The pytree with other arrays in place of its own."""
        new = dict(zip(self.ports, arrays, strict=True))
        return self.tree.unflatten(new.get(k, x) for k, x in enumerate(self.leaves))


def split_arguments(
    args: Sequence[PyTree], kwargs: PyTree, in_specs: PyTree, manual: ManualMesh
) -> Leaves:
    """Find the arrays among the arguments, and the spec of each."""
    infer = in_specs is _compat.Infer
    specs = spec_for_each_leaf("in", PartitionSpec() if infer else in_specs, args)
    keyed, tree = jax.tree.flatten_with_path((args, kwargs))
    # A spec that splits arrays cannot be meant for the Python numbers beside them.
    splitting = {
        id(spec)
        for spec, (_, leaf) in zip(specs, keyed)
        if spec is not None and spec.partitions and getattr(leaf, "ndim", 0)
    }
    ports = {}
    for index, (path, leaf) in enumerate(keyed):
        if index >= len(specs):  # A keyword argument.
            if isinstance(leaf, jax.Array):
                ports[index] = Port("in", path[1:], PartitionSpec(), jax.typeof(leaf))
        elif type(leaf) in NUMBERS and id(specs[index]) in splitting:
            continue
        elif (spec := specs[index]) is not None and _is_array(leaf):
            aval = jax.typeof(leaf)
            if infer:
                placed = aval.sharding.spec
                spec = _compat.manual_part_of_spec(manual.axes, placed, manual.mesh)
            ports[index] = Port("in", path[1:], spec, aval)
    return Leaves(tree, [leaf for _, leaf in keyed], ports)


def split_result(result: PyTree, out_specs: PyTree) -> Leaves:
    """Find the arrays in what the function returned, and the spec of each."""
    specs = cast(Specs, spec_for_each_leaf("out", out_specs, result))
    keyed, tree = jax.tree.flatten_with_path(result)
    ports = {
        index: Port("out", path, spec, jax.typeof(leaf))
        for index, ((path, leaf), spec) in enumerate(zip(keyed, specs))
        if _is_array(leaf)
    }
    return Leaves(tree, [leaf for _, leaf in keyed], ports)


def _is_array(leaf: object) -> bool:
    """Whether a leaf is an array or a Python number, which JAX can trace."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, (jax.Array, jax.Ref, *NUMBERS)) or hasattr(leaf, "aval")
