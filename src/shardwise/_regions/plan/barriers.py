"""The equations at which a region of ordinary work has to end."""

from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise import _compiler
from shardwise._jaxpr.control import CONTROL_FLOW, callee
from shardwise._jaxpr.nesting import variables
from shardwise._jaxpr.sources import source_line
from shardwise._jaxpr.types import AxisName

from ..analysis.callbacks import calls_host
from ..analysis.guards import holds_guard
from ..analysis.hazards import skips_a_loop
from ..analysis.pools import POOLS
from ..analysis.products import TOO_LARGE, large_product_in
from ..analysis.variation import collectives_in
from .calls import by_platform
from .checks import fault_p


class Policy(NamedTuple):
    """What a plan depends on, besides the member.

    Attributes:
        axis: The members' axis name.
        insist: Use lanes even where XLA would be faster.
        xla: If set, why nothing may use lanes.
        recompute: Compute large values again, rather than pass them between regions.
        expose: Keep each `error_if` out of kernels, so what it passes stays shared.
        ragged: Only some members get here, so each that does has its own effects.
        cpu: Whether the program is for a CPU alone.
        gpu: Whether its kernels are for a GPU.
    """

    axis: AxisName
    insist: bool = False
    xla: str | None = None
    recompute: bool = False
    expose: bool = False
    ragged: bool = False
    cpu: bool = False
    gpu: bool = False

    @property
    def runs_effects(self) -> bool:
        """Whether kernels can make callbacks by themselves. A GPU's cannot."""
        return self.cpu and not self.xla


def cuts(eqn: JaxprEqn, axis: AxisName, backend: str) -> bool:
    """Whether a kernel would have to end at `eqn`."""
    return is_barrier(eqn, Policy(axis, backend == "lanes"))


def is_barrier(eqn: JaxprEqn, policy: Policy) -> bool:
    """Whether `eqn` holds a collective, or something that lanes cannot run."""
    if collectives_in(eqn, policy.axis) or eqn.primitive is fault_p:
        return True
    if (policy.xla or policy.expose) and opens(eqn) and holds_guard(eqn):
        return True
    if policy.xla:  # vmap would run these for members that do not reach them.
        return calls_host(eqn) or (opens(eqn) and skips_a_loop(eqn))
    return obstacle(eqn, policy) is not None


def obstacle(eqn: JaxprEqn, policy: Policy) -> _compiler.Obstacle | None:
    """Why `eqn`, or an equation inside it, is in no kernel."""
    found = _compiler.obstacle(eqn, insist=policy.insist)
    if found or not policy.gpu or not (product := large_product_in(eqn)):
        return found
    return _compiler.Obstacle(product.primitive.name, TOO_LARGE, source_line(product))


def opens(eqn: JaxprEqn) -> bool:
    """Whether we can plan the inside of `eqn`."""
    # Some branches of a choice by platform cannot even be lowered on this one.
    control = eqn.primitive.name in CONTROL_FLOW and not by_platform(eqn)
    return control or callee(eqn) is not None


def find_barriers(closed: ClosedJaxpr, policy: Policy) -> list[bool]:
    """Which equations cannot be part of a region of ordinary work.

    A kernel takes Equinox's `unvmap_*` over each member alone, which is only right
    when the result does no more than steer a loop or a branch of that kernel.
    """
    escaping = set(variables(closed.jaxpr.outvars))
    barriers = []
    for eqn in reversed(closed.jaxpr.eqns):
        escapes = not escaping.isdisjoint(eqn.outvars)
        name = eqn.primitive.name
        barrier = (escapes and name in POOLS) or is_barrier(eqn, policy)
        if barrier or (escapes and name not in CONTROL_FLOW):
            escaping.update(variables(eqn.invars))
        barriers.append(barrier)
    return barriers[::-1]
