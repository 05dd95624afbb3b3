"""Trace a function with the mesh hidden, and lift out what it closes over."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import jax
from jax.extend.core import DebugInfo, Jaxpr

from shardwise import _compat

from ..types import Aval, AxisName, PyTree
from .cleaning import clean, needs_cleaning


def trace(
    fn: Callable[..., Sequence[object]],
    avals: Sequence[Aval],
    axis_sizes: Mapping[AxisName, int],
    origin: DebugInfo,
    names: tuple[str, ...] | None = None,
) -> tuple[Jaxpr, list[jax.Array]]:
    """Trace `fn` as if on one device, with `axis_sizes` bound for collectives.

    Returns a jaxpr and the arrays that `fn` closed over, which the jaxpr takes
    before its other arguments. `origin` is JAX's debug information for `fn`, and
    `names` are what a tracer's errors call the arguments.
    """
    with (
        _compat.without_mesh(tuple(axis_sizes)),
        _compat.extend_axis_env_nd(list(axis_sizes.items())),
        jax.disable_jit(False),
    ):
        jaxpr, consts = _compat.lift_consts(_compat.stage(fn, avals, origin, names))
        if not needs_cleaning(jaxpr):
            return jaxpr, consts
        jaxpr, more_consts = _compat.lift_consts(clean(jaxpr))
        return jaxpr, more_consts + consts


def struct(aval: Aval, shape: Sequence[int] | None = None) -> jax.ShapeDtypeStruct:
    """The type of `aval` without its mesh, and with another shape if one is given."""
    shape = aval.shape if shape is None else tuple(shape)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def retrace(
    f: Callable[..., PyTree], avals: Iterable[object], axis: AxisName, size: int
) -> _compat.ClosedJaxpr:
    """Trace a function of our own, made of jaxprs that `trace` has cleaned already."""
    types = [struct(cast(Aval, aval)) for aval in avals]
    with _compat.no_mesh():
        return jax.make_jaxpr(f, axis_env=[(axis, size)])(*types)
