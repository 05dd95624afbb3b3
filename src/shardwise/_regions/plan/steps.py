"""A plan: one member's jaxpr, cut into steps that each run for all members at once."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise import _compiler
from shardwise._compiler.graph.host import host_call_p
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.nesting import primitives
from shardwise._jaxpr.types import Atom


class Reason(NamedTuple):
    """Why a region is left to XLA. `nests` says that `primitive` is an inner job."""

    text: str
    primitive: str | None = None
    source: str | None = None
    nests: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """What every step has: operands, results, and which of each have a member axis."""

    invars: Sequence[Atom]
    outvars: Sequence[Var]
    mapped: Mask
    out_mapped: Mask

    @property
    def may_fault(self) -> bool:
        """Whether a member can reach an `equinox.error_if` here that we record."""
        return isinstance(self, Check | Relay)


@dataclasses.dataclass(frozen=True)
class Region(Step):
    """Work in which members do not interact: a kernel, or given a `reason`, a vmap.

    `summed` marks the results that only a `psum` reads. They are added up as they are
    made, a chunk of members at a time. `for_each` says that the region calls the host
    for each member that reaches it, and `catches` that its last result is an error.
    """

    jaxpr: ClosedJaxpr
    reason: Reason | None
    summed: Mask
    for_each: bool
    catches: bool = False

    @property
    def may_fault(self) -> bool:
        return self.reason is None and _compiler.may_fail(self.jaxpr)

    @property
    def calls_host(self) -> bool:
        """Whether it is a kernel that makes callbacks by itself."""
        return host_call_p.name in primitives(self.jaxpr.jaxpr)


@dataclasses.dataclass(frozen=True)
class Exchange(Step):
    """Independent collectives of one kind, which share their messages."""

    eqns: Sequence[JaxprEqn]

    @property
    def name(self) -> str:
        return self.eqns[0].primitive.name


@dataclasses.dataclass(frozen=True)
class Gathered(Step):
    """An equation with collectives that we have no rule for: vmap over all members."""

    jaxpr: ClosedJaxpr
    reason: Reason


@dataclasses.dataclass(frozen=True)
class Check(Step):
    """An `equinox.error_if` outside any kernel, as `checks` leaves it."""

    callback: Callable[[np.ndarray], object]


class Relay(Step):
    """Fails a member with the first fault in the table of its inner job."""


@dataclasses.dataclass(frozen=True)
class Control(Step):
    """A loop or branch that XLA drives, around plans of its own.

    `together` says that it holds collectives, so all devices go through it in step.
    `ragged` says that its predicate differs between members. With a `reason`, lanes
    refuse the loop or branch itself, whatever it holds.
    """

    eqn: JaxprEqn
    plans: Sequence["Plan"]
    together: bool
    ragged: bool
    reason: Reason | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps that compute `jaxpr`, in order, and whether kernels are allowed."""

    jaxpr: ClosedJaxpr
    mapped: Mask
    out_mapped: Mask
    steps: Sequence[Step]
    lanes: bool
    cpu: bool

    def walk(self) -> Iterator[Step]:
        """Every step, those inside loops and branches included."""
        for step in self.steps:
            yield step
            for plan in step.plans if isinstance(step, Control) else ():
                yield from plan.walk()

    @property
    def may_fault(self) -> bool:
        return any(step.may_fault for step in self.walk())

    @property
    def calls_host(self) -> bool:
        return any(isinstance(step, Region) and step.calls_host for step in self.walk())

    def in_xla(self) -> Iterator[tuple[Reason, ClosedJaxpr]]:
        """The work that no kernel runs, and why. Inner jobs answer for themselves."""
        for step in self.walk():
            is_work = isinstance(step, Region | Gathered)
            if is_work and step.reason and not step.reason.nests:
                yield step.reason, step.jaxpr

    def left_to_xla(self) -> Iterator[JaxprEqn]:
        return (eqn for _, jaxpr in self.in_xla() for eqn in jaxpr.eqns)
