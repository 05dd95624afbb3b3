"""Recover the branches of a `cond` that `vmap` has turned into a `select_n`."""

from jax.extend.core import Jaxpr, Var

from shardwise._jaxpr.nesting import variables

Guards = frozenset[tuple[Var, int]]

_SAME_PREDICATE = ("broadcast_in_dim", "convert_element_type")


def guards(jaxpr: Jaxpr) -> list[Guards]:
    """For each equation, the (predicate, case) pairs that all its uses pass through."""
    source: dict[Var, Var] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _SAME_PREDICATE and isinstance(eqn.invars[0], Var):
            source[eqn.outvars[0]] = source.get(eqn.invars[0], eqn.invars[0])

    needed: dict[Var, Guards] = dict.fromkeys(variables(jaxpr.outvars), frozenset())
    found: list[Guards] = []
    for eqn in reversed(jaxpr.eqns):
        uses = [needed[var] for var in eqn.outvars if var in needed]
        shared = frozenset.intersection(*uses) if uses else frozenset()
        found.append(shared)
        predicate = eqn.invars[0] if eqn.primitive.name == "select_n" else None
        for position, var in enumerate(eqn.invars):
            if not isinstance(var, Var):
                continue
            through = shared
            if position and isinstance(predicate, Var):
                through |= {(source.get(predicate, predicate), position - 1)}
            needed[var] = needed.get(var, through) & through
    return found[::-1]
