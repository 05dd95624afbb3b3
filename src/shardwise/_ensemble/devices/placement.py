"""Choose the devices for an ensemble, and put arrays on them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import jax
import jax.core
from jax import Array
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding

from shardwise._compat import mesh_is_hidden, trace_state_clean
from shardwise._jaxpr.types import AxisName
from shardwise._regions import on_words

from ..layout import AnyMesh, Layout, Placement


def sharding_of(x: object) -> NamedSharding | None:
    """How `x` lies on a mesh, as far as can be seen from here."""
    sharding = (
        jax.typeof(x).sharding
        if isinstance(x, Tracer)
        else getattr(x, "sharding", None)
    )
    on_mesh = isinstance(sharding, NamedSharding) and not sharding.mesh.empty
    return sharding if on_mesh else None


def _member_axes(sharding: NamedSharding, axis: int | None) -> tuple[AxisName, ...]:
    spec = tuple(sharding.spec)
    entry = spec[axis] if axis is not None and axis < len(spec) else None
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _describe(mesh: AnyMesh) -> str:
    text = f"{dict(mesh.shape)} ({', '.join(t.name for t in mesh.axis_types)})"
    if isinstance(mesh, Mesh):
        text += f" on devices {mesh.device_ids.ravel().tolist()}"
    return text


def _same(a: AnyMesh, b: AnyMesh) -> bool:
    concrete = all(isinstance(mesh, Mesh) for mesh in (a, b))
    return a == b if concrete else a.abstract_mesh == b.abstract_mesh


def _check_context(mesh: AnyMesh) -> None:
    current = jax.sharding.get_abstract_mesh()
    if not current.empty and current.size != mesh.size:
        raise ValueError(
            f"`mesh` is {_describe(mesh)}, but `jax.set_mesh` has chosen "
            f"{_describe(current)}.\nPass that mesh, or make the call outside its "
            "context."
        )


def choose(
    mesh: AnyMesh | None, inputs: Iterable[tuple[str, NamedSharding | None, int | None]]
) -> Placement | None:
    """The placement for inputs given by name, sharding and member axis."""
    if mesh_is_hidden() or jax.sharding.get_abstract_mesh().manual_axes:
        return None  # The enclosing ensemble or shard_map has chosen the device.
    placed = [(name, s, axis) for name, s, axis in inputs if s is not None]
    lying = next(filter(None, (_member_axes(s, axis) for _, s, axis in placed)), ())
    if mesh is not None:
        _check_context(mesh)
        for name, sharding, _ in placed:
            if not _same(sharding.mesh, mesh):
                raise ValueError(
                    f"{name} is on the mesh {_describe(sharding.mesh)}, but `mesh` is "
                    f"{_describe(mesh)}.\nMove it with `jax.device_put(x, "
                    "jax.NamedSharding(mesh, jax.P()))`, or leave `mesh` out to run "
                    "where the inputs are."
                )
        # With the inputs' own axes first, each device already holds its members.
        return Placement(
            mesh, (*lying, *(a for a in mesh.axis_names if a not in lying))
        )
    if not placed:
        return None
    mesh = next(
        (s for _, s, axis in placed if _member_axes(s, axis)), placed[0][1]
    ).mesh
    if mesh.manual_axes:
        return None
    # On an Explicit mesh the sharding is part of the result's type, which follows vmap.
    may_shard = bool(lying) or AxisType.Explicit not in mesh.axis_types
    return Placement(mesh, lying or tuple(mesh.axis_names), may_shard)


def context(
    placement: Placement | None, operands: Sequence[Array]
) -> AbstractContextManager[object]:
    """What an eager call needs around it, so that JAX knows the devices."""
    if placement is None or not trace_state_clean():
        return nullcontext()
    if not jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    if isinstance(placement.mesh, Mesh):
        # On finding a NaN, JAX runs each equation alone, and a type holds no devices.
        debugging = jax.debug_nans.value or jax.debug_infs.value
        return jax.set_mesh(placement.mesh) if debugging else nullcontext()
    if not any(map(sharding_of, operands)):
        raise ValueError(
            "`mesh` is an AbstractMesh, and nothing says which devices it stands for.\n"
            "Pass a jax.sharding.Mesh, or make the call under `jax.set_mesh`."
        )
    return nullcontext()


def constrain(x: Array, placement: Placement, size: int, mapped: bool) -> Array:
    """Lay `x` out as the ensemble's operands and results are."""
    mesh = placement.mesh
    if x.dtype == jax.dtypes.float0:  # An integer's tangent is no device array.
        return x
    sharding = NamedSharding(mesh, placement.spec(size, mapped))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if not placement.is_typed:
            return jax.lax.with_sharding_constraint(x, sharding)
        x = jax.sharding.reshard(x, placement.typed(size, mapped))
        # A type holds no devices, so an enclosing jit has to learn them from here.
        return _pin(sharding)(x) if isinstance(mesh, Mesh) else x


@functools.lru_cache(maxsize=64)
def _pin(sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda x: x, out_shardings=sharding)


def without_sharded_types(
    f: Callable[..., list[Array]], layout: Layout
) -> Callable[..., list[Array]]:
    """Run `f`, the vmap of a member that was traced with no mesh, on Auto axes."""
    placement = layout.placement
    if placement is None or not placement.is_typed:
        return f
    mesh = placement.mesh.abstract_mesh
    types = [placement.typed(layout.size, mapped) for mapped in layout.out_mapped]
    auto = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=types)

    def placed(*args: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return cast(list[Array], auto(*args))

    return placed


def put(x: Array, placement: Placement | None) -> Array:
    """Copy a closed-over NumPy array explicitly, as no transfer guard forbids."""
    if isinstance(x, Array | jax.Ref):
        return x
    if placement is None:
        return jax.device_put(x)
    mesh = placement.mesh
    is_here = isinstance(mesh, Mesh) and not mesh.is_multi_process
    return jax.device_put(x, NamedSharding(mesh, jax.P())) if is_here else x


def release(arrays: Sequence[Array], placement: Placement) -> list[Array]:
    """Copy to the mesh the arrays that are pinned to one device: jit refuses those."""
    if not isinstance(placement.mesh, Mesh):
        return list(arrays)
    everywhere = NamedSharding(placement.mesh, jax.sharding.PartitionSpec())

    def pinned(x: Array) -> bool:
        concrete = isinstance(x, jax.Array) and not isinstance(x, Tracer)
        return concrete and x.committed and sharding_of(x) is None

    def moved(x: Array) -> Array:
        if everywhere.is_fully_addressable or not x.is_fully_addressable:
            return jax.device_put(x, everywhere)
        # No copy can go to another host, which has its own. jit takes NumPy's arrays.
        with jax.core.eval_context():  # pyright: ignore
            return on_words(jax.device_get, x)

    return [moved(x) if pinned(x) else x for x in arrays]
