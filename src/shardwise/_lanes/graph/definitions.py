"""Decides how each equation is compiled: by a rule, or by a function written in JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import numpy as np
from jax.extend import core

from shardwise import _compat
from shardwise._generators import BLOCK_FUNCTIONS

from .. import math
from ..math import Unsupported
from ..rules import RULES
from . import keys, tracing
from .batched_loops import while_any
from .origins import is_known

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "composite": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
}
# Primitives that say where or how values are held, and leave them as they are.
IDENTITIES = {
    "copy",
    "device_put",
    "layout_constraint",
    "name",
    "nonbatchable",
    "nondifferentiable_backward",
    "nontraceable",
    "pvary",
    "random_clone",
    "reshard",
    "sharding_constraint",
    "stage",
    "stop_gradient",
}
EXPANSIONS: dict[core.Primitive, Callable[..., Any]] = {}

_DTYPES = {np.dtype(code) for code in "?bhilBHILfdFD"} | {jax.dtypes.float0}
_MAX_ELEMENTS = 2**30
_MAX_STEPS = 2**31 - 1  # A loop's index is an int32.
_CALLBACKS = {"pure_callback", "io_callback", "debug_callback", "debug_print"}


class Definition(NamedTuple):
    """How to compile an equation.

    kind: "rule", "identity", "call", "scalar", "draw", "guard", or a control primitive.
    jaxprs: every jaxpr that becomes part of the kernel.
    skipped: how many leading operands a call does not pass on.
    """

    kind: str
    jaxprs: tuple[Any, ...] = ()
    skipped: int = 0


def expand(primitive: core.Primitive) -> Callable[[_Function], _Function]:
    """Registers the JAX function `f(*args, **params)` as a primitive's definition."""

    def register(function: _Function) -> _Function:
        EXPANSIONS[primitive] = function
        return function

    return register


def error_callback(branch: Any) -> core.JaxprEqn | None:
    """The callback by which a branch of `equinox.error_if` raises, if it is one."""
    for eqn in _compat.open_jaxpr(branch)[0].eqns:
        if eqn.primitive.name == "pure_callback":
            function = _compat.callback_function(eqn)
            home = getattr(function, "__module__", None)
            if (
                home == "equinox._errors"
                and getattr(function, "__name__", "") == "raises"
            ):
                return eqn
    return None


def check_aval(aval: Any) -> None:
    dtype = getattr(aval, "dtype", None)
    if not isinstance(aval, jax.core.ShapedArray):
        raise Unsupported(f"it uses a value of type {aval}, which is no array")
    if dtype not in _DTYPES and not _compat.is_key_dtype(dtype):
        raise Unsupported(f"lanes have no {dtype} arithmetic")
    if not all(isinstance(n, int | np.integer) for n in aval.shape):
        raise Unsupported(f"the shape {aval.shape} is symbolic")
    if aval.size > _MAX_ELEMENTS:
        raise Unsupported(f"an array of shape {aval.shape} has over 2**30 elements")


def _cond(eqn: core.JaxprEqn) -> Definition:
    branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
    if platforms is not None:
        on_cpu = next(i for i, p in enumerate(platforms) if p is None or "cpu" in p)
        return Definition("call", (branches[on_cpu],), skipped=1)
    if len(branches) == 2 and error_callback(branches[1]):
        return Definition("guard", (branches[0],), skipped=1)
    return Definition("cond", tuple(branches))


def _traced(kind: str, function: Callable[..., Any], eqn: core.JaxprEqn) -> Definition:
    results: list[Any] = [v.aval for v in eqn.outvars]
    operands = tracing.signature([v.aval for v in eqn.invars], kind == "scalar")
    try:
        jaxpr = tracing.trace(function, operands, eqn.params, results)
    except Unsupported:
        raise
    except Exception as error:  # XLA may still be able to run it.
        raise Unsupported(f"tracing its definition raised {error!r}") from error
    expected = [(() if kind == "scalar" else a.shape, a.dtype) for a in results]
    found = [(a.shape, a.dtype) for a in jaxpr.out_avals]
    if found != expected:
        raise Unsupported(f"its definition returns {found}, where {expected} is due")
    return Definition(kind, (jaxpr,))


def _key_operation(eqn: core.JaxprEqn) -> Definition:
    if keys.generator_of(eqn).name in ("rbg", "unsafe_rbg"):
        raise Unsupported("under vmap, rbg draws depend on the first key of the batch")
    if scalar := keys.scalar_definition(eqn):
        return Definition(scalar[0], (scalar[1],))
    if function := keys.ARRAY_DEFINITIONS[eqn.primitive.name]:
        return _traced("call", function, eqn)
    raise Unsupported("lanes have it for JAX's counter-based generators only")


def _as_jax_lowers_it(eqn: core.JaxprEqn, detail: str = "") -> Definition:
    if function := _compat.lowering_function(eqn.primitive):
        return _traced("call", function, eqn)
    raise Unsupported(f"lanes have no rule for it{detail}")


def _first_order(eqn: core.JaxprEqn, is_complex: bool) -> Definition:
    name = eqn.primitive.name
    if is_complex and name in math.COMPLEX_COMPOUND:
        return _traced("call", math.COMPLEX_COMPOUND[name], eqn)
    if is_complex and name in math.COMPLEX:
        return _traced("scalar", math.COMPLEX[name], eqn)
    if name in RULES and (RULES[name].any_dtype or not is_complex):
        combine = eqn.params.get("update_jaxpr")
        if eqn.params.get("update_consts"):
            raise Unsupported("its update function closes over arrays")
        return Definition("rule", (combine,) if combine else ())
    if name in BLOCK_FUNCTIONS:
        return _traced("scalar", BLOCK_FUNCTIONS[name], eqn)
    if name in math.ELEMENTWISE and not is_complex:
        return _traced("scalar", math.ELEMENTWISE[name], eqn)
    if name in math.COMPOUND:
        return _traced("call", math.COMPOUND[name], eqn)
    if name in _CALLBACKS:
        raise Unsupported("it calls back to Python")
    return _as_jax_lowers_it(eqn, " on complex numbers" * is_complex)


def _define(eqn: core.JaxprEqn) -> Definition:
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    for aval in avals:
        check_aval(aval)
    if eqn.primitive in EXPANSIONS:
        return _traced("call", EXPANSIONS[eqn.primitive], eqn)
    if not is_known(eqn.primitive):
        return _as_jax_lowers_it(eqn)
    if CALLS.get(name) in params:
        return Definition("call", (params[CALLS[name]],))
    if name in IDENTITIES:
        return Definition("identity")
    if name == "cond":
        return _cond(eqn)
    if name == "scan":
        if not isinstance(params["length"], int | np.integer):
            raise Unsupported(f"its length {params['length']} is symbolic")
        if params["length"] > _MAX_STEPS:
            raise Unsupported("it has 2**31 steps or more; nest two shorter loops")
        return Definition("scan", (params["jaxpr"],))
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        return _traced("call", while_any, eqn)
    if name == "while":
        return Definition("while", (params["cond_jaxpr"], params["body_jaxpr"]))
    if name in keys.ARRAY_DEFINITIONS:
        return _key_operation(eqn)
    return _first_order(eqn, any(getattr(a.dtype, "kind", "") == "c" for a in avals))


def define(eqn: core.JaxprEqn) -> Definition:
    """How to compile an equation. Raises `Unsupported`, with a reason, if it can't."""
    # As in JAX, draws follow the setting under which they were traced.
    with jax.threefry_partitionable(_compat.was_partitionable(eqn)):
        return _define(eqn)
