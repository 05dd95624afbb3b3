"""Where the time would go: the user's loops and lines, by a count of their work.

Nothing runs, so a `while` gets a guessed length, and each branch the same chance.
"""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from shardwise import _compat
from shardwise._compiler.effort import nanoseconds
from shardwise._jaxpr.collectives import COLLECTIVES
from shardwise._jaxpr.control import (
    CALLBACKS,
    Rules,
    branch_for,
    callee,
    view_cond,
    view_scan,
    view_while,
)
from shardwise._jaxpr.interpreter import interpret
from shardwise._jaxpr.nesting import has_effects
from shardwise._jaxpr.sources import is_library
from shardwise._jaxpr.types import AnyJaxpr

from .analysis.guards import is_guard
from .job import MapJob, job_of
from .plan.steps import Plan

# Guesses at the trips of a `while`: by itself, and inside another loop.
_TRIPS, _INNER_TRIPS = 32, 8
# In nanoseconds: a call to Python, XLA's start of an operation, and a collective's.
_CALLBACK, _DISPATCH, _MEETING = 20_000, 40, 3_000
_RARELY = 1e-3  # a guess at how often a branch that calls Python is taken
_EXCHANGED = 1.0  # for each element of a collective
_XLA_FACTOR = 2.5  # XLA passes values through memory, but is good at products.
_PRODUCTS = "dot_general", "conv_general_dilated"
# A report lists so many loops and lines, of those that have this share of the time.
_MOST_LOOPS, _MOST_LINES, _LEAST_SHARE = 4, 6, 0.03


@dataclasses.dataclass(frozen=True)
class Hotspot:
    """A loop, or the operations of one line, that would take much of the time.

    Attributes:
        share: Its part of the estimated time, from 0 to 1. A loop's covers its body.
        primitive: "scan" or "while", or the costliest primitive of the line.
        source: The user's line, or None if only a library's code led here.
        library: The library's function that does the work, if there is one.
        trips: A `scan`'s length. None for anything else.
    """

    share: float
    primitive: str
    source: str | None
    library: str | None
    trips: int | None = None


class Hotspots(NamedTuple):
    """The costliest come first."""

    loops: tuple[Hotspot, ...]
    lines: tuple[Hotspot, ...]


class _Place(NamedTuple):
    source: str | None = None
    library: str | None = None

    def of(self, eqn: JaxprEqn) -> "_Place":
        """JAX keeps just the frames inside a traced function. `self` has the rest."""
        frames = _compat.user_frames(eqn)
        own = next((x for x in frames if not is_library(x.file_name)), None)
        if not frames:
            return self
        source, first = self.source, frames[0]
        if own is not None:
            source = f"{own.file_name}:{own.start_line} ({own.function_name})"
        if first is own:
            return _Place(source)
        name = first.function_name.replace(".<locals>", "")
        return _Place(source, f"{name} of {_in_package(first.file_name)}")


def _in_package(file: str) -> str:
    folder = os.path.dirname(file)
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder = os.path.dirname(folder)
    return os.path.relpath(file, folder) if folder else file


class _Loop(NamedTuple):
    primitive: str
    place: _Place
    trips: int | None


class _Context(NamedTuple):
    """Where some code runs.

    Attributes:
        runs: How often, over all members.
        chance: The share of those runs that the branches around it leave.
    """

    members: int
    runs: float
    in_xla: bool = False
    place: _Place = _Place()
    loops: tuple[_Loop, ...] = ()
    chance: float = 1

    def inside(self, eqn: JaxprEqn, runs: float) -> "_Context":
        """The context of the body of a loop or a branch, which starts `runs` times."""
        name, place = eqn.primitive.name, self.place.of(eqn)
        if name == "cond":
            chance = self.chance / len(eqn.params["branches"])
            return self._replace(runs=runs, place=place, chance=chance)
        length = eqn.params["length"] if name == "scan" else None
        guess = _INNER_TRIPS if self.loops else _TRIPS
        runs *= guess if length is None else length
        loops = (*self.loops, _Loop(name, place, length))
        return self._replace(runs=runs, place=place, loops=loops)


class Tally:
    """Adds up times. A value stands for how often it is computed, since kernels move
    what is shared out of the members, and what is invariant out of loops."""

    def __init__(self, platform: str):
        self._platform = platform
        self._lines: defaultdict[_Place, Counter[str]] = defaultdict(Counter)
        self._loops: Counter[_Loop] = Counter()
        self._in_xla: set[int] = set()

    def add_job(self, job: MapJob, plan: Plan, members: int) -> None:
        # The plan has inlined calls, and so lost the user's lines that make them.
        self._in_xla |= {id(eqn.source_info.traceback) for eqn in plan.left_to_xla()}
        self._in_xla.discard(id(None))
        runs = [members if own else 1 for own in job.mapped]
        self._jaxpr(job.jaxpr, runs, _Context(members, members, not plan.lanes))

    def add_program(self, jaxpr: ClosedJaxpr, in_xla: bool) -> None:
        self._jaxpr(jaxpr, [1] * len(jaxpr.in_avals), _Context(1, 1, in_xla))

    def hotspots(self) -> Hotspots:
        total = sum(sum(times.values()) for times in self._lines.values()) or 1
        loops = [
            Hotspot(time / total, name, *place, trips)
            for (name, place, trips), time in self._loops.items()
        ]
        lines = [
            Hotspot(sum(times.values()) / total, times.most_common(1)[0][0], *place)
            for place, times in self._lines.items()
        ]
        return Hotspots(_first(loops, _MOST_LOOPS), _first(lines, _MOST_LINES))

    def _add(self, eqn: JaxprEqn, time: float, where: _Context) -> None:
        time *= where.chance
        if time:
            self._lines[where.place.of(eqn)].update({eqn.primitive.name: time})
            self._loops.update(dict.fromkeys(where.loops, time))

    def _jaxpr(self, jaxpr: AnyJaxpr, runs: Sequence[float], where: _Context) -> None:
        interpret(jaxpr, runs, partial(self._equation, where), lambda *_: 1.0)

    def _equation(
        self, where: _Context, eqn: JaxprEqn, operands: list[float]
    ) -> list[float]:
        name, runs = eqn.primitive.name, max(operands, default=1)
        if has_effects(eqn) or name == "axis_index":
            runs = where.runs
        if id(eqn.source_info.traceback) in self._in_xla:
            where = where._replace(in_xla=True)
        if job := job_of(eqn):
            each = [x * job.size if own else x for x, own in zip(operands, job.mapped)]
            members, in_xla = where.members * job.size, job.backend == "xla"
            place = where.place.of(eqn)
            inner = _Context(members, runs * job.size, in_xla, place, where.loops)
            self._jaxpr(job.jaxpr, each, inner._replace(chance=where.chance))
        elif name == "scan":
            loop, inner = view_scan(eqn.params, operands), where.inside(eqn, runs)
            moving = [inner.runs] * (len(loop.carry) + len(loop.xs))
            self._jaxpr(loop.body, loop.consts + moving, inner)
        elif name == "while":
            loop, inner = view_while(eqn.params, operands), where.inside(eqn, runs)
            moving = [inner.runs] * len(loop.carry)
            self._jaxpr(loop.test, loop.test_consts + moving, inner)
            self._jaxpr(loop.body, loop.body_consts + moving, inner)
        elif name == "cond":
            branches, platforms, _, passed = view_cond(eqn.params, operands)
            if platforms:
                branch = branches[branch_for(self._platform, platforms)]
                self._jaxpr(branch, passed, where)
            for branch in () if platforms or is_guard(eqn) else branches:
                self._jaxpr(branch, passed, where.inside(eqn, runs))
        elif (body := callee(eqn, Rules.ALL)) is not None:
            self._jaxpr(body, operands, where._replace(place=where.place.of(eqn)))
        else:
            self._add(eqn, runs * _time(eqn, where), where)
        return [runs] * len(eqn.outvars)


def _time(eqn: JaxprEqn, where: _Context) -> float:
    """Of one member's run of an equation that holds no code of the user's."""
    name, members = eqn.primitive.name, max(where.members, 1)
    if name in CALLBACKS or name == "host_call":
        method = eqn.params.get("vmap_method") or "sequential"
        time = _CALLBACK / (1 if method.startswith("sequential") else members)
        return time if where.chance == 1 else time * _RARELY / where.chance
    if name in COLLECTIVES:
        size = sum(getattr(x.aval, "size", 1) for x in eqn.invars)
        return _MEETING / members + _EXCHANGED * size
    time = nanoseconds(eqn, members)
    if not (where.in_xla and time):
        return time
    return time * (1 if name in _PRODUCTS else _XLA_FACTOR) + _DISPATCH / members


def _first(spots: list[Hotspot], most: int) -> tuple[Hotspot, ...]:
    # To four digits, so that a loop comes before one that is all of its body.
    ranked = sorted(spots, key=lambda spot: -round(spot.share, 4))[:most]
    return tuple(x for x in ranked if x.share >= _LEAST_SHARE or x is ranked[0])
