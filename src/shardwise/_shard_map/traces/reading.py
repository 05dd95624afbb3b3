"""Outside `jit`, let the function read a replicated value, as in a Python `if`.

The function is still traced, so it is checked and differentiated like any other.
When Python asks for a value, the equations that lead to it are run on the side.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax import Array
from jax.core import Tracer
from jax.errors import ConcretizationTypeError, TracerIntegerConversionError
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.ref import AbstractRef
from jax.sharding import Mesh, PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.interpreter import evaluate
from shardwise._jaxpr.nesting import equations, variables

from ..analysis.flow import NONE, Tags
from ..analysis.gradients import transposes_across_shards
from ..analysis.implicit_sums import has_implicit_sums
from ..analysis.variance import Variance, is_impure
from ..call.arguments import Leaves, split_arguments
from ..call.mapped_call import MappedCall
from ..call.specs import ManualMesh, spec_axes
from ..derivatives.untyping import without_types_or_prints
from .mesh_free import MeshFree

NEEDS_VALUES = ConcretizationTypeError, TracerIntegerConversionError


@dataclasses.dataclass(frozen=True)
class ReadingCall(MappedCall):
    """A call whose function may ask for the values of its tracers."""

    # The mesh of `jax.set_mesh`, which is hidden by the time that it is needed.
    devices: Mesh = dataclasses.field(default_factory=_compat.concrete_mesh)

    def apply(self, blocks: Sequence[Array]) -> Leaves:
        _compat.answer_reads(blocks, _Reader(self).read)
        return super().apply(blocks)


@dataclasses.dataclass(frozen=True)
class _ShardValues:
    """A variable's value on every shard."""

    array: Array
    spec: PartitionSpec
    varying: Tags
    # Whether the array has a leading axis of shards, which the variable lacks.
    is_stacked: bool = False


class _Reader:
    """Computes values of one trace, and keeps them for the reads that follow."""

    def __init__(self, call: ReadingCall):
        self.call, self.known = call, dict[Var | Literal, _ShardValues]()
        has_devices = isinstance(call.manual.mesh, Mesh) or call.devices.empty
        mesh = call.manual.mesh if has_devices else call.devices
        self.manual = ManualMesh(mesh, call.manual.axes)

    def read(self, so_far: Jaxpr, consts: Mapping[Var, Array]) -> Array | None:
        (wanted,), axes = so_far.outvars, self.manual.split_axes
        if isinstance(wanted, Literal):
            return wanted.val
        for var, array, spec in zip(so_far.invars, self.call.arrays, self.call.specs):
            self.known.setdefault(
                var, _ShardValues(array, spec, spec_axes(spec) & axes)
            )
        self.known |= {
            v: _ShardValues(x, PartitionSpec(), NONE) for v, x in consts.items()
        }

        jaxpr = self._needed(so_far)
        given = [self.known[var] for var in jaxpr.invars]
        arrays = [x for known in given if (x := _concrete(known.array)) is not None]
        if len(arrays) < len(given) or not self._can_run(jaxpr):
            return None
        varying = Variance(axes).run(jaxpr, [known.varying for known in given])
        if varying[0] or (
            transposes_across_shards(jaxpr, axes)
            and not self._has_right_gradients(so_far, consts)
        ):
            return None
        spec = PartitionSpec(tuple(self.manual.sizes))
        with _compat.outside_every_trace():
            stacks = self._run(jaxpr, given, arrays, spec)
            # A Python loop that reads on each trip would otherwise take quadratic time.
            for var, stack, tags in zip(jaxpr.outvars[1:], stacks[1:], varying[1:]):
                self.known[var] = _ShardValues(stack, spec, tags, is_stacked=True)
            return stacks[0].addressable_data(0)[0]

    def _needed(self, so_far: Jaxpr) -> Jaxpr:
        """A jaxpr from known values to the one asked for, and those on the way."""
        (wanted,), eqns = so_far.outvars, list[JaxprEqn]()
        needed = {wanted: None}
        for eqn in reversed(so_far.eqns):
            if any(var in needed and var not in self.known for var in eqn.outvars):
                needed |= dict.fromkeys(variables(eqn.invars))
                eqns.append(eqn)
        invars = [var for var in needed if var in self.known]
        outvars = [wanted, *(var for var in needed if var not in self.known)]
        return so_far.replace(invars=invars, outvars=outvars, eqns=eqns[::-1])

    def _can_run(self, jaxpr: Jaxpr) -> bool:
        """Whether these equations may be run twice, and out of turn."""
        has_refs = any(
            isinstance(atom.aval, AbstractRef)
            for eqn in jaxpr.eqns
            for atom in eqn.invars
        )
        return not has_refs and not any(map(is_impure, equations(jaxpr)))

    def _has_right_gradients(self, so_far: Jaxpr, consts: Mapping[Var, Array]) -> bool:
        """Whether the gradients that communicate are as the final program has them."""
        if not _compat.types_track_variance():
            return not self.call.check  # `shared_losses` has yet to finish them.
        whole = so_far.replace(invars=[*consts, *so_far.invars])
        return not has_implicit_sums(whole, self.manual.split_axes)

    def _run(
        self,
        jaxpr: Jaxpr,
        given: list[_ShardValues],
        arrays: list[Array],
        spec: PartitionSpec,
    ) -> list[Array]:
        def stacked(*blocks: Array) -> list[Array]:
            args = [x[0] if known.is_stacked else x for x, known in zip(blocks, given)]
            results = evaluate(jaxpr, args, without_types_or_prints)
            return [jax.lax.expand_dims(x, [0]) for x in results]

        specs = tuple(known.spec for known in given)
        inputs = split_arguments(tuple(arrays), {}, specs, self.manual)
        call = MappedCall(stacked, inputs, spec, self.manual, False, jaxpr.debug_info)
        return MeshFree.trace(call).run()


def _concrete(value: Array) -> Array | None:
    """The value behind a tracer of an enclosing `grad`, or None under `vmap`."""
    return value.to_concrete_value() if isinstance(value, Tracer) else value
