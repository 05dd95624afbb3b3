"""Walk and interpret jaxprs."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import NamedSharding

from shardwise._compat import ClosedJaxpr, stage

_JAXPRS = Jaxpr, ClosedJaxpr
Rule = Callable[[JaxprEqn, list], Sequence]


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """The equations of a jaxpr, whether or not it carries constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)  # pyright: ignore[reportReturnType]


def children(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    found = []
    for param in eqn.params.values():
        if type(param) in _JAXPRS:
            found.append(opened(param))
        elif isinstance(param, tuple) and param and type(param[0]) in _JAXPRS:
            found += [opened(item) for item in param if isinstance(item, _JAXPRS)]
    return found


def map_children(eqn: JaxprEqn, fn: Callable[[Any], Any]) -> dict[str, Any]:
    """An equation's parameters, with `fn` applied to each jaxpr among them."""

    def visit(param):
        if isinstance(param, tuple) and any(isinstance(p, _JAXPRS) for p in param):
            return getattr(param, "_make", tuple)(map(visit, param))
        return fn(param) if isinstance(param, _JAXPRS) else param

    return {name: visit(param) for name, param in eqn.params.items()}


def like(original: Jaxpr | ClosedJaxpr, jaxpr: Jaxpr) -> Any:
    """`jaxpr`, closed over the constants of `original` if that is closed."""
    if isinstance(original, ClosedJaxpr):
        return ClosedJaxpr(jaxpr, original.consts)
    return jaxpr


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


def cached_per_jaxpr(fn: Callable) -> Callable:
    """Cache a function of a jaxpr and hashable arguments, while the jaxpr lives."""
    caches: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()

    @functools.wraps(fn)
    def cached(jaxpr, *args):
        cache = caches.setdefault(jaxpr, {})
        if args not in cache:
            cache[args] = fn(jaxpr, *args)
        return cache[args]

    return cached


@cached_per_jaxpr
def primitives(jaxpr: Jaxpr) -> frozenset[str]:
    """The names of the primitives in a jaxpr, at any depth."""
    inner = (primitives(child) for eqn in jaxpr.eqns for child in children(eqn))
    return frozenset(eqn.primitive.name for eqn in jaxpr.eqns).union(*inner)


def find(jaxpr: Jaxpr, names: Set[str]) -> Iterator[JaxprEqn]:
    """The equations, at any depth, of the primitives called `names`."""
    if primitives(jaxpr).isdisjoint(names):
        return iter(())
    return (eqn for eqn in equations(jaxpr) if eqn.primitive.name in names)


def named_axes(eqn: JaxprEqn) -> frozenset:
    """The axes in an equation's own parameters."""
    axes = eqn.params.get("axes", eqn.params.get("axis_name", ()))
    return frozenset(axes if isinstance(axes, tuple | list) else (axes,))


def unsharded_params(eqn: JaxprEqn) -> dict[str, Any]:
    """An equation's parameters, less any sharding from the mesh it was traced on."""
    params = dict(eqn.params)
    if eqn.primitive.name == "sharding_constraint":  # The user chose this one.
        return params
    for name in ("sharding", "out_sharding"):
        if isinstance(params.get(name), NamedSharding):
            params[name] = None
    return params


def bind(eqn: JaxprEqn, args: Sequence, **changes: Any) -> list:
    """Apply an equation's primitive to new operands."""
    primitive = eqn.primitive
    result = primitive.bind(*args, **primitive.get_bind_params(eqn.params | changes))
    return result if primitive.multiple_results else [result]


def rebind(eqn: JaxprEqn, args: Sequence, **changes: Any) -> list:
    """Apply an equation's primitive to new operands, forgetting its old sharding."""
    return bind(eqn, args, **(unsharded_params(eqn) | changes))


def interpret(jaxpr: Jaxpr | ClosedJaxpr, args: Sequence, rule: Rule) -> list:
    """Evaluate a jaxpr by `rule`, under the current mesh but with its own lines."""
    body = opened(jaxpr)
    values = dict(zip(body.constvars, getattr(jaxpr, "consts", ())))
    values.update(zip(body.invars, args, strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    mesh = jax.sharding.get_abstract_mesh()
    scope = source_info_util.current_name_stack()
    for eqn in body.eqns:
        source = eqn.source_info
        names = scope + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            eqn.ctx.manager,
            jax.sharding.use_abstract_mesh(mesh),
        ):
            results = rule(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def restage(
    jaxpr: Jaxpr | ClosedJaxpr, rule: Rule, retype: Callable = lambda aval: aval
) -> Any:
    """Trace a jaxpr again by `rule`, with `retype` applied to its inputs' types."""
    body = opened(jaxpr)
    staged = stage(
        lambda *args: interpret(jaxpr, args, rule),
        [retype(var.aval) for var in body.invars],
        body.debug_info,
    )
    return staged if isinstance(jaxpr, ClosedJaxpr) else staged.jaxpr
