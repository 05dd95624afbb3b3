"""The one loop over a jaxpr's equations. A pass is a table of rules for it.

`interpret` works on any kind of value: tags, a graph's nodes, new variables.
`evaluate` works on JAX's own, and so runs a jaxpr or traces it again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.sharding import NamedSharding

from shardwise._compat import ClosedJaxpr, stage

from .nesting import opened
from .types import AnyJaxpr, Atom, Aval, avals_of

_J = TypeVar("_J", bound=AnyJaxpr)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_V = TypeVar("_V")
# From an equation and the values of its operands to those of its results.
Rule: TypeAlias = Callable[[JaxprEqn, list[_V]], Sequence[_V]]


def interpret(
    jaxpr: AnyJaxpr,
    args: Sequence[_V],
    rule: Rule[_V],
    constant: Callable[[Atom, object], _V],
    values: dict[Var, _V] | None = None,
) -> list[_V]:
    """The values of a jaxpr's results, with `rule` applied to each equation in order.

    `constant` gives the value of a literal or a constant, from it and its data. An
    open jaxpr's constants have None as their data. A caller that wants the value of
    every variable passes a dictionary as `values`.
    """
    body, values = opened(jaxpr), {} if values is None else values
    consts = getattr(jaxpr, "consts", None) or [None] * len(body.constvars)
    values.update(zip(body.constvars, map(constant, body.constvars, consts)))
    values.update(zip(body.invars, args, strict=True))

    def read(atoms: Sequence[Atom]) -> list[_V]:
        return [
            constant(a, a.val) if isinstance(a, Literal) else values[a] for a in atoms
        ]

    for eqn in body.eqns:
        values.update(zip(eqn.outvars, rule(eqn, read(eqn.invars)), strict=True))
    return read(body.outvars)


def by_primitive(
    rules: Mapping[str, Callable[Concatenate[JaxprEqn, _P], _R]],
    otherwise: Callable[Concatenate[JaxprEqn, _P], _R],
) -> Callable[Concatenate[JaxprEqn, _P], _R]:
    """One rule, from a table of rules by the primitive's name."""

    def rule(eqn: JaxprEqn, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return rules.get(eqn.primitive.name, otherwise)(eqn, *args, **kwargs)

    return rule


def unsharded_params(eqn: JaxprEqn) -> dict[str, object]:
    """An equation's parameters, less any sharding from the mesh it was traced on."""
    params = dict(eqn.params)
    if eqn.primitive.name == "sharding_constraint":  # The user chose this one.
        return params
    for name in ("sharding", "out_sharding"):
        if isinstance(params.get(name), NamedSharding):
            params[name] = None
    return params


def bind(eqn: JaxprEqn, args: Sequence[Array], **changes: object) -> list[Array]:
    """Apply an equation's primitive to new operands."""
    primitive = eqn.primitive
    result = primitive.bind(*args, **primitive.get_bind_params(eqn.params | changes))
    return result if primitive.multiple_results else [result]


def rebind(eqn: JaxprEqn, args: Sequence[Array], **changes: object) -> list[Array]:
    """Apply an equation's primitive to new operands, forgetting its old sharding."""
    return bind(eqn, args, **(unsharded_params(eqn) | changes))


def evaluate(jaxpr: AnyJaxpr, args: Sequence[_V], rule: Rule[_V]) -> list[_V]:
    """Run a jaxpr by `rule`, under the current mesh but with its own source lines."""
    mesh = jax.sharding.get_abstract_mesh()
    scope = source_info_util.current_name_stack()

    def in_context(eqn: JaxprEqn, operands: list[_V]) -> Sequence[_V]:
        source = eqn.source_info
        names = scope + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            eqn.ctx.manager,
            jax.sharding.use_abstract_mesh(mesh),
        ):
            return rule(eqn, operands)

    return interpret(jaxpr, args, in_context, lambda _, data: cast(_V, data))


def run_jaxpr(jaxpr: ClosedJaxpr, *args: object) -> list[Array]:
    """Run a jaxpr as it is."""
    return jaxpr_as_fun(jaxpr)(*args)


def restage(
    jaxpr: _J, rule: Rule[Array], retype: Callable[[Aval], Aval] = lambda aval: aval
) -> _J:
    """Trace a jaxpr again by `rule`, with `retype` applied to its inputs' types."""
    body = opened(jaxpr)
    avals = list(map(retype, avals_of(body.invars)))
    staged = stage(lambda *args: evaluate(jaxpr, args, rule), avals, body.debug_info)
    return cast(_J, staged if isinstance(jaxpr, ClosedJaxpr) else staged.jaxpr)
