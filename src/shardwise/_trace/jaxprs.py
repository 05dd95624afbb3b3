"""Walk and interpret jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.sharding import NamedSharding

_JAXPRS = Jaxpr, ClosedJaxpr
Rule = Callable[[JaxprEqn, list], Sequence]


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """The equations of a jaxpr, whether or not it carries constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)  # pyright: ignore[reportReturnType]


def is_jaxpr(value: Any) -> bool:
    """Whether a parameter is a jaxpr, open or closed."""
    return isinstance(value, _JAXPRS)


def children(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    found = []
    for param in eqn.params.values():
        if isinstance(param, _JAXPRS):
            found.append(opened(param))
        elif isinstance(param, tuple):
            found += [opened(item) for item in param if isinstance(item, _JAXPRS)]
    return found


def equations(*jaxprs: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation at any depth. A jaxpr called many times is visited once."""
    pending, seen = list(jaxprs), set()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            for child in children(eqn):
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)


def rebind(eqn: JaxprEqn, args: Sequence, **changes: Any) -> list:
    """Apply an equation's primitive to new operands, forgetting its old sharding."""
    params = {**eqn.params, **changes}
    for name in ("sharding", "out_sharding"):
        if isinstance(params.get(name), NamedSharding):
            params[name] = None
    primitive = eqn.primitive
    result = primitive.bind(*args, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def interpret(jaxpr: Jaxpr | ClosedJaxpr, args: Sequence, rule: Rule) -> list:
    """Evaluate a jaxpr with `rule` for each equation, keeping its source lines."""
    body = opened(jaxpr)
    values = dict(zip(body.constvars, getattr(jaxpr, "consts", ())))
    values.update(zip(body.invars, args, strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    scope = source_info_util.current_name_stack()
    for eqn in body.eqns:
        source = eqn.source_info
        names = scope + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            results = rule(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]
