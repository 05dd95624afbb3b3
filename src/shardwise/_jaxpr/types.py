"""Names for the values that JAX passes around, and questions about their types."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeGuard, cast

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal, Var
from jax.ref import AbstractRef
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardwise import _compat
from shardwise._compat import ClosedJaxpr

# Python's types cannot say "any nest of containers", nor what a parameter holds.
PyTree: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any]
Aval: TypeAlias = ShapedArray
Atom: TypeAlias = Var | Literal
AxisName: TypeAlias = Hashable
Spec: TypeAlias = PartitionSpec
# Older JAX keeps a jaxpr's constants in a wrapper, and uses both kinds as parameters.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


def aval_of(atom: Atom) -> Aval:
    """The type of an atom that is known to be an array, not a token or a reference."""
    return cast(Aval, atom.aval)


def avals_of(atoms: Iterable[Atom]) -> list[Aval]:
    return cast(list[Aval], [atom.aval for atom in atoms])


def is_key(x: object) -> bool:
    """Whether this is an array of typed random keys, or the type of one."""
    has_keys = _compat.is_key_dtype(getattr(x, "dtype", None))
    return has_keys and not isinstance(x, AbstractRef)


def is_rbg(dtype: DTypeLike | None) -> bool:
    """Whether keys of this dtype draw, under vmap, from the batch's first key alone."""
    if not _compat.is_key_dtype(dtype):
        return False
    return _compat.key_generator(dtype).name in ("rbg", "unsafe_rbg")


def is_inexact(aval: object) -> bool:
    """Whether a value of this type can have a derivative."""
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)


def has_mesh(aval: object) -> TypeGuard[Aval]:
    """Whether a type names a mesh."""
    return isinstance(aval, ShapedArray) and not aval.sharding.mesh.empty


def constrains_layout(aval: object) -> bool:
    """Whether a type names a mesh with Explicit or Manual axes."""
    return has_mesh(aval) and not aval.sharding.mesh.are_all_axes_auto


def varying_axes(aval: object) -> frozenset[AxisName]:
    """The manual axes along which JAX's type says that a value varies."""
    return aval.mat.varying if isinstance(aval, ShapedArray) else frozenset()


def plain_type(aval: object, shape: tuple[int, ...] | None = None) -> Aval:
    """`aval` as it would be on one device, perhaps with another shape."""
    if not isinstance(aval, ShapedArray):
        return cast(Aval, aval)
    return ShapedArray(
        aval.shape if shape is None else shape,
        aval.dtype,
        aval.weak_type,
        memory_space=aval.memory_space,
    )


@_compat.cached_per_config
def with_mesh(aval: Aval, mesh: AbstractMesh, varying: frozenset[AxisName]) -> Aval:
    """`aval` as it would be inside `jax.shard_map`, varying along `varying`."""
    if not isinstance(aval, ShapedArray):
        return aval
    spec = aval.sharding.spec if aval.sharding.mesh == mesh else PartitionSpec()
    return aval.update(
        sharding=NamedSharding(mesh, spec),
        manual_axis_type=aval.mat.update(varying=varying),
    )
