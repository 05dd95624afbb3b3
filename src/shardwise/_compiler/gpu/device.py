"""Gives a member's kernels their grid and their buffers, and has a device run them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from .code import MOST_THREADS, Code, Kernel
from .placement import SCRATCH_BUDGET, WARP

# About as many as the largest GPUs hold at once: 2,048 on each of 132 multiprocessors.
_MOST_IN_FLIGHT = 2**18
# Blocks stay small until there are this many, so that few members use every processor.
_ENOUGH_BLOCKS = 2**10


class Grid(NamedTuple):
    blocks: int
    threads: int  # in each


class Launch(NamedTuple):
    """`aliases` leads from an operand's position to the result that is its buffer."""

    kernel: Kernel
    grid: Grid
    aliases: dict[int, int]


class Device(Protocol):
    """What runs kernels. It is part of the settings, so it must be hashable."""

    def grid(self, code: Code, members: int) -> Grid:
        """Any grid gives the same results, with up to `MOST_THREADS` in a block."""
        ...

    def launch(
        self,
        call: Launch,
        operands: Sequence[ArrayLike],
        types: Sequence[jax.ShapeDtypeStruct],
    ) -> list[jax.Array]:
        """Passes a pointer to each operand and then to each result, all row-major."""
        ...


def usual_grid(code: Code, members: int) -> Grid:
    """A thread for each member, as far as a GPU holds them and their scratch."""
    most = min(_MOST_IN_FLIGHT, SCRATCH_BUDGET // max(code.scratch, 1))
    in_flight = min(members, max(most, 1))
    threads = min(in_flight, code.group)
    while WARP <= threads < MOST_THREADS and in_flight >= 2 * threads * _ENOUGH_BLOCKS:
        threads *= 2
    return Grid(min(-(-members // threads), max(most // threads, 1)), threads)


def _bytes(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), np.uint8)


def run(
    code: Code,
    device: Device,
    operands: Sequence[ArrayLike],
    types: Sequence[jax.ShapeDtypeStruct],
    members: int,
) -> list[jax.Array]:
    """`types` are those of the results and, if the program has errors, the faults."""
    if code.prologue:
        once = Launch(code.prologue, Grid(1, 1), {})
        operands = [*operands, *device.launch(once, operands, [_bytes(code.shared)])]
    grid = device.grid(code, members)
    groups = -(-grid.blocks * grid.threads // code.group)
    # The kernel counts in the queue, so XLA gives each launch a fresh copy of it.
    queue = np.array([members, 0], np.uint32)
    call = Launch(code.members, grid, {len(operands): len(types)})
    own = jax.ShapeDtypeStruct(queue.shape, queue.dtype)
    scratch = _bytes(groups * code.group * code.scratch)
    return device.launch(call, [*operands, queue], [*types, own, scratch])[:-2]
