"""Checks that a program is well formed, and that no index can be out of range."""

from collections.abc import Sequence

from ..ir import BOOL, INDEX, Block, Op, Program, Value, carries
from ..ir.bounds import bounds_of

_CHANGE_DTYPE = {"convert", "bitcast", "eq", "ne", "lt", "le"}
_OPAQUE = {"retire", "shared", "read", "write", "hold", "members"}


class InvalidProgram(Exception):
    """A fault in the compiler itself."""


def _require(holds: object, op: Op, what: str) -> None:
    if not holds:
        raise InvalidProgram(f"{op.name}: {what}")


def _alike(values: Sequence[Value]) -> bool:
    return len({(value.dtype, value.size) for value in values}) == 1


def _check_types(op: Op) -> None:
    args, results = op.args, op.results
    if op.name in ("load", "store"):
        array, index, (element, *_) = args[0], args[1], args[2:] or results
        low, high = bounds_of(index)
        _require(index.dtype == INDEX and index.size is None, op, "a malformed index")
        _require(array.size and low >= 0 and high < array.size, op, "an unsafe index")
        _require(element.dtype == array.dtype, op, "an element of another dtype")
    elif op.name in ("for", "while"):
        (body,) = op.blocks
        extra = (1, 0, 0) if op.name == "for" else (0, 1, 1)
        counts = [len(body.params), len(body.results), len(args)]
        expected = [len(results) + n for n in extra]
        _require(counts == expected, op, "unequal numbers of carries")
        _require(all(map(_alike, carries(op))), op, "a carry that changes its type")
    elif op.name == "if":
        _require(args[0].dtype == BOOL, op, "a predicate that is no bool")
        rows = zip(results, *(inner.results for inner in op.blocks), strict=True)
        _require(all(map(_alike, rows)), op, "branches of different types")
    elif op.name in ("select", "fail"):
        _require(args[0].dtype == BOOL, op, "a predicate that is no bool")
        _require(_alike(args[1:] + results), op, "operands of different types")
    elif op.name not in _OPAQUE:
        same = args if op.name in _CHANGE_DTYPE else args + results
        _require(_alike(same), op, "operands of different types")


def _check(block: Block, visible: set[Value], in_place: bool, parent: Op) -> None:
    def check_visible(op: Op, values: Sequence[Value]) -> None:
        for value in values:
            known = value in visible or value.const is not None
            _require(known or (in_place and value.size), op, "a value out of its scope")

    made = list(block.params)
    visible.update(made)
    for op in block.ops:
        check_visible(op, op.args)
        _check_types(op)
        for inner in op.blocks:
            _check(inner, visible, in_place, op)
        _require(visible.isdisjoint(op.results), op, "a value defined twice")
        visible.update(op.results)
        made += op.results
    check_visible(parent, block.results)
    visible.difference_update(made)


def verify(program: Program) -> None:
    _check(program.body, set(), program.in_place, Op("program", []))
