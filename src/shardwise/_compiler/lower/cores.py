"""What lowering knows of a processor's core. The size of its vectors tells its kind."""

from typing import NamedTuple


class Core(NamedTuple):
    """None of this decides any bits.

    Attributes:
        registers: How many vector registers it has.
        multiply_adds: How many it starts in a cycle, on whole vectors.
        loads: Likewise.
        flushes_late: Whether it rounds a result before it asks if that is subnormal.
    """

    registers: int
    multiply_adds: float
    loads: float
    flushes_late: bool

    def in_groups_of(self, vectors: int) -> "Core":
        """The core as it seems to code whose every value takes so many vectors."""
        rates = self.multiply_adds / vectors, self.loads / vectors
        return Core(self.registers // vectors, *rates, self.flushes_late)


CORES = {
    # NEON, as in Arm's optimisation guide for Neoverse V1. Apple's cores are as wide.
    16: Core(registers=32, multiply_adds=4, loads=3, flushes_late=False),
    32: Core(registers=16, multiply_adds=2, loads=2, flushes_late=True),  # AVX2
    64: Core(registers=32, multiply_adds=2, loads=2, flushes_late=True),  # AVX-512
}
