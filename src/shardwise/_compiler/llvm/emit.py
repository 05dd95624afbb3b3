"""Writes a program as the LLVM function that one thread runs.

Where lanes may diverge, code runs under a mask of the active lanes. Idle lanes compute
too, on stale values, but change nothing that is read later.
"""

import copy
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial

from ..analysis.arrangement import Arrangement
from ..analysis.polls import Polls, polls_of
from ..analysis.splitting import UNSPLIT, Split, Splitting
from ..ir import BOOL, Block, Op, Opcode, Value, carries, walk
from . import packs, structure
from .arithmetic import OPERATIONS, convert, operation
from .calls import write_call
from .closures import CLOSURE, Closure
from .faults import FaultRecord, SharedRecord
from .memory import SCRATCH, Memory
from .outlining import can_outline, outline
from .parts import START, STOP, write_part
from .positions import share_done
from .spread import spread
from .text import I32, I64, Operand, Writer, constant
from .transposes import transpose
from .values import Values
from .worker import BlockWorker, Parts, RefillingWorker, Transfer, Worker

# A branch of so few operations costs less to run than to test for.
_CHEAP = 8
# LLVM's time grows faster than a basic block's length. A rotation is never cut in two.
_LONGEST_BLOCK = 500
_IN_A_ROTATION = Opcode.OR, Opcode.LSHR


class _Emitter:
    def __init__(
        self,
        arrangement: Arrangement,
        worker: Callable[[Memory], Worker],
        splitting: Splitting,
        memory: Memory | None,
    ) -> None:
        self.splitting, self.new_worker = splitting, worker
        self.arrangement, self.program = arrangement, arrangement.program
        self.memory = memory or Memory(Values(Writer(), arrangement), arrangement)
        self.w, self.values = self.memory.w, self.memory.values
        self.worker = worker(self.memory)
        self.faults = arrangement.faults and FaultRecord(
            self.memory, arrangement.faults
        )
        self.mask: Operand | None = None  # None when every lane is active
        self.polls = Polls({}, {})
        if self.worker.listens:
            self.polls = polls_of(self.program, arrangement.spread)
        self.masks: dict[Block, Operand | None] = {}  # of this function's blocks
        self.count = self.worker.members  # any that LLVM does not know
        self.used: set[Value] = set()
        for op in walk(self.program.body):
            self.used.update(op.args, *(block.results for block in op.blocks))

    def kernel(self) -> str:
        self._begin()
        if self.splitting.shared is None:
            self.block(self.program.body, None)
            return self.worker.function()
        *shared, members = self.program.body.ops
        self.run(shared)
        closure = Closure(self.memory, self.splitting.shared)
        with self.w.aside():
            inner = self._inside(closure, self.arrangement.offsets)
            inner.worker = self.new_worker(inner.memory)
            inner._begin()
            inner.run([members])
            self.w.functions.append(inner.worker.function())
        return self.worker.prologue(closure.filled())

    def _begin(self) -> None:
        if self.arrangement.checked:
            self.memory.poison()
        # A shared loop runs before any member, and it too asks whether one has failed.
        self._clear_faults()

    def block(self, block: Block, mask: Operand | None) -> None:
        outer, self.mask = self.mask, mask
        self.masks[block] = mask
        if position := self.polls.bodies.get(block):
            self.worker.poll(partial(share_done, self.values, position, self.masks))
        self.run(block.ops, self.worker.ties(block))
        self.mask = outer

    def run(self, ops: Sequence[Op], tied: Set[Value] = frozenset()) -> None:
        for op in ops:
            if self.w.since_label > _LONGEST_BLOCK and op.code not in _IN_A_ROTATION:
                self._break_block()
            if op in self.splitting.loops:
                self._split(op, self.splitting.loops[op])
                continue
            _RULES[op.code](self, op)
            for result in filter(tied.__contains__, op.results):
                self.bind([result], [self.worker.tie(self.values.get(result))])

    def _break_block(self) -> None:
        """Starts a new basic block, by a test that LLVM cannot see is always true."""
        w = self.w
        never = w.compare("eq", self.count, -len(w.lines))
        structure.trap_if(w, never)

    def bind(self, targets: Sequence[Value], operands: Sequence[Operand]) -> None:
        self.values.operands.update(zip(targets, operands, strict=True))

    def all_like(
        self, sources: Sequence[Value], targets: Sequence[Value]
    ) -> list[Operand]:
        return [self.values.like(*pair) for pair in zip(sources, targets, strict=True)]

    # Scalars

    def _arithmetic(self, op: Op) -> None:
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

    def _pack(self, op: Op) -> None:
        self.bind(op.results, [packs.pack(self.values, op)])

    def _unpack(self, op: Op) -> None:
        self.bind(op.results, [packs.unpack(self.values, op)])

    def _tally(self, op: Op) -> None:
        self.bind(op.results, [packs.tally(self.values, op, self.mask)])

    # Memory

    def _write_mask(self, op: Op) -> Operand | None:
        masked = op in self.arrangement.uniformity.masked and self.values.varying
        return self.mask if masked else None

    def _load(self, op: Op) -> None:
        whole = packs.load(self.memory, op) if op.results[0].parts else None
        self.bind(op.results, [whole or self.memory.load(op)])

    def _store(self, op: Op) -> None:
        if op.args[2].parts:
            packs.store(self.memory, op, self._write_mask(op))
        else:
            self.memory.store(op, self._write_mask(op))

    def _copy(self, op: Op) -> None:
        move = transpose if op.turn else Memory.copy
        move(self.memory, op, self._write_mask(op))

    def _shared(self, op: Op) -> None:
        self.memory.pointers[op.results[0]] = self.worker.buffer(op.attr)

    def _move(
        self, buffer: Value, position: int, reading: bool, member: Operand
    ) -> None:
        self.worker.move(Transfer(buffer, position, reading, member, self.mask))

    def _read(self, op: Op) -> None:
        self._move(op.args[1], op.attr, True, self.values.get(op.args[0]))

    def _write(self, op: Op) -> None:
        position = self.program.arguments + op.attr
        self._move(op.args[1], position, False, self.values.get(op.args[0]))

    # Errors

    def _clear_faults(self) -> None:
        if self.faults:
            self.faults.clear(self.mask)

    def _report_faults(self, member: Operand) -> None:
        if self.faults:
            position = self.program.arguments + self.program.results
            self._move(self.faults.buffer, position, False, member)

    def _healthy(self, op: Op) -> None:
        width, true = self.values.width, constant(True, BOOL, self.values.width)
        alive = self.faults.healthy(width) if self.faults else self.values.held(true)
        self.bind(op.results, [alive])

    def _fail(self, op: Op) -> None:
        assert self.faults
        self.faults.fail(op, self.mask)

    def _call(self, op: Op) -> None:
        assert self.faults
        write_call(self.worker, self.faults, op, self.mask)

    # Members

    def _members(self, op: Op) -> None:
        (body,) = op.blocks

        def block(member: Operand) -> None:
            self.bind(body.params, [member])
            self._clear_faults()
            self.block(body, None)
            self._report_faults(member)

        assert isinstance(self.worker, BlockWorker)
        self.worker.run(self.values.lanes(body.params[0]), block)

    @property
    def _refilling(self) -> RefillingWorker:
        assert isinstance(self.worker, RefillingWorker)
        return self.worker

    def _lanes(self, op: Op) -> None:
        self._refilling.run(lambda: self.block(op.blocks[0], None))

    def _next_member(self, op: Op) -> None:
        self._clear_faults()
        idle = self.mask or constant(True, BOOL)
        self.bind(op.results, [self._refilling.next_member(idle)])

    def _retire(self, op: Op) -> None:
        self._report_faults(self.values.get(op.args[0]))

    def _busy(self, op: Op) -> None:
        running = self.values.any(self.values.get(op.args[0]))
        self.bind(op.results, [self.w.binary("or", running, self._refilling.pending())])

    # Threads

    def _inside(self, closure: Closure, offsets: Mapping[Value, int]) -> "_Emitter":
        """An emitter for the function that `closure` is for."""
        inner = copy.copy(self)
        inner.memory = closure.memory(offsets)
        inner.values, inner.masks = inner.memory.values, {}
        inner.mask = self.mask and closure.operand(self.mask)
        inner.faults = self.faults and FaultRecord(inner.memory, self.faults.buffer)
        return inner

    def _split(self, op: Op, split: Split) -> None:
        """Makes a loop or a copy a function of a range, which the worker hands out."""
        w, name, offsets = self.w, self.w.name("@part"), self.arrangement.offsets
        record = [self.faults.buffer] if self.faults else []
        words = self.faults and split.fails and SharedRecord.open(self.faults)
        closure = Closure(self.memory, [*split.outer, *record])
        # The trips' own buffers keep their distances, in each thread's scratch memory.
        low = min(map(offsets.__getitem__, split.private), default=0)
        with w.aside():
            inner = self._inside(closure, {b: offsets[b] - low for b in split.private})
            inner.count = STOP
            if words:
                pointer = closure.pointer(words)
                inner.faults = SharedRecord(inner.memory, record[0], pointer, START)
            share = self.polls.shares.get(op, 0) / split.units
            with self.worker.part(closure, share) as inner.worker:
                write_part(inner.memory, op, split, partial(inner._for, op))
            pointers = f"ptr noalias {CLOSURE}, ptr noalias align 64 {SCRATCH}"
            head = f"define internal void {name}({pointers}, {START}, {STOP}) #0 {{"
            w.functions.append(w.function(head))
        own = w.address(SCRATCH, "i8", constant(low, I64))
        size = self.arrangement.scratch - low if split.private else 0
        self.worker.divide(
            Parts(name, closure.filled(), own, size, split.units, split.nanoseconds)
        )
        if self.faults and words:
            SharedRecord.close(self.faults, words)
        if split.partial and (rest := op.attr % split.length):
            self._for(op, (constant(op.attr - rest, I32), constant(op.attr, I32)))

    # Control flow

    def _for(self, op: Op, part: tuple[Operand, Operand] | None = None) -> None:
        """All trips, or those from the start of a `part` up to its stop."""
        (body,) = op.blocks
        index, params = body.params[0], body.params[1:]
        if self.values.lanes(index):
            spread(self.memory, op, lambda mask: self.block(body, mask), part)
            return

        def trip(i: Operand, carried: list[Operand]) -> list[Operand]:
            self.bind(body.params, [i, *carried])
            self.block(body, self.mask)
            return self.all_like(body.results, params)

        ends = part or (constant(0, I32), constant(op.attr, I32))
        initial = self.all_like(op.args, params)
        self.bind(op.results, structure.count(self.w, *ends, trip, initial))

    def _diverges(self, op: Op) -> bool:
        return op in self.arrangement.uniformity.divergent and bool(self.values.varying)

    def _while(self, op: Op) -> None:
        if self._diverges(op):
            self._masked_while(op)
            return
        w, values, (body,) = self.w, self.values, op.blocks

        def going(go: Value) -> Operand:
            # A failed member's values may never meet the test. The loop that feeds
            # lanes outlives any one member.
            if not self.faults or op.role == "feeds":
                return values.get(go)
            lanes = self.mask.lanes if self.mask else self.faults.lanes
            alive = values.any(values.both(self.mask, self.faults.healthy(lanes)))
            return w.binary("and", values.get(go), alive)

        def trip(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            self.bind(body.params, carried)
            self.block(body, self.mask)
            again = going(body.results[0])
            if op.role == "pauses":
                again = self._refilling.worth_going_on(again)
            return again, self.all_like(body.results[1:], body.params)

        initial = self.all_like(op.args[1:], body.params)
        run = lambda: structure.do_while(w, initial, trip)
        self.bind(
            op.results, structure.either(w, going(op.args[0]), run, lambda: initial)
        )

    def _masked_while(self, op: Op) -> None:
        w, values, (body,) = self.w, self.values, op.blocks
        width, count = values.width, len(body.params)
        # Only a carry that is read after the loop must stand still in finished lanes.
        wanted = {k: c for k, c in enumerate(carries(op)) if c.result in self.used}
        # A uniform carry, such as a step count, leaves the loop as a vector of its own.
        extra = [k for k, carry in wanted.items() if not values.lanes(carry.param)]
        slots = {k: k for k in wanted} | {k: count + n for n, k in enumerate(extra)}

        def active(mask: Operand | None, go: Value) -> Operand:
            mask = values.both(mask, values.get(go, width))
            return (
                values.both(mask, self.faults.healthy(width)) if self.faults else mask
            )

        def trip(carried: list[Operand]) -> tuple[Operand, list[Operand]]:
            *state, mask = carried
            self.bind(body.params, state[:count])
            self.block(body, mask)
            following = self.all_like(body.results[1:], body.params) + state[count:]
            for k, slot in slots.items():
                after = values.get(wanted[k].following, width)
                following[slot] = values.blend(mask, after, state[slot])
            mask = active(mask, body.results[0])
            if op.role == "pauses":
                return self._refilling.worth_going_on(mask), [*following, mask]
            return values.any(mask), [*following, mask]

        initial = self.all_like(op.args[1:], body.params)
        initial += [values.get(wanted[k].first, width) for k in extra]
        initial.append(active(self.mask, op.args[0]))
        run = lambda: structure.do_while(w, initial, trip)
        final = structure.either(w, values.any(initial[-1]), run, lambda: initial)
        self.bind(
            [c.result for c in wanted.values()], [final[slots[k]] for k in wanted]
        )

    def _rare_if(self, op: Op) -> None:
        """The usual way costs one test. Even the blends lie in the rare block."""
        values, (yes, no) = self.values, op.blocks
        test, usual = values.get(op.args[0]), self.all_like(no.results, op.results)
        mask = values.both(self.mask, test) if self._diverges(op) else None

        def write(count: Operand, mask: Operand | None = None) -> list[Operand]:
            outer, self.count = self.count, count
            self.block(yes, mask)
            self.count = outer
            return self.all_like(yes.results, op.results)

        def rare() -> list[Operand]:
            if can_outline(yes, values) and not self.polls.any_in(yes):
                found = outline(values, op, self.count, write)
            else:
                found = write(self.count, mask or self.mask)
            return (
                [values.blend(test, *x) for x in zip(found, usual)] if mask else found
            )

        taken = values.any(mask) if mask else test
        results = structure.either(self.w, taken, rare, lambda: usual, rare=True)
        self.bind(op.results, results)

    def _if(self, op: Op) -> None:
        w, values = self.w, self.values
        if op.role == "rare" and not op.blocks[1].ops:
            self._rare_if(op)
            return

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


_RULES: dict[Opcode, Callable[[_Emitter, Op], None]] = {
    **dict.fromkeys(OPERATIONS, _Emitter._arithmetic),
    Opcode.SELECT: _Emitter._select,
    Opcode.CONVERT: _Emitter._convert,
    Opcode.BITCAST: _Emitter._bitcast,
    Opcode.PACK: _Emitter._pack,
    Opcode.UNPACK: _Emitter._unpack,
    Opcode.TALLY: _Emitter._tally,
    Opcode.LOAD: _Emitter._load,
    Opcode.STORE: _Emitter._store,
    Opcode.COPY: _Emitter._copy,
    Opcode.SHARED: _Emitter._shared,
    Opcode.READ: _Emitter._read,
    Opcode.WRITE: _Emitter._write,
    Opcode.HEALTHY: _Emitter._healthy,
    Opcode.FAIL: _Emitter._fail,
    Opcode.CALL: _Emitter._call,
    Opcode.MEMBERS: _Emitter._members,
    Opcode.LANES: _Emitter._lanes,
    Opcode.NEXT_MEMBER: _Emitter._next_member,
    Opcode.RETIRE: _Emitter._retire,
    Opcode.BUSY: _Emitter._busy,
    Opcode.FOR: _Emitter._for,
    Opcode.WHILE: _Emitter._while,
    Opcode.IF: _Emitter._if,
    Opcode.HOLD: lambda emitter, op: None,
}


def emit_kernel(
    arrangement: Arrangement,
    worker: Callable[[Memory], Worker],
    splitting: Splitting = UNSPLIT,
    memory: Memory | None = None,
) -> list[str]:
    """The kernel's function with its globals, and then each helper that it calls."""
    emitter = _Emitter(arrangement, worker, splitting, memory)
    return [emitter.kernel(), *emitter.w.helpers]
