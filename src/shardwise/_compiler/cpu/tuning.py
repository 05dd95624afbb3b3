"""Chooses a kernel's mode, width and threads.

These choices depend on the member count and the machine, and none changes a result.
"""

from collections import Counter
from collections.abc import Callable

from shardwise._machine import available_cores

from ..analysis.access import scattered
from ..analysis.arrangement import IN_FLIGHT, Plan, arrange
from ..analysis.cost import cost, cost_of_sums
from ..analysis.spreading import NARROWEST
from ..ir import BOOL, Mode, Op, Opcode, Program, walk
from ..ir.editing import nested
from ..passes.refill import refillable
from ..settings import Settings
from .target import host

# A block shrinks until one thread's scratch memory is within this, or it is one member.
_MAX_SCRATCH = 64 * 2**20
_CACHE_BYTES = 2**18
_ROOMY = 16 * _CACHE_BYTES
# How much slower a block runs, from each size of scratch memory on.
_SLOWDOWNS = {0: 1, _CACHE_BYTES: 1.25, 4 * _CACHE_BYTES: 1.5, 2 * _ROOMY: 2.5}
# Waking a thread takes about as long as this many vector operations.
_WAKE_COST = 50_000
# Any `while` may run for hours, so from this many members on it gets every core.
_SEVERAL = 8


def _lane_bytes(ops: list[Op]) -> int:
    results = (result for op in ops for result in op.results if result.dtype != BOOL)
    sizes = Counter(result.dtype.itemsize for result in results)
    return 8 if sizes[8] > sizes[4] else 4


def _may_run_long(program: Program, members: int) -> bool:
    def loops(ops: list[Op]) -> bool:
        # Branches are left out: math functions keep loops there for rare arguments.
        return any(
            op.code is Opcode.WHILE
            or (op.code is Opcode.FOR and loops(op.blocks[0].ops))
            for op in ops
        )

    return members >= _SEVERAL and loops(program.body.ops[-1].blocks[0].ops)


def _transposed(plan: Plan) -> int:
    """The elements that each member reads and writes."""
    ops = walk(plan.program.body)
    return sum(
        op.args[1].size or 0 for op in ops if op.code in (Opcode.READ, Opcode.WRITE)
    )


def _block_cost(plan: Plan) -> float:
    ops = plan.program.body.ops[-1].blocks[0].ops
    slow = scattered(nested(ops), plan.uniformity.varying, plan.strides)
    if plan.block == 1:
        return 1 + cost(ops, plan.spread, plan.native, slow)
    work = cost(ops, None, plan.native, slow) * max(0.75 * plan.block / plan.native, 1)
    work *= max(slower for size, slower in _SLOWDOWNS.items() if plan.scratch >= size)
    return 1 + work + _transposed(plan) * plan.block / 2


def _time(plan: Plan, members: int, cores: int) -> float:
    return -(-members // (plan.block * cores)) * _block_cost(plan)


def _may_gain_within(plan: Plan) -> bool:
    """Whether one member at a time might be quicker. Finding out costs a lowering."""
    ops = walk(plan.program.body)
    if not any(op.code is Opcode.FOR and op.attr >= NARROWEST for op in ops):
        return plan.block > 1 and _transposed(plan) > 64
    moving = _transposed(plan) * plan.block / 2
    return (
        plan.block < plan.native
        or plan.scratch > _CACHE_BYTES
        or moving > _block_cost(plan) / 4
    )


def _scattered(plan: Plan) -> int:
    ops, varying = walk(plan.program.body), plan.uniformity.varying
    return sum(
        op.code in (Opcode.LOAD, Opcode.STORE) and op.args[1] in varying for op in ops
    )


def _choose(
    program_in: Callable[[Mode], Program], members: int, settings: Settings, cores: int
) -> Plan:
    target, program = settings.target or host(), program_in("across")
    ops = list(walk(program.body.ops[-1].blocks[0]))
    lane_bytes = _lane_bytes(ops)

    def arranged(mode: Mode, block: int) -> Plan:
        return arrange(program_in(mode), target, lane_bytes, block)

    # Each vector in flight adds to the compile time, and competes for registers.
    in_flight = IN_FLIGHT >> (len(ops) > 60 * target.registers) + (len(ops) > 12_000)
    work = cost(program.body.ops[-1:])
    if cost_of_sums(program.body.ops[-1:], target.registers // in_flight) > work / 3:
        in_flight = max(in_flight // 2, 1)
    block = settings.width or target.vector_bytes // lane_bytes * in_flight
    heavy = work > _WAKE_COST or _may_run_long(program, members)
    sharing = cores if heavy else 1
    while not settings.width and block > 1 and block // 2 * sharing >= members:
        block //= 2
    plan = arranged("across", block)
    while plan.scratch > _MAX_SCRATCH and plan.block > 1:
        plan = arranged("across", plan.block // 2)
    # Far beyond the caches, more vectors in flight only add to the traffic.
    while not settings.width and plan.scratch > _ROOMY and plan.block > plan.native:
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
    cores = settings.threads or available_cores()
    plan = _choose(program_in, members, settings, cores)
    blocks, block_cost = -(-members // plan.block), int(_block_cost(plan))
    if _may_run_long(plan.program, members):
        block_cost = max(block_cost, _WAKE_COST)
    worth = settings.threads or 1 + blocks * block_cost // _WAKE_COST
    plan.threads = min(cores, blocks, worth)
    # Claims are small, so that threads finish together, but not so small as to contend.
    share = -(-blocks // plan.threads)
    plan.grain = plan.block * min(share, max(_WAKE_COST // block_cost, share // 256, 1))
    return plan
