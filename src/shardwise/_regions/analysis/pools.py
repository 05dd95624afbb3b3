"""Equinox's `unvmap_*`, which pool whatever batch they find themselves in."""

from collections.abc import Set

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise._jaxpr.control import CONTROL_FLOW, view_while
from shardwise._jaxpr.nesting import primitives, variables

POOLS = frozenset({"unvmap_any", "unvmap_all", "unvmap_max"})
# The identity, by which Equinox declares that a whole batch has one value.
DECLARATION = "nonbatchable"


def is_pooled_loop(eqn: JaxprEqn) -> bool:
    """Whether `eqn` goes on while any member wants it to, as Equinox's loops do."""
    if eqn.primitive.name != "while":
        return False
    return not POOLS.isdisjoint(primitives(view_while(eqn.params, ()).test.jaxpr))


def is_counter(var: Var) -> bool:
    """Whether `var` is one flag or one integer: the stuff that steers control flow."""
    aval = var.aval
    if not isinstance(aval, ShapedArray) or aval.shape:
        return False
    return jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype == jnp.bool_


def decided_by(jaxpr: Jaxpr, names: Set[str]) -> set[Var]:
    """The counters that are computed from results of the primitives `names`."""
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        reads = name not in CONTROL_FLOW and found.intersection(variables(eqn.invars))
        if reads or name in names:
            found.update(filter(is_counter, eqn.outvars))
    return found
