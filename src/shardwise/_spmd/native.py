"""Trace the function inside `jax.shard_map` itself, with the mesh in view."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._spmd.call import Call, Leaves
from shardwise._spmd.placement import conform, run_compiled
from shardwise._spmd.replication import check_replication


def jax_shard_map(call: Call, check: bool) -> Callable:
    """JAX's mapping of the call, as a function of its arrays."""
    layout, specs = call.layout, call.inputs.specs
    mapped = jax.shard_map(
        call.apply,
        mesh=layout.mesh,
        in_specs=specs,
        out_specs=call.out_specs,
        axis_names=layout.axes,
        check_vma=check,
    )
    return lambda *arrays: mapped(
        *(conform(array, spec, layout, False) for array, spec in zip(arrays, specs))
    )


@dataclasses.dataclass(frozen=True)
class Native:
    """A jaxpr that ends in JAX's own `shard_map` equation for a call."""

    call: Call
    outer: Jaxpr
    args: list
    outputs: Leaves

    @classmethod
    def trace(cls, call: Call, typed: bool) -> "Native":
        results = []

        def mapped(*arrays):
            outputs = call.outputs(jax_shard_map(call, typed)(*arrays))
            results.append(outputs.emptied())
            return outputs.arrays

        avals = [port.aval for port in call.inputs.ports.values()]
        # Otherwise arrays that a library computes at once would span the devices.
        with _compat.without_devices():
            outer, consts = _compat.lift_consts(
                _compat.stage(mapped, avals, call.origin)
            )
        return cls(call, outer, consts + call.inputs.arrays, results[0])

    @property
    def equation(self) -> JaxprEqn:
        return [e for e in self.outer.eqns if e.primitive.name == "shard_map"][-1]

    @property
    def jaxpr(self) -> Jaxpr:
        return self.equation.params["jaxpr"]

    @property
    def in_specs(self) -> tuple[PartitionSpec, ...]:
        return self.equation.params["in_specs"]

    def check(self) -> None:
        outputs = list(self.outputs.ports.values())
        check_replication(self.jaxpr, self.in_specs, outputs, self.call.layout)

    def run(self) -> Any:
        def evaluate(*args):
            return _compat.inline(self.outer, args)

        consts = len(self.args) - len(self.call.inputs.specs)
        specs = (PartitionSpec(),) * consts + self.call.inputs.specs, self.outputs.specs
        results = run_compiled(evaluate, self.args, *specs, self.call.layout)
        return self.outputs.rebuild(results)
