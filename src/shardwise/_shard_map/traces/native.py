"""Trace the function inside `jax.shard_map` itself, with the mesh in view."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.sharding import PartitionSpec

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import bind, evaluate
from shardwise._jaxpr.types import Aval, PyTree, avals_of, is_inexact

from ..analysis.gradients import has_backward_rules
from ..analysis.replication import ReplicationError
from ..call.arguments import Leaves
from ..call.mapped_call import MappedCall
from ..call.placement import conform
from ..call.specs import Axes, Specs
from ..derivatives.backward_rules import adapt_rules
from ..derivatives.untyping import map_untyped
from .running import MappedJaxpr


def _map(
    call: MappedCall, check: bool, arrays: Sequence[Array]
) -> tuple[list[Array], Leaves]:
    """JAX's mapping of a call: the resulting arrays, and the tree they belong in."""
    manual, specs, trees = call.manual, call.specs, []

    def body(*blocks: Array) -> PyTree:
        outputs = call.apply(blocks)
        trees.append(outputs.emptied())
        return outputs.only_arrays()

    body.__name__ = call.name
    mapped = jax.shard_map(
        body,
        mesh=manual.mesh,
        in_specs=specs,
        out_specs=call.out_specs,
        axis_names=manual.axes,
        check_vma=check,
    )
    try:
        results = mapped(*(conform(x, s, manual, False) for x, s in zip(arrays, specs)))
    except ValueError as error:
        if check and trees:  # The function returned, so JAX refuses its outputs.
            raise ReplicationError(*error.args) from error
        raise
    return jax.tree.leaves(results), trees[0]


def last_mapping(outer: Jaxpr) -> JaxprEqn:
    """The call's own `shard_map` equation, in a trace of that call."""
    return [eqn for eqn in outer.eqns if eqn.primitive.name == "shard_map"][-1]


@dataclasses.dataclass(frozen=True)
class Native:
    """A jaxpr that ends in JAX's own `shard_map` equation for a call."""

    call: MappedCall
    outer: Jaxpr
    args: list[Array]
    outputs: Leaves
    # Whether JAX's types would spoil a gradient taken outside, and must stay.
    is_mistyped: bool = False

    @classmethod
    def trace(cls, call: MappedCall, typed: bool) -> "Native":
        trees = []

        def mapped(*arrays: Array) -> list[Array]:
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
        return last_mapping(self.outer)

    @property
    def jaxpr(self) -> Jaxpr:
        return self.equation.params["jaxpr"]

    @property
    def in_specs(self) -> Specs:
        return self.equation.params["in_specs"]

    def inputs(self, earlier: Sequence[object]) -> list[Var]:
        """The body's inputs that are arguments or closures, not constants made inside.

        `earlier` are the operands of another trace of the function.
        """
        # `jnp.array([...])` leaves a NumPy constant too, but a new one in each trace.
        old = [x for x in earlier if isinstance(x, np.ndarray)]
        consts = self.args[: len(self.args) - len(self.call.arrays)]
        made = {
            var
            for var, value in zip(self.outer.invars, consts)
            if isinstance(value, np.ndarray)
            and not any(np.may_share_memory(value, x) for x in old)
        }
        pairs = zip(self.jaxpr.invars, self.equation.invars)
        return [var for var, a in pairs if isinstance(a, Var) and a not in made]

    @property
    def operand_types(self) -> list[Aval]:
        return avals_of(self.equation.invars)

    def with_body(self, body: Jaxpr) -> "Native":
        """The same mapping of another jaxpr."""
        last = self.equation
        changed = last.replace(params=last.params | {"jaxpr": body})
        eqns = [changed if eqn is last else eqn for eqn in self.outer.eqns]
        return dataclasses.replace(self, outer=self.outer.replace(eqns=eqns))

    @functools.cached_property
    def refuses_a_backward_rule(self) -> bool:
        """Whether JAX's types reject a `custom_vjp`, as one written for one device."""
        if not self.call.check or not has_backward_rules(self.jaxpr):
            return False

        def floats(*args: Array) -> list[Array]:
            return [x for x in _compat.inline(self.outer, args) if is_inexact(x)]

        def pull_back(*args: Array) -> list[Array]:
            results, pull = jax.vjp(floats, *args)
            pull(results)
            return []

        try:
            self._stage(pull_back)
        except (TypeError, ValueError):  # Without types, a faulty rule fails again.
            return True
        return False

    def _stage(self, fn: Callable[..., list[Array]]) -> ClosedJaxpr:
        with _compat.without_devices():
            return _compat.stage(fn, avals_of(self.outer.invars), self.call.origin)

    def without_types(self) -> "Native":
        """The same computation, with the sums and casts that JAX's types put in."""
        last = self.equation

        def rule(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
            return map_untyped(eqn, args) if eqn is last else bind(eqn, args)

        staged = self._stage(lambda *args: evaluate(self.outer, args, rule))
        outer, consts = _compat.lift_consts(staged)
        untyped = dataclasses.replace(self, outer=outer, args=consts + self.args)
        return untyped.with_adapted_rules(had_types=True)

    def with_adapted_rules(
        self, had_types: bool, casts: Axes = frozenset()
    ) -> "Native":
        """This untyped trace, giving each `custom_vjp` the cotangents it expects."""
        manual = self.call.manual
        return self.with_body(
            adapt_rules(self.jaxpr, self.in_specs, manual, had_types, casts)
        )

    def run(self) -> PyTree:
        call = self.call
        consts = len(self.args) - len(call.specs)
        specs = (PartitionSpec(),) * consts + call.specs, self.outputs.specs
        mapped = MappedJaxpr(_inline, self.outer, *specs, call.manual, call.check)
        results = mapped.run(self.args, self.call)
        if self.is_mistyped:
            results = [
                _no_derivative(x) if isinstance(x, Tracer) and is_inexact(x.aval) else x
                for x in results
            ]
        return self.outputs.rebuild(results)


def _inline(mapped: MappedJaxpr, args: Sequence[Array]) -> list[Array]:
    return _compat.inline(mapped.jaxpr, args)


@jax.custom_jvp
def _no_derivative(value: jax.Array) -> jax.Array:
    return value


@_no_derivative.defjvp
def _refuse(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(
        "Cannot differentiate this shard_map. Its function needs JAX's varying-axis "
        "types, which call the result of a per-shard loop, branch or callback shared."
        "\nApply lax.pcast(x, axis, to='varying') to the loop's initial carry, the "
        "branch's operands or the callback's result."
    )
