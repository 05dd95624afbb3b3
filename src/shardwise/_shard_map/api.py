"""The public `shard_map`."""

import functools
from collections.abc import Callable, Hashable, Set
from typing import Any

import jax
from jax.api_util import debug_info
from jax.core import ShapedArray
from jax.ref import AbstractRef
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from shardwise import _compat

from . import routes
from .call import Call, split_arguments
from .specs import Layout


def shard_map(
    f: Callable | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = _compat.Infer,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Set[Hashable] = frozenset(),
    check_vma: bool = True,
    check_rep: bool | None = None,
) -> Callable:
    """Map `f` over the shards of its arguments, as `jax.shard_map` does.

    `f` may be any JAX code that works on one device: it needs no `lax.pcast`, and
    may close over sharded arrays or call `jax.pmap`.

    Args:
        f: The function that each shard runs. Leave it out to get a decorator.
        out_specs: A prefix tree of `PartitionSpec`s that says how to join the
            shards' outputs. Leaving out a mesh axis promises that an output is
            equal along it.
        in_specs: A prefix tree of `PartitionSpec`s that says how to split the
            positional arguments; `None` passes a subtree untraced. On an Explicit
            mesh the default reads it from the arguments' types. Keyword arguments
            and leaves that are not arrays reach every shard unchanged.
        mesh: The mesh, by default that of `jax.set_mesh`.
        axis_names: The mesh axes to map over, by default all. The compiler
            partitions along the others.
        check_vma: Whether to check the promise of `out_specs`, and that every
            shard reaches each collective.
        check_rep: The older name of `check_vma`.

    Returns:
        The mapped function.
    """
    check = check_vma if check_rep is None else check_rep and check_vma
    options = {"in_specs": in_specs, "out_specs": out_specs, "axis_names": axis_names}
    if f is None:
        return functools.partial(shard_map, mesh=mesh, check_vma=check, **options)
    if not callable(f):
        raise TypeError(
            f"shard_map requires a callable for its first argument, but got {f!r}."
        )

    @functools.wraps(f, updated=())
    def mapped(*args, **kwargs):
        layout = _layout(mesh, axis_names, in_specs is _compat.Infer)

        def describe() -> Call:
            inputs = split_arguments(args, kwargs, in_specs, layout)
            origin = debug_info("shard_map", f, args, kwargs)
            return Call(f, inputs, out_specs, layout, check, origin)

        if _is_for_jax_alone((in_specs, out_specs), args):
            bound = functools.partial(f, **kwargs) if kwargs else f
            by_jax = jax.shard_map(bound, mesh=mesh, check_vma=check, **options)
            may_sum = check and _compat.casts_are_automatic()
            return routes.run_as_jax_does(
                functools.partial(by_jax, *args), layout, describe if may_sum else None
            )
        call = describe()
        call.check_ports(call.inputs)
        return routes.run(call)

    return mapped


def _layout(mesh: Any, axis_names: Set, infer: bool) -> Layout:
    if _compat.mesh_is_hidden():
        raise routes.NestedCall
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes and getattr(mesh, "shape", None) == ambient.shape:
        mesh = ambient  # A nested call may name the outer call's mesh again.
    return Layout(*_compat.resolve_mesh(mesh, axis_names, infer))


def _is_for_jax_alone(specs: Any, args: tuple) -> bool:
    """Whether a call depends on pending reductions, custom types or manual casts."""
    if not _compat.casts_are_automatic():
        return True
    avals = [x.aval for x in jax.tree.leaves(args) if hasattr(x, "aval")]
    if not all(isinstance(aval, ShapedArray | AbstractRef) for aval in avals):
        return True
    return any(
        spec.unreduced or spec.reduced
        if isinstance(spec, PartitionSpec)
        else hasattr(spec, "to_lo")
        for spec in [*jax.tree.leaves(specs), *(aval.sharding.spec for aval in avals)]
    )
