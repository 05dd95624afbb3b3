"""One call of a mapped function: its arrays, their specs, and the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.closures import captured_arrays, substitute

from .specs import Layout, Port, check_port, spec_for_each_leaf

_NUMBERS = (bool, int, float, complex)
_T = TypeVar("_T")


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

    def with_static_numbers(self) -> "Leaves":
        """The same tree with its Python numbers left untraced."""
        ports = {
            index: port
            for index, port in self.ports.items()
            if type(self.leaves[index]) not in _NUMBERS
        }
        return dataclasses.replace(self, ports=ports)

    def only_arrays(self) -> Any:
        """The pytree with None for each leaf that stays in Python."""
        leaves = [x if k in self.ports else None for k, x in enumerate(self.leaves)]
        return self.tree.unflatten(leaves)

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
    # Arrays that the function closes over, to be passed in before the arguments.
    captured: Sequence = ()

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def arrays(self) -> list:
        return [*self.captured, *self.inputs.arrays]

    @property
    def specs(self) -> tuple[PartitionSpec, ...]:
        return (PartitionSpec(),) * len(self.captured) + self.inputs.specs

    @property
    def array_names(self) -> tuple[str, ...] | None:
        """What the function's signature calls each of `arrays`."""
        names = self.origin.arg_names
        if names is None or len(names) != len(self.inputs.leaves):
            return None
        own = (names[index] for index in self.inputs.ports)
        return *["<closure>"] * len(self.captured), *own

    def apply(self, blocks: Sequence) -> Leaves:
        """Call the function on one shard's blocks of `arrays`."""
        count = len(self.captured)
        parts = self.function, self.inputs.rebuild(blocks[count:])
        if self.captured:
            parts = substitute(parts, self.captured, blocks[:count])
        function, (args, kwargs) = parts
        return self._outputs(function(*args, **kwargs))

    def _outputs(self, result: Any) -> Leaves:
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
        for port in leaves.ports.values():
            check_port(port, self.layout, self.name)

    def attempt(self, trace: Callable[["Call"], _T]) -> _T | Exception:
        """`trace` of this call, or of one that means the same, or else its error."""
        call, outcome, statics = self, _outcome(trace, self), self.inputs.statics
        # A closure's sharding may be in the way.
        may_help = isinstance(outcome, Exception) and not self.captured
        if may_help and (captured := captured_arrays((self.function, statics))):
            call = dataclasses.replace(self, captured=captured)
            outcome = _outcome(trace, call)
        # A whole number may be a shape, and a float may be read by Python.
        kinds = _NUMBERS if isinstance(outcome, TypeError) else (bool, int)
        has_numbers = any(type(leaf) in kinds for leaf in self.inputs.arrays)
        if isinstance(outcome, Exception) and has_numbers:
            inputs = self.inputs.with_static_numbers()
            static = _outcome(trace, dataclasses.replace(call, inputs=inputs))
            return outcome if isinstance(static, Exception) else static
        return outcome


def _outcome(trace: Callable[[Call], _T], call: Call) -> _T | Exception:
    # The user's code may raise anything. Every way to trace it has the same meaning,
    # so a failure only decides which of them is left.
    try:
        return trace(call)
    except Exception as error:
        return error


def split_arguments(args: tuple, kwargs: dict, in_specs: Any, layout: Layout) -> Leaves:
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
        if index >= len(specs):
            if isinstance(leaf, jax.Array):
                ports[index] = Port("in", path[1:], PartitionSpec(), jax.typeof(leaf))
        elif type(leaf) in _NUMBERS and id(specs[index]) in splitting:
            continue
        elif specs[index] is not None and is_array(leaf):
            aval = jax.typeof(leaf)
            spec = placed_spec(aval, layout) if infer else specs[index]
            ports[index] = Port("in", path[1:], spec, aval)
    return Leaves(tree, [leaf for _, leaf in keyed], ports)


def placed_spec(aval: Any, layout: Layout) -> PartitionSpec:
    """How a type says that an array is split over the manual axes."""
    return _compat.manual_part_of_spec(layout.axes, aval.sharding.spec, layout.mesh)
