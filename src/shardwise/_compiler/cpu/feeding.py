"""How a CPU thread gets its members: a block at a time, or a lane at a time.

`handler.ll` calls `@kernel` on each thread with the first member that it has claimed.
The kernel calls `@claim` for the next `%grain` members, until none is left. If there is
a `@prologue`, the handler calls that once instead, and it calls `@run_members`.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..ir import BOOL, INDEX, Block, Value
from ..llvm import structure
from ..llvm.closures import CLOSURE, Closure
from ..llvm.memory import SCRATCH, Memory
from ..llvm.parts import START, STOP
from ..llvm.positions import F64
from ..llvm.rows import move_rows
from ..llvm.text import I32, I64, Operand, constant, sequence, type_name
from ..llvm.worker import (
    BlockWorker,
    Parts,
    Question,
    RefillingWorker,
    Transfer,
    Worker,
    row_type,
)
from . import abi, lockstep
from .polling import NOTHING, Poller
from .target import Cpu

_TOTAL, _GRAIN, _FIRST = (Operand(n, I64) for n in ("%members", "%grain", "%first"))
_LEADER = "ptr %leader"
_COMMON = f"{_LEADER}, ptr %buffers, ptr noalias align 64 {SCRATCH}"


class _Thread(Worker):
    members, listens = _TOTAL, True
    valid = _TOTAL  # how many members the thread's work is for: at first, all

    def __init__(self, cpu: Cpu, memory: Memory) -> None:
        super().__init__(memory)
        self.cpu, self.poller = cpu, Poller(self.w, "%leader")
        self.report = self._position

    def finished(self) -> Operand:
        """How many members the thread has finished."""
        return constant(0, I64)

    def _position(self, done: Operand) -> tuple[Operand, Operand]:
        w = self.w
        finished, valid = (
            w.cast("sitofp", x, F64) for x in (self.finished(), self.valid)
        )
        return w.binary("fadd", finished, w.binary("fmul", valid, done)), NOTHING

    def poll(self, done: Callable[[], Operand] | None = None) -> None:
        self.poller.poll(lambda: self.report(done() if done else NOTHING))

    @contextmanager
    def part(self, closure: Closure, share: float) -> Iterator[Worker]:
        w, inner = self.w, copy.copy(self)
        poller = inner.poller = Poller(w, closure.pointer("%leader"))
        if not share:
            inner.report = lambda done: (NOTHING, NOTHING)
            yield inner
            return
        # Several threads work on the same members, so each reports only what it adds.
        valid = w.cast("sitofp", closure.operand(self.valid), F64)
        units = w.cast("sitofp", w.binary("sub", STOP, START), F64)
        last, left = (poller.variable(constant(x, F64)) for x in (math.inf, 0))
        w.store(w.binary("fmul", units, constant(share, F64)), left)

        def report(done: Operand) -> tuple[Operand, Operand]:
            since, most = w.binary("fsub", done, w.load(last, F64)), w.load(left, F64)
            gain = w.intrinsic("minnum", w.intrinsic("maxnum", since, NOTHING), most)
            w.store(done, last)
            w.store(w.binary("fsub", most, gain), left)
            return NOTHING, w.binary("fmul", gain, valid)

        inner.report = report
        yield inner
        poller.advance(NOTHING, w.binary("fmul", w.load(left, F64), valid))

    def function(self) -> str:
        return self.w.function(
            f"define void @kernel({_COMMON}, ptr {CLOSURE}, {_TOTAL}, {_GRAIN},"
            f" {_FIRST}) #0 {{"
        )

    def prologue(self, closure: str) -> str:
        self.w.call("run_members", "void", _LEADER, f"ptr {closure}")
        return self.w.function(f"define void @prologue({_COMMON}, {_TOTAL}) #0 {{")

    def divide(self, parts: Parts) -> None:
        function, closure, scratch, *numbers = parts
        self.w.globals["parallel_for"] = (
            "declare i1 @parallel_for(ptr, ptr, ptr, ptr, i64, i64, i64)"
        )
        pointers = (f"ptr {pointer}" for pointer in (function, closure, scratch))
        sizes = (constant(number, I64) for number in numbers)
        stopped = self.w.call("parallel_for", "i1", _LEADER, *pointers, *sizes)
        self.poller.leave_if(stopped)

    def ask(self, question: Question) -> None:
        line, message, members, *numbers = question
        pointers = (f"ptr {pointer}" for pointer in (line, message, members))
        leader = self.poller.leader
        self.poller.leave_if(self.w.call("ask", "i1", leader, *pointers, *numbers))

    def heard(self) -> Operand:
        # Not by a call, which would spill every vector at each trip of a loop.
        w, offsets = self.w, abi.constants()
        field = lambda base, name: w.let(
            f"getelementptr i8, {base}, i64 {offsets[name]}"
        )
        job = w.let(f"load ptr, ptr {field(self.poller.leader, 'Leader.job')}")
        place = field(f"ptr {job}", "Job.calls.heard")
        return Operand(w.let(f"load atomic i32, ptr {place} acquire, align 4"), I32)

    def ties(self, block: Block) -> set[Value]:
        return lockstep.meeting_points(block) if self.cpu.registers <= 16 else set()

    def tie(self, x: Operand) -> Operand:
        return lockstep.tie(self.w, x, self.cpu.vectors.bytes)

    def buffer(self, position: int) -> str:
        slot = self.w.address("%buffers", "ptr", constant(position, I64))
        return self.w.let(f"load ptr, ptr {slot}")

    def claim(self) -> Operand:
        return Operand(self.w.call("claim", "i64", _LEADER), I64)

    def claim_end(self, start: Operand) -> Operand:
        return self.w.intrinsic("smin", self.w.binary("add", start, _GRAIN), _TOTAL)


class Blocks(_Thread, BlockWorker):
    """Runs consecutive members together. In a ragged block the last one repeats."""

    start: Operand
    # The thread has finished so many members more than `start`'s number.
    _offset: Operand | None = None

    def finished(self) -> Operand:
        if self._offset is None:
            return super().finished()
        return self.w.binary("add", self.start, self._offset)

    def run(self, lanes: int, body: Callable[[Operand], None]) -> None:
        w = self.w

        def block(start: Operand, _: list[Operand]) -> None:
            left = w.binary("sub", _TOTAL, start)
            self.start = start
            self.valid = w.intrinsic("smin", left, left.like(lanes or 1))
            member = w.cast("trunc", start, INDEX)
            if lanes:
                last = w.splat(w.cast("trunc", w.binary("sub", left, 1), INDEX), lanes)
                offsets = w.intrinsic("smin", sequence(range(lanes)), last)
                member = w.binary("add", w.splat(member, lanes), offsets)
            for buffer, position in self.memory.arrangement.direct.items():
                self.memory.pointers[buffer] = self._rows(buffer, position)
            body(member)

        def share(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            start, before = carried
            stop, self._offset = self.claim_end(start), w.binary("sub", before, start)
            structure.count(w, start, stop, block, step=lanes or 1)
            after = w.binary("add", stop, self._offset)
            self.poller.poll(lambda: (w.cast("sitofp", after, F64), NOTHING))
            following = self.claim()
            return w.compare("slt", following, _TOTAL), [following, after]

        _, finished = structure.do_while(w, [_FIRST, _FIRST.like(0)], share)
        self.poller.advance(w.cast("sitofp", finished, F64), NOTHING)

    def _rows(self, buffer: Value, position: int) -> str:
        return self.w.address(self.buffer(position), row_type(buffer), self.start)

    def move(self, transfer: Transfer) -> None:
        buffer, position, reading, _, _ = transfer
        w, memory, size = self.w, self.memory, buffer.size or 0
        if memory.arrangement.direct.get(buffer) == position:
            return
        row, rows = row_type(buffer), self._rows(buffer, position)
        inside, lanes = memory.base(buffer), self.values.lanes(buffer)
        if lanes:
            move_rows(w, inside, rows, self.valid, buffer.dtype, (lanes, size), reading)
        elif reading:
            memory.copy_bytes(inside, rows, buffer)
        else:
            # The result is the same for all members, so each row gets a copy.
            def repeat(lane: Operand, _: list[Operand]) -> None:
                memory.copy_bytes(w.address(rows, row, lane), inside, buffer)

            structure.count(w, constant(0, I64), self.valid, repeat)


class Lanes(_Thread, RefillingWorker):
    """Hands members to idle lanes, from the range that the thread last claimed."""

    def __init__(self, cpu: Cpu, memory: Memory) -> None:
        super().__init__(cpu, memory)
        self.cursor, self.stop = (self.w.let("alloca i64") for _ in range(2))
        self.spilled = self.w.let("alloca [64 x i32], align 64")
        self.taken = self.poller.variable(constant(0, I64))

    def finished(self) -> Operand:
        """At least: each lane may still be busy with one."""
        return self.w.binary("sub", self.w.load(self.taken, I64), self.values.block)

    def run(self, body: Callable[[], None]) -> None:
        w = self.w
        self.valid = constant(0, I64)
        self._begin(_FIRST)
        body()
        self.poller.advance(w.cast("sitofp", w.load(self.taken, I64), F64), NOTHING)

    def _begin(self, start: Operand) -> None:
        self.w.store(start, self.cursor)
        self.w.store(self.claim_end(start), self.stop)

    def pending(self) -> Operand:
        return self.w.compare("slt", self.w.load(self.cursor, I64), _TOTAL)

    def _widened(self, word: str, bits: int) -> Operand:
        """Refilled blocks have at most 64 lanes, so that a mask fits an i64."""
        how = "zext" if bits < 64 else "bitcast"
        return Operand(self.w.let(f"{how} i{bits} {word} to i64"), I64)

    def population(self, mask: Operand) -> Operand:
        w, bits = self.w, self.values.bits(mask)
        word = w.let(f"bitcast {bits} to i{bits.lanes}")
        ones = w.call(
            f"llvm.ctpop.i{bits.lanes}", f"i{bits.lanes}", f"i{bits.lanes} {word}"
        )
        return self._widened(ones, bits.lanes)

    def worth_going_on(self, active: Operand) -> Operand:
        """False once an eighth of the lanes could be refilled, or all have finished."""
        least = constant(active.lanes - max(active.lanes // 8, 1), I64)
        least = self.w.select(self.pending(), least, least.like(0))
        return self.w.compare("sgt", self.population(active), least)

    def next_member(self, idle: Operand) -> Operand:
        w, lanes = self.w, idle.lanes
        # Each idle lane's place among the idle ones, by a prefix sum.
        rank = own = w.cast("zext", self.values.bits(idle), I32)
        for shift in (1 << k for k in range(lanes.bit_length() - 1)):
            order = range(lanes - shift, 2 * lanes - shift)
            rank = w.binary("add", rank, w.shuffle(rank.like(0), rank, order))
        rank = w.binary("sub", rank, own)
        cursor, stop = w.load(self.cursor, I64), w.load(self.stop, I64)
        left = w.intrinsic("smax", w.binary("sub", stop, cursor), stop.like(0))
        given = w.intrinsic("smin", self.population(idle), left)
        real = w.compare("slt", rank, w.splat(w.cast("trunc", given, I32), lanes))
        member = w.binary("add", w.splat(w.cast("trunc", cursor, I32), lanes), rank)
        w.store(w.binary("add", cursor, given), self.cursor)
        w.store(w.binary("add", w.load(self.taken, I64), given), self.taken)
        used_up = w.binary("and", w.compare("eq", given, left), self.pending())
        structure.either(w, used_up, lambda: self._begin(self.claim()))
        return w.select(real, member, member.like(-1))

    def move(self, transfer: Transfer) -> None:
        buffer, position, reading, member, mask = transfer
        assert mask
        w, size, lanes = self.w, buffer.size or 0, member.lanes
        element, step = type_name(buffer.dtype), self.values.lanes(buffer)
        outside, inside = self.buffer(position), self.memory.base(buffer)
        w.store(member, self.spilled)
        word = w.let(f"bitcast {self.values.bits(mask)} to i{lanes}")

        # Few lanes are set, so visiting them one by one beats a gather.
        def visit(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            (remaining,) = carried
            lane = w.intrinsic("cttz", remaining, constant(True, BOOL))
            index = w.load(w.address(self.spilled, "i32", lane), I32)
            row = w.address(outside, row_type(buffer), index)
            column = w.address(inside, element, lane) if step else inside

            def copy(k: Operand, _: list[Operand]) -> None:
                ends = [w.address(row, element, k)]
                ends.append(w.address(column, element, w.binary("mul", k, step or 1)))
                source, target = ends if reading else ends[::-1]
                w.store(w.load(source, buffer.dtype), target)

            structure.count(w, constant(0, I64), constant(size, I64), copy)
            remaining = w.binary("and", remaining, w.binary("sub", remaining, 1))
            return w.compare("ne", remaining, 0), [remaining]

        def visit_all() -> None:
            structure.do_while(w, [bits], visit)

        bits = self._widened(word, lanes)
        structure.either(w, w.compare("ne", bits, 0), visit_all)
