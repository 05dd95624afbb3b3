"""Tell whether two traces in one process are the same program."""

import dis
import functools
import gc
import hashlib
import os
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, Literal

from shardwise._compat import ClosedJaxpr

from .nesting import cached_per_jaxpr, opened

# Custom derivative rules, which each trace wraps in new objects.
_RULES = frozenset({"bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees"})
_JAX = os.path.dirname(jax.__file__) + os.sep
_BY_VALUE = (str, types.MethodType, types.BuiltinMethodType, jax.tree_util.PyTreeDef)


class _Same:
    """Equal only to a wrapper of the very same object, which it keeps alive."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


@cached_per_jaxpr
def fingerprint(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same.

    Without `with_rules`, their derivatives may differ.
    """
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> tuple:
        for var in variables:
            numbers.setdefault(var, len(numbers))
        return tuple(var.aval for var in variables)

    def read(atoms: Any) -> tuple:
        return tuple(
            (a.aval, _value(a.val, with_rules)) if type(a) is Literal else numbers[a]
            for a in atoms
        )

    parts: list = [with_rules, define(jaxpr.constvars), define(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        has_rules = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = tuple(
            (
                name,
                _callback(param) if name == "callback" else _value(param, with_rules),
            )
            for name, param in eqn.params.items()
            if with_rules or not (has_rules and name in _RULES)
        )
        parts += eqn.primitive, eqn.ctx, params, read(eqn.invars), define(eqn.outvars)
    # Unlike a tuple, a frozenset computes its hash only once.
    return frozenset({(*parts, read(jaxpr.outvars))})


def closed_fingerprint(closed: ClosedJaxpr) -> Hashable:
    """`fingerprint` without the rules, and with the constants."""
    return _value(closed, False)


def _callback(value: Any) -> Hashable:
    """A function that is called at run time, which each trace makes and wraps anew."""
    if isinstance(value, types.FunctionType):
        code, cells = value.__code__, value.__closure__ or ()
        held = gc.get_referents(*cells)
        if code.co_filename.startswith(_JAX):
            parts = (tuple(x.items()) if type(x) is dict else x for x in held)
            return code, *map(_callback, parts)
        writes = any(x.opname == "STORE_DEREF" for x in dis.get_instructions(code))
        scope = value.__globals__, value.__defaults__, value.__kwdefaults__
        return code, *map(_Same, (*scope, *(cells if writes else held)))
    if isinstance(value, functools.partial):
        return _callback((value.func, value.args, tuple(value.keywords.items())))
    if type(value) is tuple:
        return tuple(map(_callback, value))
    if hasattr(value, "callback_func"):  # JAX's wrapper, which flattens the arguments.
        return _callback((value.callback_func, value.in_tree))
    return value if isinstance(value, _BY_VALUE) else _Same(value)


def _value(value: Any, with_rules: bool) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        consts = _value(getattr(value, "consts", ()), with_rules)
        return fingerprint(opened(value), with_rules), consts
    if isinstance(value, tuple | list):
        return type(value), *(_value(item, with_rules) for item in value)
    if isinstance(value, float | complex):  # Zero equals minus zero, and NaN nothing.
        return type(value), repr(value)
    if isinstance(value, np.ndarray | np.generic) or _is_small_array(value):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except Exception:
        return _Same(value)
    return type(value), value


def _is_small_array(value: Any) -> bool:
    """Whether this is a scalar, which a trace may make anew and keep as a literal."""
    is_array = isinstance(value, jax.Array) and not isinstance(value, Tracer)
    return is_array and not value.shape and isinstance(value.dtype, np.dtype)
