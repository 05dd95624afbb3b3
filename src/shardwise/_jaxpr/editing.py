"""Make a jaxpr from the equations of others, without tracing."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import compress

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval as pe

from shardwise._compat import (
    ClosedJaxpr,
    NamedAxisEffect,
    extend_axis_env_nd,
    weakref_lru_cache,
)

from .control import callee
from .interpreter import interpret
from .masks import Mask
from .nesting import children, map_children, variables
from .types import Atom


def build(
    like: Jaxpr,
    consts: Mapping[Var, object],
    invars: Sequence[Var],
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom],
) -> ClosedJaxpr:
    """A closed jaxpr made of pieces of `like`, with the constants that it reads."""
    read = {*variables(a for eqn in eqns for a in eqn.invars), *variables(outvars)}
    consts = {var: value for var, value in consts.items() if var in read}
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    info = like.debug_info.with_unknown_names()
    jaxpr = Jaxpr(list(consts), invars, outvars, eqns, effects, info)
    return ClosedJaxpr(jaxpr, list(consts.values()))


@weakref_lru_cache
def prune(closed: ClosedJaxpr, used: Mask) -> tuple[ClosedJaxpr, Mask]:
    """Keep the `used` outputs and what they need. Also says which inputs remain."""
    jaxpr, count = closed.jaxpr, len(closed.consts)
    binders = [*jaxpr.constvars, *jaxpr.invars]
    opened = build(jaxpr, {}, binders, jaxpr.eqns, jaxpr.outvars).jaxpr
    # With `jax_enable_checks` the result is checked, which needs its axes to exist.
    axes = [(e.name, 1) for e in jaxpr.effects if isinstance(e, NamedAxisEffect)]
    with extend_axis_env_nd(axes):
        pruned, kept = pe.dce_jaxpr(opened, list(used))
    values = list(compress(closed.consts, kept))
    consts = dict(zip(pruned.invars, values))
    invars = pruned.invars[len(values) :]
    result = build(jaxpr, consts, invars, pruned.eqns, pruned.outvars)
    return result, tuple(kept[count:])


def inline(
    closed: ClosedJaxpr,
    wanted: Callable[[JaxprEqn], bool],
    body_of: Callable[[JaxprEqn], ClosedJaxpr | None] = callee,
) -> ClosedJaxpr:
    """Replace each `wanted` equation that has a body by it, at any call depth."""
    consts: dict[Var, object] = {}
    eqns: list[JaxprEqn] = []

    def constant(atom: Atom, data: object) -> Atom:
        if not isinstance(atom, Literal):
            atom = Var(atom.aval)
            consts[atom] = data
        return atom

    def copy(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if wanted(eqn) and (body := body_of(eqn)) is not None:
            return interpret(body, operands, copy, constant)
        # One jaxpr may be called many times, so each copy needs its own variables.
        results = [Var(var.aval) for var in eqn.outvars]
        eqns.append(eqn.replace(invars=operands, outvars=results))
        return results

    outvars = interpret(closed, closed.jaxpr.invars, copy, constant)
    return build(closed.jaxpr, consts, closed.jaxpr.invars, eqns, outvars)


def with_children(eqn: JaxprEqn, f: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """`eqn` with `f` applied to each jaxpr in it, or `eqn` itself if none changes."""
    changes = []

    def noting(child: ClosedJaxpr) -> ClosedJaxpr:
        new = f(child)
        changes.append(new is not child)
        return new

    params = map_children(eqn, noting) if children(eqn) else eqn.params
    return eqn.replace(params=params) if any(changes) else eqn


def map_equations(
    closed: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]
) -> ClosedJaxpr:
    """Apply `change` to every equation, at any depth. It must keep their types."""

    # JAX's caches go by identity, so a jaxpr with no change stays the same object.
    @functools.cache
    def visit(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        old = jaxpr.jaxpr.eqns
        eqns = [change(with_children(eqn, visit)) for eqn in old]
        if all(map(operator.is_, eqns, old)):
            return jaxpr
        return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)

    return visit(closed)
