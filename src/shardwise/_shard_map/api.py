"""The public `shard_map`."""

import functools
from collections.abc import Callable, Hashable, Set

import jax
from jax.api_util import debug_info
from jax.sharding import AbstractMesh, Mesh

from shardwise import _compat
from shardwise._jaxpr.types import PyTree

from . import routes
from .call.arguments import split_arguments
from .call.mapped_call import MappedCall
from .call.specs import ManualMesh, NestedCall
from .traces.jax_alone import is_for_jax_alone, refuse_implicit_sums


def shard_map(
    f: Callable[..., PyTree] | None = None,
    /,
    *,
    out_specs: PyTree,
    in_specs: PyTree = _compat.Infer,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Set[Hashable] = frozenset(),
    check_vma: bool = True,
    check_rep: bool | None = None,
) -> Callable[..., PyTree]:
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
    def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        manual = _manual_mesh(mesh, axis_names, in_specs is _compat.Infer)

        def describe() -> MappedCall:
            inputs = split_arguments(args, kwargs, in_specs, manual)
            origin = debug_info("shard_map", f, args, kwargs)
            return MappedCall(f, inputs, out_specs, manual, check, origin)

        if is_for_jax_alone((in_specs, out_specs), args):
            bound = functools.partial(f, **kwargs) if kwargs else f
            by_jax = jax.shard_map(bound, mesh=mesh, check_vma=check, **options)
            if check and _compat.casts_are_automatic():
                refuse_implicit_sums(lambda: by_jax(*args), describe, manual.split_axes)
            return by_jax(*args)
        call = describe()
        call.check_ports(call.inputs)
        return routes.run(call)

    return mapped


def _manual_mesh(
    mesh: Mesh | AbstractMesh | None, axis_names: Set[Hashable], infer: bool
) -> ManualMesh:
    if _compat.mesh_is_hidden():
        raise NestedCall
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes and getattr(mesh, "shape", None) == ambient.shape:
        mesh = ambient  # A nested call may name the outer call's mesh again.
    return ManualMesh(*_compat.resolve_mesh(mesh, axis_names, infer))
