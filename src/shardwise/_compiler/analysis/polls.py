"""Picks the loops in which a kernel listens to the host, and says how far each is.

A poll changes no result. It is rare in cheap loops, where it would cost time.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from ..ir import LOOPS, Block, Op, Opcode, Program, Value, carries, nested
from .cost import FEW_TRIPS, is_rare

# In operations. A counted loop polls if it has more work than some milliseconds' worth.
_LONG = 2**22
# Short trips that do not wait for each other are so quick that a poll would show.
_SHORT_TRIP, _LONG_SWEEP = 64, 2**24
_MOVES = Opcode.COPY, Opcode.READ, Opcode.WRITE
_LANES = 8  # about how many elements a move or a spread loop takes at a time
_GUESS = 1000  # the trips of a loop that counts to a bound known only at run time
_VISIBLE = 0.004  # A smaller share of a member's work is not worth following.


class Counter(NamedTuple):
    """`value` goes from `first` to `end`, in a loop with `share` of a member's work."""

    body: Block
    value: Value
    first: Value | int
    end: Value | int
    share: float


class Position(NamedTuple):
    """The share of a member's work that is done: `before`, and some of each loop's."""

    before: float = 0.0
    counters: tuple[Counter, ...] = ()


class Polls(NamedTuple):
    bodies: dict[Block, Position]  # of the loops whose trips start with a poll
    shares: dict[Op, float]  # of a member's work, for the loops that are followed

    def any_in(self, block: Block) -> bool:
        return any(b in self.bodies for op in nested(block.ops) for b in op.blocks)


def _counted_to(loop: Op) -> tuple[Value, Value, Value] | None:
    """The counter of a `while` whose test is `counter + 1 < end`, and its two ends."""
    (body,) = loop.blocks
    makers = {result: op for op in body.ops for result in op.results}
    test = makers.get(body.results[0])
    if loop.attr or not test or test.code is not Opcode.LT:
        return None
    following, end = test.args
    step = makers.get(following)
    if not step or step.code is not Opcode.ADD or step.args[1].const != 1:
        return None
    if end in makers or end in body.params or end.parts or end.dtype.kind not in "iu":
        return None
    own = (
        c for c in carries(loop) if (c.param, c.following) == (step.args[0], following)
    )
    return next(((carry.param, carry.first, end) for carry in own), None)


def _counter(loop: Op, share: float) -> Counter | None:
    (body,) = loop.blocks
    if loop.code is Opcode.FOR or loop.rounds:
        index = body.params[0]
        counter = Counter(body, index, 0, loop.attr or loop.rounds, share)
        return None if index.parts else counter
    found = _counted_to(loop)
    return found and Counter(body, *found, share)


def _trips(op: Op) -> int:
    if op.code not in LOOPS:
        return 1
    return op.attr or op.rounds or (_GUESS if _counted_to(op) else FEW_TRIPS)


class _Finder:
    def __init__(self, spread: Container[Op]) -> None:
        self.spread, self.work = spread, dict[Op, float]()
        self.polls, self.shares = dict[Block, Position](), dict[Op, float]()

    def weigh(self, ops: Iterable[Op]) -> float:
        """Notes the work of each loop and branch, and which loops poll."""
        total = 0.0
        for op in ops:
            if not op.blocks:
                size = op.args[-1].size if op.code in _MOVES else None
                total += 1 + (size or 0) / _LANES
                continue
            trip = sum(self.weigh(block.ops) for block in op.blocks)
            work = trip * _trips(op) / (_LANES if op in self.spread else 1)
            endless = op.code is Opcode.WHILE and not op.attr
            most = _LONG_SWEEP if op.period > 1 and trip < _SHORT_TRIP else _LONG
            if endless or (op.code in LOOPS and work > most):
                self.polls[op.blocks[0]] = Position()
            self.work[op] = 1 if is_rare(op) else work
            total += self.work[op]
        return total

    def place(self, ops: list[Op], at: Position, share: float) -> None:
        """Finds the position of each poll in code that has `share` of the work."""
        total, done = sum(self.work.get(op, 1) for op in ops) or 1, 0.0
        for op in ops:
            work = self.work.get(op, 1)
            if op.blocks:
                here = at._replace(before=at.before + share * done / total)
                self._enter(op, here, share * work / total)
            done += work

    def _enter(self, op: Op, at: Position, share: float) -> None:
        if op.code in LOOPS:
            counter = _counter(op, share) if share >= _VISIBLE else None
            if counter:
                self.shares[op] = share
                at = at._replace(counters=(*at.counters, counter))
            known = counter and isinstance(counter.end, int)
            share = share / _trips(op) if known else 0
        for block in op.blocks:
            if block in self.polls:
                self.polls[block] = at
            self.place(block.ops, at, share)


def polls_of(program: Program, spread: Container[Op]) -> Polls:
    """`spread` has the loops whose trips are lanes."""
    finder = _Finder(spread)
    shared = finder.weigh(program.body.ops[:-1])
    own = finder.weigh(program.member.ops)
    if finder.polls:
        # All the work of a lone member counts as shared.
        ops = program.body.ops[:-1] if own < _VISIBLE * shared else program.member.ops
        finder.place(ops, Position(), 1)
    return Polls(finder.polls, finder.shares)
