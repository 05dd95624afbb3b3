"""Add a mesh to the type of a value, or take it away."""

from typing import Any

from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardwise import _compat
from shardwise._compat import is_key_dtype


def is_key(aval: Any) -> bool:
    """Whether this is the type of an array of typed random keys."""
    return isinstance(aval, ShapedArray) and is_key_dtype(aval.dtype)


def has_mesh(aval: Any) -> bool:
    """Whether a type names a mesh."""
    return isinstance(aval, ShapedArray) and not aval.sharding.mesh.empty


def constrains_layout(aval: Any) -> bool:
    """Whether a type names a mesh with Explicit or Manual axes."""
    return has_mesh(aval) and not aval.sharding.mesh.are_all_axes_auto


def varying_axes(aval: Any) -> frozenset:
    """The manual axes along which JAX's type says that a value varies."""
    return aval.mat.varying if isinstance(aval, ShapedArray) else frozenset()


def plain_type(aval: Any, shape: tuple | None = None) -> Any:
    """`aval` as it would be on one device, perhaps with another shape."""
    if not isinstance(aval, ShapedArray):
        return aval
    return ShapedArray(
        aval.shape if shape is None else shape,
        aval.dtype,
        aval.weak_type,
        memory_space=aval.memory_space,
    )


@_compat.cached_per_config
def with_mesh(aval: Any, mesh: AbstractMesh, varying: frozenset) -> Any:
    """`aval` as it would be inside `jax.shard_map`, varying along `varying`."""
    if not isinstance(aval, ShapedArray):
        return aval
    spec = aval.sharding.spec if aval.sharding.mesh == mesh else PartitionSpec()
    return aval.update(
        sharding=NamedSharding(mesh, spec),
        manual_axis_type=aval.mat.update(varying=varying),
    )
