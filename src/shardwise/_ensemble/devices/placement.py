"""Choose the devices for an ensemble, and put arrays on them."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.core
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding

from shardwise._compat import mesh_is_hidden, trace_state_clean
from shardwise._regions import on_words

from ..layout import Layout, Placement


def sharding_of(x: Any) -> NamedSharding | None:
    """How `x` lies on a mesh, as far as can be seen from here."""
    sharding = (
        jax.typeof(x).sharding
        if isinstance(x, Tracer)
        else getattr(x, "sharding", None)
    )
    on_mesh = isinstance(sharding, NamedSharding) and not sharding.mesh.empty
    return sharding if on_mesh else None


def _member_axes(sharding: NamedSharding, axis: int | None) -> tuple[Hashable, ...]:
    spec = tuple(sharding.spec)
    entry = spec[axis] if axis is not None and axis < len(spec) else None
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _describe(mesh: Any) -> str:
    text = f"{dict(mesh.shape)} ({', '.join(t.name for t in mesh.axis_types)})"
    if isinstance(mesh, jax.sharding.Mesh):
        text += f" on devices {mesh.device_ids.ravel().tolist()}"
    return text


def _same(a: Any, b: Any) -> bool:
    concrete = all(isinstance(mesh, jax.sharding.Mesh) for mesh in (a, b))
    return a == b if concrete else a.abstract_mesh == b.abstract_mesh


def _check_context(mesh: Any) -> None:
    current = jax.sharding.get_abstract_mesh()
    if not current.empty and current.size != mesh.size:
        raise ValueError(
            f"`mesh` is {_describe(mesh)}, but `jax.set_mesh` has chosen "
            f"{_describe(current)}.\nPass that mesh, or make the call outside its "
            "context."
        )


def choose(
    mesh: Any, inputs: Iterable[tuple[str, NamedSharding | None, int | None]]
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
    placement: Placement | None, operands: Sequence[Any]
) -> AbstractContextManager[Any]:
    """What an eager call needs around it, so that JAX knows the devices."""
    if placement is None or not trace_state_clean():
        return nullcontext()
    if not jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    if isinstance(placement.mesh, jax.sharding.Mesh):
        # On finding a NaN, JAX runs each equation alone, and a type holds no devices.
        config: Any = jax.config
        debugging = config.jax_debug_nans or config.jax_debug_infs
        return jax.set_mesh(placement.mesh) if debugging else nullcontext()
    if not any(map(sharding_of, operands)):
        raise ValueError(
            "`mesh` is an AbstractMesh, and nothing says which devices it stands for.\n"
            "Pass a jax.sharding.Mesh, or make the call under `jax.set_mesh`."
        )
    return nullcontext()


def constrain(x: Any, placement: Placement, size: int, mapped: bool) -> Any:
    """Lay `x` out as the ensemble's operands and results are."""
    mesh = placement.mesh
    if x.dtype == jax.dtypes.float0:
        return x
    sharding = NamedSharding(mesh, placement.spec(size, mapped))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if not placement.is_typed:
            return jax.lax.with_sharding_constraint(x, sharding)
        x = jax.sharding.reshard(x, placement.typed(size, mapped))
        # A type holds no devices, so an enclosing jit has to learn them from here.
        return _pin(sharding)(x) if isinstance(mesh, jax.sharding.Mesh) else x


@functools.lru_cache(maxsize=64)
def _pin(sharding: NamedSharding) -> Any:
    return jax.jit(lambda x: x, out_shardings=sharding)


def without_sharded_types(f: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    """Run `f`, the vmap of a member that was traced with no mesh, on Auto axes."""
    placement = layout.placement
    if placement is None or not placement.is_typed:
        return f
    mesh = placement.mesh.abstract_mesh
    types = [placement.typed(layout.size, mapped) for mapped in layout.out_mapped]
    auto: Any = jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=types)

    def placed(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return auto(*args)

    return placed


def release(arrays: Sequence[Any], placement: Placement) -> list[Any]:
    """Copy to the mesh the arrays that are pinned to one device: jit refuses those."""
    if not isinstance(placement.mesh, jax.sharding.Mesh):
        return list(arrays)
    everywhere = NamedSharding(placement.mesh, jax.sharding.PartitionSpec())

    def pinned(x: Any) -> bool:
        concrete = isinstance(x, jax.Array) and not isinstance(x, Tracer)
        return concrete and x.committed and sharding_of(x) is None

    def moved(x: jax.Array) -> jax.Array:
        if everywhere.is_fully_addressable or not x.is_fully_addressable:
            return jax.device_put(x, everywhere)
        # No copy can go to another host, which has its own. jit takes NumPy's arrays.
        with jax.core.eval_context():  # pyright: ignore
            return on_words(jax.device_get, x)

    return [moved(x) if pinned(x) else x for x in arrays]
