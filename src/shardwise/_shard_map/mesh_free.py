"""Trace the function without a mesh, and run that trace on each shard."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.collectives import ASYNCHRONOUS
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.tracing import trace
from shardwise._jaxpr.types import plain_type, varying_axes

from .call import Call, Leaves
from .gradients import cast_axes
from .per_shard import Site
from .placement import conform
from .program import Program
from .retyping import retype
from .specs import block_type, spec_axes
from .variance import Typing

# Primitives that speak of the mesh, or that JAX transforms only in its own shard_map.
_NEED_MESH = ASYNCHRONOUS | {
    *("check", "empty_ref", "new_ref", "pallas_call", "shard_map"),
    *("custom_partitioning", "layout_constraint", "reshard", "sharding_constraint"),
    *("preduced", "vary_unreduced_cast"),
}


@dataclasses.dataclass(frozen=True)
class MeshFree:
    """A call's mesh-free jaxpr, with the operands and specs that go with it."""

    call: Call
    jaxpr: Jaxpr
    args: list
    in_specs: tuple[PartitionSpec, ...]
    outputs: Leaves

    @classmethod
    def trace(cls, call: Call) -> "MeshFree":
        results = []

        def body(*blocks):
            outputs = call.apply(blocks)
            results.append(outputs.emptied())
            return outputs.arrays

        layout = call.layout
        avals = [plain_type(jax.typeof(array)) for array in call.captured]
        avals += [block_type(port, layout) for port in call.inputs.ports.values()]
        sizes, names = layout.manual_sizes, call.array_names
        jaxpr, consts = trace(body, avals, sizes, call.origin, names)
        specs = (PartitionSpec(),) * len(consts) + call.specs
        return cls(call, jaxpr, consts + call.arrays, specs, results[0])

    @property
    def needs_mesh(self) -> bool:
        """Whether the trace does something that means nothing without the mesh."""
        return (
            self.jaxpr.is_high
            or any(isinstance(var.aval, AbstractRef) for var in self.jaxpr.invars)
            or not primitives(self.jaxpr).isdisjoint(_NEED_MESH)
        )

    @property
    def operand_types(self) -> list:
        return list(map(jax.typeof, self.args))

    def with_body(self, body: Jaxpr) -> "MeshFree":
        """The same mapping of another jaxpr."""
        return dataclasses.replace(self, jaxpr=body)

    def run(self) -> Any:
        specs = self.in_specs, self.outputs.specs
        program = Program(
            _mapped, self.jaxpr, *specs, self.call.layout, self.call.check
        )
        return self.outputs.rebuild(program.run(self.args))


def _mapped(program: Program, args: Sequence) -> list:
    layout = program.layout
    tracked = layout.axes if program.check else frozenset()
    if program.check and _compat.types_track_variance():
        tracked |= set(layout.mesh.manual_axes)
    return jax.shard_map(
        lambda *blocks: _body(program, blocks, tracked),
        mesh=layout.mesh,
        in_specs=program.in_specs,
        out_specs=list(program.out_specs),
        axis_names=layout.axes,
        check_vma=program.check,
    )(*(conform(x, s, layout, True) for x, s in zip(args, program.in_specs)))


def _body(program: Program, blocks: Sequence, tracked: frozenset) -> list:
    site = Site.on(jax.sharding.get_abstract_mesh(), tracked)
    site = site._replace(casts=cast_axes(program.jaxpr, site.axes))
    ins = tuple(varying_axes(jax.typeof(block)) for block in blocks)
    outs = tuple(spec_axes(spec) & site.axes for spec in program.out_specs)
    if outer := site.axes - program.layout.axes:
        # Along an enclosing call's axes, each result varies as it happens to.
        found = Typing(site.axes).run(program.jaxpr, ins)
        outs = tuple(axes | (tags & outer) for axes, tags in zip(outs, found))
    return _compat.inline(retype(program.jaxpr, site, ins, outs), blocks)
