"""The verifier accepts a sound program, and finds each way to spoil it."""

import numpy as np
import pytest

from shardwise._compiler.ir import (
    INDEX,
    Builder,
    InvalidProgram,
    Opcode,
    Program,
    verify,
    walk,
)

FLOAT = np.dtype(np.float32)


@pytest.fixture
def built():
    b = Builder()

    def body(member):
        row = b.pure(Opcode.READ, [member], FLOAT, 20, 0)
        step = lambda i, totals: [b.op(Opcode.ADD, totals[0], b.load(row, i))]
        (total,) = b.loop(20, [b.const(0, FLOAT)], step)
        sides = (lambda: [b.op(Opcode.NEG, total)], lambda: [total])
        (size,) = b.branch(b.op(Opcode.LT, total, 0), *sides)
        b.effect(Opcode.WRITE, [member, b.store(row, b.const(0), size)], 0)

    b.members(body)
    program = Program(b.root, 1, 1, [])
    return b, program, {str(op.code): op for op in walk(program.body)}


# For each complaint: an operation, and which operand to replace by what.
SPOILED = [
    ("an unsafe index", "load", 1, lambda b, ops: b.const(20)),
    ("an unsafe index", "store", 1, lambda b, ops: b.const(-1)),
    ("an unsafe index", "load", 1, lambda b, ops: ops["read"].args[0]),
    (
        "a wrong type for `index`",
        "load",
        1,
        lambda b, ops: b.const(0, np.dtype(np.int64)),
    ),
    ("a wrong type for `T`", "store", 2, lambda b, ops: b.const(0, INDEX)),
    ("a wrong type for `T`", "add", 1, lambda b, ops: b.const(1, INDEX)),
    ("a block passes other types", "for", 0, lambda b, ops: b.const(0, INDEX)),
    ("a wrong type for `bool`", "if", 0, lambda b, ops: b.const(1, INDEX)),
    ("a value out of scope", "store", 2, lambda b, ops: ops["add"].results[0]),
    ("a value out of scope", "lt", 0, lambda b, ops: ops["if"].results[0]),
]


def test_a_sound_program_passes(built):
    assert verify(built[1]) is None


@pytest.mark.parametrize(("complaint", "name", "position", "operand"), SPOILED)
def test_a_wrong_operand_is_found(built, complaint, name, position, operand):
    b, program, ops = built
    ops[name].args[position] = operand(b, ops)
    with pytest.raises(InvalidProgram, match=f"{name}: {complaint}"):
        verify(program)


def test_a_lost_carry_is_found(built):
    _, program, ops = built
    ops["for"].blocks[0].results.clear()
    with pytest.raises(InvalidProgram, match="for: a block passes other types"):
        verify(program)


def test_branches_of_different_types_are_found(built):
    b, program, ops = built
    ops["if"].blocks[1].results[0] = b.const(0, INDEX)
    with pytest.raises(InvalidProgram, match="if: a block passes other types"):
        verify(program)


def test_a_value_defined_twice_is_found(built):
    _, program, ops = built
    ops["for"].blocks[0].ops.append(ops["add"])
    with pytest.raises(InvalidProgram, match="defined twice"):
        verify(program)
