"""Evaluate a mesh-free trace under the mesh, where its function could not run.

A `pmap` refuses to be called there, but in the trace it is already a `vmap`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from shardwise import _compat
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import evaluate, rebind
from shardwise._jaxpr.nesting import map_children
from shardwise._jaxpr.tracing.cleaning import cleaned

from .call import Call
from .mesh_free import MeshFree
from .untyping import restaged


def replayed(traced: MeshFree) -> Call:
    """The same call, of a function that evaluates the trace."""
    jaxpr, outputs, ports = traced.jaxpr, traced.outputs, traced.call.inputs.ports
    leading = traced.args[: len(traced.args) - len(ports)]

    def replay(*args, **kwargs):
        leaves = jax.tree.leaves((args, kwargs))
        operands = [*leading, *(leaves[index] for index in ports)]
        return outputs.rebuild(evaluate(jaxpr, operands, _equation))

    replay.__name__ = traced.call.name
    return dataclasses.replace(traced.call, function=replay, captured=())


def _equation(eqn: JaxprEqn, args: list) -> Sequence:
    name = eqn.primitive.name
    if name == "sharding_constraint":
        return lax.with_sharding_constraint(args, eqn.params["sharding"].spec)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        eqn = _compat.with_forward_rule(eqn, _forward_rule)
    return rebind(eqn, args, **map_children(eqn, _under_mesh))


def _forward_rule(trace: Callable, _: Sequence) -> ClosedJaxpr:
    with _compat.without_mesh(jax.sharding.get_abstract_mesh().manual_axes):
        rule = cleaned(trace())
    return _under_mesh(rule)


def _under_mesh(jaxpr: Jaxpr | ClosedJaxpr) -> Any:
    return restaged(jaxpr, _equation)
