"""Pytrees with a batching rule of their own, such as JAX's sparse matrices.

One member's has the same leaves less an axis, and other static data: a shape, say.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from shardwise._compat import batching
from shardwise._jaxpr.types import Aval, PyTree

from .arguments import TreeDef

is_vmappable = batching.is_vmappable


def is_spec(x: object) -> bool:
    """Whether `x` is an int, None, or an axis of a type that such a pytree declared."""
    return type(x) in batching.spec_types


def holds_vmappable(treedef: TreeDef) -> bool:
    numbered = treedef.unflatten(range(treedef.num_leaves))
    return any(map(is_vmappable, jax.tree.leaves(numbered, is_leaf=is_vmappable)))


def _refuse(x: object) -> ValueError:
    return ValueError(
        f"The batching rule of {type(x).__name__} does more than add or remove an axis "
        "of each of its arrays, so an ensemble cannot map it.\nPass or return the "
        "arrays themselves, and build the object where it is needed."
    )


def rebatched(
    rebuild: Callable[[Sequence[Array]], PyTree],
    avals: Sequence[Aval],
    specs: Sequence[object],
    size: int | None = None,
) -> tuple[TreeDef, list[object]]:
    """The structure of one member's tree, and the members' axis in each of its arrays.

    `rebuild` makes all members' tree of arrays of these `avals`, each under its entry
    of `specs`. Given the member count as `size`, this goes the other way.
    """
    axes, found = list(specs), []

    # The rule is run on abstract arrays, and each is followed through it by identity.
    def convert(*arrays: Array) -> None:
        places = {id(x): i for i, x in enumerate(arrays)}
        made: list[Array] = []
        where = lambda tree: [places.get(id(x), -1) for x in jax.tree.leaves(tree)]

        def part(x: PyTree, spec: PyTree, whole: object) -> PyTree:
            if is_vmappable(x):
                return by_rule(x, spec)
            if id(x) not in places:
                raise _refuse(whole)
            axes[places[id(x)]] = spec
            if spec is None:
                return x
            if size is None:
                shape = jnp.moveaxis(x, spec, 0).shape[1:]
            else:
                shape = jnp.moveaxis(lax.broadcast(x, (size,)), 0, spec).shape
            made.append(jnp.zeros_like(x, shape=shape))
            places[id(made[-1])] = places[id(x)]
            return made[-1]

        def by_rule(x: PyTree, spec: PyTree) -> PyTree:
            def index() -> NoReturn:
                raise _refuse(x)

            if size is None:
                rule = batching.to_elt_handlers[type(x)]
                return rule(lambda y, spec: part(y, spec, x), index, x, spec)
            rule = batching.from_elt_handlers[type(x)]
            return rule(lambda _, y, spec: part(y, spec, x), size, x, spec)

        def node(x: PyTree) -> PyTree:
            if not is_vmappable(x):
                return x
            own = [i for i in where(x) if i >= 0]
            if not own or any(specs[i] != specs[own[0]] for i in own):
                raise ValueError(
                    f"A {type(x).__name__} is mapped as a whole, and must be a pytree "
                    "of arrays.\nGive it one entry in `in_axes` or `out_axes`."
                )
            for i in own:
                axes[i] = None
            new = by_rule(x, specs[own[0]])
            if where(new) != where(x):
                raise _refuse(x)
            return new

        tree = jax.tree.map(node, rebuild(arrays), is_leaf=is_vmappable)
        found.append(jax.tree.structure(tree))

    jax.eval_shape(convert, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))
    return found[0], axes
