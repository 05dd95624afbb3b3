"""Trace the function without a mesh, and run that trace on each shard."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec

from shardwise._spmd.call import Call, Leaves
from shardwise._spmd.per_shard import Site
from shardwise._spmd.placement import conform, run_compiled
from shardwise._spmd.replay import Replay
from shardwise._spmd.specs import block_type, spec_axes
from shardwise._trace import plain_type, trace
from shardwise._trace.closures import substitute
from shardwise._trace.jaxprs import equations

# Primitives that speak of the mesh, or that JAX transforms only in its own shard_map.
_NEED_MESH = frozenset(
    {
        "check",
        "custom_partitioning",
        "layout_constraint",
        "pallas_call",
        "preduced",
        "reshard",
        "shard_map",
        "sharding_constraint",
        "vary_unreduced_cast",
    }
)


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
            results.append(call.outputs(function(*args, **kwargs)))
            return results[0].arrays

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
        jaxpr = self.jaxpr
        variables = [*jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
        return (
            jaxpr.is_high
            or any(isinstance(var.aval, AbstractRef) for var in variables)
            or any(eqn.primitive.name in _NEED_MESH for eqn in equations(jaxpr))
        )

    def run(self) -> Any:
        specs = self.in_specs, self.outputs.specs
        results = run_compiled(self._mapped, self.args, *specs, self.call.layout)
        return self.outputs.rebuild(results)

    def _mapped(self, *args: Any) -> list:
        layout = self.call.layout
        return jax.shard_map(
            self._body,
            mesh=layout.mesh,
            in_specs=self.in_specs,
            out_specs=list(self.outputs.specs),
            axis_names=layout.axes,
            check_vma=self.call.check,
        )(*(conform(x, s, layout, True) for x, s in zip(args, self.in_specs)))

    def _body(self, *blocks: Any) -> list:
        mesh = jax.sharding.get_abstract_mesh()
        site = Site(mesh, frozenset(mesh.manual_axes if self.call.check else ()))
        replay = Replay(site, self.call.origin)
        results = replay.run(self.jaxpr, blocks)
        if not self.call.check:
            return results
        outer = site.axes - self.call.layout.axes
        return [
            replay.narrow(result, spec_axes(spec) | outer)
            for result, spec in zip(results, self.outputs.specs)
        ]
