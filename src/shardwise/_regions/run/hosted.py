"""Run the kernels that call the host, and keep their callbacks for the executable.

A kernel knows a callback only by numbers. One of those, the listener's, comes from a
callback of JAX's when the program runs. So JAX keeps the listener for just as long as
the executable, and a program from its persistent cache finds the present one.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from itertools import compress
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Effect, Literal, Primitive, Var
from jax.interpreters import mlir

from shardwise import _compat, _compiler
from shardwise._compiler.cpu.calls import Listener, Request
from shardwise._compiler.graph.host import attend_p, host_call_p
from shardwise._compiler.ir.messages import LINE_LENGTH, Caller, Line
from shardwise._jaxpr.editing import build, prune
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import constants_of, find
from shardwise._jaxpr.types import avals_of

from ..callbacks import Callback
from ..exchange.shard import select_rows
from ..plan.hosting import is_light
from ..plan.steps import Region
from .attendance import Attendance
from .chunks import for_members
from .faults import FaultLog, Table, no_faults
from .masking import only_if
from .regions import run_region

_NUMBER = ShapedArray((), np.dtype(np.int32))
# Gives the number of its `listener`, once its operands are there. With an ordered
# `effect` it also takes its turn among the program's effects of that kind.
_listen_p = Primitive("listen")
_listen_p.def_effectful_abstract_eval(lambda *_, listener, effect: (_NUMBER, {effect}))


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    listener: Listener,
    effect: Effect,
) -> Sequence[mlir.ir.Value]:
    number = lambda *_: [np.int32(listener.number)]
    return _compat.lower_callback(ctx, number, operands, effect)


mlir.register_lowering(_listen_p, _lower)


class Host:
    """The callbacks of one plan's kernels."""

    def __init__(self) -> None:
        kernels: list[Sequence[Callable[..., object]]] = []

        def answer(request: Request) -> None:
            site = kernels[request.line[Line.KERNEL]][request.site]
            cast(Callback, site).answer(request)

        self._kernels, self._listener = kernels, Listener(answer)
        self._number = self._listen(_compat.debug_effect)

    def _listen(self, effect: Effect, *after: Array) -> Array:
        return _listen_p.bind(*after, listener=self._listener, effect=effect)

    def launch(
        self,
        jaxpr: ClosedJaxpr,
        args: Sequence[Array],
        mapped: Mask,
        members: int,
        turns: Set[Effect],
        *leader: Array,
    ) -> tuple[list[Array], _compiler.Faults | None]:
        """Run a member that attends, between the program's other effects of `turns`."""
        number, effects = self._number, sorted(turns, key=str)
        for effect in effects:
            number = self._listen(effect, number)
        line = _line(number, len(self._kernels), members, *leader)
        outs, faults = _compiler.run_kernel(
            jaxpr, [line, *args], (False, *mapped), members
        )
        self._kernels.append(faults.callbacks if faults else ())
        for effect in effects if faults else ():
            self._listen(effect, cast(_compiler.Faults, faults).codes[0])
        return outs, faults

    def run(
        self, region: Region, args: Sequence[Array], here: Attendance, log: FaultLog
    ) -> tuple[list[Array], list[Table]]:
        """As `run_region`, for the members that are `here`."""
        leader = _leader(region, here)

        def both() -> tuple[list[Array], list[Table]]:
            shared, tables = _shared_results(region, args, here, log)
            own, table = self._members(region, [*args, *leader], here, log)
            return merge(region.out_mapped, shared, own), [*tables, table]

        return only_if(here.needed(), both)

    def _members(
        self, region: Region, args: Sequence[Array], here: Attendance, log: FaultLog
    ) -> tuple[list[Array], Table]:
        masked = here.faults is not None or here.rows is not None
        jaxpr, kept = _attending(region.jaxpr, region.out_mapped, masked)
        count = len(region.mapped)
        own = [*compress(args, kept), *([here.healthy()] if masked else [])]
        mapped = (*compress(region.mapped, kept), *[True] * masked)
        ordered = set(filter(_compat.is_ordered, jaxpr.effects))

        def compute(members: int, args: Sequence[Array]) -> tuple[list[Array], Table]:
            args, leader = args[: len(own)], args[len(own) :]
            if not members:
                avals = avals_of(jaxpr.jaxpr.outvars)
                return [jnp.zeros((0, *a.shape), a.dtype) for a in avals], no_faults(0)
            in_order = {"threads": 1} if ordered and is_light(jaxpr) else {}
            with _compiler.settings(**in_order):
                call = jaxpr, args, mapped, members, ordered, *leader
                outs, faults = self.launch(*call)
            # Every call may have been in a branch that is never taken.
            table = log.entries(faults) if faults else no_faults(members)
            if masked:
                table = select_rows(args[-1], table, no_faults(members))
            return outs, table

        # A kernel needs a result, so `_attending` has added an empty one.
        summed = (*compress(region.summed, region.out_mapped), False)
        operands, rows = [*own, *args[count:]], (*mapped, *[True] * len(args[count:]))
        outs, table = for_members(compute, jaxpr, operands, rows, summed, here.shard)
        return outs[:-1], cast(Table, table)


def run_alone(
    closed: ClosedJaxpr, args: Sequence[Array]
) -> tuple[list[Array], _compiler.Faults | None]:
    """As `run_kernel`, for one member that calls the host."""
    jaxpr, kept = _attending(closed, (True,) * len(closed.out_avals), False)
    args = list(compress(args, kept))
    outs, faults = Host().launch(jaxpr, args, (False,) * len(args), 1, {*jaxpr.effects})
    return outs[:-1], faults


def _line(number: Array, kernel: int, members: int, *leader: Array) -> Array:
    line = np.zeros(LINE_LENGTH, np.int32)
    line[[Line.KERNEL, Line.LEADS, Line.MEMBERS]] = kernel, True, members
    places = np.arange(LINE_LENGTH)
    for rows in leader:
        line = jnp.where(places == Line.LEADS, rows.any().astype(np.int32), line)
    return jnp.where(places == Line.LISTENER, number, line)


def _leader(region: Region, here: Attendance) -> list[Array]:
    """A flag for the one member whose launch makes the calls that stand for all.

    Without one, there is a single launch or no such call.
    """
    shard, calls = here.shard, find(region.jaxpr.jaxpr, {host_call_p.name})
    several = shard.devices > 1 or any(region.summed)
    if not (several and shard.rows):
        return []
    if all(eqn.params["caller"] is Caller.EACH for eqn in calls):
        return []
    first = np.arange(shard.rows) == jnp.argmax(here.healthy())
    return [first & here.is_on(here.first_device())]


def _shared_results(
    region: Region, args: Sequence[Array], here: Attendance, log: FaultLog
) -> tuple[list[Array], list[Table]]:
    """No such result comes from a call, and a kernel without a line makes none."""
    if all(region.out_mapped):
        return [], []
    jaxpr, kept = prune(region.jaxpr, invert(region.out_mapped))
    none = (False,) * len(jaxpr.out_avals)
    mapped = tuple(compress(region.mapped, kept))
    part = replace(region, jaxpr=jaxpr, mapped=mapped, out_mapped=none, summed=none)
    return run_region(part, list(compress(args, kept)), here.shard, log)


@_compat.weakref_lru_cache
def _attending(
    closed: ClosedJaxpr, used: Mask, masked: bool
) -> tuple[ClosedJaxpr, Mask]:
    """The member for its `used` results, and which of its inputs that keeps.

    It takes a line before those and, if `masked`, whether it is there after them.
    """
    pruned, kept = prune(closed, used)
    jaxpr, flag = pruned.jaxpr, ShapedArray((), np.dtype(bool))
    line = Var(ShapedArray((LINE_LENGTH,), np.dtype(np.int32)))
    present, nothing = Var(flag), Var(flag.update(shape=(0,)))
    start = jaxpr.eqns[0].replace(
        primitive=attend_p,
        invars=[line, present if masked else Literal(np.True_, flag)],
        outvars=[],
        params={},
        effects=frozenset(),
    )
    consts = constants_of(pruned) | {nothing: np.zeros(0, bool)}
    invars = [line, *jaxpr.invars, *[present] * masked]
    eqns, outvars = [start, *jaxpr.eqns], [*jaxpr.outvars, nothing]
    return build(jaxpr, consts, invars, eqns, outvars), kept
