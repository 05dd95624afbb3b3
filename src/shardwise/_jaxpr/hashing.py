"""Tell whether two traces are the same program.

`outline` is the one walk, and a `Sameness` says what counts on it. `fingerprint` is the
rule for one process, in which an object may stand for itself.
"""

import dis
import functools
import hashlib
import os
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from shardwise._compat import ClosedJaxpr

from .closures import Place, parts_of
from .nesting import cached_per_jaxpr, opened
from .types import Atom

# Custom derivative rules, which each trace wraps in new objects.
DERIVATIVE_RULES = frozenset({"bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees"})
_JAX = os.path.dirname(jax.__file__) + os.sep
_BY_VALUE = (str, types.MethodType, types.BuiltinMethodType, jax.tree_util.PyTreeDef)


class Sameness(Protocol):
    """A rule of equality for jaxprs. Each method returns what counts of its subject."""

    def equations(self, jaxpr: Jaxpr) -> Sequence[JaxprEqn]: ...

    def variables(self, variables: Sequence[Var]) -> object: ...

    def literal(self, literal: Literal) -> object: ...

    def equation(
        self, eqn: JaxprEqn, within: Jaxpr, operands: object, results: object
    ) -> Iterable[object]: ...


def outline(jaxpr: Jaxpr, sameness: Sameness) -> Iterator[object]:
    """What counts of a jaxpr, in order, with a number in each variable's place."""
    numbers: dict[Var, int] = {}

    def define(variables: Sequence[Var]) -> object:
        for var in variables:
            numbers.setdefault(var, len(numbers))
        return sameness.variables(variables)

    def use(atoms: Sequence[Atom]) -> object:
        return tuple(
            sameness.literal(a) if isinstance(a, Literal) else numbers[a] for a in atoms
        )

    yield define([*jaxpr.constvars, *jaxpr.invars])
    for eqn in sameness.equations(jaxpr):
        yield from sameness.equation(eqn, jaxpr, use(eqn.invars), define(eqn.outvars))
    yield use(jaxpr.outvars)


@cached_per_jaxpr
def fingerprint(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same.

    Without `with_rules`, their derivatives may differ.
    """
    parts = outline(jaxpr, _InProcess(with_rules))
    # Unlike a tuple, a frozenset computes its hash only once.
    return frozenset({(with_rules, len(jaxpr.constvars), *parts)})


def closed_fingerprint(closed: ClosedJaxpr) -> Hashable:
    """`fingerprint` without the rules, and with the constants."""
    return _InProcess(with_rules=False).value(closed)


class _InProcess(NamedTuple):
    """Everything counts: by `==` where that can be trusted, and else by identity."""

    with_rules: bool

    def equations(self, jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
        return jaxpr.eqns

    def variables(self, variables: Sequence[Var]) -> Hashable:
        return tuple(var.aval for var in variables)

    def literal(self, literal: Literal) -> Hashable:
        return literal.aval, self.value(literal.val)

    def equation(
        self, eqn: JaxprEqn, within: Jaxpr, operands: object, results: object
    ) -> Iterable[object]:
        has_rules = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = tuple(
            (name, _callback(param) if name == "callback" else self.value(param))
            for name, param in eqn.params.items()
            if self.with_rules or not (has_rules and name in DERIVATIVE_RULES)
        )
        return eqn.primitive, eqn.ctx, params, operands, results

    def value(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            consts = self.value(getattr(value, "consts", ()))
            return fingerprint(opened(value), self.with_rules), consts
        if isinstance(value, tuple | list):
            return type(value), *map(self.value, value)
        if isinstance(value, float | complex):  # 0.0 equals -0.0, and NaN nothing.
            return type(value), repr(value)
        if isinstance(value, np.ndarray | np.generic) or _is_small_array(value):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        try:
            hash(value)
        except (TypeError, ValueError):
            return _Same(value)
        return type(value), value


class _Same:
    """Equal only to a wrapper of the very same object, which it keeps alive."""

    def __init__(self, value: object):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _callback(value: object) -> Hashable:
    """A function that is called at run time, which each trace makes and wraps anew."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        held = [x.value for x in parts_of(value) if x.place is Place.CELL]
        if code.co_filename.startswith(_JAX):
            parts = (tuple(x.items()) if type(x) is dict else x for x in held)
            return code, *map(_callback, parts)
        # A function that assigns to its cells is tied to them, not to what they hold.
        if any(x.opname == "STORE_DEREF" for x in dis.get_instructions(code)):
            held = value.__closure__ or ()
        scope = value.__globals__, value.__defaults__, value.__kwdefaults__
        return code, *map(_Same, (*scope, *held))
    if isinstance(value, functools.partial):
        return _callback((value.func, value.args, tuple(value.keywords.items())))
    if type(value) is tuple:
        return tuple(map(_callback, value))
    if hasattr(value, "callback_func"):  # JAX's wrapper, which flattens the arguments.
        return tuple(_callback(getattr(value, x)) for x in ("callback_func", "in_tree"))
    return value if isinstance(value, _BY_VALUE) else _Same(value)


def _is_small_array(value: object) -> bool:
    """Whether this is a scalar, which a trace may make anew and keep as a literal."""
    if not isinstance(value, jax.Array) or isinstance(value, Tracer):
        return False
    return not value.shape and isinstance(value.dtype, np.dtype)
