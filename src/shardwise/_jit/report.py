"""What `explain` returns for a whole program."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import mlir

from shardwise import _compat, _compiler
from shardwise._jaxpr.nesting import walk
from shardwise._regions.hotspots import Hotspots, Tally
from shardwise._regions.pages import Line
from shardwise._regions.report import (
    Details,
    Explanation,
    RegionReport,
    as_now,
    counted,
    preview,
)

from .plan import Axis, Cut, Part, ProgramPlan
from .primitive import FLAVOURS, plan_in

_BITS = "Bits may differ with the arrays' sizes and, where XLA runs, with the device."


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramRegion(RegionReport):
    """A part of a program that runs in one way. It has a `RegionReport`'s attributes.

    `reproducible` is always False, and only a kernel's `operations` are counted.

    Attributes:
        members: How many members run it, or None if it is left to XLA.
    """

    members: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class ProgramReport(Explanation):
    """What runs where in a whole program, why, and what takes the time. Print it.

    Attributes:
        axes: The independent axes that were found, each with a `size` and a `source`.
        regions: The regions, in the order in which they run.
        cuts: The operations that mix an axis, each with that `axis`, a `primitive`
            and a `source`.
    """

    axes: tuple[Axis, ...]
    regions: tuple[ProgramRegion, ...]
    cuts: tuple[Cut, ...]


class _Planned(NamedTuple):
    plans: list[ProgramPlan]
    programs: list[ClosedJaxpr]
    platform: str


def _planned(traced: jax.stages.Traced, platform: str | None) -> _Planned:
    """The plan that a call would use or, if it gains nothing, any inner ones that do.

    Only a lowering knows the devices, and the program that JAX's own passes leave.
    """
    plans: list[ProgramPlan] = []
    around: list[bool] = []
    programs: list[ClosedJaxpr] = []

    def note(
        ctx: mlir.LoweringRuleContext,
        *args: mlir.ir.Value,
        jaxpr: ClosedJaxpr,
        **_: object,
    ) -> Sequence[mlir.ir.Value]:
        nonlocal platform
        platform = platform or "/".join(ctx.platforms or ctx.module_context.platforms)
        programs.extend(() if around else [jaxpr])
        if not (gains := any(around)):
            # Only the plan is for that platform: lowering for it may need its plugin.
            plans.append(plan_in(ctx.replace(platforms=platform.split("/")), jaxpr))
            gains = plans[-1].gains
        around.append(gains)
        results = _compat.lower_in_place(ctx, jaxpr, args)
        around.pop()
        return results

    _compat.lower_by_rule(traced, FLAVOURS, note)
    gaining = [plan for plan in plans if plan.gains]
    return _Planned(gaining or plans[:1], programs, platform or "cpu")


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""


def _region(part: Part, platform: str) -> ProgramRegion:
    source = part.source or "?"
    if part.job is None:
        return ProgramRegion("xla", part.reason, None, source, 0, False, members=None)
    operations = sum(1 for eqn in part.job.jaxpr.eqns for _ in walk(eqn))
    members = part.axis.size if part.axis else 1
    kernel = preview(part.job, platform)
    return ProgramRegion(
        "lanes", None, None, source, operations, False, kernel, members=members
    )


def _region_lines(
    parts: Sequence[Part], regions: Sequence[ProgramRegion]
) -> Iterator[Line]:
    """A line for each region, under those of the loops and branches around it."""
    before: tuple[str, ...] = ()
    for part, region in zip(parts, regions):
        for depth, control in enumerate(part.inside, 1):
            if part.inside[:depth] != before[:depth]:
                yield Line(depth, f"{control}, each time:")
        what, before = "the work", part.inside
        if region.members is not None:
            who = counted(region.members, "member")
            what = f"{who}, {counted(region.operations, 'operation')}"
        text = f"{what}{_at(part.source)}: {part.reason}{region._how}"
        yield Line(len(part.inside) + 1, text, region.backend)


def _axis_lines(axes: Sequence[Axis], cuts: Sequence[Cut]) -> Iterator[Line]:
    """A line for each length of axis, and one for each place that mixes it."""
    for size in dict.fromkeys(x.size for x in (*axes, *(cut.axis for cut in cuts))):
        own = (cut for cut in cuts if cut.axis.size == size)
        yield Line(1, f"of {size}", "axis")
        yield from dict.fromkeys(
            Line(2, f"mixed by `{cut.primitive}`{_at(cut.source)}") for cut in own
        )


def describe_program(
    traced: jax.stages.Traced, platform: str | None = None
) -> ProgramReport:
    """The report for `platform`, or for the devices that the arguments are on."""
    plans, programs, platform = _planned(traced, platform)
    axes = tuple(dict.fromkeys(axis for plan in plans for axis in plan.axes))
    cuts = tuple(dict.fromkeys(cut for plan in plans for cut in plan.cuts))
    parts = [part for plan in plans for part in plan.regions]
    regions = tuple(_region(part, platform) for part in parts)
    kernels = sum(region.backend == "lanes" for region in regions)
    heading = (
        f"A program with {counted(kernels, 'kernel')}"
        if kernels
        else "The program that jax.jit makes"
    )

    def outline() -> list[Line]:
        lines = *_axis_lines(axes, cuts), *_region_lines(parts, regions)
        return [Line(0, heading), *lines]

    def hotspots() -> Hotspots:
        tally = Tally(platform)
        for jaxpr in programs:
            tally.add_program(jaxpr, in_xla=not kernels)
        return tally.hotspots()

    def on(other: str) -> ProgramReport:
        return describe_program(traced, _compiler.kernel_platform(other))

    details = Details(outline, as_now(hotspots), _BITS)
    return ProgramReport(axes, regions, cuts, _details=details, _on=as_now(on))
