"""What lowering knows of a processor's core. The size of its vectors tells its kind."""

from typing import NamedTuple


class Core(NamedTuple):
    """None of this decides any bits.

    Attributes:
        registers: How many vector registers it has.
        multiply_adds: How many it starts in a cycle, on whole vectors.
        loads: Likewise.
        flushes_late: Whether it rounds a result before it asks if that is subnormal.
        may_be_gradual: Whether it may first round to the subnormals' own precision.
    """

    registers: int
    multiply_adds: float
    loads: float
    flushes_late: bool
    may_be_gradual: bool = False

    def in_groups_of(self, vectors: int) -> "Core":
        """The core as it seems to code whose every value takes so many vectors."""
        return self._replace(
            registers=self.registers // vectors,
            multiply_adds=self.multiply_adds / vectors,
            loads=self.loads / vectors,
        )


CORES = {
    # One thread of a GPU. PTX does not say when it flushes float32, and float64 is
    # flushed by software, after IEEE's rounding.
    8: Core(48, multiply_adds=4, loads=1, flushes_late=False, may_be_gradual=True),
    # NEON, as in Arm's optimisation guide for Neoverse V1. Apple's cores are as wide.
    16: Core(registers=32, multiply_adds=4, loads=3, flushes_late=False),
    32: Core(registers=16, multiply_adds=2, loads=2, flushes_late=True),  # AVX2
    64: Core(registers=32, multiply_adds=2, loads=2, flushes_late=True),  # AVX-512
}
