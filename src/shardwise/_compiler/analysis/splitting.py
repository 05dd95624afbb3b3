"""Picks the loops of one member whose trips several threads share.

Each trip does what it would on one thread, so no choice here changes a result.
"""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..ir import ACCESSES, LOOPS, Op, Opcode, Value, nested, walk
from .arrangement import Arrangement
from .cost import cost, is_rare
from .lifetimes import ALIGNMENT, lifetimes

# All in nanoseconds.
_SLOWEST = 2  # for an instruction on a vector; it spares small loops a closer look
_HAND_OVER = 2_000  # to post a loop to helpers that are waiting, and to hear from them
_MOVED_BYTE = 0.11  # that one core writes and another reads
_CACHE_BYTES = 2**20
_UNBOUNDED = 10**7
# These ask the thread for its members' rows, or for members.
_FEEDING = (Opcode.READ, Opcode.WRITE, Opcode.SHARED, Opcode.NEXT_MEMBER, Opcode.RETIRE)


# About how many nanoseconds one thread takes over some operations.
Clock = Callable[[Sequence[Op]], float]


class Split(NamedTuple):
    """A loop of `length` trips, or a copy of so many bytes, shared by the `unit`.

    A loop that adds to interleaved `partial` results is shared by those instead.
    `length` is their number, and a thread takes the same ones in each round of trips.
    """

    length: int
    unit: int
    nanoseconds: int  # on one thread
    outer: tuple[Value, ...]  # the buffers that all threads use
    private: tuple[Value, ...]  # those that live within one trip
    fails: bool
    partial: tuple[Value, ...] = ()

    @property
    def units(self) -> int:
        return self.length // self.unit


class Splitting(NamedTuple):
    """With `shared`, the work ahead of the members is done once, into those buffers."""

    loops: dict[Op, Split]
    shared: tuple[Value, ...] | None = None

    @property
    def key(self) -> Hashable:
        return tuple(self.loops.items()), self.shared


UNSPLIT = Splitting({})


def is_unbounded(ops: Iterable[Op]) -> bool:
    """Whether any time may pass. The loops in a rare branch end soon."""
    return any(
        (op.code is Opcode.WHILE and not op.attr)
        or any(is_unbounded(block.ops) for block in op.blocks)
        for op in ops
        if op.blocks and not is_rare(op)
    )


def _buffers(ops: Iterable[Op]) -> list[Value]:
    return list({arg: None for op in nested(ops) for arg in op.args if arg.size})


def shared_buffers(laid: Arrangement) -> tuple[Value, ...]:
    """What the members read of the work ahead of them."""
    lives, used = lifetimes(laid.program), _buffers([laid.program.members])
    return tuple(b for b in used if b not in lives or lives[b].depth == 0)


def _footprint(value: Value, index: Value) -> tuple[int, int, int] | None:
    """(step, low, high), such that `value - step * index` lies from low to high."""
    if value is index:
        return 1, 0, 0
    # Bounds are known only where the operation cannot wrap round.
    if not value.bounds:
        return None
    op = value.op
    if op and op.code in (Opcode.ADD, Opcode.SUB, Opcode.MUL):
        left, right = (_footprint(arg, index) for arg in op.args)
        factor = op.args[1].const
        if left and right and op.code is Opcode.ADD:
            return left[0] + right[0], left[1] + right[1], left[2] + right[2]
        if left and right and op.code is Opcode.SUB:
            return left[0] - right[0], left[1] - right[2], left[2] - right[1]
        if left and op.code is Opcode.MUL and factor is not None and factor > 0:
            return left[0] * factor, left[1] * factor, left[2] * factor
    return 0, *value.bounds


def _rewritten(store: Op, laid: Arrangement) -> tuple[int, int]:
    """How many elements before and after its own a store reads and writes back."""
    stride = laid.strides.get(store)
    if stride is None or stride.step <= 1 or stride.apart:
        return 0, 0
    return stride.skew, stride.step - 1 - stride.skew


def _keep_apart(stores: list[Op], index: Value, laid: Arrangement) -> bool:
    """Whether each trip's accesses to one buffer stay in a stretch of their own."""
    steps, ends = set(), []
    for store in stores:
        if not (found := _footprint(store.args[1], index)):
            return False
        before, after = _rewritten(store, laid)
        steps.add(found[0])
        ends += [found[1] - before, found[2] + after]
    return len(steps) == 1 and max(ends) - min(ends) < abs(*steps)


def _may_race(loop: Op, outer: Container[Value], laid: Arrangement) -> bool:
    """Whether trips that may be lanes could disturb each other as threads."""
    stores: dict[Value, list[Op]] = {}
    loaded: set[Value] = set()
    for op in walk(loop.blocks[0]):
        if op.code in _FEEDING or (op.code is Opcode.COPY and op.args[0] in outer):
            return True
        if op.code is Opcode.CALL:  # The host hears a member's calls in their order.
            return True
        if op.code is Opcode.STORE and op.args[0] in outer:
            stores.setdefault(op.args[0], []).append(op)
        if op.code is Opcode.LOAD or op.blocks or not loaded.isdisjoint(op.args):
            loaded.update(op.results)

    def doubtful(store: Op) -> bool:
        """Lanes that scatter to one place keep their order, and threads would not."""
        return store.args[1] in loaded or any(_rewritten(store, laid))

    index = loop.blocks[0].params[0]
    return any(
        any(map(doubtful, group)) and not _keep_apart(group, index, laid)
        for group in stores.values()
    )


def _partial_results(
    loop: Op, outer: Container[Value], laid: Arrangement
) -> list[Value]:
    """The buffers of interleaved results, if nothing else ties a trip to another."""
    index, ops = loop.blocks[0].params[0], list(walk(loop.blocks[0]))
    written = dict.fromkeys(op.args[0] for op in ops if op.code is Opcode.STORE)

    def is_way(access: Op) -> bool:
        way = access.args[1].op
        masks = way and way.code is Opcode.AND and way.args[0] is index
        return bool(masks and way and way.args[1].const == loop.period - 1)

    found = []
    for buffer in (buffer for buffer in written if buffer in outer):
        uses = [op for op in ops if buffer in op.args]
        if any(op.code not in ACCESSES for op in uses):
            return []
        if any(value.parts for op in uses for value in (*op.args, *op.results)):
            return []
        if buffer.size == loop.period and all(map(is_way, uses)):
            found.append(buffer)
        elif not _keep_apart(uses, index, laid):
            return []
    return found


# The elements that are read (False) and written (True) of each buffer.
_Traffic = Counter[tuple[Value, bool]]


def _traffic(ops: Iterable[Op], skipped: Container[Op] = ()) -> _Traffic:
    found = _Traffic()

    def visit(ops: Iterable[Op], times: int) -> None:
        for op in ops:
            if op.code in ACCESSES:
                found[op.args[0], op.code is Opcode.STORE] += times
            elif op.code is Opcode.COPY and op not in skipped:
                for buffer, writes in zip(op.args, (True, False)):
                    found[buffer, writes] += times * (buffer.size or 0)
            elif op not in skipped:
                for block in op.blocks:
                    visit(block.ops, times * (op.attr or 1))

    visit(ops, 1)
    return found


class _Splitter:
    def __init__(self, laid: Arrangement, clock: Clock, crew: int, least: int | None):
        self.laid, self.clock, self.crew, self.least = laid, clock, crew, least
        self.uses = Counter(b for op in walk(laid.program.body) for b in op.args)

    def bytes_of(self, buffer: Value, elements: int) -> int:
        lanes = self.laid.block if buffer in self.laid.uniformity.varying else 1
        return min(elements, buffer.size or 0) * buffer.dtype.itemsize * lanes

    def is_small(self, op: Op) -> bool:
        if not self.least or is_unbounded([op]):
            return False
        laid = self.laid
        count = cost([op], laid.spread if laid.block == 1 else None, laid.native)
        return count * _SLOWEST < self.least

    def candidate(self, op: Op) -> Split | None:
        laid, inside = self.laid, nested([op])
        uses = Counter(arg for inner in inside for arg in inner.args)
        buffers = _buffers([op])
        if op.code is Opcode.COPY:
            if op.turn or not laid.uniformity.varying.isdisjoint(buffers):
                return None
            size = self.bytes_of(op.args[0], op.args[0].size or 0)
            time = self.clock([op]) if self.least else _UNBOUNDED
            return Split(size, ALIGNMENT, int(time), tuple(buffers), (), False)
        if op.code is not Opcode.FOR or op.results or op.period == 1:
            return None
        private = [b for b in buffers if b in laid.offsets and uses[b] == self.uses[b]]
        outer = dict.fromkeys(b for b in buffers if b not in private)
        fails = any(inner.code is Opcode.FAIL for inner in inside)
        if (fails and laid.block > 1) or _may_race(op, outer, laid):
            return None
        partial = []
        if op.period < op.attr:
            partial = _partial_results(op, outer, laid)
            if fails or laid.block > 1 or not partial:
                return None
        time = self.clock([op])
        if self.least is None or is_unbounded(op.blocks[0].ops):
            time = max(time, _UNBOUNDED)
        unit = laid.spread.get(op, 1)
        length = min(op.period, op.attr)
        buffers = tuple(outer), tuple(private)
        return Split(length, unit, int(time), *buffers, fails, tuple(partial))

    def saving(self, split: Split) -> float:
        worth = split.nanoseconds // (self.least or 1)
        threads = max(min(self.crew, split.units, worth), 1)
        longest = -(-split.units // threads) / split.units
        return split.nanoseconds * (1 - longest) - _HAND_OVER

    def among(self, ops: Sequence[Op]) -> tuple[dict[Op, Split], float]:
        """The loops to split in one step of a loop, and the time that it saves."""
        found: dict[Op, Split] = {}
        savings: dict[Op, float] = {}
        for op in _unbranched(ops):
            if op.code not in (*LOOPS, Opcode.COPY) or self.is_small(op):
                continue
            if op.blocks and op not in self.laid.spread:
                inner, saved = self.among(op.blocks[0].ops)
            else:
                inner, saved = {}, 0
            savings[op] = saved * (op.attr or 1)
            split = self.candidate(op)
            if not split or split.units < 2:
                found |= inner
            elif not self.least or self.saving(split) > 0.9 * savings[op]:
                found[op], savings[op] = split, self.saving(split)
            else:
                found |= inner
        while self.least and (losing := self.losing(ops, found, savings)):
            del found[losing], savings[losing]
        return found, sum(savings.values())

    def losing(
        self, ops: Sequence[Op], found: dict[Op, Split], savings: dict[Op, float]
    ) -> Op | None:
        """A loop that saves less than it costs to trade data with one thread's work."""
        own = [op for op in savings if op in found]
        serial = _traffic(ops, found) if own else _Traffic()

        def traded(op: Op) -> Iterator[int]:
            for (buffer, writes), count in _traffic([op]).items():
                other = serial[buffer, True] or (writes and serial[buffer, False])
                # A larger buffer comes from afar in any case.
                if self.bytes_of(buffer, buffer.size or 0) <= _CACHE_BYTES:
                    yield self.bytes_of(buffer, min(count, other))

        net = {op: savings[op] - sum(traded(op)) * _MOVED_BYTE for op in own}
        worst = min(net, key=net.__getitem__, default=None)
        return worst if worst and net[worst] <= 0 else None


def _unbranched(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        if op.code is Opcode.IF:
            yield from _unbranched(inner for side in op.blocks for inner in side.ops)
        else:
            yield op


def split_loops(
    ops: Sequence[Op], laid: Arrangement, clock: Clock, crew: int, least: int | None
) -> dict[Op, Split]:
    """What `crew` threads should share, if each needs `least` nanoseconds of work.

    Without a `least`, it is all that they can.
    """
    if not any(op.blocks or op.code is Opcode.COPY for op in ops):
        return {}
    return _Splitter(laid, clock, crew, least).among(ops)[0]
