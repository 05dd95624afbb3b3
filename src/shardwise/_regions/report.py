"""What `explain` returns."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwise._jaxpr.nesting import walk
from shardwise._jaxpr.sources import source_line

from .job import MapJob, job_of
from .plan.backends import plan_for
from .plan.steps import Control, Exchange, Gathered, Plan, Region


@dataclasses.dataclass(frozen=True)
class RegionReport:
    """A part of the member that runs in one way.

    Attributes:
        backend: "lanes" or "xla".
        reason: Why the region is left to XLA, or None on lanes.
        primitive: The primitive that the reason is about, if there is one.
        source: The user's line: of that primitive, or else where the region starts.
        operations: How many operations the region has.
        reproducible: Whether its results have the same bits on any layout.
    """

    backend: str
    reason: str | None
    primitive: str | None
    source: str
    operations: int
    reproducible: bool

    def __str__(self) -> str:
        count = f"{self.operations} operation{'' if self.operations == 1 else 's'}"
        what = f"`{self.primitive}` at" if self.primitive else f"{count} from"
        why = f": {self.reason}" if self.reason else ""
        return f"{self.backend:<6}{what} {self.source}{why}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What runs where, and why. Print it.

    Attributes:
        members: The member count.
        devices: How many devices share the members.
        regions: The regions, in the order in which they run.
        collectives: The primitive of each exchange between members.
        reproducible: Whether the results have the same bits on any layout.
    """

    members: int
    devices: int
    regions: tuple[RegionReport, ...]
    collectives: tuple[str, ...]
    reproducible: bool
    _text: str

    def __repr__(self) -> str:
        return self._text


def _region(step: Region | Gathered) -> RegionReport:
    jaxpr = step.jaxpr
    sources = map(source_line, jaxpr.eqns)
    operations = sum(1 for eqn in jaxpr.eqns for _ in walk(eqn))
    if step.reason is None:
        return RegionReport("lanes", None, None, next(sources, "?"), operations, True)
    text, primitive, source, _ = step.reason
    source = source or next(sources, "?")
    # A region with no results, such as a print, cannot change any bits.
    return RegionReport("xla", text, primitive, source, operations, not step.outvars)


# A line of a report, and how deep it is indented.
_Entry = tuple[int, RegionReport | Exchange | str]


def _entries(plan: Plan, platform: str, depth: int = 1) -> Iterator[_Entry]:
    for step in plan.steps:
        if isinstance(step, Control):
            what = f"{step.eqn.primitive.name} at {source_line(step.eqn)}"
            why = f" (driven by XLA: {step.reason.text})" if step.reason else ""
            yield depth, f"{what}{why}, each time:"
            for inner in step.plans:
                yield from _entries(inner, platform, depth + 1)
        elif isinstance(step, Exchange):
            yield depth, step
        elif isinstance(step, Region) and (job := _inner_job(step)):
            yield depth, f"an inner {step.jaxpr.eqns[0].primitive.name}:"
            yield from _entries(plan_for(job, platform), platform, depth + 1)
        elif isinstance(step, Region | Gathered):
            yield depth, _region(step)


def _inner_job(step: Region) -> MapJob | None:
    return job_of(step.jaxpr.eqns[0]) if step.reason and step.reason.nests else None


def _line(entry: RegionReport | Exchange | str) -> str:
    if not isinstance(entry, Exchange):
        return str(entry)
    more = len(entry.eqns) - 1
    joined = f", and {more} more in the same messages" if more else ""
    return f"{'all':<6}`{entry.name}` at {source_line(entry.eqns[0])}{joined}"


def describe(
    jobs: Sequence[MapJob], platform: str, devices: int, heading: str
) -> Report:
    """Report on the last of `jobs`, after any that do its members' shared work."""
    *preludes, plan = (plan_for(job, platform) for job in jobs)
    entries: list[_Entry] = []
    for prelude in preludes:
        entries += [(1, "once, for all members:"), *_entries(prelude, platform, 2)]
    entries += _entries(plan, platform)
    regions = tuple(e for _, e in entries if isinstance(e, RegionReport))
    names = tuple(e.name for _, e in entries if isinstance(e, Exchange))
    reproducible = all(region.reproducible for region in regions)
    lines = [
        heading,
        *("  " * depth + _line(entry) for depth, entry in entries),
        "Results have the same bits on any layout."
        if reproducible
        else "Regions left to XLA may round differently on another layout.",
    ]
    return Report(
        jobs[-1].size, devices, regions, names, reproducible, "\n".join(lines)
    )


def describe_plain_vmap(members: int, reason: str) -> Report:
    region = RegionReport("xla", reason, None, "?", 0, False)
    text = f"{members} members, all through jax.vmap: {reason}."
    return Report(members, 1, (region,), (), False, text)
