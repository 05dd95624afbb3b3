"""Find and replace the explicitly sharded arrays that a function closes over.

Such an array keeps its sharding in its type, and JAX refuses to index it or scan
over it before a trace ever sees it. So the function is copied, with a plainly typed
value in the array's place. The original is never changed.
"""

import functools
from collections.abc import Callable, Iterator, MappingView, Sequence
from operator import is_
from typing import TypeVar, cast

import jax
from jax import Array

from ..types import constrains_layout
from .parts import Place, parts_of, with_parts

_T = TypeVar("_T")


def captured_arrays(root: object) -> list[Array]:
    """The arrays with a layout in their type that can be reached from `root`."""
    found: list[Array] = []
    _Copier(lambda array: found.append(array) or array).visit(root)
    return found


def substitute(root: _T, arrays: Sequence[Array], replacements: Sequence[Array]) -> _T:
    """A copy of `root` that holds `replacements` where it held `arrays`."""
    table = dict(zip(map(id, arrays), replacements, strict=True))
    return cast(_T, _Copier(lambda array: table.get(id(array), array)).visit(root))


class _Copier:
    """Copies just those objects through which a replaced array is reached."""

    def __init__(self, replace: Callable[[Array], Array]):
        self._replace = replace
        # Holding the original keeps its id from going to another.
        self._done: dict[int, tuple[object, object]] = {}

    def visit(self, value: object) -> object:
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # A cycle keeps the original.
            self._done[id(value)] = value, self._copy(value)
        return self._done[id(value)][1]

    def _copy(self, value: object) -> object:
        if isinstance(value, Array):
            is_wanted = constrains_layout(jax.typeof(value))
            return self._replace(value) if is_wanted else value
        # JAX's own partial is a pytree, whose leaves leave out its function. JAX
        # warns of a generator or a view of a dict, unless told that it is a leaf.
        is_leaf = lambda x: isinstance(x, functools.partial | Iterator | MappingView)
        try:
            leaves, tree = jax.tree.flatten(value, is_leaf)
        except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
            return value
        if len(leaves) != 1 or leaves[0] is not value:
            new = list(map(self.visit, leaves))
            return value if all(map(is_, new, leaves)) else tree.unflatten(new)
        changes = [
            part._replace(value=new)
            for part in parts_of(value)
            if part.place is not Place.INSIDE
            and (new := self.visit(part.value)) is not part.value
        ]
        return with_parts(value, changes) if changes else value
