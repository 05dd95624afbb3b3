"""Loops, branches and errors. They are lowered for one member; masks come later."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from ...graph.nodes import LOOPS, SELECTS, Graph, Node, Var, nodes_in, part_dtypes
from ...ir import BOOL, INDEX, Opcode, Value, parts_of
from ...ir.bounds import bounds_of
from .. import indices
from ..arrays import SMALL, Array, Scalars, Stored, element_of
from ..context import Context
from ..loops import in_memory, in_registers, paste
from ..rule import Access, rule

_T = TypeVar("_T")
_LONGEST_SPAN = 2**30
control = partial(rule, access=Access.STORE, on=None)


def _values(arrays: Sequence[Array]) -> list[Value]:
    """The IR values that carry arrays into or out of a block."""
    values: list[Value] = []
    for x in arrays:
        if x.size > SMALL:
            values += in_memory(x).parts
        else:
            values += [p for item in in_registers(x).items for p in parts_of(item)]
    return values


def _arrays(cx: Context, like: Sequence[Var], values: Sequence[Value]) -> list[Array]:
    remaining, arrays = iter(values), []
    for var in like:
        count = len(part_dtypes(var.dtype))
        if var.size > SMALL:
            parts = list(islice(remaining, count))
            arrays.append(Stored(cx.b, var.shape, var.dtype, parts))
        else:
            items = [
                element_of(list(islice(remaining, count))) for _ in range(var.size)
            ]
            arrays.append(Scalars(cx.b, var.shape, var.dtype, items))
    return arrays


class _Carries:
    """A loop's carries. Those that the step passes on unchanged stay outside it."""

    def __init__(self, cx: Context, step: Graph, initial: Sequence[Array]) -> None:
        self.cx = cx
        # Left lazy, one would be computed again on every trip.
        self.fixed = {
            k: in_memory(x) if x.costly else x
            for k, x in enumerate(initial)
            if step.ins[k] is step.outs[k]
        }
        self.vars = step.ins[: len(initial)]

    def _moving(self, items: Sequence[_T]) -> list[_T]:
        return [items[k] for k in range(len(self.vars)) if k not in self.fixed]

    def owners(self) -> list[Var]:
        """The variable that each packed value belongs to."""
        return [
            var
            for var in self._moving(self.vars)
            for _ in part_dtypes(var.dtype) * (var.size if var.size <= SMALL else 1)
        ]

    def pack(self, arrays: Sequence[Array]) -> list[Value]:
        return _values(self._moving(arrays))

    def unpack(self, values: Sequence[Value]) -> list[Array]:
        arrays = iter(_arrays(self.cx, self._moving(self.vars), values))
        return [self.fixed.get(k) or next(arrays) for k in range(len(self.vars))]


def _counters(step: Graph, count: int) -> list[int]:
    """The carries that count the trips, as the one in `fori_loop` does."""
    incremented = {
        node.outs[0]: node.ins[0]
        for node in step.nodes
        if node.name == "add"
        and node.outs[0].kind == "i"
        and node.outs[0].shape == ()
        and node.ins[1].const == 1
    }
    return [k for k in range(count) if incremented.get(step.outs[k]) is step.ins[k]]


def _carried(node: Node) -> list[Var]:
    return node.ins[: node.params["carries"]]


@rule("independent", access=Access.MAP)
def _independent(cx: Context, node: Node, counter: Array) -> Array:
    return counter


@control("scan", updates=_carried)
def _scan(
    cx: Context, node: Node, *operands: Array, length: int, reverse: bool
) -> list[Array]:
    b, (step,), count = cx.b, node.bodies, node.params["carries"]
    initial, xs = operands[:count], operands[count:]
    if length == 0:
        return [*initial, *map(cx.zeros, node.outs[count:])]
    carries, counters = _Carries(cx, step, initial), _counters(step, count)
    carries.fixed.update({k: initial[k] for k in counters})
    start = carries.pack(initial)
    stacked = [Stored.empty(b, y.shape, y.dtype) for y in node.outs[count:] if y.size]

    def after(trips: Value, values: Sequence[Value]) -> list[Array]:
        arrays = carries.unpack(values[: len(start)])
        for k in counters:  # As a function of the index, its range is known.
            first = initial[k].get(())
            now = b.op(Opcode.ADD, b.convert(trips, first.dtype), first)
            arrays[k] = Scalars(b, (), initial[k].dtype, [now])
        return arrays

    def ys(values: Sequence[Value]) -> list[Stored]:
        remaining = iter(values[len(start) :])
        return [y.holding(list(islice(remaining, len(y.parts)))) for y in stacked]

    def body(trip: Value, values: list[Value]) -> list[Value]:
        i = indices.known(b.op(Opcode.SUB, length - 1, trip) if reverse else trip)
        rows = [x.view(x.shape[1:], lambda at, x=x: x.get((i, *at))) for x in xs]
        results = cx.run(step, [*after(trip, values), *rows])
        made = [y for y in results[count:] if y.size]
        pasted = [
            paste(y, all, lambda at: (i, *at)) for y, all in zip(made, ys(values))
        ]
        return carries.pack(results) + [part for y in pasted for part in y.parts]

    # With nothing carried, as in `lax.map`, each trip only fills its own rows.
    marked = any(inner.name == "independent" for inner in step.nodes)
    period = length if marked or not start else 1
    empty = [part for y in stacked for part in y.parts]
    final = b.loop(length, start + empty, body, period)
    filled = iter(ys(final))
    outputs = [next(filled) if y.size else cx.zeros(y) for y in node.outs[count:]]
    return [*after(b.const(length), final), *outputs]


def _range(
    cx: Context, node: Node, initial: Sequence[Array]
) -> tuple[int, Value, Value] | None:
    """A `while`'s counter and its ends, if those come from outer loops' counters."""
    test, step = node.bodies
    if [(inner.name, inner.outs) for inner in test.nodes] != [("lt", test.outs)]:
        return None
    counter, limit = test.nodes[0].ins
    moving = [var for var, out in zip(step.ins, step.outs) if var is not out]
    found = [k for k in _counters(step, len(initial)) if step.ins[k] is counter]
    if not found or limit in moving:
        return None
    _, stop = cx.run(Graph(test.ins, [], [counter, limit]), initial)
    ends = initial[found[0]].get(()), stop.get(())
    if not all(x.counted and max(map(abs, bounds_of(x))) < _LONGEST_SPAN for x in ends):
        return None
    # One trip would be inlined, where the carries' constants could change its bits.
    if all(x.const is not None for x in ends) and ends[1].const - ends[0].const == 1:
        return None
    return found[0], cx.b.convert(ends[0], INDEX), cx.b.convert(ends[1], INDEX)


def _span(
    cx: Context,
    step: Graph,
    initial: Sequence[Array],
    k: int,
    start: Value,
    stop: Value,
) -> list[Array]:
    """A triangular loop. Its counter keeps its bounds, so indices need no clamp."""
    b, carries = cx.b, _Carries(cx, step, initial)
    carries.fixed[k] = initial[k]

    def at(counter: Value, values: Sequence[Value]) -> list[Array]:
        arrays, dtype = carries.unpack(values), initial[k].dtype
        arrays[k] = Scalars(b, (), dtype, [b.convert(counter, *part_dtypes(dtype))])
        return arrays

    def body(counter: Value, values: list[Value]) -> list[Value]:
        return carries.pack(cx.run(step, at(counter, values)))

    final = b.span(start, stop, carries.pack(initial), body)
    return at(b.op(Opcode.MAX, start, stop), final)


@control("while", updates=_carried)
def _while(cx: Context, node: Node, *initial: Array) -> list[Array]:
    test, step = node.bodies
    if found := _range(cx, node, initial):
        return _span(cx, step, initial, *found)
    carries = _Carries(cx, step, initial)

    def holds(values: Sequence[Value]) -> Value:
        return cx.run(test, carries.unpack(values))[0].get(())

    def body(values: list[Value]) -> tuple[Value, list[Value]]:
        # The test is known to hold in the body, which folds away any repeat of it.
        if not any(inner.calls for inner in test.nodes):
            cx.b.assume(holds(values))
        following = carries.pack(cx.run(step, carries.unpack(values)))
        return holds(following), following

    # Equinox guards each carry by a flag, which for one member is true in every trip.
    guards = {node.ins[0] for node in nodes_in(step) if node.name in SELECTS}
    start = carries.pack(initial)
    flags = [k for k, var in enumerate(carries.owners()) if var in guards]
    return carries.unpack(cx.b.repeat(holds(start), start, body, flags))


def _only_calls(taken: Graph, other: Graph) -> bool:
    """Whether a branch is there to call the host, which takes too long to be usual."""
    loops = any(node.name in LOOPS for node in nodes_in(taken))
    return any(node.calls for node in taken.nodes) and not (loops or other.nodes)


@control("cond")
def _cond(cx: Context, node: Node, index: Array, *, rare: bool = False) -> list[Array]:
    b, which = cx.b, index.get(())
    two_ways = node.calls and len(node.bodies) == 2
    rare = rare or (two_ways and _only_calls(*node.bodies[::-1]))

    def among(first: int, last: int) -> list[Value]:
        if first == last:
            return _values(cx.run(node.bodies[first], []))
        # Halving takes few tests, and sends an index out of range to an end.
        middle = (first + last) // 2
        if len(node.bodies) == 2 and bounds_of(which) == (0, 1):
            upper = b.convert(which, BOOL)
        else:
            upper = b.op(Opcode.LT, middle, which)
        sides = partial(among, middle + 1, last), partial(among, first, middle)
        if two_ways and _only_calls(*node.bodies):
            return b.branch(b.invert(upper), *sides[::-1], rare=True)
        return b.branch(upper, *sides, rare)

    return _arrays(cx, node.outs, among(0, len(node.bodies) - 1))


@control("guard")
def _guard(
    cx: Context,
    node: Node,
    which: Array,
    detail: Array,
    *xs: Array,
    callback: Callable[..., object],
) -> list[Array]:
    b = cx.b
    failed = b.known(b.convert(which.get(()), BOOL))
    # A check that cannot fail must leave no effect, or its operands stay alive.
    if failed.const != 0:
        site = cx.site_of(callback)
        b.effect(Opcode.FAIL, [failed, b.convert(detail.get(()), INDEX)], site)
    return list(xs)
