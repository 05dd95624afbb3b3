"""What `explain` returns.

`sw.run` makes a report for its regions alone, so all that takes time waits to be read.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple, ParamSpec, Self, TypeVar

import jax

from shardwise import _compiler
from shardwise._compiler.preview import Preview
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.nesting import walk
from shardwise._jaxpr.sources import source_line, user_line

from .analysis.callbacks import is_callback, takes_batches
from .hotspots import Hotspot, Hotspots, Tally
from .job import MapJob, job_of
from .pages import Line, as_html, as_text, time_lines
from .plan.backends import plan_for
from .plan.steps import Control, Exchange, Gathered, Plan, Region

_P = ParamSpec("_P")
_R = TypeVar("_R")
_PLATFORMS = "cpu", "cuda", "gpu", "rocm", "tpu"
_LISTED = 3  # The most lines that the note on bits names.


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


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
    _kernel: Preview | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def mode(self) -> str | None:
        """What a kernel's lanes are, or None if there is no kernel.

        On a CPU it is "across", "refill", "nested" or "within". On a GPU it is
        "threads" or "refill".
        """
        return self._kernel and self._kernel.choice.mode

    @property
    def width(self) -> int | None:
        """How many members one thread of a kernel runs at a time."""
        return self._kernel and self._kernel.choice.width

    @property
    def assembly(self) -> str | None:
        """A kernel's text: the CPU's assembly, or PTX. Reading it compiles it."""
        return self._kernel and self._kernel.assembly

    @property
    def _how(self) -> str:
        if self._kernel is None:
            return ""
        width = f", {self.width} at a time" if self._kernel.choice.width > 1 else ""
        return f" [{self.mode}{width}]"

    def _line(self, depth: int) -> Line:
        count = counted(self.operations, "operation")
        what = f"`{self.primitive}` at" if self.primitive else f"{count} from"
        why = f": {self.reason}" if self.reason else ""
        return Line(depth, f"{what} {self.source}{why}{self._how}", self.backend)

    def __str__(self) -> str:
        return str(self._line(0))


class Details(NamedTuple):
    """The parts of a report that are made on demand."""

    outline: Callable[[], list[Line]]
    hotspots: Callable[[], Hotspots]
    bits: str


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Explanation:
    """What the reports of an ensemble and of a whole program have in common."""

    _details: Details = dataclasses.field(compare=False)
    _on: Callable[[str], Self] = dataclasses.field(compare=False)

    def on(self, platform: str) -> Self:
        """The report for another kind of device, such as "cuda". None is needed."""
        if platform not in _PLATFORMS:
            raise ValueError(
                f"`platform` must be one of {_PLATFORMS}, but it is {platform!r}.\n"
                'Pass "cuda" for an NVIDIA GPU.'
            )
        return self._on(platform)

    @functools.cached_property
    def _hotspots(self) -> Hotspots:
        return self._details.hotspots()

    @property
    def loops(self) -> tuple[Hotspot, ...]:
        """The loops that hold most of the estimated time, the costliest first."""
        return self._hotspots.loops

    @property
    def hotspots(self) -> tuple[Hotspot, ...]:
        """The lines that hold most of the estimated time, the costliest first."""
        return self._hotspots.lines

    def _lines(self) -> list[Line]:
        outline, _, bits = self._details
        return [*outline(), *time_lines(self._hotspots), Line(0, bits)]

    def __repr__(self) -> str:
        return as_text(self._lines())

    def _repr_html_(self) -> str:
        return as_html(self._lines())


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Explanation):
    """What runs where, why, and what takes the time. Print it.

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


def preview(job: MapJob, platform: str) -> Preview | None:
    """The kernel that gives the members' own results or, if none are, the shared."""
    jaxpr, mapped, members = job.jaxpr, job.mapped, job.size
    if any(job.out_mapped):
        jaxpr, kept = prune(jaxpr, job.out_mapped)
        mapped = tuple(compress(mapped, kept))
    elif job.out_mapped:
        mapped, members = (False,) * len(mapped), 1
    for_gpu = _compiler.kernel_platform(platform) == "cuda"
    settings = _compiler.current_settings()
    return Preview(jaxpr, mapped, members, for_gpu, settings) if members else None


def as_now(make: Callable[_P, _R]) -> Callable[_P, _R]:
    """`make`, to be called later under the settings that hold now."""
    settings, x64 = _compiler.current_settings(), jax.enable_x64.value

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with _compiler.settings(settings), jax.enable_x64(x64):
            return make(*args, **kwargs)

    return call


def _region(step: Region | Gathered, members: int, platform: str) -> RegionReport:
    jaxpr = step.jaxpr
    own = filter(None, (user_line(x) for eqn in jaxpr.eqns for x in walk(eqn)))
    sources = chain(own, map(source_line, jaxpr.eqns))
    operations = sum(1 for eqn in jaxpr.eqns for _ in walk(eqn))
    if step.reason is None:
        job = MapJob(jaxpr, members, step.mapped, step.out_mapped, None)
        kernel, source = preview(job, platform), next(sources, "?")
        return RegionReport("lanes", None, None, source, operations, True, kernel)
    text, primitive, source, _ = step.reason
    source = source or next(sources, "?")
    # XLA rounds nothing in a region with no results, or in a call of one member's.
    calls = all(is_callback(eqn) and not takes_batches(eqn) for eqn in jaxpr.eqns)
    exact = calls or not step.outvars
    return RegionReport("xla", text, primitive, source, operations, exact)


# A line of a report, and how deep it is indented.
_Entry = tuple[int, RegionReport | Exchange | str]


def _entries(plan: Plan, members: int, platform: str, depth: int) -> Iterator[_Entry]:
    for step in plan.steps:
        if isinstance(step, Control):
            what = f"{step.eqn.primitive.name} at {source_line(step.eqn)}"
            why = f" (driven by XLA: {step.reason.text})" if step.reason else ""
            yield depth, f"{what}{why}, each time:"
            for inner in step.plans:
                yield from _entries(inner, members, platform, depth + 1)
        elif isinstance(step, Exchange):
            yield depth, step
        elif isinstance(step, Region) and (job := _inner_job(step)):
            yield depth, f"an inner {step.jaxpr.eqns[0].primitive.name}:"
            count = job.size * (members if any(step.mapped) else 1)
            yield from _entries(plan_for(job, platform), count, platform, depth + 1)
        elif isinstance(step, Region | Gathered):
            yield depth, _region(step, members, platform)


def _inner_job(step: Region) -> MapJob | None:
    return job_of(step.jaxpr.eqns[0]) if step.reason and step.reason.nests else None


def _line(depth: int, entry: RegionReport | Exchange | str) -> Line:
    if isinstance(entry, str):
        return Line(depth, entry)
    if isinstance(entry, RegionReport):
        return entry._line(depth)
    more = len(entry.eqns) - 1
    joined = f", and {more} more in the same messages" if more else ""
    return Line(depth, f"`{entry.name}` at {source_line(entry.eqns[0])}{joined}", "all")


def _bits(regions: Sequence[RegionReport]) -> str:
    places = list(dict.fromkeys(x.source for x in regions if not x.reproducible))
    if not places:
        return "Results have the same bits on any layout."
    more = f", and {len(places) - _LISTED} more" if len(places) > _LISTED else ""
    return (
        "Regions left to XLA may round differently on another layout: "
        f"{', '.join(places[:_LISTED])}{more}."
    )


def describe(
    jobs: Sequence[MapJob], platform: str, devices: int, heading: str
) -> Report:
    """Report on the last of `jobs`, after any that do its members' shared work."""
    plans = [(plan_for(job, platform), -(-job.size // devices)) for job in jobs]
    entries: list[_Entry] = []
    for prelude in plans[:-1]:
        entries += [(1, "once, for all members:"), *_entries(*prelude, platform, 2)]
    entries += _entries(*plans[-1], platform, 1)
    regions = tuple(e for _, e in entries if isinstance(e, RegionReport))
    names = tuple(e.name for _, e in entries if isinstance(e, Exchange))

    def outline() -> list[Line]:
        return [Line(0, heading), *(_line(*entry) for entry in entries)]

    def hotspots() -> Hotspots:
        tally = Tally(platform)
        for job, (plan, members) in zip(jobs, plans):
            tally.add_job(job, plan, members)
        return tally.hotspots()

    def on(other: str) -> Report:
        renamed = heading.replace(f" {platform} device", f" {other} device", 1)
        return describe(jobs, other, devices, renamed)

    return Report(
        jobs[-1].size,
        devices,
        regions,
        names,
        all(region.reproducible for region in regions),
        _details=Details(outline, as_now(hotspots), _bits(regions)),
        _on=as_now(on),
    )


def describe_plain_vmap(members: int, reason: str) -> Report:
    region = RegionReport("xla", reason, None, "?", 0, False)
    heading = Line(0, f"{members} members, all through jax.vmap: {reason}.")
    bits = "Results may round differently on another layout."
    return Report(
        *(members, 1, (region,), (), False),
        _details=Details(lambda: [heading], lambda: Hotspots((), ()), bits),
        _on=lambda _: describe_plain_vmap(members, reason),
    )
