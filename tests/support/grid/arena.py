"""The memory of one launch: every buffer between guard zones, and all poisoned."""

import ctypes

import numpy as np

_GUARD = 4096
_POISON = 0xFF  # a NaN, or -1
# Who may use a byte. A thread that is first to use a free one adds its number to OWNED.
FORBIDDEN, READABLE, FREE, OWNED = range(4)


def _view(address, size):
    if not size:
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Arena:
    """`operands` and `results` hold the address and size of each of XLA's buffers."""

    def __init__(self, operands, results, aliases):
        self.buffers = [_view(*buffer) for buffer in (*operands, *results)]
        self.first_result, self.aliases = len(operands), aliases
        starts, end = [], _GUARD
        for buffer in self.buffers:
            starts.append(end)
            end += -(-buffer.size // 16) * 16 + _GUARD
        for operand, result in aliases.items():
            assert operands[operand] == results[result], "XLA ignored an alias."
            starts[len(operands) + result] = starts[operand]
        self.spans = [slice(k, k + b.size) for k, b in zip(starts, self.buffers)]
        self.bytes = np.full(end, _POISON, np.uint8)
        self.users = np.full(end, FORBIDDEN, np.uint16)
        for span, buffer in zip(self.spans[: len(operands)], self.buffers):
            self.bytes[span], self.users[span] = buffer, READABLE
        self.fixed = self.users == READABLE
        for position, span in enumerate(self.spans[len(operands) :]):
            self.fixed[span] = False
            if position not in aliases.values():
                self.users[span] = FREE
        self.fixed |= self.users == FORBIDDEN
        self.before = self.bytes[self.fixed]
        self.pointers = np.array(starts, np.uint64) + np.uint64(self.bytes.ctypes.data)

    def deliver(self):
        untouched = np.array_equal(self.bytes[self.fixed], self.before)
        assert untouched, "The kernel wrote to an operand or to a guard zone."
        for span, buffer in list(zip(self.spans, self.buffers))[self.first_result :]:
            buffer[:] = self.bytes[span]
