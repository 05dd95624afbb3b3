"""Sort a call's arguments, or a member's results, into traced and static."""

import dataclasses
import gc
import types
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import is_, not_
from typing import NamedTuple, Protocol

import jax
import jax.core
import numpy as np
from jax import Array

from shardwise._compat import ARRAY_TYPES
from shardwise._jaxpr.closures import ATOMS, State
from shardwise._jaxpr.types import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.core.Tracer)
_TRACED = (*_ARRAYS, float, complex, jax.Ref)
# Traced leaves that a look at their exact type tells, which is quicker than isinstance.
PLAIN = ARRAY_TYPES | {np.ndarray, float}
_flatten = jax.tree_util.default_registry.flatten
_NAMES = frozenset({str})


class TreeDef(Protocol):
    """JAX's `PyTreeDef`, for which jaxlib ships no types."""

    num_leaves: int

    def children(self) -> list["TreeDef"]: ...

    def unflatten(self, leaves: Iterable[object], /) -> PyTree: ...


class Skeleton(NamedTuple):
    """A call, or a result, without its traced leaves: a key for the caches.

    Attributes:
        treedef: The structure of `(args, kwargs)`, or of the result.
        static: For each leaf, None if it is traced, or else its type and value. The
            type tells `1` from `True`.
        state: What those values and the structure's static data held, if it can change.
    """

    treedef: TreeDef
    static: tuple[tuple[type, object] | None, ...]
    state: State | None

    def rebuild(self, traced: Iterable[object]) -> PyTree:
        rest = iter(traced)
        leaves = (next(rest) if s is None else unwrap(s[1]) for s in self.static)
        return self.treedef.unflatten(leaves)

    def paths(self) -> list[tuple[jax.tree_util.KeyPath, int]]:
        """Each leaf's path and number."""
        numbered = self.treedef.unflatten(range(self.treedef.num_leaves))
        return jax.tree.leaves_with_path(numbered)


@dataclasses.dataclass(eq=False)
class _Unhashable:
    """Equal to nothing else: the value may have changed, so each call traces again."""

    value: object


def unwrap(value: object) -> object:
    return value.value if isinstance(value, _Unhashable) else value


def _static(leaf: object) -> tuple[type, object]:
    try:
        hash(leaf)
    except TypeError:
        return type(leaf), _Unhashable(leaf)
    return type(leaf), leaf


def split(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[Skeleton, list[Array]]:
    """The static part of a call, and its traced leaves."""
    return _split(*_flattened((args, kwargs)), _TRACED)


class _Remembered(NamedTuple):
    """A call whose static `parts`, in tuples as `nesting` says, cannot change."""

    call: Skeleton
    plain: list[bool]
    parts: list[object]
    nesting: TreeDef
    scopes: list[object]


class Splitter:
    """`split`, for calls that mostly have the very same static values as the last.

    A `State` takes longer to make than a small ensemble takes to run. Objects that
    cannot change need none: it is enough that they are the same objects.
    """

    def __init__(self) -> None:
        self._last: _Remembered | None = None

    def __call__(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Skeleton, list[Array]]:
        leaves, treedef, objects = _flattened((args, kwargs))
        plain = list(map(PLAIN.__contains__, map(type, leaves)))
        static, last = (*objects, *compress(leaves, map(not_, plain))), self._last
        if not static:
            return Skeleton(treedef, (None,) * len(leaves), None), leaves
        if last and plain == last.plain and treedef == last.call.treedef:
            parts, nesting = _flatten(static)
            is_same = nesting == last.nesting and all(map(is_, parts, last.parts))
            if is_same and not any(last.scopes):
                return last.call, list(compress(leaves, plain))
        call, traced = _split(leaves, treedef, objects, _TRACED)
        code = set(map(id, call.state.code if call.state else ()))
        if _is_fixed(static, code, scopes := []):
            parts, nesting = _flatten(static)
            self._last = _Remembered(call, plain, parts, nesting, scopes)
        return call, traced


def _is_fixed(value: object, code: set[int], scopes: list[object]) -> bool:
    """Whether `value` cannot change while `scopes`, which this adds to, stay empty."""
    kind = type(value)
    if type(value) is tuple:
        return all(_is_fixed(x, code, scopes) for x in value)
    if kind in ATOMS or kind is float or id(value) in code:
        return True
    # A sentinel, such as the one that Equinox puts in each module's static data.
    is_bare = kind.__bases__ == (object,) and "__slots__" not in vars(kind)
    scopes.append(getattr(value, "__dict__", None))
    return is_bare and scopes[-1] == {} and kind.__new__ is object.__new__


def _flattened(tree: PyTree) -> tuple[list[PyTree], TreeDef, list[object]]:
    """The leaves, the structure, and its static data, where `==` misses changes."""
    leaves, treedef = _flatten(tree)
    objects: list[object] = []

    def note(_: object, data: object) -> None:
        # For a node's class and names, `==` will do.
        if data is None or isinstance(data, type):
            return
        if type(data) is not list or not _NAMES.issuperset(map(type, data)):
            objects.append(data)

    treedef.walk(note, type, leaves)
    return leaves, treedef, objects


def _split(
    leaves: list[PyTree],
    treedef: TreeDef,
    objects: list[object],
    kinds: tuple[type, ...],
) -> tuple[Skeleton, list[Array]]:
    # NumPy's scalars include strings.
    is_traced = lambda x: isinstance(x, kinds) and not isinstance(x, str)
    static = [None if type(x) in PLAIN or is_traced(x) else _static(x) for x in leaves]
    traced = [x for x, s in zip(leaves, static) if s is None]
    objects += (x for x, s in zip(leaves, static) if s and s[0] not in ATOMS)
    return Skeleton(treedef, tuple(static), State(objects) if objects else None), traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A member's result with leaves that are not arrays, in a form that jit returns."""

    arrays: Sequence[Array]
    rest: Skeleton = dataclasses.field(metadata={"static": True})

    def rebuild(self) -> PyTree:
        return self.rest.rebuild(self.arrays)


def split_result(result: PyTree) -> tuple[Skeleton, list[Array]]:
    """As `split`, for a member's result. Its Python numbers are arrays, as in vmap."""
    rest, arrays = _split(*_flattened(result), (*_TRACED, int))
    for kind, leaf in filter(None, rest.static):
        if any(isinstance(x, jax.core.Tracer) for x in _held_by(unwrap(leaf))):
            raise TypeError(
                f"The member returns a {kind.__name__} that holds arrays, but it is "
                "not a pytree, so they cannot be stacked.\nReturn the arrays in a "
                "tuple, dict or NamedTuple, or register the class, as "
                "`jax.tree_util.register_dataclass` does."
            )
    return rest, arrays


def _held_by(leaf: object) -> list[object]:
    """The leaves of an object's attributes, or of what a function closes over."""
    if isinstance(leaf, types.FunctionType):
        return jax.tree.leaves(gc.get_referents(*(leaf.__closure__ or ())))
    held = gc.get_referents(leaf)
    return jax.tree.leaves([list(x.values()) if type(x) is dict else x for x in held])
