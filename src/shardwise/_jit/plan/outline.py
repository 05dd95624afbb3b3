"""What a plan tells its caller: what runs where, and why."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from shardwise._regions import MapJob


class Route(enum.Enum):
    MEMBERS = "members"  # A kernel with a member for each element of an axis.
    LONE = "lone"  # A kernel of one member.
    XLA = "xla"


class Axis(NamedTuple):
    """An axis whose elements are independent somewhere, and a line that works on it."""

    size: int
    source: str | None


class Part(NamedTuple):
    """A region of the program.

    Attributes:
        reason: Why it takes this route.
        source: The user's line behind its costliest equation.
        job: What a kernel runs. None for XLA.
        axis: What its members are, if it has several.
        inside: The loops and branches around it that XLA drives, outermost first, such
            as "scan at model.py:12 (step)".
    """

    route: Route
    reason: str
    source: str | None = None
    job: MapJob | None = None
    axis: Axis | None = None
    inside: tuple[str, ...] = ()


class Cut(NamedTuple):
    """An equation that mixes the elements of an axis, and so ends a region."""

    axis: Axis
    primitive: str
    source: str | None


class ProgramPlan(NamedTuple):
    """How a whole program runs on one device.

    Attributes:
        run: Traces the planned program, from flat arguments to flat results.
        regions: In the order in which they run.
    """

    run: Callable[..., list[Array]]
    axes: Sequence[Axis]
    regions: Sequence[Part]
    cuts: Sequence[Cut]

    @property
    def gains(self) -> bool:
        """False if the program should be exactly `jax.jit`'s."""
        return any(part.route is not Route.XLA for part in self.regions)
