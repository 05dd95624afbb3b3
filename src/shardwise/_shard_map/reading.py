"""Outside `jit`, let the function read a replicated value, as in a Python `if`.

The function is still traced, so it is checked and differentiated like any other.
When Python asks for a value, the equations that lead to it are run on the side.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.ref import AbstractRef
from jax.sharding import Mesh, PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.interpreter import evaluate
from shardwise._jaxpr.nesting import equations

from .call import Call, Leaves, split_arguments
from .flow import NONE, Tags
from .gradients import transposes_across_shards
from .implicit_sums import has_implicit_sums
from .mesh_free import MeshFree
from .specs import Layout, spec_axes
from .untyping import without_types_or_prints
from .variance import Variance, is_impure


@dataclasses.dataclass(frozen=True)
class ReadingCall(Call):
    """A call whose function may ask for the values of its tracers."""

    # The mesh of `jax.set_mesh`, which is hidden by the time that it is needed.
    devices: Mesh = dataclasses.field(default_factory=_compat.concrete_mesh)

    def apply(self, blocks: Sequence) -> Leaves:
        _compat.answer_reads(blocks, _Reader(self).read)
        return super().apply(blocks)


@dataclasses.dataclass(frozen=True)
class _Known:
    """A variable's value on every shard."""

    array: Any
    spec: PartitionSpec
    varying: Tags
    # Whether the array has a leading axis of shards, which the variable lacks.
    is_stacked: bool = False


class _Reader:
    """Computes values of one trace, and keeps them for the reads that follow."""

    def __init__(self, call: ReadingCall):
        self.call, self.known = call, dict[Var | Literal, _Known]()
        has_devices = isinstance(call.layout.mesh, Mesh) or call.devices.empty
        mesh = call.layout.mesh if has_devices else call.devices
        self.layout = Layout(mesh, call.layout.axes)

    def read(self, so_far: Jaxpr, consts: dict) -> Any:
        (wanted,), axes = so_far.outvars, self.layout.split_axes
        if isinstance(wanted, Literal):
            return wanted.val
        for var, array, spec in zip(so_far.invars, self.call.arrays, self.call.specs):
            self.known.setdefault(var, _Known(array, spec, spec_axes(spec) & axes))
        self.known |= {v: _Known(x, PartitionSpec(), NONE) for v, x in consts.items()}

        jaxpr = self._needed(so_far)
        given = [self.known[var] for var in jaxpr.invars]
        arrays = [_concrete(known.array) for known in given]
        if any(array is None for array in arrays) or not self._can_run(jaxpr):
            return None
        varying = Variance(axes).run(jaxpr, [known.varying for known in given])
        if varying[0] or (
            transposes_across_shards(jaxpr, axes)
            and not self._has_right_gradients(so_far, consts)
        ):
            return None
        spec = PartitionSpec(tuple(self.layout.manual_sizes))
        with _compat.outside_every_trace():
            stacks = self._run(jaxpr, given, arrays, spec)
            for var, stack, tags in zip(jaxpr.outvars[1:], stacks[1:], varying[1:]):
                self.known[var] = _Known(stack, spec, tags, is_stacked=True)
            return stacks[0].addressable_data(0)[0]

    def _needed(self, so_far: Jaxpr) -> Jaxpr:
        """A jaxpr from known values to the one asked for, and those on the way."""
        (wanted,), eqns = so_far.outvars, list[JaxprEqn]()
        needed = {wanted: None}
        for eqn in reversed(so_far.eqns):
            if any(var in needed and var not in self.known for var in eqn.outvars):
                needed |= {atom: None for atom in eqn.invars if isinstance(atom, Var)}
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

    def _has_right_gradients(self, so_far: Jaxpr, consts: dict) -> bool:
        """Whether the gradients that communicate are as the final program has them."""
        if not _compat.types_track_variance():
            return not self.call.check  # `shared_losses` has yet to finish them.
        whole = so_far.replace(invars=[*consts, *so_far.invars])
        is_input = [False] * len(whole.invars)
        return not has_implicit_sums(whole, None, is_input, self.layout.split_axes)

    def _run(
        self, jaxpr: Jaxpr, given: list[_Known], arrays: list, spec: PartitionSpec
    ) -> list:
        def stacked(*blocks):
            args = [x[0] if known.is_stacked else x for x, known in zip(blocks, given)]
            results = evaluate(jaxpr, args, without_types_or_prints)
            return [jax.lax.expand_dims(x, [0]) for x in results]

        specs = tuple(known.spec for known in given)
        inputs = split_arguments(tuple(arrays), {}, specs, self.layout)
        call = Call(stacked, inputs, spec, self.layout, False, jaxpr.debug_info)
        return MeshFree.trace(call).run()


def _concrete(value: Any) -> Any:
    """The value behind a tracer of an enclosing `grad`, or None under `vmap`."""
    return value.to_concrete_value() if isinstance(value, Tracer) else value
