"""The operations of the lane IR, each with its signature.

In a signature `T` is a dtype of the kinds given, `U` any other, and `T[]` an array.
Integers wrap round, and floats round once: see `llvm.arithmetic` for every edge.
"""

from enum import Enum

_BITS, _INTEGERS, _FLOATS, _NUMBERS, _ALL = "biu", "iu", "f", "iuf", "biuf"


class Signature:
    """`on_buffers` is the form that an operation takes once arrays are buffers."""

    def __init__(
        self,
        form: str,
        kinds: str = _ALL,
        *,
        commutes: bool = False,
        on_buffers: str | None = None,
    ) -> None:
        self.form, self.on_buffers = form, on_buffers or form
        self.kinds, self.commutes = kinds, commutes
        self.gives_bool = form.endswith("-> bool")


class Opcode(Enum):
    ADD = Signature("T T -> T", _NUMBERS, commutes=True)
    SUB = Signature("T T -> T", _NUMBERS)
    MUL = Signature("T T -> T", _NUMBERS, commutes=True)
    DIV = Signature("T T -> T", _NUMBERS)
    REM = Signature("T T -> T", _NUMBERS)
    MIN = Signature("T T -> T", _NUMBERS)
    MAX = Signature("T T -> T", _NUMBERS)
    NEG = Signature("T -> T", _NUMBERS)
    ABS = Signature("T -> T", "if")

    EQ = Signature("T T -> bool", _NUMBERS, commutes=True)
    NE = Signature("T T -> bool", _NUMBERS, commutes=True)
    LT = Signature("T T -> bool", _NUMBERS)
    LE = Signature("T T -> bool", _NUMBERS)

    AND = Signature("T T -> T", _BITS, commutes=True)
    OR = Signature("T T -> T", _BITS, commutes=True)
    XOR = Signature("T T -> T", _BITS, commutes=True)
    SHL = Signature("T T -> T", _INTEGERS)  # A count must be less than the width.
    LSHR = Signature("T T -> T", _INTEGERS)
    ASHR = Signature("T T -> T", _INTEGERS)
    MULHI = Signature("T T -> T", _INTEGERS)  # the upper half of the whole product
    CLZ = Signature("T -> T", _INTEGERS)
    POPULATION_COUNT = Signature("T -> T", _INTEGERS)

    FMA = Signature("T T T -> T", _FLOATS)
    SQRT = Signature("T -> T", _FLOATS)
    FLOOR = Signature("T -> T", _FLOATS)
    CEIL = Signature("T -> T", _FLOATS)
    ROUND = Signature("T -> T", _FLOATS)  # with ties away from zero
    ROUND_EVEN = Signature("T -> T", _FLOATS)
    COPYSIGN = Signature("T T -> T", _FLOATS)
    OPAQUE = Signature("T -> T", _FLOATS)  # the same number, hidden from optimisers

    SELECT = Signature("bool T T -> T")
    CONVERT = Signature("T -> U")
    BITCAST = Signature("T -> U", _NUMBERS)

    LOAD = Signature("T[] index -> T")
    STORE = Signature("T[] index T -> T[]", on_buffers="T[] index T ->")
    TRANSPOSE = Signature("T[] -> T[]")  # by `Op.turn`; on buffers it is a `copy`
    # Of these three, `attr` is the position of an argument or of a result.
    SHARED = Signature("-> T[]")  # an argument that all members share
    READ = Signature("index -> T[]", on_buffers="index T[] ->")  # a member's row
    WRITE = Signature("index T[] ->")
    # Records the error `attr` with a detail, and ends the member's loops.
    FAIL = Signature("bool index ->")
    # Gives the host a message, from a member and by a line, and waits for the answer:
    # see `messages`. `attr` is the site of the `fail` that follows it.
    CALL = Signature("T[] index index[] -> T[]", "u", on_buffers="T[] index index[] ->")

    # These have blocks. After the colon stands each block's own form, and `...` are
    # values of any types, the same wherever they appear.
    FOR = Signature("... -> ... : index ... -> ...")  # `attr` trips
    # One with an `attr` counts to a bound, in about so many trips: see `Builder.span`.
    WHILE = Signature("bool ... -> ... : ... -> bool ...")
    IF = Signature("bool -> ... : -> ... : -> ...")
    MEMBERS = Signature("-> : index ->")  # What precedes it is shared.

    # Only `passes.buffers` makes these.
    COPY = Signature("T[] T[] ->")  # to the first from the second, by any `Op.turn`
    HOLD = Signature("T[] ->")  # The buffer lives across the next loop.

    # Only `passes.refill` makes these.
    LANES = Signature("-> : ->")  # as MEMBERS, but each lane fetches its own members
    NEXT_MEMBER = Signature("-> index")  # -1 if there is none for now
    RETIRE = Signature("index ->")  # The member is finished.
    HEALTHY = Signature("-> bool")  # whether the lane's member has met no FAIL
    BUSY = Signature("bool -> bool")  # whether any lane goes on, or members are left

    # Only `passes.nesting` makes this.
    TALLY = Signature("bool -> index")  # in how many of the active lanes it holds

    # Only `passes.packing` makes these.
    PACK = Signature("T ... -> T")  # by `Op.picks`
    UNPACK = Signature("T -> T")  # the part `attr`

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    # Enum's own hash and `value` are Python code, too slow for every operation built.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.name.lower()


LOOPS = Opcode.FOR, Opcode.WHILE
ACCESSES = Opcode.LOAD, Opcode.STORE  # Their operands start with an array and an index.
WRITES = Opcode.STORE, Opcode.COPY, Opcode.READ, Opcode.CALL  # They change `Op.target`.
