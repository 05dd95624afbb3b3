"""The call that `jit` stages. It is JAX's `jit` in all but its lowering.

So vmap and autodiff rewrite the program inside it as they would anyway, and every table
of calls sees through it. The program is planned last, when nothing more can change it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from shardwise import _compat, _compiler
from shardwise._compiler.cpu import Meter
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import equations
from shardwise._jaxpr.sources import declare
from shardwise._jaxpr.types import plain_type
from shardwise._regions.run.metering import metered, with_meter

from .meshes import needs_mesh, off_mesh
from .plan import Part, ProgramPlan, Route, plan_program

_WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


class Flavour(NamedTuple):
    """What `jit` takes and `jax.jit` does not. JAX's rules pass on no parameter."""

    meter: Meter | None = None
    lanes: bool = False  # Whether a GPU may get kernels.


FLAVOURS: dict[Primitive, Flavour] = {}


def _platform(ctx: mlir.LoweringRuleContext) -> str:
    return " and ".join(ctx.platforms or ctx.module_context.platforms)


def _has_64_bits(closed: ClosedJaxpr) -> bool:
    atoms = (x for eqn in equations(closed.jaxpr) for x in (*eqn.invars, *eqn.outvars))
    return any(getattr(x.aval, "dtype", None) in _WIDE for x in atoms)


def _obstacle(
    ctx: mlir.LoweringRuleContext, closed: ClosedJaxpr, platform: str
) -> str | None:
    """Why a program can have no kernels in this lowering."""
    if platform not in ("cpu", "cuda"):
        return f"lanes are for a CPU or an NVIDIA GPU, and this is for {platform}"
    assert ctx.primitive is not None
    if platform == "cuda" and not FLAVOURS[ctx.primitive].lanes:
        return 'a GPU gets kernels only with backend="lanes"'
    if _compat.is_for_export(ctx) or ctx.dim_var_values:
        return "an exported program must run without shardwise, on any CPU"
    devices = _compat.devices_of(ctx) // math.prod(_compat.manual_axes(ctx).values())
    if devices > 1:
        return f"XLA splits it over {devices} devices, and cannot split a kernel"
    if not jax.enable_x64.value and _has_64_bits(closed):
        return "it has 64-bit types, but `jax_enable_x64` is off as it is compiled"
    if (eqn := needs_mesh(closed)) is not None:
        return f"its `{eqn.primitive.name}` needs its mesh"
    return None


@contextlib.contextmanager
def _as_on_one_device(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    axes = list(_compat.manual_axes(ctx).items())
    with (
        _compat.no_mesh(),
        _compat.extend_axis_env_nd(axes),
        # The user's function passed these checks before it was cut up.
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
    ):
        yield


def plan_in(ctx: mlir.LoweringRuleContext, closed: ClosedJaxpr) -> ProgramPlan:
    """The plan of a program, for the devices that it is being lowered for."""
    platform = _compiler.kernel_platform(_platform(ctx))
    if (reason := _obstacle(ctx, closed, platform)) is not None:
        run = functools.partial(run_jaxpr, closed)
        return ProgramPlan(run, (), [Part(Route.XLA, reason)], ())
    with _as_on_one_device(ctx):
        return plan_program(off_mesh(closed), gpu=platform == "cuda")


def _lower(
    flavour: Flavour,
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    jaxpr: ClosedJaxpr,
    **_: object,
) -> Sequence[mlir.ir.Value]:
    plan, meter = plan_in(ctx, jaxpr), flavour.meter
    if not plan.gains:
        if meter and not ctx.dim_var_values:
            jaxpr = with_meter(jaxpr, meter)
        return _compat.lower_in_place(ctx, jaxpr, args)
    plain = ctx.replace(avals_in=list(map(plain_type, ctx.avals_in)))
    settings = _compiler.settings_for(_platform(ctx))
    with _as_on_one_device(ctx), _compiler.settings(settings):
        results = mlir.lower_fun(functools.partial(metered, meter, plan.run))(
            plain, *args
        )
    ctx.tokens_out = plain.tokens_out
    return results


@functools.cache
def primitive_for(flavour: Flavour) -> Primitive:
    primitive, lower = _compat.like_jit(), functools.partial(_lower, flavour)
    declare(primitive)
    FLAVOURS[primitive] = flavour
    # A cached lowering would be a function of its own, with other locations than jit's.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive
