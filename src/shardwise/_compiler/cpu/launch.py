"""Compiles a program for the CPU."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.typing import ArrayLike

from shardwise._machine import available_cores

from ..analysis.arrangement import Arrangement
from ..analysis.cost import cost
from ..analysis.splitting import Splitting
from ..analysis.work import Kind
from ..debugging import dump
from ..ir import Mode, Program
from ..llvm.jit import assembly
from . import loader, primitives
from .module import modules
from .prices import prices
from .sharing import plan_threads
from .target import Cpu, host
from .tuning import choose

_codes: WeakKeyDictionary[Program, dict[Hashable, str]]
_codes = WeakKeyDictionary()


class CpuKernel(NamedTuple):
    program: Program
    code: str
    launch: np.ndarray  # an `abi.Launch`
    nanoseconds: float  # very roughly, for the whole call

    def __call__(
        self, operands: Sequence[ArrayLike], types: Sequence[jax.ShapeDtypeStruct]
    ) -> list[jax.Array]:
        call = self.code, self.launch.tobytes(), self.nanoseconds
        return primitives.call_kernel(*call, operands, types)


def prepare(
    program_in: Callable[[Mode, int], Program],
    members: int,
    cpu: Cpu | None = None,
    width: int | None = None,
    threads: int | None = None,
    nested: bool | None = None,
    packed: bool | None = None,
    split: bool | None = None,
    cores: int | None = None,
) -> CpuKernel:
    """`program_in` lowers the member for a mode. What is None is chosen here."""
    cpu, cores = cpu or host(), threads or cores or available_cores()
    chosen = choose(program_in, members, cpu, cores, width, nested, packed)
    launch, splitting = plan_threads(chosen, members, cores, bool(threads), split)
    code = _code_of(chosen, splitting, cpu)
    shared = cost(chosen.program.body.ops[:-1]) * prices(cpu.vectors)[Kind.SIMPLE]
    time = float(shared + launch.nanoseconds / max(launch.threads, launch.cores))
    return CpuKernel(chosen.program, code, np.frombuffer(bytes(launch), np.int32), time)


def _code_of(chosen: Arrangement, splitting: Splitting, cpu: Cpu) -> str:
    known = _codes.setdefault(chosen.program, {})
    key = (cpu, chosen.block, chosen.checked, splitting.key)
    if key not in known:
        texts = modules(chosen, cpu, splitting)
        name = f"{chosen.program.mode}-x{chosen.block}"
        dump(f"{name}.ll", lambda: texts[0])
        dump(f"{name}.s", lambda: assembly(texts[0], cpu))
        known[key] = loader.packed(texts, cpu)
    return known[key]
