"""Cuts the work that all members share from a program, to be done once in a call."""

from dataclasses import replace
from typing import NamedTuple

from ..analysis.cost import cost
from ..ir import INDEX, WRITES, Block, Op, Opcode, Program, Value, nested
from ..ir.editing import literal, operands

# A launch takes microseconds, in which every thread could do this many operations.
_REPEATED = 1000


class Halves(NamedTuple):
    """`whole` holds both in turn, and so shows how long each buffer lives."""

    ahead: Program | None
    members: Program
    whole: Program


def _with_body(program: Program, ops: list[Op]) -> Program:
    body = Block(None, 0)
    body.ops = ops
    return replace(program, body=body)


def _idle_members() -> Op:
    """Every program ends with its members."""
    member = Block(Opcode.MEMBERS, 1)
    member.params.append(Value(INDEX, member))
    return Op(Opcode.MEMBERS, [], blocks=[member])


def cut(program: Program) -> Halves:
    """The halves share their operations with `program`, which stays as it is."""
    *ahead, members = program.body.ops
    if cost(ahead) <= _REPEATED and not any(op.code in WRITES for op in nested(ahead)):
        return Halves(None, program, program)
    needed, zero = set(operands([members])), literal(program.body, 0, INDEX)
    stores, loads = [], []
    for op in ahead:
        if op.code is Opcode.SHARED:
            loads.append(op)
            continue
        for scalar in filter(needed.__contains__, op.results):
            cell = Value(scalar.dtype, program.body, 1)
            stores.append(Op(Opcode.STORE, [cell, zero, scalar]))
            loads.append(Op(Opcode.LOAD, [cell, zero]))
            loads[-1].results = [scalar]
    first, second = [*ahead, *stores], [*loads, members]
    bodies = [*first, _idle_members()], second, first + second
    return Halves(*(_with_body(program, ops) for ops in bodies))
