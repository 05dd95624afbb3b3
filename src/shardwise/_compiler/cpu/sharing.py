"""Shares a call among threads: its members, their loops, and the work ahead of them."""

from collections.abc import Sequence
from ctypes import Structure
from functools import partial

from ..analysis.arrangement import Arrangement
from ..analysis.splitting import (
    UNSPLIT,
    Splitting,
    is_unbounded,
    shared_buffers,
    split_loops,
)
from ..analysis.work import work_of
from ..ir import Block, Op, Opcode, walk
from . import abi, timing
from .prices import prices

_MOST, _LONGEST = 2**31 - 1, 2**60  # what a launch can hold
_CACHE_BYTES = 2**19
_MOVES = Opcode.READ, Opcode.WRITE


def _nanoseconds(laid: Arrangement, ops: Sequence[Op]) -> float:
    code = Block(None, 0)
    code.ops = list(ops)
    return 1 + float(work_of(laid, code, laid.block) @ prices(laid.vectors))


def _row_bytes(laid: Arrangement) -> int:
    moves = (op for op in walk(laid.program.member) if op.code in _MOVES)
    return sum((op.args[1].size or 0) * op.args[1].dtype.itemsize for op in moves)


def _launch(laid: Arrangement, members: int, cores: int, use_all: bool) -> Structure:
    ops, blocks = laid.program.member.ops, -(-members // laid.block)
    each = _nanoseconds(laid, ops)
    work = blocks * each
    if is_unbounded(ops):  # Any `while` may run for hours.
        each, work = max(each, timing.CLAIM), max(work, timing.LONG)
    work = max(work, timing.LONG) if use_all else work
    # XLA's own work before and after the call has small arrays in the caller's cache.
    traded = members * _row_bytes(laid)
    gain = work - (traded * timing.TRADED_BYTE if traded <= _CACHE_BYTES else 0)
    threads = max(min(cores, blocks, int(gain // timing.PART)), 1)
    # Claims are small, so that threads finish together, but not so small as to contend.
    # In a short call each thread has one, and so meets the same rows every time.
    portion = -(-blocks // threads)
    if work >= timing.ROUND * threads:
        portion = min(portion, max(int(timing.CLAIM // each), portion // 256, 1))
        portion = min(portion, max(int(timing.LONGEST_CLAIM // each), 1))
    return abi.Launch(
        members=members,
        threads=threads,
        grain=min(portion * laid.block, _MOST - _MOST % laid.block),
        cores=1,
        nanoseconds=int(min(work, _LONGEST)),
    )


def plan_threads(
    laid: Arrangement, members: int, cores: int, use_all: bool, split: bool | None
) -> tuple[Structure, Splitting]:
    """An `abi.Launch`, and what the kernel does on several threads."""
    launch, program = _launch(laid, members, cores, use_all), laid.program
    if split is False or (cores == 1 and not split):
        return launch, UNSPLIT
    clock, least = partial(_nanoseconds, laid), None if split else timing.PART
    blocks, ahead = -(-members // laid.block), program.body.ops[:-1]
    once = bool(ahead) and launch.threads > 1
    once = once and (split or clock(ahead) >= timing.SHARED_ONCE)
    loops = {}
    if once or launch.threads == 1:
        loops |= split_loops(ahead, laid, clock, cores, least)
    if split or blocks < cores:
        crew = max(cores // blocks, 2)
        loops |= split_loops(program.member.ops, laid, clock, crew, least)
    if loops:
        launch.cores = abi.SEATS * launch.threads if split else cores
    return launch, Splitting(loops, shared_buffers(laid) if once else None)
