"""One call of a mapped function: its arrays, their specs, and the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._spmd.specs import Layout, Port, check_port, spec_for_each_leaf

_NUMBERS = (bool, int, float, complex)


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array or a Python number, which JAX can trace."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, (jax.Array, jax.Ref, *_NUMBERS)) or hasattr(leaf, "aval")


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A pytree, with its arrays picked out from the leaves that stay in Python."""

    tree: Any
    leaves: list
    ports: dict[int, Port]

    @property
    def arrays(self) -> list:
        return [self.leaves[index] for index in self.ports]

    @property
    def statics(self) -> list:
        return [x for index, x in enumerate(self.leaves) if index not in self.ports]

    @property
    def specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(port.spec for port in self.ports.values())

    def emptied(self) -> "Leaves":
        """The same tree without its arrays, which may be tracers that must not leak."""
        leaves = [None if k in self.ports else x for k, x in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=leaves)

    def rebuild(self, arrays: Sequence) -> Any:
        """The pytree with other arrays in place of its own."""
        leaves = list(self.leaves)
        for index, array in zip(self.ports, arrays, strict=True):
            leaves[index] = array
        return self.tree.unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function with its arguments, and how to map it."""

    function: Callable
    inputs: Leaves
    out_specs: Any
    layout: Layout
    check: bool
    origin: Any

    def apply(self, *arrays: Any) -> Any:
        args, kwargs = self.inputs.rebuild(arrays)
        return self.function(*args, **kwargs)

    def outputs(self, result: Any) -> Leaves:
        """Match what the function returned to `out_specs`."""
        specs = spec_for_each_leaf("out", self.out_specs, result)
        keyed, tree = jax.tree.flatten_with_path(result)
        ports = {
            index: Port("out", path, spec, jax.typeof(leaf))
            for index, ((path, leaf), spec) in enumerate(zip(keyed, specs))
            if is_array(leaf)
        }
        return Leaves(tree, [leaf for _, leaf in keyed], ports)

    def check_ports(self, leaves: Leaves) -> None:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        for port in leaves.ports.values():
            check_port(port, self.layout, name)

    def with_static_numbers(self) -> "Call | None":
        """The same call with its Python numbers left untraced, if it has any."""
        ports = {
            index: port
            for index, port in self.inputs.ports.items()
            if type(self.inputs.leaves[index]) not in _NUMBERS
        }
        if len(ports) == len(self.inputs.ports):
            return None
        inputs = dataclasses.replace(self.inputs, ports=ports)
        return dataclasses.replace(self, inputs=inputs)


def split_arguments(args: tuple, kwargs: dict, in_specs: Any, layout: Layout) -> Leaves:
    """Find the arrays among the arguments, and the spec of each."""
    infer = in_specs is _compat.Infer
    specs = spec_for_each_leaf("in", PartitionSpec() if infer else in_specs, args)
    keyed, tree = jax.tree.flatten_with_path((args, kwargs))
    ports = {}
    for index, (path, leaf) in enumerate(keyed):
        if index >= len(specs):
            if isinstance(leaf, jax.Array):
                ports[index] = Port("in", path[1:], PartitionSpec(), jax.typeof(leaf))
        elif specs[index] is not None and is_array(leaf):
            aval = jax.typeof(leaf)
            spec = placed_spec(aval, layout) if infer else specs[index]
            ports[index] = Port("in", path[1:], spec, aval)
    return Leaves(tree, [leaf for _, leaf in keyed], ports)


def placed_spec(aval: Any, layout: Layout) -> PartitionSpec:
    """How a type says that an array is split over the manual axes."""
    return _compat.manual_part_of_spec(layout.axes, aval.sharding.spec, layout.mesh)
