"""Chooses how a member meets the CPU: its lanes, its memory and its threads.

These choices depend on the member count and the machine, and none changes a result.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from .ir import BOOL, INDEX, Mode, Op, Program, Value, walk
from .llvm.target import Target, host
from .passes import checking
from .passes.cost import cost
from .passes.lifetimes import ALIGNMENT, Lifetime, lifetimes, pack
from .passes.refill import refillable
from .passes.spreading import NARROWEST, spread_loops, strides
from .passes.uniformity import Uniformity, analyse
from .settings import Settings

# A block shrinks until one thread's scratch memory is within this, or it is one member.
_MAX_SCRATCH = 64 * 2**20
_CACHE_BYTES = 2**18
# Waking a thread takes about as long as this many vector operations.
_WAKE_COST = 50_000
# Threefry and polynomials are bound by latency, which several vectors in flight hide.
_IN_FLIGHT = 4
_WRITES = ("store", "copy", "read")


@dataclass
class Plan:
    program: Program
    target: Target
    block: int  # members that run together
    spread: dict[Op, int]  # the loops whose trips are lanes, and their widths
    lane_bytes: int
    uniformity: Uniformity
    strides: dict[Op, tuple[int, int]]
    faults: Value | None
    offsets: dict[Value, int]  # in the scratch area
    direct: dict[
        Value, int
    ]  # buffers that are rows of XLA's, and the position of those
    scratch: int
    checked: bool
    threads: int = 1
    grain: int = 1  # members that a thread claims at a time

    @property
    def native(self) -> int:
        return self.target.vector_bytes // self.lane_bytes


def _lane_bytes(ops: list[Op]) -> int:
    results = (result for op in ops for result in op.results if result.dtype != BOOL)
    sizes = Counter(result.dtype.itemsize for result in results)
    return 8 if sizes[8] > sizes[4] else 4


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _direct(
    program: Program, lives: dict[Value, Lifetime], uniformity: Uniformity
) -> dict[Value, int]:
    """For a lone member: the arguments and results that need no copy in scratch."""
    ops = list(walk(program.body))
    changed = Counter(op.args[op.name == "read"] for op in ops if op.name in _WRITES)
    # A masked scatter needs a spare element, which XLA's buffers lack.
    masked = {op.args[0] for op in uniformity.masked}
    found = {}
    for op in ops:
        if op.name == "read" and changed[op.args[1]] == 1:
            found[op.args[1]] = op.attr
        elif op.name == "write" and op.args[1] not in masked:
            life = lives.get(op.args[1])
            if life and life.depth > 0:
                found.setdefault(op.args[1], program.arguments + op.attr)
    return found


def _arrange(program: Program, target: Target, lane_bytes: int, block: int) -> Plan:
    native, lives = target.vector_bytes // lane_bytes, lifetimes(program)
    if block > 1:
        spread = {program.body.ops[-1]: block}
    else:
        spread = spread_loops(program.body, native, native * _IN_FLIGHT)
    uniformity = analyse(program, lives, spread)
    faults = Value(INDEX, program.body, 2) if program.errors else None
    if faults and block > 1:
        uniformity.varying.add(faults)
    widest = max(spread.values(), default=1)

    def size_of(buffer: Value) -> int:
        count = (buffer.size or 0) + 1
        if buffer not in uniformity.varying:
            return count * buffer.dtype.itemsize
        wide_bool = buffer.dtype == BOOL and not target.has_masks
        return count * widest * (lane_bytes if wide_bool else buffer.dtype.itemsize)

    reserved = -(-size_of(faults) // ALIGNMENT) * ALIGNMENT if faults else 0
    direct = _direct(program, lives, uniformity) if block == 1 else {}
    packed = {buffer: life for buffer, life in lives.items() if buffer not in direct}
    offsets, scratch = pack(packed, size_of, reserved)
    if faults:
        offsets[faults] = 0
    regular = strides(spread, uniformity.varying) if block == 1 else {}
    return Plan(
        *(program, target, block, spread, lane_bytes, uniformity, regular),
        *(faults, offsets, direct, scratch, checking()),
    )


def _transposed(plan: Plan) -> int:
    """The elements that each member reads and writes."""
    ops = walk(plan.program.body)
    return sum(op.args[1].size or 0 for op in ops if op.name in ("read", "write"))


def _block_cost(plan: Plan) -> float:
    ops = plan.program.body.ops[-1].blocks[0].ops
    if plan.block == 1:
        return 1 + cost(ops, plan.spread, plan.native)
    work = cost(ops) * max(0.75 * plan.block / plan.native, 1)
    work *= 1 + 0.5 * (plan.scratch > _CACHE_BYTES) + (plan.scratch > 4 * _CACHE_BYTES)
    return 1 + work + _transposed(plan) * plan.block / 2


def _time(plan: Plan, members: int, cores: int) -> float:
    return -(-members // (plan.block * cores)) * _block_cost(plan)


def _may_gain_within(plan: Plan) -> bool:
    """Whether one member at a time might be quicker. Finding out costs a lowering."""
    ops = walk(plan.program.body)
    if not any(op.name == "for" and op.attr >= NARROWEST for op in ops):
        return plan.block > 1 and _transposed(plan) > 64
    moving = _transposed(plan) * plan.block / 2
    return (
        plan.block < plan.native
        or plan.scratch > _CACHE_BYTES
        or moving > _block_cost(plan) / 4
    )


def _scattered(plan: Plan) -> int:
    ops, varying = walk(plan.program.body), plan.uniformity.varying
    return sum(op.name in ("load", "store") and op.args[1] in varying for op in ops)


def _choose(
    program_in: Callable[[Mode], Program], members: int, settings: Settings, cores: int
) -> Plan:
    target, program = settings.target or host(), program_in("across")
    ops = list(walk(program.body.ops[-1].blocks[0]))
    lane_bytes = _lane_bytes(ops)

    def arranged(mode: Mode, block: int) -> Plan:
        return _arrange(program_in(mode), target, lane_bytes, block)

    # Each vector in flight adds to the compile time, and competes for registers.
    in_flight = _IN_FLIGHT >> (len(ops) > 60 * target.registers) + (len(ops) > 12_000)
    block = settings.width or target.vector_bytes // lane_bytes * in_flight
    sharing = cores if cost(program.body.ops[-1:]) > _WAKE_COST else 1
    while not settings.width and block > 1 and block // 2 * sharing >= members:
        block //= 2
    plan = arranged("across", block)
    while plan.scratch > _MAX_SCRATCH and plan.block > 1:
        plan = arranged("across", plan.block // 2)

    if settings.width == 1:
        return arranged("within", 1)
    if not settings.width and _may_gain_within(plan):
        within = arranged("within", 1)
        if _time(within, members, cores) < _time(plan, members, cores):
            return within
    if 1 < plan.block <= 64 and members >= 4 * plan.block * cores:
        loop = refillable(program)
        if loop and loop in plan.uniformity.divergent:
            # Its lanes no longer keep step, so it may have to gather what was a load.
            refilling = arranged("refill", plan.block)
            if _scattered(refilling) <= _scattered(plan):
                return refilling
    return plan


def make_plan(
    program_in: Callable[[Mode], Program], members: int, settings: Settings
) -> Plan:
    """`program_in` gives the member's program, lowered for a mode."""
    cores = settings.threads or _cores()
    plan = _choose(program_in, members, settings, cores)
    blocks, block_cost = -(-members // plan.block), int(_block_cost(plan))
    worth = settings.threads or 1 + blocks * block_cost // _WAKE_COST
    plan.threads = min(cores, blocks, worth)
    # Claims are small, so that threads finish together, but not so small as to contend.
    share = -(-blocks // plan.threads)
    plan.grain = plan.block * min(share, max(_WAKE_COST // block_cost, share // 256, 1))
    return plan
