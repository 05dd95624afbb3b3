"""Equinox's `unvmap_*`, which pool whatever batch they find themselves in."""

from collections.abc import Set
from pathlib import PurePath

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise._compat import user_frames
from shardwise._jaxpr.control import CONTROL_FLOW, view_while
from shardwise._jaxpr.nesting import primitives, variables

POOLS = frozenset({"unvmap_any", "unvmap_all", "unvmap_max"})
# The identity, by which Equinox declares that a whole batch has one value.
DECLARATION = "nonbatchable"
# Code that is written to give a member the same values whatever its pools cover.
_INDIFFERENT = (
    "equinox/internal/_loop/common.py",
    "equinox/internal/_progress_meter.py",
    "diffrax/_progress_meter.py",
    "diffrax/_solver/runge_kutta.py",
    "lineax/_solver/cg.py",
)


def only_saves_work(pool: JaxprEqn) -> bool:
    """Whether `pool` comes from such code. Where that is not known, speed is lost."""
    files = (PurePath(frame.file_name) for frame in user_frames(pool))
    caller = next((x for x in files if not x.match("equinox/_unvmap.py")), PurePath())
    return any(map(caller.match, _INDIFFERENT))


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
