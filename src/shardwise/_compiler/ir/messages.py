"""What a kernel and the host tell each other when a member reaches a callback.

A *line* is an int32 argument of the kernel, which says whom to call. A *message* is an
array of uint32 words, one for each member: a status, the callback's operands, and room
for its results. Each is in row-major order. A number of 8 bytes takes two words, the
low one first, and a narrow one is widened to a word.
"""

import enum

import numpy as np

WORD = np.dtype(np.uint32)
STATUS = 0  # The host leaves it zero, or else it is the detail of the member's error.
UNEXPLAINED = 1  # The status of an error whose text has not been kept.


class Line(enum.IntEnum):
    """The elements of a line."""

    LISTENER = 0  # the host's number for the program
    KERNEL = 1  # the listener's number for the kernel
    LEADS = 2  # whether this launch makes the calls that stand for all members
    MEMBERS = 3


LINE_LENGTH = 16  # A shorter array would be taken into registers, and have no address.


class Caller(enum.Enum):
    """Which of the members that reach a callback make it."""

    EACH = enum.auto()
    # All members reach it equally often, with the same operands.
    FIRST = enum.auto()
    # Its first operand is a fraction, and each member has an equal range of those. So
    # the fractions are about right whether members run side by side or in turn.
    IN_RANGE = enum.auto()


def words_in(part: np.dtype) -> int:
    """How many words a real scalar takes."""
    return 2 if part.itemsize == 8 else 1
