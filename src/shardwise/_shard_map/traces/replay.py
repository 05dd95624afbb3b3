"""Evaluate a mesh-free trace under the mesh, where its function could not run.

A `pmap` refuses to be called there, but in the trace it is already a `vmap`.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import by_primitive, evaluate, rebind
from shardwise._jaxpr.nesting import map_children
from shardwise._jaxpr.tracing.cleaning import cleaned
from shardwise._jaxpr.types import PyTree

from ..call.mapped_call import MappedCall
from ..derivatives.untyping import restaged
from .mesh_free import MeshFree


def replayed(traced: MeshFree) -> MappedCall:
    """The same call, of a function that evaluates the trace."""
    jaxpr, outputs, ports = traced.jaxpr, traced.outputs, traced.call.inputs.ports
    leading = traced.args[: len(traced.args) - len(ports)]

    def replay(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves = jax.tree.leaves((args, kwargs))
        operands = [*leading, *(leaves[index] for index in ports)]
        return outputs.rebuild(evaluate(jaxpr, operands, _equation))

    replay.__name__ = traced.call.name
    return dataclasses.replace(traced.call, function=replay, captured=())


def _other(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    return rebind(eqn, args, **map_children(eqn, lambda c: restaged(c, _equation)))


def _constraint(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    # The sharding names the mesh as it is outside, where no axis is Manual.
    return lax.with_sharding_constraint(args, eqn.params["sharding"].spec)


def _custom_rule(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
    # A rule is traced only when it is needed, and may call the `pmap` again.
    def forward(trace: Callable[[], ClosedJaxpr], _: Sequence[bool]) -> ClosedJaxpr:
        with _compat.without_mesh(jax.sharding.get_abstract_mesh().manual_axes):
            rule = cleaned(trace())
        return restaged(rule, _equation)

    return _other(_compat.with_forward_rule(eqn, forward), args)


_equation = by_primitive(
    {
        "custom_jvp_call": _custom_rule,
        "custom_vjp_call": _custom_rule,
        "sharding_constraint": _constraint,
    },
    _other,
)
