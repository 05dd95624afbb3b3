"""Find the stretches of a plan that a CPU should run a block of members at a time.

XLA runs each operation for all members before it starts the next, mostly on one core.
Its memory so grows as members times intermediates, and nothing stays in the cache.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from shardwise import _compiler
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.masks import Mask, invert, mask_of
from shardwise._jaxpr.nesting import equations, variables
from shardwise._jaxpr.types import avals_of, is_rbg
from shardwise._machine import available_cores, available_memory

from ..analysis.callbacks import calls_host
from ..analysis.guards import holds_guard
from ..analysis.pools import DECLARATION, POOLS, only_saves_work
from ..exchange.shard import Block, Shard
from ..job import job_of
from ..plan.steps import Control, Exchange, Gathered, Plan, Region, Step
from .load import Load, load_of, size_of

# A block's values fit a core's cache, unless its operations would then be too short to
# hide XLA's dispatch, or too narrow for vectors or for the shared values they read.
_CACHE_BYTES = 2**19
_EQUATION_NANOSECONDS = 300
_LANES, _LANES_BYTES = 32, 2**22
_SUMMED_ROWS = 64  # Adding a block's sums to the rest costs as much as several members.
_MOST_BYTES, _MOST_BYTES_IN_ALL = 2**25, 2**27
# Nanoseconds for each byte that is cut from an operand, or joined to a result.
_CUTTING, _JOINING = 0.15, 0.6
# Starting a thread from Python takes a small part of this.
_THREAD_NANOSECONDS = 1_500_000
# What these give a member depends on its batch.
_OF_A_BATCH = frozenset({"custom_vmap_call", "rng_bit_generator", "rng_uniform"})


class Tiling(NamedTuple):
    """At most `rows` members in a block, on `threads` that each have `cores`."""

    rows: int
    threads: int
    cores: int


@dataclasses.dataclass(frozen=True)
class Stretch(Step):
    """Steps in which members do not meet. A `psum` alone reads the `summed` results."""

    plan: Plan
    summed: Mask
    tiling: Tiling


def stretched(plan: Plan, shard: Shard) -> Iterator[Step]:
    """The steps of `plan`, with each run of them that gains from blocks made one."""
    # With so few members that a device has none, there is nothing to gain.
    few = shard.rows < 2 or shard.size <= shard.rows * (shard.devices - 1)
    # XLA cannot split a loop over blocks, so each device would run all members.
    if few or shard.partitioned or not plan.cpu or isinstance(shard, Block):
        yield from plan.steps
        return
    done = 0
    for private, group in groupby(plan.steps, _is_private):
        steps = list(group)
        done += len(steps)
        stretch = private and _stretch(plan, steps, plan.steps[done:], shard)
        yield from [stretch] if stretch else steps


def _in_xla(steps: Sequence[Step]) -> Iterator[JaxprEqn]:
    """The equations, at any depth, that XLA runs or that members exchange."""
    for step in steps:
        if isinstance(step, Control):
            yield from (e for plan in step.plans for e in _in_xla(plan.steps))
        elif isinstance(step, Exchange):
            yield from step.eqns
        elif isinstance(step, Region) and step.reason:
            yield from equations(step.jaxpr.jaxpr)


def _sees_batch(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in POOLS:
        return not only_saves_work(eqn)
    keys = (getattr(aval, "dtype", None) for aval in avals_of(eqn.invars))
    return name in _OF_A_BATCH or any(map(is_rbg, keys))


def _is_private(step: Step, inside: bool = False) -> bool:
    """Whether `step` does the same for a block as for those members among all."""
    if isinstance(step, Control):
        nested = (inner for plan in step.plans for inner in plan.steps)
        return not step.together and all(_is_private(s, True) for s in nested)
    if isinstance(step, Exchange):  # A pool inside covers only one device in any case.
        private = step.name == "axis_index" or (inside and step.name in POOLS)
        return private and not any(map(_sees_batch, step.eqns))
    if isinstance(step, Region) and step.calls_host:  # Blocks may overlap.
        return False
    if isinstance(step, Region) and step.reason:
        # A collective over a caller's mesh axis is an effect too.
        eqns = step.jaxpr.eqns
        if any(eqn.effects or calls_host(eqn) or holds_guard(eqn) for eqn in eqns):
            return False
        return not any(map(_sees_batch, _in_xla([step])))
    return not isinstance(step, Gathered)


def _stretch(
    plan: Plan, steps: list[Step], later: Sequence[Step], shard: Shard
) -> Stretch | None:
    own = [step for step in steps if any(step.mapped)]
    if not any(isinstance(s, Control) or getattr(s, "reason", None) for s in own):
        return None
    varying: set[Var] = set()
    for step in steps:
        varying.update(variables(compress(step.invars, step.mapped)))
        varying.update(compress(step.outvars, step.out_mapped))
    made = dict.fromkeys(var for step in steps for var in step.outvars)
    invars = variables(a for step in steps for a in step.invars)
    invars = [var for var in invars if var not in made]
    adding = [s for s in later if isinstance(s, Exchange) and s.name == "psum"]
    terms = set(variables(a for step in adding for a in step.invars))
    others = (step for step in later if not any(step is s for s in adding))
    kept = {
        *variables(plan.jaxpr.jaxpr.outvars),
        *variables(a for s in others for a in s.invars),
    }
    outvars = [var for var in made if var in kept or var in terms]

    left = list(_in_xla(steps))
    # A count that Equinox's loops pool is right only for the block that has made it.
    if any(eqn.primitive.name in {*POOLS, DECLARATION} for eqn in left):
        shared = {var for step in own for var in step.outvars} - varying
        if not shared.isdisjoint(outvars):
            return None
    mapped, out_mapped = mask_of(invars, varying), mask_of(outvars, varying)
    # Blocks may overlap, so they add up their own terms.
    steps = [
        dataclasses.replace(step, summed=(False,) * len(step.outvars))
        if isinstance(step, Region)
        else step
        for step in steps
    ]
    ends = build(plan.jaxpr.jaxpr, {}, invars, [], outvars)
    inner = Plan(ends, mapped, out_mapped, steps, plan.lanes, plan.cpu)
    sums = mask_of(outvars, terms & varying - kept)
    tiling = _tiling(inner, sums, shard, left)
    return tiling and Stretch(invars, outvars, mapped, out_mapped, inner, sums, tiling)


def _threads(load: Load, shard: Shard, cores: int, left: list[JaxprEqn]) -> int:
    if any(map(job_of, left)):  # An inner job finds threads by itself.
        return 1
    worth = int(load.nanoseconds * shard.rows // _THREAD_NANOSECONDS)
    wanted = _compiler.current_settings().threads or min(cores, worth)
    # Each thread holds a member at least, in memory that XLA's own count leaves out.
    room = int(available_memory() // 4 // max(load.held, 1))
    return max(min(wanted, shard.rows, room), 1)


def _tiling(
    plan: Plan, summed: Mask, shard: Shard, left: list[JaxprEqn]
) -> Tiling | None:
    jaxpr, load, forced = plan.jaxpr.jaxpr, load_of(plan), _compiler.current_settings()
    neighbours = min(shard.devices, jax.local_device_count(backend="cpu"))
    cores = max((forced.cores or available_cores()) // neighbours, 1)
    threads = _threads(load, shard, cores, left)
    cores = max(cores // threads, 1)
    if forced.rows:
        return Tiling(forced.rows, threads, cores)

    kept = [own and not added for own, added in zip(plan.out_mapped, summed)]
    read = sum(map(size_of, compress(jaxpr.invars, plan.mapped)))
    written = sum(map(size_of, compress(jaxpr.outvars, kept)))
    copying = read * _CUTTING + written * _JOINING
    if load.nanoseconds < 4 * copying and load.held <= 4 * (read + written):
        return None
    held = max(load.held + read, 1)
    ends = [*jaxpr.invars, *jaxpr.outvars], invert((*plan.mapped, *plan.out_mapped))
    shared = sum(map(size_of, [*compress(*ends), *_constants(plan)]))
    rows = max(
        max(_CACHE_BYTES * cores, 4 * shared) / held,
        load.equations * _EQUATION_NANOSECONDS / max(load.nanoseconds, 1),
        min(_LANES * cores, _LANES_BYTES / held),
        _SUMMED_ROWS * any(summed),
    )
    most = max(min(_MOST_BYTES, _MOST_BYTES_IN_ALL // threads), 4 * shared)
    rows = max(int(min(rows, most / held)), 1)
    return (
        Tiling(rows, threads, cores) if threads > 1 or 4 * rows < shard.rows else None
    )


def _constants(plan: Plan) -> set[Var]:
    regions = (step for step in plan.walk() if isinstance(step, Region))
    return {var for region in regions for var in region.jaxpr.jaxpr.constvars}
