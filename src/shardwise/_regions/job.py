"""What a front end asks for: one member's jaxpr, mapped over an axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var

from shardwise._compiler.cpu import Meter
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.types import AxisName

from .verdicts import Sites

BACKENDS = ("auto", "lanes", "xla")


class MapJob(NamedTuple):
    """A jaxpr, and how it is mapped. A member that fails raises, unless told otherwise.

    Attributes:
        jaxpr: One member.
        size: The member count, over all devices.
        mapped: Which inputs have a leading member axis. The others are shared.
        out_mapped: The same for the results.
        axis: The name by which the member's collectives refer to the members.
        backend: One of `BACKENDS`.
        recompute: Compute large values again, rather than pass them between kernels.
        record: Instead of raising, set the last result for members that fail.
        sites: If given, instead of raising, make the last result a `Verdict`'s row.
            With `record` too, it is each member's row of faults.
        meter: Where the job shows its progress.
    """

    jaxpr: ClosedJaxpr
    size: int
    mapped: Mask
    out_mapped: Mask
    axis: AxisName
    backend: str = "auto"
    recompute: bool = False
    record: bool = False
    sites: Sites | None = None
    meter: Meter | None = None

    def as_vmap(self) -> Callable[..., list[jax.Array]]:
        """The job as plain JAX code."""
        return vmapped(self.jaxpr, self.mapped, self.out_mapped, self.size, self.axis)


class MapPrimitive(Primitive):
    """A front end's primitive, whose equations each run the job `job(**params)`.

    Inside a member, such an equation hides the axis that it binds and has its own plan.
    `restate(job, **params)` gives the parameters of an equation that is the same but
    for the `jaxpr`, `out_mapped`, `record`, `sites` and `meter` of another job.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        job: Callable[..., MapJob],
        restate: Callable[..., dict[str, object]],
    ):
        super().__init__(name)
        self.job, self.restate = job, restate


def job_of(eqn: JaxprEqn) -> MapJob | None:
    """The job that `eqn` runs, if it maps a jaxpr over an axis."""
    primitive = eqn.primitive
    return primitive.job(**eqn.params) if isinstance(primitive, MapPrimitive) else None


def with_job(eqn: JaxprEqn, job: MapJob, outvars: Sequence[Var]) -> JaxprEqn:
    """`eqn`, which maps a jaxpr over an axis, as it would be for `job`."""
    assert isinstance(eqn.primitive, MapPrimitive)
    params = eqn.primitive.restate(job, **eqn.params)
    return eqn.replace(params=params, outvars=list(outvars))


def vmapped(
    jaxpr: ClosedJaxpr, mapped: Mask, out_mapped: Mask, size: int, axis: AxisName = None
) -> Callable[..., list[jax.Array]]:
    """`jax.vmap` of a jaxpr."""
    return jax.vmap(
        lambda *args: run_jaxpr(jaxpr, *args),
        in_axes=tuple(0 if bit else None for bit in mapped),
        out_axes=[0 if bit else None for bit in out_mapped],
        axis_size=size,
        axis_name=axis,
    )
