"""Look into a jaxpr, and into those that its equations hold."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from typing import Concatenate, ParamSpec, TypeVar, cast

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from shardwise._compat import ClosedJaxpr, NamedAxisEffect

from .types import AnyJaxpr, Atom

_J = TypeVar("_J", bound=AnyJaxpr)
_P = ParamSpec("_P")
_R = TypeVar("_R")
_JAXPRS = Jaxpr, ClosedJaxpr


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    """The equations of a jaxpr, whether or not it carries constants."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def closed_over(jaxpr: AnyJaxpr) -> ClosedJaxpr:
    """A jaxpr with its constants. An open one must have none."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def like(original: AnyJaxpr, jaxpr: Jaxpr) -> AnyJaxpr:
    """`jaxpr`, closed over the constants of `original` if that is closed."""
    if isinstance(original, ClosedJaxpr):
        return ClosedJaxpr(jaxpr, original.consts)
    return jaxpr


def constants_of(jaxpr: AnyJaxpr) -> dict[Var, object]:
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ())))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """The distinct variables among `atoms`, in order."""
    return list(dict.fromkeys(a for a in atoms if not isinstance(a, Literal)))


def has_effects(item: JaxprEqn | AnyJaxpr) -> bool:
    """Whether it prints, calls the host or has another effect besides collectives."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in item.effects)


def children(eqn: JaxprEqn) -> list[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    found = []
    for param in eqn.params.values():
        if type(param) in _JAXPRS:
            found.append(opened(param))
        elif isinstance(param, tuple) and param and type(param[0]) in _JAXPRS:
            found += [opened(item) for item in param if isinstance(item, _JAXPRS)]
    return found


def map_children(
    eqn: JaxprEqn, f: Callable[[ClosedJaxpr], AnyJaxpr]
) -> dict[str, object]:
    """An equation's parameters, with `f` applied to each jaxpr among them.

    `f` always gets a closed jaxpr, and each parameter stays of the kind that it was.
    """

    def visit(param: object) -> object:
        if isinstance(param, tuple) and any(isinstance(p, _JAXPRS) for p in param):
            return getattr(param, "_make", tuple)(map(visit, param))
        if isinstance(param, ClosedJaxpr):
            return f(param)
        return _map_open(param, f) if isinstance(param, Jaxpr) else param

    return {name: visit(param) for name, param in eqn.params.items()}


def _map_open(jaxpr: Jaxpr, f: Callable[[ClosedJaxpr], AnyJaxpr]) -> Jaxpr:
    if not jaxpr.constvars:
        return opened(f(closed_over(jaxpr)))
    # Its equation passes these constants at run time, so to `f` they are inputs.
    count, info = len(jaxpr.constvars), jaxpr.debug_info.with_unknown_names()
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    lifted = jaxpr.replace(constvars=[], invars=inputs, debug_info=info)
    new = opened(f(closed_over(lifted)))
    if new is lifted:
        return jaxpr
    constvars, invars = new.invars[:count], new.invars[count:]
    return new.replace(constvars=constvars, invars=invars, debug_info=info)


def walk(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` and every equation nested in it, in order and once for each call."""
    yield eqn
    for child in children(eqn):
        for inner in child.eqns:
            yield from walk(inner)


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


def cached_per_jaxpr(
    f: Callable[Concatenate[_J, _P], _R],
) -> Callable[Concatenate[_J, _P], _R]:
    """Cache a function of a jaxpr and hashable arguments, while the jaxpr lives.

    A result that holds the jaxpr would keep it for ever. Use JAX's bounded
    `weakref_lru_cache` for those, and for results that depend on JAX's settings.
    """
    caches: weakref.WeakKeyDictionary[_J, dict[Hashable, _R]]
    caches = weakref.WeakKeyDictionary()

    @functools.wraps(f)
    def cached(jaxpr: _J, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        cache, key = caches.setdefault(jaxpr, {}), (*args, *kwargs.items())
        if key not in cache:
            cache[key] = f(jaxpr, *args, **kwargs)
        return cache[key]

    return cached


@cached_per_jaxpr
def primitives(jaxpr: Jaxpr) -> frozenset[str]:
    """The names of the primitives in a jaxpr, at any depth."""
    inner = (primitives(child) for eqn in jaxpr.eqns for child in children(eqn))
    return frozenset(eqn.primitive.name for eqn in jaxpr.eqns).union(*inner)


def primitives_in(eqn: JaxprEqn) -> frozenset[str]:
    """The names of the primitives of `eqn` and of every equation nested in it."""
    return frozenset([eqn.primitive.name]).union(*map(primitives, children(eqn)))


def find(jaxpr: Jaxpr, names: Set[str]) -> Iterator[JaxprEqn]:
    """The equations, at any depth, of the primitives called `names`."""
    if primitives(jaxpr).isdisjoint(names):
        return iter(())
    return (eqn for eqn in equations(jaxpr) if eqn.primitive.name in names)
