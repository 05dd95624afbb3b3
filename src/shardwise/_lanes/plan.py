"""Chooses how a program meets the CPU: its lanes, its memory and its threads.

These choices depend on the member count and the machine, and none changes a result.
"""

import os
from collections import Counter
from dataclasses import dataclass

from .ir import BOOL, INDEX, Block, Op, Program, Value, walk
from .llvm.target import Target, host
from .passes import checking
from .passes.lifetimes import ALIGNMENT, Lifetime, lifetimes, pack
from .passes.uniformity import Uniformity, analyse
from .settings import Settings

# A block shrinks until one thread's scratch memory is within this, or it is one member.
_MAX_SCRATCH = 64 * 2**20
_WHILE_TRIPS = 32  # a guess, for the cost of a loop whose length is unknown
# Waking a thread takes about as long as this many vector operations.
_WAKE_COST = 50_000


@dataclass
class Plan:
    program: Program
    target: Target
    block: int  # members that run together
    width: int  # lanes in a vector: members, or trips of one member's loops
    lane_bytes: int
    uniformity: Uniformity
    strides: dict[Value, tuple[int, int]]
    faults: Value | None
    offsets: dict[Value, int]
    scratch: int
    checked: bool
    threads: int = 1
    grain: int = 1


def _cost(block: Block) -> int:
    """Roughly how many operations a block executes."""
    total = 0
    for op in block.ops:
        if op.blocks:
            trips = {"for": op.attr, "while": _WHILE_TRIPS}.get(op.name, 1)
            total += trips * sum(map(_cost, op.blocks))
        else:
            moved = op.args[1].size if op.name in ("copy", "read", "write") else None
            total += moved or 1
    return total


def _lane_bytes(ops: list[Op]) -> int:
    sizes = Counter(
        r.dtype.itemsize for op in ops for r in op.results if r.dtype != BOOL
    )
    return 8 if sizes[8] > sizes[4] else 4


def _vectors_in_flight(ops: list[Op], target: Target) -> int:
    """Several hide the latency of long chains, but each adds to the compile time."""
    return 4 if len(ops) < 1500 else 2


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _arrange(
    program: Program,
    lives: dict[Value, Lifetime],
    target: Target,
    lane_bytes: int,
    block: int,
) -> Plan:
    width, strides = block, {}
    spread = [program.body.ops[-1]] if block > 1 else []
    uniformity = analyse(program, lives, spread)
    faults = Value(INDEX, program.body, 2) if program.errors else None
    if faults and block > 1:
        uniformity.varying.add(faults)

    def size_of(buffer: Value) -> int:
        count = (buffer.size or 0) + 1
        if buffer not in uniformity.varying:
            return count * buffer.dtype.itemsize
        wide_bool = buffer.dtype == BOOL and not target.has_masks
        return count * width * (lane_bytes if wide_bool else buffer.dtype.itemsize)

    reserved = -(-size_of(faults) // ALIGNMENT) * ALIGNMENT if faults else 0
    offsets, scratch = pack(lives, size_of, reserved)
    if faults:
        offsets[faults] = 0
    return Plan(
        *(program, target, block, width, lane_bytes, uniformity, strides),
        *(faults, offsets, scratch, checking()),
    )


def make_plan(program: Program, members: int, settings: Settings) -> Plan:
    target, cores = settings.target or host(), settings.threads or _cores()
    ops, lives = list(walk(program.body)), lifetimes(program)
    lane_bytes, cost = _lane_bytes(ops), _cost(program.body.ops[-1].blocks[0])
    native = target.vector_bytes // lane_bytes

    block = settings.width or native * _vectors_in_flight(ops, target)
    if not settings.width:
        sharing = cores if cost > _WAKE_COST else 1
        while block > 1 and block // 2 * sharing >= members:
            block //= 2
    plan = _arrange(program, lives, target, lane_bytes, block)
    while plan.scratch > _MAX_SCRATCH and plan.block > 1:
        plan = _arrange(program, lives, target, lane_bytes, plan.block // 2)

    blocks = -(-members // plan.block)
    block_cost = max(cost, 1) * max(plan.block // native, 1)
    worth = settings.threads or 1 + blocks * block_cost // _WAKE_COST
    plan.threads = min(cores, blocks, worth)
    # Claims are small, so that threads finish together, but not so small as to contend.
    share = -(-blocks // plan.threads)
    plan.grain = plan.block * min(share, max(_WAKE_COST // block_cost, share // 256, 1))
    return plan
