"""Take the data out of a trace, so that other data can be put in their place.

A model is traced with its data as they are, since it may use NumPy or pandas on them,
or branch on them. They end up as constants, also of inner jaxprs, and as literals.
"""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from shardwise._compat import ClosedJaxpr, stage
from shardwise._jaxpr.control import CONTROL_FLOW, callee, view_scan, view_while
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.interpreter import bind, by_primitive, evaluate
from shardwise._jaxpr.nesting import (
    children,
    constants_of,
    equations,
    map_children,
    opened,
    variables,
)
from shardwise._jaxpr.sources import is_library
from shardwise._jaxpr.types import AnyJaxpr, Atom, aval_of, avals_of

_NUMPYRO = os.path.dirname(numpyro.__file__) + os.sep


class _Hole(NamedTuple):
    """Stands for an operand, or for one element of it."""

    operand: int
    element: int | None = None


def _has_constants(jaxpr: AnyJaxpr) -> bool:
    inner = (callee(eqn) for eqn in equations(opened(jaxpr)))
    return any(constants_of(x) for x in (jaxpr, *inner) if x is not None)


def _is_model_code(jaxpr: AnyJaxpr) -> bool:
    file = opened(jaxpr).debug_info.func_filename
    return file is not None and (file.startswith(_NUMPYRO) or not is_library(file))


def _may_be_data(atom: Atom) -> bool:
    # An integer may be a shape or an index, which a kernel gains by knowing.
    if not isinstance(atom, Literal) or aval_of(atom).shape:
        return False
    return getattr(aval_of(atom).dtype, "kind", "") == "f" and math.isfinite(atom.val)


def _behind_exponents(jaxpr: Jaxpr) -> set[Var]:
    """What constant exponents are made from, such as a derivative's `2.0 - 1`.

    A power whose exponent is known is many times cheaper, so these stay as they are.
    """
    makers: dict[Var, list[Var]] = {}
    pending: list[Var] = []
    for eqn in jaxpr.eqns:
        read = variables(eqn.invars)
        if all(var in makers for var in read):
            makers |= dict.fromkeys(eqn.outvars, read)
        if eqn.primitive.name == "pow":
            pending += (var for var in variables(eqn.invars[1:]) if var in makers)
    found: set[Var] = set()
    while pending:
        if (var := pending.pop()) not in found:
            found.add(var)
            pending += makers[var]
    return found


class _Cutter:
    def __init__(self) -> None:
        # The floats of each dtype travel as one array, for there may be hundreds.
        self.operands: list[object] = []
        self.floats: dict[np.dtype, tuple[int, list[object]]] = {}

    def array(self, atom: Atom, value: object) -> Literal:
        self.operands.append(value)
        return Literal(_Hole(len(self.operands) - 1), atom.aval)

    def number(self, literal: Literal) -> Literal:
        dtype = aval_of(literal).dtype
        if dtype not in self.floats:
            self.floats[dtype] = len(self.operands), []
            self.operands.append(None)
        operand, numbers = self.floats[dtype]
        numbers.append(literal.val)
        return Literal(_Hole(operand, len(numbers) - 1), literal.aval)

    def cut(self, closed: ClosedJaxpr, numbers: bool) -> ClosedJaxpr:
        """`numbers` is false in a library's function, whose literals are its own."""
        jaxpr = opened(closed)
        fixed = _behind_exponents(jaxpr)
        holes = {var: self.array(var, x) for var, x in constants_of(closed).items()}

        def atom(x: Atom, numbers: bool = numbers) -> Atom:
            if isinstance(x, Literal):
                return self.number(x) if numbers and _may_be_data(x) else x
            return holes.get(x, x)

        def equation(eqn: JaxprEqn) -> JaxprEqn:
            name, params = eqn.primitive.name, eqn.params
            is_fixed = name in ("pow", "pad") or not fixed.isdisjoint(eqn.outvars)
            invars = [atom(x, numbers and not is_fixed) for x in eqn.invars]
            if name in CONTROL_FLOW and not params.get("branches_platforms"):
                params = map_children(eqn, partial(self.cut, numbers=numbers))
            elif (body := callee(eqn)) is not None:
                is_model = _is_model_code(body)
                if is_model or _has_constants(body):
                    params = map_children(eqn, partial(self.cut, numbers=is_model))
            return eqn.replace(invars=invars, params=params)

        eqns, outvars = list(map(equation, jaxpr.eqns)), list(map(atom, jaxpr.outvars))
        return build(jaxpr, {}, jaxpr.invars, eqns, outvars)


def template_of(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[object]]:
    """A jaxpr with holes, fit only to be compared and filled, and what they held."""
    cutter = _Cutter()
    template = cutter.cut(closed, numbers=True)
    for dtype, (operand, numbers) in cutter.floats.items():
        cutter.operands[operand] = np.array(numbers, dtype)
    return template, cutter.operands


def _holes_in(jaxpr: AnyJaxpr) -> list[_Hole]:
    body = opened(jaxpr)
    atoms = list(body.outvars)
    for eqn in equations(body):
        atoms += eqn.invars
        atoms += (x for inner in children(eqn) for x in inner.outvars)
    values = (x.val for x in atoms if isinstance(x, Literal))
    return list(dict.fromkeys(x for x in values if isinstance(x, _Hole)))


_Values = dict[_Hole, Array]


def _run(jaxpr: AnyJaxpr, values: _Values, args: Sequence[Array]) -> list[Array]:
    def read(items: Sequence[Array]) -> list[Array]:
        return [values[x] if isinstance(x, _Hole) else x for x in items]

    return read(evaluate(jaxpr, args, lambda eqn, xs: _RULE(eqn, read(xs), values)))


def _scan(eqn: JaxprEqn, args: list[Array], values: _Values) -> list[Array]:
    body, length, reverse, consts, first, xs = view_scan(eqn.params, args)

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        outs = _run(body, values, [*consts, *carry, *x])
        return outs[: len(carry)], outs[len(carry) :]

    last, ys = lax.scan(step, first, xs, length, reverse, eqn.params["unroll"])
    return [*last, *ys]


def _while(eqn: JaxprEqn, args: list[Array], values: _Values) -> list[Array]:
    test, body, test_consts, body_consts, first = view_while(eqn.params, args)
    # Not `lax.while_loop`, which refuses the vector of predicates that vmap leaves.
    (test,), for_test = _taking_holes([test], values)
    (body,), for_body = _taking_holes([body], values)
    test_consts, body_consts = for_test + test_consts, for_body + body_consts
    return bind(
        eqn,
        [*test_consts, *body_consts, *first],
        cond_jaxpr=test,
        cond_nconsts=len(test_consts),
        body_jaxpr=body,
        body_nconsts=len(body_consts),
    )


def _cond(eqn: JaxprEqn, args: list[Array], values: _Values) -> list[Array]:
    branches, more = _taking_holes(eqn.params["branches"], values)
    return bind(eqn, [args[0], *more, *args[1:]], branches=tuple(branches))


def _taking_holes(
    jaxprs: Sequence[ClosedJaxpr], values: _Values
) -> tuple[list[ClosedJaxpr], list[Array]]:
    """Jaxprs that take what any of their holes hold first, and those values."""
    holes = list(dict.fromkeys(hole for x in jaxprs for hole in _holes_in(x)))
    if not holes:
        return list(jaxprs), []
    more = [values[hole] for hole in holes]
    fill = lambda jaxpr, *args: _run(jaxpr, dict(zip(holes, args)), args[len(holes) :])
    return [_staged(fill, jaxpr, more) for jaxpr in jaxprs], more


def _staged(
    f: Callable[..., list[Array]], jaxpr: ClosedJaxpr, first: Sequence[object]
) -> ClosedJaxpr:
    avals = [*map(jax.typeof, first), *avals_of(jaxpr.jaxpr.invars)]
    return stage(partial(f, jaxpr), avals, jaxpr.jaxpr.debug_info)


def _other(eqn: JaxprEqn, args: list[Array], values: _Values) -> list[Array]:
    body = callee(eqn)
    if body is not None and _holes_in(body):
        return _run(body, values, args)
    return bind(eqn, args)


_RULE = by_primitive({"scan": _scan, "while": _while, "cond": _cond}, _other)


def filled(template: ClosedJaxpr, operands: Sequence[object]) -> ClosedJaxpr:
    """The jaxpr that takes arrays like `operands`, and then the template's inputs."""

    def fill(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
        values = {
            hole: args[hole.operand]
            if hole.element is None
            else lax.index_in_dim(args[hole.operand], hole.element, keepdims=False)
            for hole in _holes_in(jaxpr)
        }
        return _run(jaxpr, values, args[len(operands) :])

    return _staged(fill, template, operands)
