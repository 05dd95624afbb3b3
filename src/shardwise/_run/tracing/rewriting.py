"""Changing a few equations of a jaxpr, and keeping the rest as JAX has cached it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from shardwise._compat import ClosedJaxpr, open_jaxpr
from shardwise._jaxpr.nesting import children, like, map_children, opened


def map_equations(
    closed: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]
) -> ClosedJaxpr:
    """Apply `change` to every equation, at any depth."""

    @functools.cache
    def visit(jaxpr: Jaxpr | ClosedJaxpr) -> Any:
        body = opened(jaxpr)
        eqns = [change(_with_children(eqn, visit)) for eqn in body.eqns]
        is_same = all(new is old for new, old in zip(eqns, body.eqns))
        return jaxpr if is_same else like(jaxpr, body.replace(eqns=eqns))

    return visit(closed)


def with_own_constants(eqn: JaxprEqn) -> JaxprEqn:
    """An inner `jit` refers to the caller's NumPy arrays, which may change later."""

    def copied(closed: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        jaxpr, consts = open_jaxpr(closed)
        if not any(isinstance(x, np.ndarray) for x in consts):
            return closed
        copies = [np.array(x) if isinstance(x, np.ndarray) else x for x in consts]
        return ClosedJaxpr(jaxpr, copies)

    return _with_children(eqn, copied)


def _with_children(eqn: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    changes = []

    def noting(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        new = change(jaxpr)
        changes.append(new is not jaxpr)
        return new

    params = map_children(eqn, noting) if children(eqn) else eqn.params
    return eqn.replace(params=params) if any(changes) else eqn
