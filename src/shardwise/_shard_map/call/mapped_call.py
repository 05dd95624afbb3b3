"""One call of a mapped function, and the forms of it that a trace may try."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend.core import DebugInfo
from jax.sharding import PartitionSpec

from shardwise._jaxpr.closures import captured_arrays, substitute
from shardwise._jaxpr.types import PyTree

from .arguments import NUMBERS, Leaves, split_result
from .specs import ManualMesh, Specs, check_port

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class MappedCall:
    """A function with its arguments, and how to map it."""

    function: Callable[..., PyTree]
    inputs: Leaves
    out_specs: PyTree
    manual: ManualMesh
    check: bool
    origin: DebugInfo
    # Arrays that the function closes over, to be passed in before the arguments.
    captured: Sequence[jax.Array] = ()

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def arrays(self) -> list[jax.Array]:
        return [*self.captured, *self.inputs.arrays]

    @property
    def specs(self) -> Specs:
        return (PartitionSpec(),) * len(self.captured) + self.inputs.specs

    @property
    def array_names(self) -> tuple[str, ...] | None:
        """What the function's signature calls each of `arrays`."""
        names = self.origin.arg_names
        if names is None or len(names) != len(self.inputs.leaves):
            return None
        own = (names[index] for index in self.inputs.ports)
        return *["<closure>"] * len(self.captured), *own

    def apply(self, blocks: Sequence[jax.Array]) -> Leaves:
        """Call the function on one shard's blocks of `arrays`."""
        count = len(self.captured)
        parts = self.function, self.inputs.rebuild(blocks[count:])
        if self.captured:
            parts = substitute(parts, self.captured, blocks[:count])
        function, (args, kwargs) = parts
        return split_result(function(*args, **kwargs), self.out_specs)

    def check_ports(self, leaves: Leaves) -> None:
        for port in leaves.ports.values():
            check_port(port, self.manual, self.name)

    def attempt(self, trace: Callable[["MappedCall"], _T]) -> _T | Exception:
        """`trace` of this call, or of one that means the same, or else its error."""
        call, outcome, statics = self, _outcome(trace, self), self.inputs.statics
        # A closure's sharding may be in the way.
        may_help = isinstance(outcome, Exception) and not self.captured
        if may_help and (captured := captured_arrays((self.function, statics))):
            call = dataclasses.replace(self, captured=captured)
            outcome = _outcome(trace, call)
        # A whole number may be a shape, and a float may be read by Python.
        kinds = NUMBERS if isinstance(outcome, TypeError) else (bool, int)
        has_numbers = any(type(leaf) in kinds for leaf in self.inputs.arrays)
        if isinstance(outcome, Exception) and has_numbers:
            inputs = self.inputs.with_static_numbers()
            static = _outcome(trace, dataclasses.replace(call, inputs=inputs))
            return outcome if isinstance(static, Exception) else static
        return outcome


def _outcome(trace: Callable[[MappedCall], _T], call: MappedCall) -> _T | Exception:
    # No narrower type would do. A function that looks for the hidden mesh may fail in
    # any way, as with a KeyError, and libraries rethrow JAX's refusals as their own.
    # Nor does the failure choose a number: `routes` checks whichever trace is left for
    # the one meaning, and raises where that trace cannot show it.
    try:
        return trace(call)
    except Exception as error:
        return error
