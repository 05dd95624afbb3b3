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

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.core.Tracer)
_TRACED = (*_ARRAYS, float, complex, jax.Ref)


class Call(NamedTuple):
    """A call, or a result, without its traced leaves: a key for the caches.

    Attributes:
        treedef: The structure of `(args, kwargs)`, or of the result.
        static: For each leaf, None if it is traced, or else its type and value. The
            type tells `1` from `True`.
    """

    treedef: Any
    static: tuple[Any, ...]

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
    leaves, treedef = jax.tree.flatten(tree)
    traced, static = [], []
    for leaf in leaves:
        if isinstance(leaf, kinds) and not isinstance(leaf, str):  # NumPy has strings.
            traced.append(leaf)
            static.append(None)
        else:
            static.append(_static(leaf))
    return Call(treedef, tuple(static)), traced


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
        if isinstance(leaf, bool) or not isinstance(leaf, int | np.integer):
            raise ValueError(
                f"`{name}` must be an int, None, or a pytree of those, but it holds "
                f"{leaf!r}.\nUse an int for the axis that has the members, and None "
                "for what they share."
            )


def broadcast_axes(axes: Any, treedef: Any) -> list[int | None]:
    """One axis for each leaf of `treedef`, of which `axes` must be a prefix."""
    given, prefix = jax.tree.flatten(axes, is_leaf=lambda x: x is None)
    parts = prefix.flatten_up_to(treedef.unflatten(range(treedef.num_leaves)))
    return [
        None if axis is None else operator.index(axis)
        for axis, part in zip(given, parts)
        for _ in jax.tree.leaves(part)
    ]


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
        kind = call.static[i][0]
        column = hasattr(kind, "__array__") and not issubclass(kind, str)
        if column or (kind is range and len(path) == 2):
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
) -> tuple[list[Leaf], int]:
    """Describe each traced leaf, and count the members."""
    positional = call.treedef.children()[0]
    count = len(positional.children())
    axes = _positional_axes(in_axes, positional)
    indices = call.treedef.unflatten(range(call.treedef.num_leaves))
    paths = [p for p, i in jax.tree.leaves_with_path(indices) if call.static[i] is None]
    _check_static(call, indices, axes, parameters)
    given = iter(axis for axis, s in zip(axes, call.static) if s is None)

    leaves: list[Leaf] = []
    first: tuple[Leaf, int] | None = None
    for path, aval in zip(paths, avals):
        number = aval.ndim == 0 and aval.weak_type  # A Python float is no array.
        keyword = path[0].idx == 1
        axis = (None if number else 0) if keyword else next(given)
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
    return leaves, first[1]
