"""Trace the function without a mesh, and run that trace on each shard."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._spmd.call import Call, Leaves
from shardwise._spmd.collectives import ASYNCHRONOUS
from shardwise._spmd.per_shard import Site
from shardwise._spmd.placement import conform, run_compiled
from shardwise._spmd.retyping import retype
from shardwise._spmd.specs import block_type, spec_axes
from shardwise._spmd.variance import Typing
from shardwise._trace import plain_type, trace, varying_axes
from shardwise._trace.closures import substitute
from shardwise._trace.jaxprs import primitives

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
    def trace(cls, call: Call, captured: Sequence = ()) -> "MeshFree":
        """Trace a call, passing in the `captured` arrays that it closes over."""
        results, count = [], len(captured)

        def body(*blocks):
            parts = call.function, call.inputs.rebuild(blocks[count:])
            if captured:
                parts = substitute(parts, captured, blocks[:count])
            function, (args, kwargs) = parts
            outputs = call.outputs(function(*args, **kwargs))
            results.append(outputs.emptied())
            return outputs.arrays

        layout = call.layout
        avals = [plain_type(jax.typeof(array)) for array in captured]
        avals += [block_type(port, layout) for port in call.inputs.ports.values()]
        jaxpr, consts = trace(body, avals, layout.manual_sizes, call.origin)
        shared = [*consts, *captured]
        specs = (PartitionSpec(),) * len(shared) + call.inputs.specs
        return cls(call, jaxpr, shared + call.inputs.arrays, specs, results[0])

    @property
    def needs_mesh(self) -> bool:
        """Whether the trace does something that means nothing without the mesh."""
        return (
            self.jaxpr.is_high
            or any(isinstance(var.aval, AbstractRef) for var in self.jaxpr.invars)
            or not primitives(self.jaxpr).isdisjoint(_NEED_MESH)
        )

    def run(self) -> Any:
        specs = self.in_specs, self.outputs.specs
        results = run_compiled(self._mapped, self.args, *specs, self.call.layout)
        return self.outputs.rebuild(results)

    def _mapped(self, *args: Any) -> list:
        layout = self.call.layout
        tracked = layout.axes if self.call.check else frozenset()
        if self.call.check and _compat.types_track_variance():
            tracked |= set(layout.mesh.manual_axes)
        return jax.shard_map(
            lambda *blocks: self._body(blocks, tracked),
            mesh=layout.mesh,
            in_specs=self.in_specs,
            out_specs=list(self.outputs.specs),
            axis_names=layout.axes,
            check_vma=self.call.check,
        )(*(conform(x, s, layout, True) for x, s in zip(args, self.in_specs)))

    def _body(self, blocks: Sequence, tracked: frozenset) -> list:
        mesh = jax.sharding.get_abstract_mesh()
        site = Site.on(mesh, tracked)
        ins = tuple(varying_axes(jax.typeof(block)) for block in blocks)
        outs = tuple(spec_axes(spec) & site.axes for spec in self.outputs.specs)
        if outer := site.axes - self.call.layout.axes:
            # Along an enclosing call's axes, each result varies as it happens to.
            found = Typing(site.axes).run(self.jaxpr, ins)
            outs = tuple(axes | (tags & outer) for axes, tags in zip(outs, found))
        return _compat.inline(retype(self.jaxpr, site, ins, outs), blocks)
