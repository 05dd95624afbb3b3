"""Trace the function inside `jax.shard_map` itself, with the mesh in view."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import bind, evaluate
from shardwise._jaxpr.nesting import primitives

from .backward_rules import adapt_rules
from .call import Call, Leaves
from .gradients import is_float
from .mistyping import refuse_derivatives
from .placement import conform
from .program import Program
from .replication import ReplicationError
from .untyping import map_untyped


def _map(call: Call, check: bool, arrays: Sequence) -> tuple[list, Leaves]:
    """JAX's mapping of a call: the resulting arrays, and the tree they belong in."""
    layout, specs, trees = call.layout, call.specs, []

    def body(*blocks):
        outputs = call.apply(blocks)
        trees.append(outputs.emptied())
        return outputs.only_arrays()

    body.__name__ = call.name
    mapped = jax.shard_map(
        body,
        mesh=layout.mesh,
        in_specs=specs,
        out_specs=call.out_specs,
        axis_names=layout.axes,
        check_vma=check,
    )
    try:
        results = mapped(*(conform(x, s, layout, False) for x, s in zip(arrays, specs)))
    except ValueError as error:
        if check and trees:  # The function returned, so JAX refuses its outputs.
            raise ReplicationError(*error.args) from error
        raise
    return jax.tree.leaves(results), trees[0]


@dataclasses.dataclass(frozen=True)
class Native:
    """A jaxpr that ends in JAX's own `shard_map` equation for a call."""

    call: Call
    outer: Jaxpr
    args: list
    outputs: Leaves
    # Whether JAX's types would spoil a gradient taken outside, and must stay.
    is_mistyped: bool = False

    @classmethod
    def trace(cls, call: Call, typed: bool) -> "Native":
        trees = []

        def mapped(*arrays):
            results, outputs = _map(call, typed, arrays)
            trees.append(outputs)
            return results

        avals = list(map(jax.typeof, call.arrays))
        # Otherwise arrays that a library computes at once would span the devices.
        with _compat.without_devices():
            outer, consts = _compat.lift_consts(
                _compat.stage(mapped, avals, call.origin)
            )
        return cls(call, outer, consts + call.arrays, trees[0])

    @property
    def equation(self) -> JaxprEqn:
        return [e for e in self.outer.eqns if e.primitive.name == "shard_map"][-1]

    @property
    def jaxpr(self) -> Jaxpr:
        return self.equation.params["jaxpr"]

    @property
    def in_specs(self) -> tuple[PartitionSpec, ...]:
        return self.equation.params["in_specs"]

    def is_input(self, earlier: Sequence) -> list[bool]:
        """Which operands are arguments or closures, not constants made inside.

        `earlier` are the operands of another trace of the function.
        """
        count = len(self.args) - len(self.call.arrays)
        # `jnp.array([...])` leaves a NumPy constant too, but a new one in each trace.
        old = [x for x in earlier if isinstance(x, np.ndarray)]
        made = {
            var
            for var, value in zip(self.outer.invars[:count], self.args)
            if not isinstance(value, jax.Array)
            and not (
                isinstance(value, np.ndarray)
                and any(np.may_share_memory(value, x) for x in old)
            )
        }
        return [isinstance(a, Var) and a not in made for a in self.equation.invars]

    @property
    def operand_types(self) -> list:
        return [atom.aval for atom in self.equation.invars]

    def with_body(self, body: Jaxpr) -> "Native":
        """The same mapping of another jaxpr."""
        last = self.equation
        changed = last.replace(params=last.params | {"jaxpr": body})
        eqns = [changed if eqn is last else eqn for eqn in self.outer.eqns]
        return dataclasses.replace(self, outer=self.outer.replace(eqns=eqns))

    @functools.cached_property
    def refuses_a_backward_rule(self) -> bool:
        """Whether JAX's types reject a `custom_vjp`, as one written for one device."""
        if not self.call.check or "custom_vjp_call" not in primitives(self.jaxpr):
            return False

        def floats(*args):
            return [x for x in _compat.inline(self.outer, args) if is_float(x)]

        def pull_back(*args):
            results, pull = jax.vjp(floats, *args)
            pull(results)
            return []

        try:
            self._stage(pull_back)
        except (TypeError, ValueError):
            return True
        return False

    def _stage(self, fn: Callable) -> ClosedJaxpr:
        with _compat.without_devices():
            avals = [var.aval for var in self.outer.invars]
            return _compat.stage(fn, avals, self.call.origin)

    def without_types(self) -> "Native":
        """The same computation, with the sums and casts that JAX's types put in."""
        last = self.equation

        def rule(eqn, args):
            return map_untyped(eqn, args) if eqn is last else bind(eqn, args)

        staged = self._stage(lambda *args: evaluate(self.outer, args, rule))
        outer, consts = _compat.lift_consts(staged)
        untyped = dataclasses.replace(self, outer=outer, args=consts + self.args)
        return untyped.with_adapted_rules(had_types=True)

    def with_adapted_rules(
        self, had_types: bool, casts: frozenset = frozenset()
    ) -> "Native":
        """This untyped trace, giving each `custom_vjp` the cotangents it expects."""
        layout = self.call.layout
        return self.with_body(
            adapt_rules(self.jaxpr, self.in_specs, layout, had_types, casts)
        )

    def run(self) -> Any:
        call = self.call
        consts = len(self.args) - len(call.specs)
        specs = (PartitionSpec(),) * consts + call.specs, self.outputs.specs
        program = Program(_inline, self.outer, *specs, call.layout, call.check)
        results = program.run(self.args)
        if self.is_mistyped:
            results = refuse_derivatives(results)
        return self.outputs.rebuild(results)


def _inline(program: Program, args: Sequence) -> list:
    return _compat.inline(program.jaxpr, args)
