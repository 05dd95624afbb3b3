"""The calls that XLA makes of the handler: kernels, and the marks between them."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jax.typing import ArrayLike

from shardwise import _compat
from shardwise._jaxpr.masks import invert, merge
from shardwise._jaxpr.types import Aval, plain_type

from . import abi, loader
from .target import unsupported_platform


class Meter(NamedTuple):
    """Where some work shows its progress.

    Attributes:
        name: The label of a bar, or the name by which somebody follows the work.
        worth: What the work adds, on all devices together. A whole bar is 1.
        ends: Whether the bar ends with this work.
    """

    name: str
    worth: float = 1.0
    ends: bool = True


def meter_for(progress: object, name: str) -> Meter | None:
    """The meter that a user's `progress` asks for. `name` is their function's."""
    if not isinstance(progress, bool | np.bool_ | str):
        raise TypeError(
            f"`progress` must be True, False or a label, but it is {progress!r}.\n"
            "Pass True for a bar with the function's name."
        )
    return Meter(progress if isinstance(progress, str) else name) if progress else None


def local_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many of this process's devices run a program."""
    devices = _compat.devices_of(ctx)
    return min(devices, jax.local_device_count(backend="cpu")) if devices > 1 else 1


def _operand(
    ctx: mlir.LoweringRuleContext, launch: bytes, meter: Meter | None
) -> np.ndarray:
    """An `abi.Launch`. It is an operand, so that all member counts share one code."""
    complete = abi.Launch.from_buffer_copy(launch)
    complete.devices = devices = local_devices(ctx)
    if meter:
        complete.meter = loader.loader().watcher.bars.number(meter.name)
        complete.worth = meter.worth / devices
    return np.frombuffer(bytes(complete), np.int32)


# Kernels

kernel_p = Primitive("cpu_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(_compat.apply_primitive, kernel_p))
kernel_p.def_abstract_eval(lambda *_, types, **params: list(types))


def call_kernel(
    code: str,
    launch: bytes,
    nanoseconds: float,
    operands: Sequence[ArrayLike],
    types: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    avals = tuple(ShapedArray(x.shape, x.dtype) for x in types)
    params = {"code": code, "launch": launch, "nanoseconds": nanoseconds}
    return kernel_p.bind(*operands, **params, types=avals, meter=None)


def _call(
    ctx: mlir.LoweringRuleContext,
    rule: Callable[..., object],
    args: Sequence[mlir.ir.Value],
    launch: np.ndarray,
    **attributes: str,
) -> Sequence[mlir.ir.Value]:
    ctx = ctx.replace(avals_in=[*ctx.avals_in, ShapedArray(launch.shape, launch.dtype)])
    results = rule(ctx, *args, mlir.ir_constant(launch), **attributes)
    return cast(Sequence[mlir.ir.Value], results)


def _lower_kernel(
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    code: str,
    launch: bytes,
    meter: Meter | None,
    **_: object,
) -> Sequence[mlir.ir.Value]:
    rule = jax.ffi.ffi_lowering(loader.TARGET)
    return _call(ctx, rule, args, _operand(ctx, launch, meter), code=code)


mlir.register_lowering(kernel_p, _lower_kernel)

# Marks, each named for its handler in `control.ll`

_DEVICES = "shardwise.devices"

mark_p = Primitive("cpu_mark")
mark_p.multiple_results = True


@mark_p.def_abstract_eval
def _mark_types(*avals: Aval, name: str, meter: Meter | None) -> list[Aval]:
    return list(avals) if name == "gather" else []


def _mark_on_each(devices: int, *args: Array, **params: object) -> list[Array]:
    """XLA cannot partition a mark. It waits for one element of each operand."""
    mesh = AbstractMesh((devices,), (_DEVICES,), (AxisType.Auto,))
    with _compat.no_mesh():
        corners = [
            x[(slice(1),) * x.ndim] for x in args if x.dtype != jax.dtypes.float0
        ]

    # Shardy would dissolve a `shard_map` that splits nothing.
    def mark(split: ArrayLike, corners: list[Array]) -> ArrayLike:
        mark_p.bind(*corners, **params)
        return split

    specs = PartitionSpec(_DEVICES), PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        jax.shard_map(
            mark, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
        )(np.zeros(devices, np.int32), corners)
    return []


def _lower_mark(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, name: str, meter: Meter | None
) -> Sequence[mlir.ir.Value]:
    passed = args[: len(ctx.avals_out)]
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    if platforms != ("cpu",) or _compat.is_for_export(ctx) or unsupported_platform():
        return passed
    devices, manual = (
        _compat.devices_of(ctx),
        math.prod(_compat.manual_axes(ctx).values()),
    )
    if devices > manual:
        if manual == 1 and not passed:
            plain = ctx.replace(avals_in=list(map(plain_type, ctx.avals_in)))
            mark = functools.partial(_mark_on_each, devices, name=name, meter=meter)
            mlir.lower_fun(mark)(plain, *args)
        return passed
    loader.loader()
    rule = jax.ffi.ffi_lowering(
        f"shardwise_{name}",
        operand_output_aliases={k: k for k in range(len(passed))},
        has_side_effect=True,
    )
    return _call(ctx, rule, args, _operand(ctx, bytes(abi.Launch()), meter))


def _keep(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn]:
    # Newer JAX passes the liveness of references before the equation.
    eqn = cast(JaxprEqn, rest[-1])
    return [True] * len(eqn.invars), eqn


# An effect of JAX's would keep a mark too, but could change how its call is dispatched.
pe.dce_rules[mark_p] = _keep
mlir.register_lowering(mark_p, _lower_mark)


def gather(values: Sequence[Array]) -> list[Array]:
    """`values`, once every device of this process has come with its own.

    A device can be stopped only with all others, so those that finish early wait here.
    """
    real = [jax.typeof(x).dtype != jax.dtypes.float0 for x in values]
    passed = mark_p.bind(*compress(values, real), name="gather", meter=None)
    return merge(real, compress(values, invert(real)), passed)
