"""Decides how each equation is compiled: by a rule, or by a function written in JAX."""

import enum
from functools import lru_cache
from math import prod
from types import MappingProxyType
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from shardwise import _compat
from shardwise._jaxpr.control import CALLBACKS
from shardwise._jaxpr.sources import is_known
from shardwise._jaxpr.types import AnyJaxpr, Params, avals_of

from ..registry import EXPANSIONS, Form, Unsupported, check, is_complex, lookup, read_by
from ..registry.parameters import Function
from .host import attend_p, host_call_p, observe_p
from .nodes import part_dtypes
from .tracing import signature, trace

_DTYPES = {np.dtype(code) for code in "?bhilBHILfdFD"} | {jax.dtypes.float0}
_MAX_ELEMENTS = 2**30


class Kind(enum.Enum):
    """What an equation becomes. `nodes` describes the nodes of these names."""

    RULE = enum.auto()  # a node of the primitive's own name
    IDENTITY = enum.auto()  # its operands
    CALL = enum.auto()  # the nodes of its jaxpr
    SCALAR = enum.auto()
    DRAW = enum.auto()
    GUARD = enum.auto()
    HOST = enum.auto()
    COND = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()


class Definition(NamedTuple):
    """How to compile an equation.

    Attributes:
        jaxprs: Every jaxpr that becomes part of the kernel.
        params: The parameters that a rule reads.
        skipped: How many leading operands a call does not pass on.
    """

    kind: Kind
    jaxprs: tuple[AnyJaxpr, ...] = ()
    params: Params = MappingProxyType({})
    skipped: int = 0


@lru_cache(maxsize=1024)  # It is asked several times of every operand.
def _check_type(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype not in _DTYPES and not _compat.is_key_dtype(dtype):
        raise Unsupported(f"lanes have no {dtype} arithmetic")
    if not all(isinstance(n, int | np.integer) for n in shape):
        raise Unsupported(f"the shape {shape} is symbolic")
    # An int32 counts the words of keys, and the parts of complex numbers.
    if prod(shape) * len(part_dtypes(dtype)) > _MAX_ELEMENTS:
        raise Unsupported(f"the shape {shape} has over 2**30 elements or parts")


def _traced(
    kind: Kind, function: Function, eqn: JaxprEqn, params: Params
) -> Definition:
    results, scalar = avals_of(eqn.outvars), kind is Kind.SCALAR
    operands = signature(avals_of(eqn.invars), scalar)
    try:
        jaxpr = trace(function, operands, params, results)
    except Unsupported:
        raise
    except Exception as error:
        # This picks a back end, never a result. The function may be anybody's, and may
        # work only on a batch or under a named axis; else XLA raises the error again.
        raise Unsupported(f"tracing its definition raised {error!r}") from error
    expected = [(() if scalar else a.shape, a.dtype) for a in results]
    found = [(a.shape, a.dtype) for a in avals_of(jaxpr.jaxpr.outvars)]
    if found != expected:
        raise Unsupported(f"its definition returns {found}, where {expected} is due")
    return Definition(kind, (jaxpr,))


def by_function(
    kind: Kind, function: Function, eqn: JaxprEqn, params: Params
) -> Definition:
    """An equation as one of our own functions, of scalars or of whole arrays."""
    # The user's default is for the user's products, not for those in a definition.
    with jax.default_matmul_precision(None):
        return _traced(kind, function, eqn, params)


def _unlisted(eqn: JaxprEqn) -> Definition:
    known = is_known(eqn.primitive)
    if known and eqn.primitive.name in CALLBACKS:
        raise Unsupported("it calls back to Python")
    if function := _compat.lowering_function(eqn.primitive):
        return _traced(Kind.CALL, function, eqn, eqn.params)
    detail = " on complex numbers" if known and is_complex(eqn) else ""
    raise Unsupported(f"lanes have no rule for it{detail}")


def _define(eqn: JaxprEqn) -> Definition:
    for aval in (atom.aval for atom in (*eqn.invars, *eqn.outvars)):
        if not isinstance(aval, ShapedArray):
            raise Unsupported(f"it uses a value of type {aval}, which is no array")
        _check_type(aval.shape, aval.dtype)
    if eqn.primitive in (attend_p, host_call_p):
        return Definition(Kind.HOST, params=eqn.params)
    if eqn.primitive is observe_p:
        return Definition(Kind.RULE)
    if function := EXPANSIONS.get(eqn.primitive):
        return _traced(Kind.CALL, function, eqn, eqn.params)
    if (entry := lookup(eqn)) is None:
        return _unlisted(eqn)
    check(eqn, entry.function, entry.accepted)
    params = read_by(entry.function, eqn.params)
    match entry.form:
        case Form.RULE:
            combine = params.get("update_jaxpr")  # A scatter has one.
            return Definition(Kind.RULE, (combine,) if combine else (), params)
        case Form.ELEMENTWISE:
            return by_function(Kind.SCALAR, entry.function, eqn, params)
        case Form.COMPOUND:
            return by_function(Kind.CALL, entry.function, eqn, params)
        case Form.STRUCTURE:
            return cast(Definition, entry.function(eqn, **params))


def define(eqn: JaxprEqn) -> Definition:
    """How to compile an equation. Raises `Unsupported`, with a reason, if it can't."""
    # As in JAX, draws follow the setting under which they were traced.
    with jax.threefry_partitionable(_compat.was_partitionable(eqn)):
        return _define(eqn)
