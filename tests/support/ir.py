"""Reads the text that `ir.show` writes, so that a test can state a program."""

import re
from textwrap import dedent

import numpy as np

from shardwise._compiler import ir
from shardwise._compiler.ir import Block, Op, Opcode, Program, Value, bounds

_LINE = re.compile(r"(?:(.*) = )?(\w+)(?:\[(.*?)\])?(?: (?!with)(.*?))?(?: with (.*))?")
_TYPE = re.compile(r"(bool|[fiu])(\d*)(?:\[(\d+)\])?")


def _value(kind, block):
    letter, bits, size = _TYPE.fullmatch(kind).groups()
    dtype = np.dtype(f"{letter}{int(bits) // 8}" if bits else bool)
    return Value(dtype, block, size and int(size))


class Parsed:
    """A `program`, and its `values` by name. Bounds are those the builder infers."""

    def __init__(self, text, mode="across"):
        self._builder, self.values = ir.Builder(), {}
        stack = [self._builder.root]
        for line in dedent(text).strip().splitlines():
            del stack[(len(line) - len(line.lstrip())) // 2 + 1 :]
            results, word, notes, args, params = _LINE.fullmatch(line.strip()).groups()
            block = stack[-1]
            if word == "yield":
                block.results = self._read(args, block)
            elif word == "else":
                stack.append(block.ops[-1].blocks[1])
            else:
                block.ops.append(op := self._op(block, results, word, notes, args))
                if op.blocks:
                    stack.append(self._enter(op, params))
        self.program = Program(stack[0], 0, 0, [], mode)

    def _one(self, word, block):
        if ": " in word:
            name, kind = word.split(": ")
            self.values[name] = _value(kind, block)
            return self.values[name]
        if word in self.values:
            return self.values[word]
        if word in ("true", "false"):
            return self._builder.const(word == "true", ir.BOOL)
        kind, _, number = word.rstrip(")").rpartition("(")
        like = _value(kind or ("f32" if "." in number else "i32"), block)
        if number == "undefined":
            return self._builder.undefined(like.dtype, like.size)
        return self._builder.const(like.dtype.type(number), like.dtype)

    def _read(self, words, block):
        return [self._one(word, block) for word in words.split(", ")] if words else []

    def _op(self, block, results, word, notes, args):
        op = Op(Opcode[word.upper()], self._read(args, block))
        count = op.code.signature.form.count(":")
        op.blocks = [Block(op.code, block.depth + 1) for _ in range(count)]
        for note in (notes or "").split():
            if note.startswith("period="):
                op.period = int(note.removeprefix("period="))
            else:
                op.attr = int(note)
        op.results = self._read(results, block)
        for result in op.results:
            result.op = op
            if op.args and result.dtype.kind != "f":
                result.bounds = bounds.infer(op.code, op.args, result.dtype)
        return op

    def _enter(self, op, params):
        body = op.blocks[0]
        body.params = self._read(params, body)
        if op.code is Opcode.FOR:
            body.params[0].bounds = (0, op.attr - 1)
        return body

    def __str__(self):
        return ir.show(self.program, {v: name for name, v in self.values.items()})


def assert_becomes(passes, before, after, mode="across"):
    """Some passes turn one valid program into another. New values are %0, %1, ..."""
    parsed = Parsed(before, mode)
    ir.verify(parsed.program)
    for run in passes:
        run(parsed.program)
        ir.verify(parsed.program)
    assert str(parsed) == dedent(after).strip(), f"It became:\n{parsed}"


def assert_unchanged(passes, text, mode="across"):
    assert_becomes(passes, text, text, mode)
