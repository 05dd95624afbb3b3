"""Trace the function without a mesh, and run that trace on each shard."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.core import Jaxpr
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.collectives import ASYNCHRONOUS
from shardwise._jaxpr.nesting import opened, primitives
from shardwise._jaxpr.tracing import trace
from shardwise._jaxpr.types import Aval, PyTree, plain_type, varying_axes

from ..analysis.gradients import cast_axes, has_backward_rules
from ..analysis.variance import Typing
from ..call.arguments import Leaves
from ..call.mapped_call import MappedCall
from ..call.placement import conform
from ..call.specs import Axes, Specs, block_type, spec_axes
from ..derivatives.per_shard import Site
from ..derivatives.retyping import retype
from .running import MappedJaxpr

# Primitives that speak of the mesh, or that JAX transforms only in its own shard_map.
_NEED_MESH = ASYNCHRONOUS | {
    *("check", "empty_ref", "new_ref", "pallas_call", "shard_map"),
    *("custom_partitioning", "layout_constraint", "reshard", "sharding_constraint"),
    *("preduced", "vary_unreduced_cast"),
}


@dataclasses.dataclass(frozen=True)
class MeshFree:
    """A call's mesh-free jaxpr, with the operands and specs that go with it."""

    call: MappedCall
    jaxpr: Jaxpr
    args: list[Array]
    in_specs: Specs
    outputs: Leaves

    @classmethod
    def trace(cls, call: MappedCall) -> "MeshFree":
        results = []

        def body(*blocks: Array) -> list[Array]:
            outputs = call.apply(blocks)
            results.append(outputs.emptied())
            return outputs.arrays

        manual = call.manual
        avals = [plain_type(jax.typeof(array)) for array in call.captured]
        avals += [block_type(port, manual) for port in call.inputs.ports.values()]
        sizes, names = manual.sizes, call.array_names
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
    def operand_types(self) -> list[Aval]:
        return list(map(jax.typeof, self.args))

    def with_body(self, body: Jaxpr) -> "MeshFree":
        """The same mapping of another jaxpr."""
        return dataclasses.replace(self, jaxpr=body)

    def run(self) -> PyTree:
        specs = self.in_specs, self.outputs.specs
        mapped = MappedJaxpr(
            _mapped, self.jaxpr, *specs, self.call.manual, self.call.check
        )
        return self.outputs.rebuild(mapped.run(self.args, self.call))


def _mapped(mapped: MappedJaxpr, args: Sequence[Array]) -> list[Array]:
    manual = mapped.manual
    tracked = manual.axes if mapped.check else frozenset()
    if mapped.check and _compat.types_track_variance():
        tracked |= set(manual.mesh.manual_axes)
    return jax.shard_map(
        lambda *blocks: _body(mapped, blocks, tracked),
        mesh=manual.mesh,
        in_specs=mapped.in_specs,
        out_specs=list(mapped.out_specs),
        axis_names=manual.axes,
        check_vma=mapped.check,
    )(*(conform(x, s, manual, True) for x, s in zip(args, mapped.in_specs)))


def _body(mapped: MappedJaxpr, blocks: Sequence[Array], tracked: Axes) -> list[Array]:
    site = Site.on(jax.sharding.get_abstract_mesh(), tracked)
    if has_backward_rules(mapped.jaxpr):
        site = site._replace(casts=cast_axes(mapped.jaxpr, site.axes))
    ins = tuple(varying_axes(jax.typeof(block)) for block in blocks)
    outs = tuple(spec_axes(spec) & site.axes for spec in mapped.out_specs)
    if outer := site.axes - mapped.manual.axes:
        # Along an enclosing call's axes, each result varies as it happens to.
        found = Typing(site.axes).run(mapped.jaxpr, ins)
        outs = tuple(axes | (tags & outer) for axes, tags in zip(outs, found))
    return _compat.inline(opened(retype(mapped.jaxpr, site, ins, outs)), blocks)
