"""Undo a stale conversion of a NumPy array that has changed in place.

With 64-bit types off, JAX narrows a wide array once, and hands out that copy for as
long as anything holds it, such as an earlier trace. It never looks at the array again.
"""

from collections.abc import Iterable
from operator import is_
from typing import TypeVar, cast

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from shardwise._compat import ClosedJaxpr, canonicalize_value

from .closures.watch import buffers_in
from .editing import map_equations, with_children
from .types import Atom

_T = TypeVar("_T")


def unseen(x: _T) -> _T:
    """`x`, as an object of which JAX has no copy."""
    return cast(_T, x.view()) if type(x) is np.ndarray else x


class Renewal:
    """Gives a trace new copies of the wide arrays in the objects that it has `read`.

    It does so even if they have not changed. A trace that held JAX's own copy would
    make every later use of the array stale, in plain JAX too.
    """

    def __init__(self, *read: object):
        self._unconverted: dict[tuple[int, ...], list[np.ndarray]] = {}
        for x in buffers_in(read):
            if type(x) is not np.ndarray or x.dtype.kind not in "iufc":
                continue
            if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
                self._unconverted.setdefault(x.shape, []).append(x)
        # By its id, each of JAX's copies, and a new one.
        self._copies: dict[int, tuple[object, object]] = {}

    def _new(self, value: _T) -> _T:
        # A large array of which the trace has only a part is never converted.
        if isinstance(value, np.ndarray):
            for x in self._unconverted.pop(value.shape, ()):
                kept = canonicalize_value(x)
                self._copies[id(kept)] = kept, canonicalize_value(unseen(x))
        return cast(_T, self._copies.get(id(value), (value, value))[1])

    def constants(self, values: Iterable[_T]) -> list[_T]:
        return list(map(self._new, values))

    def jaxpr(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        """`closed`, with new constants and literals at any depth."""
        if not (self._unconverted or self._copies):
            return closed
        return self._own(map_equations(closed, lambda x: with_children(x, self._own)))

    def _own(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        jaxpr, consts = closed.jaxpr, self.constants(closed.consts)
        eqns = list(map(self._equation, jaxpr.eqns))
        outvars = list(map(self._atom, jaxpr.outvars))
        old = *closed.consts, *jaxpr.eqns, *jaxpr.outvars
        if all(map(is_, old, (*consts, *eqns, *outvars))):
            return closed
        return ClosedJaxpr(jaxpr.replace(eqns=eqns, outvars=outvars), consts)

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        invars = list(map(self._atom, eqn.invars))
        return eqn if all(map(is_, invars, eqn.invars)) else eqn.replace(invars=invars)

    def _atom(self, atom: Atom) -> Atom:
        """An array with no axes is a literal."""
        if isinstance(atom, Literal) and (new := self._new(atom.val)) is not atom.val:
            return Literal(new, atom.aval)
        return atom
