"""Small operations on jaxprs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.interpreters import partial_eval as pe

from .._compat import (
    NamedAxisEffect,
    extend_axis_env_nd,
    no_mesh,
    weakref_lru_cache,
)

Mask = tuple[bool, ...]

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr that `eqn` calls, if it does nothing else."""
    inner = eqn.params.get(CALLS.get(eqn.primitive.name, ""))
    if inner is None or isinstance(inner, ClosedJaxpr):
        return inner
    return ClosedJaxpr(inner, ())


def walk(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` and every equation nested in it."""
    yield eqn
    for inner in jaxprs_in_params(eqn.params):
        for child in inner.eqns:
            yield from walk(child)


def primitives_in(eqn: JaxprEqn) -> frozenset[str]:
    """The names of the primitives of `eqn` and of every equation nested in it."""
    nested = map(_primitives_of, jaxprs_in_params(eqn.params))
    return frozenset([eqn.primitive.name]).union(*nested)


@weakref_lru_cache
def _primitives_of(jaxpr: Jaxpr) -> frozenset[str]:
    return frozenset().union(*map(primitives_in, jaxpr.eqns))


def has_effects(item: JaxprEqn | ClosedJaxpr) -> bool:
    """Whether it prints, calls the host or has another effect besides collectives."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in item.effects)


def variables(atoms: Iterable[Any]) -> list[Var]:
    """The distinct variables among `atoms`, in order."""
    return list(dict.fromkeys(a for a in atoms if not isinstance(a, Literal)))


def build(
    like: Jaxpr,
    consts: dict[Var, Any],
    invars: Sequence[Var],
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Any],
) -> ClosedJaxpr:
    """A closed jaxpr made of pieces of `like`, with the constants that it reads."""
    read = {*variables(a for eqn in eqns for a in eqn.invars), *variables(outvars)}
    consts = {var: value for var, value in consts.items() if var in read}
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    info = like.debug_info.with_unknown_names()
    jaxpr = Jaxpr(list(consts), invars, outvars, eqns, effects, info)
    return ClosedJaxpr(jaxpr, list(consts.values()))


def constants_of(closed: ClosedJaxpr) -> dict[Var, Any]:
    return dict(zip(closed.jaxpr.constvars, closed.consts))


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
    consts: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def expand(body: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        # One jaxpr may be called many times, so each copy needs its own variables.
        env: dict[Var, Any] = dict(zip(body.jaxpr.invars, operands))
        for var, value in constants_of(body).items():
            env[var] = Var(var.aval)
            consts[env[var]] = value
        read = lambda atom: atom if isinstance(atom, Literal) else env[atom]
        for eqn in body.jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            inner = body_of(eqn) if wanted(eqn) else None
            if inner is not None:
                outputs = expand(inner, inputs)
            else:
                outputs = [Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=inputs, outvars=outputs))
            env.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in body.jaxpr.outvars]

    outvars = expand(closed, closed.jaxpr.invars)
    return build(closed.jaxpr, consts, closed.jaxpr.invars, eqns, outvars)


def evaluate(closed: ClosedJaxpr, *args: Any) -> list[Any]:
    return jaxpr_as_fun(closed)(*args)


def struct(aval: Any, shape: Sequence[int] | None = None) -> jax.ShapeDtypeStruct:
    """The type of `aval` without its mesh, and with another shape if one is given."""
    shape = aval.shape if shape is None else tuple(shape)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def trace(
    f: Callable[..., Any], avals: Sequence[Any], axis: Any, size: int
) -> ClosedJaxpr:
    """Trace `f` as one member of `size`, away from any mesh."""
    with no_mesh():
        return jax.make_jaxpr(f, axis_env=[(axis, size)])(*map(struct, avals))


def merge(
    mask: Sequence[object], false: Iterable[Any], true: Iterable[Any]
) -> list[Any]:
    """Interleave two sequences, taking from `true` where `mask` is set."""
    sources = iter(false), iter(true)
    return [next(sources[bool(bit)]) for bit in mask]


def invert(mask: Iterable[object]) -> Mask:
    return tuple(not bit for bit in mask)
