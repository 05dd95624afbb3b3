"""A kernel as a call would make it, for a report. Nothing is linked or run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax

from shardwise._compat import outside_every_trace
from shardwise._jaxpr.types import AnyJaxpr
from shardwise._machine import available_cores

from . import gpu
from .cpu.module import modules
from .cpu.sharing import plan_threads
from .cpu.target import host
from .cpu.tuning import choose
from .kernel import program_maker
from .llvm.jit import assembly
from .settings import Settings


class Choice(NamedTuple):
    """What a kernel's lanes are, and how many members it runs in step."""

    mode: str
    width: int
    assembly: Callable[[], str]


@dataclass(frozen=True)
class Preview:
    """Lowering takes about as long as tracing, so it waits until someone asks."""

    jaxpr: AnyJaxpr
    mapped: Sequence[bool]
    members: int
    for_gpu: bool
    settings: Settings
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)

    @cached_property
    def choice(self) -> Choice:
        with outside_every_trace(), jax.enable_x64(self.x64):
            return self._on_gpu() if self.for_gpu else self._on_cpu()

    @cached_property
    def assembly(self) -> str:
        return self.choice.assembly()

    def _on_gpu(self) -> Choice:
        code = gpu.generate(program_maker(self.jaxpr, self.mapped))
        return Choice("refill" if code.refills else "threads", 1, lambda: code.assembly)

    def _on_cpu(self) -> Choice:
        forced, members = self.settings, self.members
        cpu = forced.target or host()
        cores = forced.threads or forced.cores or available_cores()
        program_in = program_maker(self.jaxpr, self.mapped)
        overrides = forced.width, forced.nested, forced.packed
        laid = choose(program_in, members, cpu, cores, *overrides)

        def text() -> str:
            use_all = bool(forced.threads)
            _, splitting = plan_threads(laid, members, cores, use_all, forced.split)
            return assembly(modules(laid, cpu, splitting)[0], cpu)

        # One lowering may serve for both of these modes, so only the block tells.
        mode = laid.program.mode.replace("within", "across")
        return Choice(mode if laid.block > 1 else "within", laid.block, text)
