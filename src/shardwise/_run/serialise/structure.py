"""A pytree's structure as JSON, which can be rebuilt without the user's classes."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, TypeAlias, TypedDict

import jax
import numpy as np

from shardwise._jaxpr.types import PyTree


class _Tip(TypedDict):
    kind: Literal["leaf", "none"]


class _Fork(TypedDict):
    kind: Literal["dict", "list", "tuple", "namedtuple"]
    type: str
    keys: list[object]
    children: list["Structure"]


Structure: TypeAlias = _Tip | _Fork
Path: TypeAlias = tuple[Hashable, ...]


def _plain(entry: object) -> object:
    """The dictionary key, field name or index in a path entry, fit for JSON."""
    fields = (getattr(entry, f) for f in ("key", "name", "idx") if hasattr(entry, f))
    return _plain_key(next(fields, entry))


def _plain_key(key: object) -> object:
    if isinstance(key, np.generic):
        key = key.item()
    if type(key) is tuple:
        return [_plain_key(part) for part in key]
    return key if key is None or type(key) in (str, int, bool, float) else str(key)


def _hashable(key: object) -> Hashable:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def children(node: PyTree) -> list[tuple[object, PyTree]]:
    """The key and the value of each child of a node."""
    found, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(_plain(path[0]), child) for path, child in found]


def describe(tree: PyTree) -> Structure:
    """The structure of `tree`, with children in JAX's order of flattening."""
    if tree is None:
        return {"kind": "none"}
    if jax.tree_util.all_leaves([tree]):
        return {"kind": "leaf"}
    pairs = children(tree)
    keys = [key for key, _ in pairs]
    kind = "list" if type(tree) is list else "tuple" if type(tree) is tuple else "dict"
    if isinstance(tree, tuple) and list(getattr(tree, "_fields", [None])) == keys:
        kind = "namedtuple"
    if len(set(map(_hashable, keys))) < len(keys):  # Keys that print alike.
        keys = list[object](range(len(keys)))
    return {
        "kind": kind,
        "type": type(tree).__name__,
        "keys": keys,
        "children": [describe(child) for _, child in pairs],
    }


def paths(structure: Structure) -> list[Path]:
    """The keys that lead to each leaf."""
    if "children" not in structure:
        return [()] if structure["kind"] == "leaf" else []
    return [
        (_hashable(key), *path)
        for key, child in zip(structure["keys"], structure["children"])
        for path in paths(child)
    ]


def show(root: str, path: Iterable[object]) -> str:
    """A path as an error message gives it."""
    return root + "".join(f"[{key!r}]" for key in path)


def labels(root: str, structure: Structure) -> list[str]:
    """The same for each leaf."""
    return [show(root, path) for path in paths(structure)]


# Trees match in `jax.tree.map` only if their nodes are of the very same class.
@functools.cache
def _namedtuple(name: str, *fields: str) -> Callable[..., PyTree]:
    name = name if name.isidentifier() else "Node"
    return collections.namedtuple(name, fields, rename=True)


_BUILDERS: dict[str, Callable[..., PyTree]] = {
    "none": lambda node, children: None,
    "list": lambda node, children: children,
    "tuple": lambda node, children: tuple(children),
    "dict": lambda node, children: dict(zip(map(_hashable, node["keys"]), children)),
    "namedtuple": lambda node, xs: _namedtuple(node["type"], *node["keys"])(*xs),
}


def rebuild(structure: Structure, leaves: Iterable[object]) -> PyTree:
    """A tree of these leaves. Custom nodes come back as dictionaries."""

    def build(node: Structure, remaining: Iterator[object]) -> PyTree:
        if node["kind"] == "leaf":
            return next(remaining)
        children = [build(child, remaining) for child in node.get("children", ())]
        return _BUILDERS[node["kind"]](node, children)

    return build(structure, iter(leaves))
