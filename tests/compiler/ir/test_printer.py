"""A program prints as it was built, and the tests' reader gives the same back."""

from textwrap import dedent

import numpy as np
from support.ir import Parsed

from shardwise._compiler.ir import Builder, Opcode, Program, show

FLOAT = np.dtype(np.float32)
TEXT = """
    members with %0: i32
      %1: f32[20] = read[0] %0
      %2: f32 = for[20] 0.5 with %3: i32, %4: f32
        %5: f32 = load %1, %3
        %6: f32 = add %4, %5
        yield %6
      %7: bool = lt %2, 0.0
      %8: u8 = if %7
        yield u8(255)
      else
        yield u8(1)
      %9: u8[1] = store u8[1](undefined), 0, %8
      write[0] %0, %9
"""


def test_a_built_program_prints_line_by_line():
    b, byte = Builder(), np.dtype(np.uint8)

    def body(member):
        row = b.pure(Opcode.READ, [member], FLOAT, 20, 0)
        step = lambda i, totals: [b.op(Opcode.ADD, totals[0], b.load(row, i))]
        (total,) = b.loop(20, [b.const(0.5, FLOAT)], step)
        sides = (lambda: [b.const(-1, byte)], lambda: [b.const(1, byte)])
        (sign,) = b.branch(b.op(Opcode.LT, total, 0), *sides)
        result = b.store(b.undefined(byte, 1), b.const(0), sign)
        b.effect(Opcode.WRITE, [member, result], 0)

    b.members(body)
    assert show(Program(b.root, 1, 1, [])) == dedent(TEXT).strip()


def test_the_text_reads_back():
    assert show(Parsed(TEXT).program) == dedent(TEXT).strip()
