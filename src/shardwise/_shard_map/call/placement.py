"""Put arguments on the mesh."""

import jax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise._jaxpr.types import Aval, has_mesh

from .specs import Axes, ManualMesh, entry_axes, spec_axes


def is_split_elsewhere(aval: Aval, manual: ManualMesh) -> bool:
    """Whether a type is sharded over an Explicit axis that stays the compiler's."""
    return hasattr(aval, "sharding") and bool(
        spec_axes(aval.sharding.spec) - manual.axes
    )


def _explicit_part(spec: PartitionSpec, axes: Axes, rank: int) -> PartitionSpec:
    entries = map(entry_axes, spec.partitions)
    kept = [tuple(axis for axis in entry if axis in axes) or None for entry in entries]
    return PartitionSpec(*kept, *[None] * (rank - len(kept)))


def conform(
    value: jax.Array, spec: PartitionSpec, manual: ManualMesh, exactly: bool
) -> jax.Array:
    """Reshard a value if its type disagrees with its spec on Explicit axes.

    With `exactly`, it is also gathered along the axes that are not manual.
    """
    explicit = frozenset(manual.mesh.explicit_axes)
    if not explicit or isinstance(value, jax.Ref):
        return value
    aval = jax.typeof(value)
    compared = explicit if exactly else explicit & manual.axes
    wanted = _explicit_part(spec, explicit, aval.ndim)
    if _explicit_part(aval.sharding.spec, compared, aval.ndim) == wanted:
        return value
    return jax.sharding.reshard(value, NamedSharding(manual.mesh, wanted))


def moved(value: jax.Array, spec: PartitionSpec, mesh: Mesh) -> jax.Array:
    """Bring over an array that is committed to other devices or to another mesh."""
    known = value.to_concrete_value() if isinstance(value, Tracer) else value
    if isinstance(known, Tracer) or not isinstance(known, jax.Array):
        return value
    if not known.committed or getattr(known.sharding, "mesh", None) == mesh:
        return value
    return jax.device_put(value, NamedSharding(mesh, spec))


def moved_constant(value: jax.Array, spec: PartitionSpec, mesh: Mesh) -> jax.Array:
    """Under `jit`, bring over a constant whose type names another mesh."""
    aval = jax.typeof(value)
    if isinstance(value, Tracer) or not has_mesh(aval):
        return value
    if aval.sharding.mesh == mesh.abstract_mesh:
        return value
    with jax.ensure_compile_time_eval():
        return moved(value, spec, mesh)
