"""The verifier accepts a sound program, and finds each way to spoil it."""

import pytest
from support.ir import Parsed

from shardwise._compiler.ir import InvalidProgram, verify

SOUND = """
    members with m: i32
      row: f32[20] = read[0] m
      total: f32 = for[20] 0.0 with i: i32, sum: f32
        x: f32 = load row, i
        more: f32 = add sum, x
        yield more
      negative: bool = lt total, 0.0
      size: f32 = if negative
        minus: f32 = neg total
        yield minus
      else
        yield total
      out: f32[20] = store row, 0, size
      write[0] m, out
"""
SPOILED = [
    ("load row, i", "load row, 20", "load: an unsafe index"),
    ("load row, i", "load row, m", "load: an unsafe index"),
    ("store row, 0", "store row, -1", "store: an unsafe index"),
    ("load row, i", "load row, i64(0)", "load: a wrong type for `index`"),
    ("load row, i", "load sum, i", "load: a wrong type for `T[]`"),
    ("0, size", "0, 0", "store: a wrong type for `T`"),
    ("add sum, x", "add sum, 1", "add: a wrong type for `T`"),
    ("add sum, x", "add sum", "add: a wrong number of values"),
    ("add sum, x", "xor sum, x", "xor: a dtype that it does not take"),
    ("if negative", "if 1", "if: a wrong type for `bool`"),
    ("for[20] 0.0", "for[20] 0", "for: a block passes other types"),
    ("        yield more\n", "", "for: a block passes other types"),
    ("yield total", "yield 0", "if: a block passes other types"),
    ("0, size", "0, more", "store: a value out of scope"),
    ("yield total", "yield minus", "if: a value out of scope"),
    ("neg total", "neg size", "neg: a value out of scope"),
    (
        "yield more",
        "more = add sum, x\n        yield more",
        "add: a value defined twice",
    ),
]


def test_a_sound_program_passes():
    assert verify(Parsed(SOUND).program) is None


@pytest.mark.parametrize(("old", "new", "complaint"), SPOILED)
def test_a_spoiled_program_is_refused(old, new, complaint):
    with pytest.raises(InvalidProgram) as refusal:
        verify(Parsed(SOUND.replace(old, new)).program)
    assert str(refusal.value) == complaint
