"""Decides how each equation is compiled: by a rule, or by a function written in JAX."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import numpy as np
from jax.extend import core

from shardwise import _compat
from shardwise._generators import BLOCK_FUNCTIONS
from shardwise._jaxpr.sources import is_known

from .. import math
from ..lower.arrays import part_dtypes
from ..parameters import (
    ANY_ACCURACY_MODE,
    ANY_ORDER,
    Accepted,
    accepts,
    among,
    check,
    harmless,
    read_by,
)
from ..rules import RULES
from ..unsupported import Unsupported
from . import keys, tracing
from .batched_loops import while_any

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DERIVATIVE = ("num_consts", "symbolic_zeros")
# Primitives that only call a jaxpr. Each has the parameters that say nothing of its
# results. Derivatives and batches have been taken by the time that it is compiled.
CALLS: dict[str, Accepted] = {
    "jit": harmless(
        *("name", "inline", "keep_unused", "donated_invars", "ctx_mesh"),
        *("in_shardings", "out_shardings", "in_layouts", "out_layouts"),
        compiler_options_kvs=among(()),
    ),
    "remat2": harmless("prevent_cse", "differentiated", "policy"),
    "checkpoint": harmless("prevent_cse", "differentiated", "policy"),
    "call": harmless("name"),
    "closed_call": harmless("name"),
    "eval_jaxpr": harmless("name"),
    "custom_jvp_call": harmless(*_DERIVATIVE, "jvp_jaxpr_fun"),
    "custom_vjp_call": harmless(*_DERIVATIVE, "fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": harmless("rule", "in_tree", "out_tree"),
    "composite": harmless("name", "attributes", "version"),
}
# Primitives that say where or how values are held, and leave them as they are.
IDENTITIES: dict[str, Accepted] = {
    "copy": harmless(),
    "device_put": harmless("devices", "srcs", "copy_semantics"),
    "layout_constraint": harmless("layout"),
    "name": harmless("name"),
    "nonbatchable": harmless("msg", "allow_constant_across_batch"),
    "nondifferentiable_backward": harmless("msg", "symbolic"),
    "nontraceable": harmless("name"),
    "pvary": harmless("axes"),
    "random_clone": harmless(),
    "reshard": harmless("dst_sharding", "concrete_mesh", reduction_order=ANY_ORDER),
    "sharding_constraint": harmless(
        "sharding", "layout", "context_mesh", "unconstrained_dims"
    ),
    "stage": harmless(),
    "stop_gradient": harmless(),
}
EXPANSIONS: dict[core.Primitive, Callable[..., Any]] = {}

_DTYPES = {np.dtype(code) for code in "?bhilBHILfdFD"} | {jax.dtypes.float0}
_MAX_ELEMENTS = 2**30
_ONE_ACCURACY = harmless(accuracy=ANY_ACCURACY_MODE)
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
    # An int32 counts the words of keys, and the parts of complex numbers.
    if aval.size * len(part_dtypes(dtype)) > _MAX_ELEMENTS:
        raise Unsupported(f"the shape {aval.shape} has over 2**30 elements or parts")


def _call(
    eqn: core.JaxprEqn, *, jaxpr: Any = None, call_jaxpr: Any = None, call: Any = None
) -> Definition:
    # The parameter's name differs between primitives, and between releases of JAX.
    (callee,) = (x for x in (jaxpr, call_jaxpr, call) if x is not None)
    return Definition("call", (callee,))


def _identity(eqn: core.JaxprEqn) -> Definition:
    return Definition("identity")


# `_compat.scan_counts` reads the first four.
@accepts("num_consts", "num_carry", "ft_in", "ft_out", "unroll")
def _scan(eqn: core.JaxprEqn, *, jaxpr: Any, length: int, reverse: bool) -> Definition:
    if not isinstance(length, int | np.integer):
        raise Unsupported(f"its length {length} is symbolic")
    if length > _MAX_STEPS:
        raise Unsupported("it has 2**31 steps or more; nest two shorter loops")
    return Definition("scan", (jaxpr,))


def _while(
    eqn: core.JaxprEqn,
    *,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> Definition:
    if cond_jaxpr.out_avals[0].shape:
        return _by_definition("call", while_any, eqn)
    return Definition("while", (cond_jaxpr, body_jaxpr))


def _cond(
    eqn: core.JaxprEqn,
    *,
    branches: Sequence[Any],
    branches_platforms: Sequence[Sequence[str] | None] | None = None,
) -> Definition:
    if (platforms := branches_platforms) is not None:
        on_cpu = next(i for i, p in enumerate(platforms) if p is None or "cpu" in p)
        return Definition("call", (branches[on_cpu],), skipped=1)
    if len(branches) == 2 and error_callback(branches[1]):
        return Definition("guard", (branches[0],), skipped=1)
    return Definition("cond", tuple(branches))


_STRUCTURES: dict[str, tuple[Callable[..., Definition], Accepted]] = {
    **{name: (_call, accepted) for name, accepted in CALLS.items()},
    **{name: (_identity, accepted) for name, accepted in IDENTITIES.items()},
    "scan": (_scan, {}),
    "while": (_while, {}),
    "cond": (_cond, {}),
}


def _traced(
    kind: str, function: Callable[..., Any], eqn: core.JaxprEqn, params: dict[str, Any]
) -> Definition:
    results: list[Any] = [v.aval for v in eqn.outvars]
    operands = tracing.signature([v.aval for v in eqn.invars], kind == "scalar")
    try:
        jaxpr = tracing.trace(function, operands, params, results)
    except Unsupported:
        raise
    except Exception as error:  # XLA may still be able to run it.
        raise Unsupported(f"tracing its definition raised {error!r}") from error
    expected = [(() if kind == "scalar" else a.shape, a.dtype) for a in results]
    found = [(a.shape, a.dtype) for a in jaxpr.out_avals]
    if found != expected:
        raise Unsupported(f"its definition returns {found}, where {expected} is due")
    return Definition(kind, (jaxpr,))


def _by_definition(
    kind: str, function: Callable[..., Any], eqn: core.JaxprEqn
) -> Definition:
    check(eqn, function, _ONE_ACCURACY if kind == "scalar" else None)
    # The user's default is for the user's products, not for those in a definition.
    with jax.default_matmul_precision(None):
        return _traced(kind, function, eqn, read_by(function, eqn.params))


def _key_operation(eqn: core.JaxprEqn) -> Definition:
    if keys.generator_of(eqn).name in ("rbg", "unsafe_rbg"):
        raise Unsupported("under vmap, rbg draws depend on the first key of the batch")
    function = keys.ARRAY_DEFINITIONS[eqn.primitive.name]
    check(eqn, function)
    if scalar := keys.scalar_definition(eqn):
        return Definition(scalar[0], (scalar[1],))
    return _by_definition("call", function, eqn)


def _as_jax_lowers_it(eqn: core.JaxprEqn, detail: str = "") -> Definition:
    if function := _compat.lowering_function(eqn.primitive):
        return _traced("call", function, eqn, eqn.params)
    raise Unsupported(f"lanes have no rule for it{detail}")


def _first_order(eqn: core.JaxprEqn, is_complex: bool) -> Definition:
    name = eqn.primitive.name
    if is_complex and name in math.COMPLEX_COMPOUND:
        return _by_definition("call", math.COMPLEX_COMPOUND[name], eqn)
    if is_complex and name in math.COMPLEX:
        return _by_definition("scalar", math.COMPLEX[name], eqn)
    if name in RULES and (RULES[name].any_dtype or not is_complex):
        check(eqn, RULES[name].function)
        combine = eqn.params.get("update_jaxpr")
        return Definition("rule", (combine,) if combine else ())
    if name in BLOCK_FUNCTIONS:
        return _by_definition("scalar", BLOCK_FUNCTIONS[name], eqn)
    if name in math.ELEMENTWISE and not is_complex:
        return _by_definition("scalar", math.ELEMENTWISE[name], eqn)
    if name in math.COMPOUND:
        return _by_definition("call", math.COMPOUND[name], eqn)
    if name in _CALLBACKS:
        raise Unsupported("it calls back to Python")
    return _as_jax_lowers_it(eqn, " on complex numbers" * is_complex)


def _define(eqn: core.JaxprEqn) -> Definition:
    name = eqn.primitive.name
    avals: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    for aval in avals:
        check_aval(aval)
    if eqn.primitive in EXPANSIONS:
        return _traced("call", EXPANSIONS[eqn.primitive], eqn, eqn.params)
    if not is_known(eqn.primitive):
        return _as_jax_lowers_it(eqn)
    if name in _STRUCTURES:
        function, accepted = _STRUCTURES[name]
        check(eqn, function, accepted)
        return function(eqn, **read_by(function, eqn.params))
    if name in keys.ARRAY_DEFINITIONS:
        return _key_operation(eqn)
    return _first_order(eqn, any(getattr(a.dtype, "kind", "") == "c" for a in avals))


def define(eqn: core.JaxprEqn) -> Definition:
    """How to compile an equation. Raises `Unsupported`, with a reason, if it can't."""
    # As in JAX, draws follow the setting under which they were traced.
    with jax.threefry_partitionable(_compat.was_partitionable(eqn)):
        return _define(eqn)
