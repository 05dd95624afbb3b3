"""JAX's private names and version differences, for tracing and `shard_map`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, sharding_impls, source_info_util, util
from jax._src import linear_util as lu
from jax._src import mesh as mesh_lib
from jax._src import shard_map as shard_map_lib
from jax._src.dtypes import canonicalize_value
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import parallel
from jax._src.tree_util import prefix_errors
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
)
from jax.ref import AbstractRef

__all__ = ["ClosedJaxpr", "ad", "batching", "pe", "prefix_errors"]

Infer: Any = shard_map_lib.Infer
JaxprEqnContext = core.JaxprEqnContext
bind_axes = core.extend_axis_env_nd
cached_per_config = util.cache()
concrete_mesh = mesh_lib.get_concrete_mesh
manual_part_of_spec = shard_map_lib._manual_spec
mesh_of_arguments = shard_map_lib.get_mesh_from_args
no_source = source_info_util.new_source_info
psum_invariant_p = parallel.psum_invariant_p
pvary_p = core.pvary_p
type_checks = core.custom_typechecks

# `checkpoint_name(x, CAST + axis)` records a `lax.pcast(x, axis, to="varying")`.
CAST = "varying along "


class _HiddenMesh(mesh_lib.AbstractMesh):
    """An empty mesh that shows its manual axes to `lax.pcast` alone.

    Seeing them, the cast returns its operand unchanged. That operand matters to
    gradients, so it is read from the cast's frame and marked in the trace.
    """

    hidden_axes: tuple

    @property
    def manual_axes(self) -> tuple:  # pyright: ignore[reportIncompatibleVariableOverride]
        frame: Any = inspect.currentframe()
        cast = frame.f_back.f_back  # It asks from within a generator expression.
        if cast is None or cast.f_code is not core.pvary.__code__:
            return ()
        for axis in cast.f_locals["axes"]:
            checkpoint_name(cast.f_locals["x"], f"{CAST}{axis}")
        return self.hidden_axes


@functools.cache
def _hidden_mesh(axes: tuple) -> _HiddenMesh:
    mesh = object.__new__(_HiddenMesh)
    for name in ("axis_sizes", "axis_names", "axis_types", "abstract_device", "size"):
        object.__setattr__(mesh, name, getattr(mesh_lib.empty_abstract_mesh, name))
    object.__setattr__(mesh, "hidden_axes", axes)
    return mesh


def without_devices() -> contextlib.AbstractContextManager:
    """Clear the concrete mesh that `jax.set_mesh` installed."""
    return sharding_impls._internal_use_concrete_mesh(mesh_lib.empty_concrete_mesh)


@contextlib.contextmanager
def without_mesh(manual_axes: Sequence) -> Iterator[None]:
    """Hide the ambient mesh and switch off varying-axis types."""
    with (
        jax.sharding.use_abstract_mesh(_hidden_mesh(tuple(manual_axes))),
        without_devices(),
        config._check_vma(False),
    ):
        yield


def mesh_is_hidden() -> bool:
    """Whether this is running under `without_mesh`."""
    return isinstance(jax.sharding.get_abstract_mesh(), _HiddenMesh)


def types_track_variance() -> bool:
    """Whether this is running inside a `jax.shard_map` whose checks are on."""
    return config._check_vma.value


def casts_are_automatic() -> bool:
    """False if the user has asked JAX to insert no `pcast` of its own."""
    return config.auto_pcast.value


def resolve_mesh(mesh: Any, axis_names: Any, infer: bool) -> tuple[Any, frozenset]:
    """The mesh and newly manual axes that `jax.shard_map` would use, or its error."""
    specs = Infer if infer else ()
    mesh, axes = shard_map_lib._shmap_checks(mesh, axis_names, specs, (), False)
    return mesh, axes - set(mesh.manual_axes)


def is_eager() -> bool:
    """Whether operations run at once, perhaps under `grad` or `vmap`."""
    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return not any(isinstance(trace, pe.DynamicJaxprTrace) for trace in traces)


def stage(fn: Callable, avals: Sequence, origin: Any) -> ClosedJaxpr:
    """Trace a function of flat arguments. `origin` is JAX's debug information."""
    wrapped = lu.wrap_init(fn, debug_info=origin.with_unknown_names())
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return ClosedJaxpr(jaxpr, consts)


def lift_consts(closed: ClosedJaxpr) -> tuple[Jaxpr, list]:
    """A jaxpr that takes its constants as leading arguments, and those constants."""
    return pe.convert_constvars_jaxpr(closed.jaxpr), list(closed.consts)


def inline(jaxpr: Jaxpr, args: Sequence) -> list:
    """Evaluate a jaxpr. While staging, copy its equations, which is much quicker."""
    trace: Any = core.trace_ctx.trace
    has_refs = any(isinstance(var.aval, AbstractRef) for var in jaxpr.invars)
    is_staging = type(trace) is pe.DynamicJaxprTrace and not trace.requires_low
    if has_refs or jaxpr.is_high or not is_staging:
        return core.eval_jaxpr(jaxpr, (), *args)
    here = source_info_util.current()
    tracers = [trace.to_jaxpr_tracer(canonicalize_value(x), here) for x in args]
    values = dict(zip(jaxpr.invars, tracers, strict=True))

    def read(atom):
        if isinstance(atom, core.Literal):
            return pe.DynamicJaxprTracer(trace, atom.aval, atom, here)
        return values[atom]

    for eqn in jaxpr.eqns:
        names = here.name_stack + eqn.source_info.name_stack
        results = trace.emit_eqn(
            [read(atom) for atom in eqn.invars],
            [var.aval for var in eqn.outvars],
            eqn.primitive,
            eqn.params,
            eqn.effects,
            eqn.source_info.replace(name_stack=names),
            eqn.ctx,
        )
        values.update(zip(eqn.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]


def transforms_of(eqn: JaxprEqn) -> list[str]:
    """The transformations, such as "jvp" and "transpose", that made an equation."""
    stack = eqn.source_info.name_stack.stack
    return [s.name for s in stack if isinstance(s, source_info_util.Transform)]


def without_mesh_axis(axis_data: Any) -> Any:
    """The description of a vmapped axis, less the mesh axis that it is split over."""
    return dataclasses.replace(axis_data, spmd_name=None, _ema=None)
