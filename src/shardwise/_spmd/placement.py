"""Put arguments on the mesh, and compile calls that are made outside `jit`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise import _compat
from shardwise._spmd.specs import Layout, spec_axes


def is_split_elsewhere(aval: Any, layout: Layout) -> bool:
    """Whether a type is sharded over an Explicit axis that stays the compiler's."""
    return hasattr(aval, "sharding") and bool(
        spec_axes(aval.sharding.spec) - layout.axes
    )


def _explicit_part(spec: PartitionSpec, axes: frozenset, rank: int) -> PartitionSpec:
    entries = [e if isinstance(e, tuple) else (e,) for e in spec.partitions]
    kept = [tuple(axis for axis in entry if axis in axes) or None for entry in entries]
    return PartitionSpec(*kept, *[None] * (rank - len(kept)))


def conform(value: Any, spec: PartitionSpec, layout: Layout, exactly: bool) -> Any:
    """Reshard a value if its type disagrees with its spec on Explicit axes.

    With `exactly`, it is also gathered along the axes that are not manual.
    """
    explicit = frozenset(layout.mesh.explicit_axes)
    if not explicit or isinstance(value, jax.Ref):
        return value
    aval = jax.typeof(value)
    compared = explicit if exactly else explicit & layout.axes
    wanted = _explicit_part(spec, explicit, aval.ndim)
    if _explicit_part(aval.sharding.spec, compared, aval.ndim) == wanted:
        return value
    return jax.sharding.reshard(value, NamedSharding(layout.mesh, wanted))


def _moved(value: Any, spec: PartitionSpec, mesh: Mesh) -> Any:
    """Bring over an array that is committed to other devices or to another mesh."""
    if isinstance(value, Tracer) or not isinstance(value, jax.Array):
        return value
    if not value.committed or getattr(value.sharding, "mesh", None) == mesh:
        return value
    return jax.device_put(value, NamedSharding(mesh, spec))


def run_compiled(
    fn: Callable[..., list],
    args: Sequence,
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
    layout: Layout,
) -> list:
    """Call a function of flat arguments, under a `jit` if there is none yet."""
    if not _compat.is_eager():
        return fn(*args)
    mesh, options = layout.mesh, {}
    if not any(isinstance(arg, Tracer) for arg in args) and not mesh.manual_axes:
        if not isinstance(mesh, Mesh):
            ambient = _compat.concrete_mesh()
            mesh = _compat.mesh_of_arguments(args, mesh if ambient.empty else ambient)
        args = [_moved(arg, spec, mesh) for arg, spec in zip(args, in_specs)]
        if not layout.is_partial:
            options["out_shardings"] = [NamedSharding(mesh, s) for s in out_specs]
    with jax.disable_jit(False):
        return jax.jit(fn, **options)(*args)
