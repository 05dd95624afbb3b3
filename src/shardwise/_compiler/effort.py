"""Roughly what an equation costs on lanes, for a report that ranks the user's lines.

The cost model prices the IR, which no longer knows those lines. This counts operations
in the same definitions that become that IR, so a new primitive needs no entry here.
"""

import math

import numpy as np
from jax.extend.core import JaxprEqn, Var

from shardwise._jaxpr.nesting import cached_per_jaxpr, opened
from shardwise._jaxpr.types import AnyJaxpr, aval_of

from .graph.definitions import Kind, define
from .registry import Unsupported

# For a simple operation on four bytes, if vectors are full.
NANOSECONDS = 0.025
_LANES = 8
_TRIPS = 4  # a guess, for the loops of series and of rejection
_UNKNOWN = 200  # for each element of what lanes cannot do
# The simple operations that an element is worth. Any other primitive's is worth one.
_WEIGHTS = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "reshape", "squeeze", "slice"), 0),
    **dict.fromkeys(("random_wrap", "random_unwrap", "bitcast_convert_type"), 0),
    **dict.fromkeys(("div", "rem", "sqrt"), 6),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), 8),
}
# For each index of many. One alone is an address, or a choice among registers.
_GATHERED, _SCATTERED = 14, 25
# For each element and each bit of the length.
_LOGARITHMIC = {"fourier": 12, "sort_keys": 40}
# For each element and each row of a matrix.
_DENSE = {"cholesky": 0.4, "eigenvalues": 12}


def _size(eqn: JaxprEqn, operand: int) -> int:
    return aval_of(eqn.invars[operand]).size


def _of_routine(eqn: JaxprEqn) -> float:
    name, avals = eqn.params["name"], list(map(aval_of, eqn.invars))
    size, length = max(x.size for x in avals), max(avals[0].shape, default=1)
    if name in _LOGARITHMIC:
        return _LOGARITHMIC[name] * size * length.bit_length()
    return _DENSE.get(name, 1) * avals[-1].size * min(avals[0].shape, default=1) + size


def _of_rule(eqn: JaxprEqn, least: int) -> float:
    name, params = eqn.primitive.name, eqn.params
    made = sum(aval_of(var).size for var in eqn.outvars)
    if name == "routine":
        return _of_routine(eqn)
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return made * math.prod(aval_of(eqn.invars[0]).shape[d] for d in summed)
    if name == "conv_general_dilated":
        features = params["dimension_numbers"].rhs_spec[0]
        return made * _size(eqn, 1) / max(aval_of(eqn.invars[1]).shape[features], 1)
    if name.startswith(("gather", "scatter")):
        indices = math.prod(aval_of(eqn.invars[1]).shape[:-1])
        size, each = (
            (made, _GATHERED) if name == "gather" else (_size(eqn, 2), _SCATTERED)
        )
        return max(size, least) + each * indices * (indices > 1)
    if name == "dynamic_update_slice":  # It is done in place.
        return max(_size(eqn, 1), least)
    if name.startswith(("reduce", "arg")):
        return max(_size(eqn, 0), least)
    return _WEIGHTS.get(name, 1) * max(made, least)


@cached_per_jaxpr
def _of_jaxpr(jaxpr: AnyJaxpr, least: int) -> float:
    return sum(_operations(eqn, least) for eqn in opened(jaxpr).eqns)


def _in_float32(eqn: JaxprEqn) -> JaxprEqn | None:
    """What XLA computes for an equation with half floats. None for any other."""
    is_half = lambda x: isinstance(x, np.dtype) and x.name in ("float16", "bfloat16")
    has_halves = lambda x: is_half(getattr(x.aval, "dtype", None))
    if not any(map(has_halves, (*eqn.invars, *eqn.outvars))):
        return None
    single = np.dtype(np.float32)
    wide = lambda x: Var(aval_of(x).update(dtype=single)) if has_halves(x) else x
    return eqn.replace(
        invars=list(map(wide, eqn.invars)),
        outvars=list(map(wide, eqn.outvars)),
        params={name: single if is_half(x) else x for name, x in eqn.params.items()},
    )


def _operations(eqn: JaxprEqn, least: int) -> float:
    """An array counts as at least `least` elements."""
    size = max((getattr(var.aval, "size", 1) for var in eqn.outvars), default=1)
    try:
        how = define(eqn)
    except Unsupported:
        wide = _in_float32(eqn)
        return _UNKNOWN * size if wide is None else _operations(wide, least)
    inside = lambda least: [_of_jaxpr(opened(jaxpr), least) for jaxpr in how.jaxprs]
    match how.kind:
        case Kind.RULE:
            return _of_rule(eqn, least)
        case Kind.SCALAR | Kind.DRAW:
            return max(size, least) * sum(inside(1))
        case Kind.COND:  # In a definition, the longer side is for rare arguments.
            return min(inside(least))
        case Kind.SCAN:
            return eqn.params["length"] * sum(inside(least))
        case Kind.WHILE:
            return _TRIPS * sum(inside(least))
        case _:
            return sum(inside(least))


def nanoseconds(eqn: JaxprEqn, members: int) -> float:
    """The time for one of so many members. A few leave lanes empty on small arrays."""
    dtypes = (getattr(var.aval, "dtype", None) for var in eqn.outvars)
    is_wide = any(
        getattr(x, "kind", "") in ("f", "c") and x.itemsize > 4 for x in dtypes if x
    )
    least = max(_LANES // max(members, 1), 1)
    return NANOSECONDS * (1 + is_wide) * _operations(eqn, least)
