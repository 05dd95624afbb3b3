"""Sort a call's arguments into traced and static, and into mapped and shared."""

import dataclasses
import gc
import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.tree_util import keystr

from shardwise._compat import ARRAY_TYPES
from shardwise._jaxpr.closures import ATOMS, State

from .vmappables import Spec, holds_vmappable, is_spec, is_vmappable, rebatched

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.core.Tracer)
_TRACED = (*_ARRAYS, float, complex, jax.Ref)
PLAIN = ARRAY_TYPES | {np.ndarray, float}
_flatten = jax.tree_util.default_registry.flatten
_INTS = (int, np.integer)
_NAMES = frozenset({str})


class Call(NamedTuple):
    """A call, or a result, without its traced leaves: a key for the caches.

    Attributes:
        treedef: The structure of `(args, kwargs)`, or of the result.
        static: For each leaf, None if it is traced, or else its type and value. The
            type tells `1` from `True`.
        state: What those values and the structure's static data held, if it can change.
    """

    treedef: Any
    static: tuple[Any, ...]
    state: State | None

    def rebuild(self, traced: Sequence[Any]) -> Any:
        rest = iter(traced)
        leaves = (next(rest) if s is None else _unwrap(s[1]) for s in self.static)
        return self.treedef.unflatten(leaves)


@dataclasses.dataclass(eq=False)
class _Unhashable:
    """Equal to nothing else: the value may have changed, so each call traces again."""

    value: Any


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Unhashable) else value


def _static(leaf: Any) -> tuple[type, Any]:
    try:
        hash(leaf)
    except TypeError:
        return type(leaf), _Unhashable(leaf)
    return type(leaf), leaf


def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
    """The static part of a call, and its traced leaves."""
    return _split((args, kwargs), _TRACED)


def _split(tree: Any, kinds: tuple[type, ...]) -> tuple[Call, list[Any]]:
    leaves, treedef = _flatten(tree)
    objects: list[object] = []

    def note(_: object, data: Any) -> None:
        # For a node's class and names, `==` will do.
        if data is None or isinstance(data, type):
            return
        if type(data) is not list or not _NAMES.issuperset(map(type, data)):
            objects.append(data)

    treedef.walk(note, type, leaves)
    if PLAIN.issuperset(map(type, leaves)):
        traced, static = leaves, [None] * len(leaves)
    else:
        # NumPy's scalars include strings.
        is_traced = lambda x: isinstance(x, kinds) and not isinstance(x, str)
        static = [
            None if type(x) in PLAIN or is_traced(x) else _static(x) for x in leaves
        ]
        traced = [x for x, s in zip(leaves, static) if s is None]
        objects += (x for x, s in zip(leaves, static) if s and s[0] not in ATOMS)
    return Call(treedef, tuple(static), State(objects) if objects else None), traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A member's result with leaves that are not arrays, in a form that jit returns."""

    arrays: Sequence[Any]
    rest: Call = dataclasses.field(metadata={"static": True})

    def rebuild(self) -> Any:
        return self.rest.rebuild(self.arrays)


def split_result(result: Any) -> tuple[Call, list[Any]]:
    """As `split`, for a member's result. Its Python numbers are arrays, as in vmap."""
    rest, arrays = _split(result, (*_TRACED, int))
    for kind, leaf in filter(None, rest.static):
        if any(isinstance(x, jax.core.Tracer) for x in _held_by(_unwrap(leaf))):
            raise TypeError(
                f"The member returns a {kind.__name__} that holds arrays, but it is "
                "not a pytree, so they cannot be stacked.\nReturn the arrays in a "
                "tuple, dict or NamedTuple, or register the class, as "
                "`jax.tree_util.register_dataclass` does."
            )
    return rest, arrays


def _held_by(leaf: Any) -> list[Any]:
    """The leaves of an object's attributes, or of what a function closes over."""
    if isinstance(leaf, types.FunctionType):
        return jax.tree.leaves(gc.get_referents(*(leaf.__closure__ or ())))
    held = gc.get_referents(leaf)
    return jax.tree.leaves([list(x.values()) if type(x) is dict else x for x in held])


def check_axes(name: str, axes: Any) -> None:
    """Reject an `in_axes` or `out_axes` whose leaves are not ints or None."""
    for leaf in jax.tree.leaves(axes):
        if isinstance(leaf, bool) or not (is_spec(leaf) or isinstance(leaf, _INTS)):
            raise ValueError(
                f"`{name}` must be an int, None, or a pytree of those, but it holds "
                f"{leaf!r}.\nUse an int for the axis that has the members, and None "
                "for what they share."
            )


def broadcast_axes(axes: Any, treedef: Any) -> list[Spec]:
    """One axis for each leaf of `treedef`, of which `axes` must be a prefix."""
    given, prefix = jax.tree.flatten(axes, is_leaf=lambda x: x is None)
    parts = prefix.flatten_up_to(treedef.unflatten(range(treedef.num_leaves)))
    return [
        operator.index(axis) if isinstance(axis, _INTS) else axis
        for axis, part in zip(given, parts)
        for _ in jax.tree.leaves(part)
    ]


def by_own_rules(
    call: Call, avals: Sequence[Any], specs: list[Spec], size: int | None = None
) -> tuple[Call, list[int | None]]:
    """`rebatched`, if anything in `call` has its own batching rule."""
    if holds_vmappable(call.treedef):
        treedef, specs = rebatched(call.rebuild, avals, specs, size)
        call = call._replace(treedef=treedef)
    for spec in specs:
        if not isinstance(spec, int | None):
            raise ValueError(
                f"An array's axis must be an int or None, but it is {spec!r}.\nGive "
                "that entry of `in_axes` or `out_axes` only to objects of its own type."
            )
    return call, specs


class Leaf(NamedTuple):
    """A traced argument: what the user calls it, and the axis of its members."""

    name: str
    position: int | None
    axis: int | None


def _name(path: Sequence[Any], parameters: Sequence[str]) -> str:
    _, head, *rest = path
    if hasattr(head, "key"):
        return f"`{head.key}{keystr(tuple(rest))}`"
    root = parameters[head.idx] if head.idx < len(parameters) else f"args[{head.idx}]"
    return f"`{root}{keystr(tuple(rest))}`"


def _positional_axes(in_axes: Any, treedef: Any) -> list[int | None]:
    count = len(treedef.children())
    if isinstance(in_axes, tuple) and len(in_axes) != count:
        raise ValueError(
            f"`in_axes` has {len(in_axes)} entries, but the call has {count} "
            "positional arguments.\nGive one for each, or one int for all. Keyword "
            "arguments take no entry."
        )
    try:
        return broadcast_axes(in_axes, treedef)
    except ValueError as error:
        raise ValueError(
            f"`in_axes` must be a prefix of the positional arguments, but {in_axes!r} "
            f"is not a prefix of {treedef}.\nGive each argument an int, None, or a "
            "pytree of those with the argument's own structure."
        ) from error


def _to_share(leaf: Leaf, in_axes: Any, count: int) -> str:
    if leaf.position is None:
        return (
            "Array keywords map over axis 0. To share one, pass it by position with "
            "None in `in_axes`."
        )
    axes = list(in_axes) if isinstance(in_axes, tuple) else [in_axes] * count
    axes[leaf.position] = None
    if not jax.tree.leaves(axes):
        return (
            "Pass an array with a row for each member: `jax.random.split(key, n)` for "
            "a key, or `jnp.asarray(values)` for a list."
        )
    return f"To share that argument among all members, pass in_axes={tuple(axes)!r}."


def _check_static(
    call: Call, indices: Any, axes: Sequence[int | None], parameters: Sequence[str]
) -> None:
    """Refuse to share what looks like a column of data, and was meant to be mapped."""
    for path, i in jax.tree.leaves_with_path(indices):
        if call.static[i] is None or (i < len(axes) and axes[i] is None):
            continue
        kind, value = call.static[i]
        column = hasattr(kind, "__array__") and not issubclass(kind, str)
        if column or is_vmappable(_unwrap(value)) or (kind is range and len(path) == 2):
            raise ValueError(
                f"{_name(path, parameters)} is a {kind.__name__}, which cannot be "
                "mapped.\nConvert it with `numpy.asarray`. To share it instead, "
                "pass it by position with None in `in_axes`."
            )


def find_members(
    call: Call,
    avals: Sequence[Any],
    in_axes: Any,
    parameters: Sequence[str],
) -> tuple[Call, list[Leaf], int]:
    """The call as one member sees it, each traced leaf, and the member count."""
    positional = call.treedef.children()[0]
    count = len(positional.children())
    axes = _positional_axes(in_axes, positional)
    indices = call.treedef.unflatten(range(call.treedef.num_leaves))
    paths = [p for p, i in jax.tree.leaves_with_path(indices) if call.static[i] is None]
    _check_static(call, indices, axes, parameters)
    given = iter(axis for axis, s in zip(axes, call.static) if s is None)
    is_number = lambda aval: (
        aval.ndim == 0 and aval.weak_type
    )  # Such as a Python float.
    specs = [
        next(given) if path[0].idx == 0 else None if is_number(aval) else 0
        for path, aval in zip(paths, avals)
    ]
    call, specs = by_own_rules(call, avals, specs)

    leaves: list[Leaf] = []
    first: tuple[Leaf, int] | None = None
    for path, aval, axis in zip(paths, avals, specs):
        keyword = path[0].idx == 1
        leaf = Leaf(_name(path, parameters), None if keyword else path[1].idx, axis)
        if axis is not None:
            if not -aval.ndim <= axis < aval.ndim:
                raise ValueError(
                    f"`in_axes` maps {leaf.name} over axis {axis}, but its shape is "
                    f"{aval.shape}.\n{_to_share(leaf, in_axes, count)}"
                )
            leaf = leaf._replace(axis=axis % aval.ndim)
            first = first or (leaf, aval.shape[axis])
            if aval.shape[axis] != first[1]:
                raise ValueError(
                    f"{first[0].name} has {first[1]} members on axis {first[0].axis}, "
                    f"but {leaf.name} has {aval.shape[axis]}.\n"
                    f"{_to_share(leaf, in_axes, count)}"
                )
        leaves.append(leaf)
    if first is None:
        raise ValueError(
            f"With in_axes={in_axes!r} no array is mapped, so the member count is "
            "unknown.\nPass an array with one row for each member, such as keys, and "
            "give it an int in `in_axes`."
        )
    return call, leaves, first[1]
