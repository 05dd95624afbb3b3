"""Calls to the host: a member writes a message, waits, and reads the answer."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...graph.nodes import Node, Var, part_dtypes
from ...ir import BOOL, INDEX, Builder, Element, Opcode, Value, parts_of
from ...ir.messages import STATUS, WORD, Caller, Line, words_in
from .. import indices
from ..arrays import SMALL, Array, element_of
from ..context import Context
from ..indices import Index
from ..loops import each, in_memory
from ..rule import Access, rule

_LONG_WORD, _FRACTION = np.dtype(np.uint64), np.dtype(np.float32)
host = partial(rule, access=Access.STORE, on=None)


def _words(b: Builder, part: Value) -> list[Value]:
    if words_in(part.dtype) == 2:
        whole = b.bitcast(part, _LONG_WORD)
        return [b.convert(x, WORD) for x in (whole, b.op(Opcode.LSHR, whole, 32))]
    return [
        b.bitcast(part, WORD) if part.dtype.itemsize == 4 else b.convert(part, WORD)
    ]


def _number(b: Builder, words: list[Value], dtype: np.dtype) -> Value:
    if len(words) == 2:
        low, high = (b.convert(word, _LONG_WORD) for word in words)
        return b.bitcast(b.op(Opcode.OR, low, b.op(Opcode.SHL, high, 32)), dtype)
    return (b.bitcast if dtype.itemsize == 4 else b.convert)(words[0], dtype)


def _step(var: Var) -> int:
    return sum(map(words_in, part_dtypes(var.dtype)))


def _places(b: Builder, var: Var, start: int, index: Index) -> list[Value]:
    """Where the words of one element are, if those of `var` begin at `start`."""
    first = indices.times(b, indices.ravel(b, index, var.shape), _step(var))
    places = (indices.add(b, first, start + k) for k in range(_step(var)))
    return [indices.as_value(b, place) for place in places]


def _written(b: Builder, message: Value, var: Var, start: int, x: Array) -> Value:
    def step(index: Index, carries: list[Value]) -> list[Value]:
        (message,) = carries
        words = [word for part in parts_of(x.get(index)) for word in _words(b, part)]
        for place, word in zip(_places(b, var, start, index), words, strict=True):
            message = b.store(message, place, word)
        return [message]

    if not var.size:
        return message
    return each(b, var.shape, [message], step, unrolled=min(var.size, SMALL))[0]


def _read(cx: Context, answer: Value, var: Var, start: int) -> Array:
    b = cx.b

    def get(index: Index) -> Element:
        words = iter(b.load(answer, at) for at in _places(b, var, start, index))
        return element_of(
            [
                _number(b, [next(words) for _ in range(words_in(part))], part)
                for part in part_dtypes(var.dtype)
            ]
        )

    return cx.free(var, get) if var.size else cx.zeros(var)


def _absent(detail: object) -> None:
    raise RuntimeError("it does not take part in this call")


@host("attend")
def _attend(cx: Context, node: Node, line: Array, present: Array) -> list[Array]:
    b, cx.line = cx.b, line
    # So it starts no loop and makes no call, whatever its arguments hold.
    if (absent := b.invert(present.get(()))).const != 0:
        b.effect(Opcode.FAIL, [absent, b.const(0)], cx.site_of(_absent))
    return []


@host("observe")
def _observe(cx: Context, node: Node, x: Array) -> Array:
    return x


def _is_in_range(cx: Context, line: Array, fraction: Value) -> Value:
    b, members = cx.b, cx.b.convert(line.get((Line.MEMBERS,)), _FRACTION)
    assert cx.member
    scaled = b.op(Opcode.MUL, b.convert(fraction, _FRACTION), members)
    return b.op(Opcode.EQ, b.convert(scaled, INDEX), cx.member)


@host("host_call")
def _host_call(
    cx: Context,
    node: Node,
    *operands: Array,
    site: Callable[..., object],
    caller: Caller,
) -> list[Array]:
    b, line, member = cx.b, cx.line, cx.member
    if line is None or member is None:
        return list(map(cx.zeros, node.outs))
    lengths = [var.size * _step(var) for var in (*node.ins, *node.outs)]
    *starts, size = map(int, np.cumsum([STATUS + 1, *lengths]))
    number, status = cx.site_of(site), b.const(STATUS)

    def ask() -> list[Value]:
        message = b.store(b.undefined(WORD, size), status, b.const(0, WORD))
        for var, start, x in zip(node.ins, starts, operands):
            message = _written(b, message, var, start, x)
        args = message, member, in_memory(line).parts[0]
        answer = b.call(args, number, first=caller is Caller.FIRST)
        detail = b.bitcast(b.load(answer, status), INDEX)
        b.effect(Opcode.FAIL, [b.convert(detail, BOOL), detail], number)
        return [answer] if node.outs else []

    due = b.const(True, BOOL)
    if caller is not Caller.EACH:
        due = b.convert(line.get((Line.LEADS,)), BOOL)
    if caller is Caller.IN_RANGE:
        due = b.op(Opcode.AND, due, _is_in_range(cx, line, operands[0].get(())))
    answer = b.branch(due, ask, list, rare=caller is Caller.IN_RANGE)
    results = zip(node.outs, starts[len(node.ins) :])
    return [_read(cx, answer[0], var, start) for var, start in results]
