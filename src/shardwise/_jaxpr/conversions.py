"""Undo a stale conversion of a NumPy array that has changed in place.

With 64-bit types off, JAX narrows a wide array once, and hands out that copy for as
long as anything holds it, such as an earlier trace. It never looks at the array again.
"""

from collections.abc import Iterable
from operator import is_
from typing import TypeVar, cast

import jax
import numpy as np

from shardwise._compat import ClosedJaxpr, canonicalize_value

from .closures.watch import buffers_in
from .editing import map_equations, with_children

_T = TypeVar("_T")


class Renewal:
    """Brings a trace up to date with the arrays in the objects that it has `read`."""

    def __init__(self, *read: object):
        # By its id, each copy that differs from its array, and a new one.
        self._stale: dict[int, tuple[object, object]] = {}
        for x in buffers_in(read):
            if type(x) is not np.ndarray or x.dtype.kind not in "iufc":
                continue
            if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
                kept, new = canonicalize_value(x), canonicalize_value(x.view())
                if kept.shape == new.shape and kept.tobytes() != new.tobytes():
                    self._stale[id(kept)] = kept, new

    def constants(self, values: Iterable[_T]) -> list[_T]:
        return [cast(_T, self._stale.get(id(x), (x, x))[1]) for x in values]

    def jaxpr(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        """`closed`, with new constants at any depth."""
        if not self._stale:
            return closed
        return self._own(map_equations(closed, lambda x: with_children(x, self._own)))

    def _own(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        consts = self.constants(closed.consts)
        is_same = all(map(is_, consts, closed.consts))
        return closed if is_same else ClosedJaxpr(closed.jaxpr, consts)
