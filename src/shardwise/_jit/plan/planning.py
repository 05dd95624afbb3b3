"""Plan a whole program."""

import functools
from collections.abc import Iterator

import jax
from jax import Array

from shardwise import _compiler
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import equations
from shardwise._jaxpr.platforms import settled_for

from ..program.nodes import Block, Node, walk
from ..program.reading import read
from ..program.running import run
from . import costs, gpus
from .choosing import Chooser
from .describing import describe
from .kernels import Kernel
from .outline import Part, ProgramPlan, Route

# A kernel takes time to compile, so it must save this share of the planned program.
_LEAST_SHARE = 0.04
_LEAST_SAVING = 3000  # In nanoseconds, for the whole program.
_MOST_LEFT = 0.8  # The planned program may take this share of XLA's time.
_ATTEMPTS = 6


def plan_program(
    closed: ClosedJaxpr, *, eager: bool = False, gpu: bool = False
) -> ProgramPlan:
    """Plan `closed` for one CPU, or one `gpu`. `eager` ignores what it would cost."""
    plain = functools.partial(run_jaxpr, closed)
    if reason := _why_no_kernels(closed, gpu):
        return ProgramPlan(plain, (), [Part(Route.XLA, reason)], ())
    closed = settled_for(closed, "cuda") if gpu else closed
    program = read(_compiler.mark_free_signs(closed))
    refusals: dict[tuple[int, bool], str] = {}
    chooser = Chooser(program, refusals, eager, hosts=not gpu)
    # Only a member that is written out shows for certain what the compiler will take.
    for _ in range(_ATTEMPTS):
        planned = chooser.block(program)
        if not eager:
            planned = _worth_compiling(program, planned, chooser)
        more = {
            (id(node.eqn), kernel.proof is None): reason
            for kernel in _kernels(planned)
            for node, reason in (
                *kernel.refusals(),
                *(gpus.refusals(kernel) if gpu else ()),
            )
        }
        if not more:
            break
        refusals |= more
        chooser = Chooser(program, refusals, eager, hosts=not gpu)
    else:
        planned = program

    def run_planned(*args: Array) -> list[Array]:
        with jax.debug_key_reuse(False):  # It was checked before it was cut up.
            return run(planned, args, {})

    has_kernels = any(_kernels(planned))
    return ProgramPlan(
        run_planned if has_kernels else plain, *describe(planned, chooser)
    )


def _why_no_kernels(closed: ClosedJaxpr, gpu: bool) -> str | None:
    if not gpu and not getattr(jax.config, "jax_cpu_flush_subnormals", True):
        return "lanes flush subnormals, and `jax_cpu_flush_subnormals` is off"
    made = (var for eqn in equations(closed.jaxpr) for var in eqn.outvars)
    for var in (*closed.jaxpr.invars, *made):
        if any(map(jax.export.is_symbolic_dim, getattr(var.aval, "shape", ()))):
            return "its shapes are symbolic"
    return None if gpu else _compiler.unsupported_platform()


def _kernels(block: Block) -> Iterator[Kernel]:
    return (
        node.params["kernel"] for node in walk(block.nodes) if node.name == "kernel"
    )


def _worth_compiling(program: Block, planned: Block, chooser: Chooser) -> Block:
    """`planned`, less the kernels that save too little. That may be all of them."""
    before, after = (sum(map(chooser.time, b.nodes)) for b in (program, planned))
    if after > min(_MOST_LEFT * before, before - _LEAST_SAVING):
        return program

    def kept(node: Node, runs: float) -> list[Node]:
        if node.name == "kernel":
            kernel = node.params["kernel"]
            saving = runs * (chooser.replaced(kernel) - kernel.time)
            return [node] if saving >= _LEAST_SHARE * after else list(kernel.nodes)
        for block in node.blocks:
            thin(block, runs * costs.trips(node))
        return [node]

    def thin(block: Block, runs: float) -> None:
        block.nodes = [new for node in block.nodes for new in kept(node, runs)]

    thin(planned, 1)
    return planned
