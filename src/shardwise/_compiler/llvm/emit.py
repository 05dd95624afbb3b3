"""Writes a program as the LLVM function `@kernel`, which one worker thread runs.

Where lanes may diverge, code runs under a mask of the active lanes. Idle lanes compute
too, on stale values, but change nothing that is read later.
"""

from collections.abc import Sequence

import numpy as np

from ..analysis.access import may_overlap
from ..analysis.arrangement import Plan
from ..cpu.feeding import Blocks, Lanes
from ..cpu.lockstep import meeting_points, tie
from ..ir import BOOL, INDEX, Block, Op, Opcode, Value, carries, walk
from . import structure
from .arithmetic import OPERATIONS, convert, operation
from .memory import Memory
from .text import I32, I64, Operand, Writer, constant, sequence
from .values import Values

# A branch of so few operations costs less to run than to test for.
_CHEAP = 8
# LLVM's time grows faster than a basic block's length. A rotation is never cut in two.
_LONGEST_BLOCK = 500


class _Emitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.program = plan, plan.program
        self.w = Writer()
        self.values = Values(self.w, plan)
        self.memory = Memory(self.values, plan)
        self.mask: Operand | None = None  # None when every lane is active
        in_blocks = self.program.body.ops[-1].blocks[0].params
        self.feed = Blocks(self.memory) if in_blocks else Lanes(self.memory)
        self.used: set[Value] = set()
        for op in walk(self.program.body):
            self.used.update(op.args, *(block.results for block in op.blocks))

    def kernel(self) -> None:
        if self.plan.checked:  # Reading what was never written must show.
            fill = constant(-1, np.dtype(np.int8)), constant(self.plan.scratch, I64)
            false = constant(False, BOOL)
            self.w.call("llvm.memset.p0.i64", "void", "ptr %scratch", *fill, false)
        # A shared loop runs before any member, and it too asks whether one has failed.
        self._clear_faults()
        self.block(self.program.body, None)

    def block(self, block: Block, mask: Operand | None) -> None:
        outer, self.mask, target = self.mask, mask, self.plan.target
        tied = meeting_points(block) if target.registers <= 16 else set()
        for op in block.ops:
            if self.w.since_label > _LONGEST_BLOCK and op.code not in (
                Opcode.OR,
                Opcode.LSHR,
            ):
                self._break_block()
            if op.code in OPERATIONS:
                self.arithmetic(op)
            else:
                getattr(self, f"_{op.code}")(op)
            for result in tied.intersection(op.results):
                x = self.values.get(result)
                self.bind([result], [tie(self.w, x, target.vector_bytes)])
        self.mask = outer

    def _break_block(self) -> None:
        """Starts a new basic block, by a test that LLVM cannot see is always true."""
        w = self.w
        never = w.compare("eq", Operand("%members", I64), -len(w.lines))
        structure.trap_if(w, never)

    def bind(self, targets: Sequence[Value], operands: Sequence[Operand]) -> None:
        self.values.operands.update(zip(targets, operands, strict=True))

    def all_like(
        self, sources: Sequence[Value], targets: Sequence[Value]
    ) -> list[Operand]:
        return [self.values.like(*pair) for pair in zip(sources, targets, strict=True)]

    # Scalars

    def arithmetic(self, op: Op) -> None:
        values, (result,) = self.values, op.results
        lanes = values.lanes(result)
        x = operation(self.w, op, [values.get(arg, lanes) for arg in op.args])
        values.operands[result] = values.held(x) if op.code.signature.gives_bool else x

    def _select(self, op: Op) -> None:
        which, yes, no = self.all_like(op.args, op.results * 3)
        self.bind(op.results, [self.values.blend(which, yes, no)])

    def _convert(self, op: Op) -> None:
        x = self.values.get(op.args[0])
        x = self.values.bits(x) if op.args[0].dtype == BOOL else x
        x = convert(self.w, x, op.results[0].dtype)
        if x.dtype.name == "uint32" and not x.lanes:
            # It may be a hash's counter. If LLVM sees that each of the hash's sums
            # steps with the loop, it spends seconds on reducing their strength.
            x = x._replace(text=self.w.let(f'call {x.type} asm "", "=r,0"({x})'))
        self.bind(op.results, [x])

    def _bitcast(self, op: Op) -> None:
        x = self.values.get(op.args[0])
        self.bind(op.results, [self.w.cast("bitcast", x, op.results[0].dtype)])

    # Memory

    def _write_mask(self, op: Op) -> Operand | None:
        masked = op in self.plan.uniformity.masked and self.values.varying
        return self.mask if masked else None

    def _load(self, op: Op) -> None:
        self.bind(op.results, [self.memory.load(op)])

    def _store(self, op: Op) -> None:
        self.memory.store(op, self._write_mask(op))

    def _copy(self, op: Op) -> None:
        self.memory.copy(op, self._write_mask(op))

    def _hold(self, op: Op) -> None:
        pass

    def _shared(self, op: Op) -> None:
        self.memory.pointers[op.results[0]] = self.feed.xla_buffer(op.attr)

    def _read(self, op: Op) -> None:
        member = self.values.get(op.args[0])
        self.feed.move(op.args[1], op.attr, True, member, self.mask)

    def _write(self, op: Op) -> None:
        member, position = self.values.get(op.args[0]), self.program.arguments + op.attr
        self.feed.move(op.args[1], position, False, member, self.mask)

    # Errors. Each lane keeps its first: a site counted from 1, and a detail.

    def _clear_faults(self) -> None:
        if faults := self.plan.faults:
            zero = constant(0, INDEX, self.values.lanes(faults))
            for k in range(2):
                self.memory.write(faults, constant(k, I32), zero, self.mask)

    def _report_faults(self, member: Operand) -> None:
        if faults := self.plan.faults:
            position = self.program.arguments + self.program.results
            self.feed.move(faults, position, False, member, self.mask)

    def _healthy(self, op: Op) -> None:
        width, true = self.values.width, constant(True, BOOL, self.values.width)
        alive = self._alive(width) if self.plan.faults else self.values.held(true)
        self.bind(op.results, [alive])

    def _alive(self, lanes: int) -> Operand:
        assert self.plan.faults
        site = self.memory.read(self.plan.faults, constant(0, I32))
        return self.values.held(self.w.splat(self.w.compare("eq", site, 0), lanes))

    def _fail(self, op: Op) -> None:
        values, faults = self.values, self.plan.faults
        assert faults
        lanes = values.lanes(faults)
        failing = values.both(self.mask, values.get(op.args[0], lanes))

        def record() -> None:
            first = values.both(failing, self._alive(lanes))
            site, detail = (
                constant(op.attr + 1, INDEX, lanes),
                values.get(op.args[1], lanes),
            )
            for k, x in enumerate((site, detail)):
                self.memory.write(faults, constant(k, I32), x, first)

        structure.either(self.w, values.any(failing), record)

    # Control flow

    def _members(self, op: Op) -> None:
        (body,), feed = op.blocks, self.feed

        def block(member: Operand) -> None:
            self.bind(body.params, [member])
            self._clear_faults()
            self.block(body, None)
            self._report_faults(member)

        if isinstance(feed, Blocks):
            feed.run(self.values.lanes(body.params[0]), block)
        else:
            feed.run(lambda: self.block(body, None))

    _lanes = _members

    def _next_member(self, op: Op) -> None:
        assert isinstance(self.feed, Lanes)
        assert self.mask
        self._clear_faults()
        self.bind(op.results, [self.feed.next_member(self.mask)])

    def _retire(self, op: Op) -> None:
        self._report_faults(self.values.get(op.args[0]))

    def _busy(self, op: Op) -> None:
        assert isinstance(self.feed, Lanes)
        running = self.values.any(self.values.get(op.args[0]))
        self.bind(op.results, [self.w.binary("or", running, self.feed.pending())])

    def _for(self, op: Op) -> None:
        w, values, (body,) = self.w, self.values, op.blocks
        index, params = body.params[0], body.params[1:]
        overlapping = op.attr % self.plan.spread.get(op, 1) and may_overlap(op)

        def trip(i: Operand, carried: list[Operand]) -> list[Operand]:
            if lanes := values.lanes(index):
                if overlapping:
                    i = w.intrinsic("smin", i, i.like(op.attr - lanes))
                values.first_trips[index] = i
                i = w.binary("add", w.splat(i, lanes), sequence(range(lanes)))
            self.bind(body.params, [i, *carried])
            self.block(body, self.mask)
            return self.all_like(body.results, params)

        def trips(start: int, stop: int, step: int) -> list[Operand]:
            ends, initial = (
                (constant(start, I32), constant(stop, I32)),
                self.all_like(op.args, params),
            )
            return structure.count(w, *ends, trip, initial, step)

        if not values.lanes(index):
            self.bind(op.results, trips(0, op.attr, 1))
            return
        values.width = self.plan.spread[op]
        whole = op.attr if overlapping else op.attr - op.attr % values.width
        trips(0, whole, values.width)
        if whole < op.attr:  # The rest run as scalar code, with the same roundings.
            varying, values.varying = values.varying, set()
            trips(whole, op.attr, 1)
            values.varying = varying

    def _diverges(self, op: Op) -> bool:
        return op in self.plan.uniformity.divergent and bool(self.values.varying)

    def _while(self, op: Op) -> None:
        if self._diverges(op):
            self._masked_while(op)
            return
        w, values, (body,) = self.w, self.values, op.blocks

        def going(go: Value) -> Operand:
            if not self.plan.faults or op.role == "feeds":
                return values.get(go)
            lanes = self.mask.lanes if self.mask else values.lanes(self.plan.faults)
            alive = values.any(values.both(self.mask, self._alive(lanes)))
            return w.binary("and", values.get(go), alive)

        def trip(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            self.bind(body.params, carried)
            self.block(body, self.mask)
            return going(body.results[0]), self.all_like(body.results[1:], body.params)

        initial = self.all_like(op.args[1:], body.params)
        run = lambda: structure.do_while(w, initial, trip)
        self.bind(
            op.results, structure.either(w, going(op.args[0]), run, lambda: initial)
        )

    def _masked_while(self, op: Op) -> None:
        w, values, (body,) = self.w, self.values, op.blocks
        width, count = values.width, len(body.params)
        wanted = [(k, *row) for k, row in enumerate(carries(op)) if row[3] in self.used]
        # A uniform carry, such as a step count, leaves the loop as a vector of its own.
        extra = [row for row in wanted if not values.lanes(row[2])]
        slots = {row[0]: row[0] for row in wanted}
        slots.update({row[0]: count + n for n, row in enumerate(extra)})

        def active(mask: Operand | None, go: Value) -> Operand:
            mask = values.both(mask, values.get(go, width))
            return values.both(mask, self._alive(width)) if self.plan.faults else mask

        def trip(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            *state, mask = carried
            self.bind(body.params, state[:count])
            self.block(body, mask)
            following = self.all_like(body.results[1:], body.params) + state[count:]
            for k, _, _, after, _ in wanted:
                slot = slots[k]
                following[slot] = values.blend(
                    mask, values.get(after, width), state[slot]
                )
            mask = active(mask, body.results[0])
            if op.role == "pauses":
                assert isinstance(self.feed, Lanes)
                return self.feed.worth_going_on(mask), [*following, mask]
            return values.any(mask), [*following, mask]

        initial = self.all_like(op.args[1:], body.params)
        initial += [values.get(row[1], width) for row in extra]
        initial.append(active(self.mask, op.args[0]))
        run = lambda: structure.do_while(w, initial, trip)
        final = structure.either(w, values.any(initial[-1]), run, lambda: initial)
        self.bind([row[4] for row in wanted], [final[slots[row[0]]] for row in wanted])

    def _if(self, op: Op) -> None:
        w, values = self.w, self.values

        def side(block: Block, mask: Operand | None) -> list[Operand]:
            self.block(block, mask)
            return self.all_like(block.results, op.results)

        yes, no = op.blocks
        if not self._diverges(op):
            mask, test = self.mask, values.get(op.args[0])
            sides = (lambda: side(yes, mask), lambda: side(no, mask))
            self.bind(op.results, structure.either(w, test, *sides))
            return

        def masked(block: Block, taken: Operand) -> list[Operand]:
            mask = values.both(self.mask, taken)
            simple = not any(
                inner.blocks or inner.code is Opcode.COPY for inner in block.ops
            )
            if simple and len(block.ops) <= _CHEAP:
                return side(block, mask)
            idle = [values.zero(result) for result in op.results]
            return structure.either(
                w, values.any(mask), lambda: side(block, mask), lambda: idle
            )

        test = values.get(op.args[0])
        pairs = zip(masked(yes, test), masked(no, w.binary("xor", test, -1)))
        self.bind(op.results, [values.blend(test, *pair) for pair in pairs])


def emit_kernel(plan: Plan) -> tuple[str, list[str]]:
    """The function `@kernel` with its globals, and the helpers that it calls."""
    emitter = _Emitter(plan)
    emitter.kernel()
    head = (
        "define void @kernel(ptr %job, ptr %buffers, ptr noalias align 64"
        " %scratch, i64 %members, i64 %grain, i64 %first) #0 {"
    )
    w = emitter.w
    w.globals["claim"] = "declare i64 @claim(ptr, i64)"
    return w.function(head), w.helpers
