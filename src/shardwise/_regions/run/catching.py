"""Turn what a callback raises into its member's fault.

An error ends only its own device's program. The other devices would wait for that one
in their next collective, until XLA aborted the process.
"""

import traceback
import zlib
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Literal, Var

from shardwise._jaxpr.nesting import variables
from shardwise._jaxpr.tracing import retrace
from shardwise._jaxpr.types import avals_of

from ..plan.steps import Check, Control, Plan, Region, Step

_MAY_RAISE = ("pure_callback", "io_callback", "debug_callback")


def catching(plan: Plan) -> Plan:
    """`plan`, with each callback giving a code for its error to a check."""
    return replace(plan, steps=[new for step in plan.steps for new in _caught(step)])


def _is_callback(region: Region) -> bool:
    """A callback is a barrier, so it has its region to itself."""
    return any(eqn.primitive.name in _MAY_RAISE for eqn in region.jaxpr.eqns)


def _caught(step: Step) -> Iterator[Step]:
    if isinstance(step, Control):
        step = replace(step, plans=list(map(catching, step.plans)))
    if not (isinstance(step, Region) and _is_callback(step)):
        yield step
        return
    catcher, each = _Catcher(*step.jaxpr.eqns), step.for_each
    code = Var(ShapedArray((), np.dtype(np.int32)))
    yield replace(
        step,
        jaxpr=retrace(catcher.stage, avals_of(step.invars), None, 1),
        outvars=[*step.outvars, code],
        out_mapped=(*step.out_mapped, each),
        summed=(*step.summed, False),
    )
    yield Check([code, code], (), (each, each), (), catcher.raise_again)


class _Catcher:
    """A callback with one more result, which is zero unless it has raised."""

    def __init__(self, eqn: JaxprEqn):
        self._eqn = eqn
        types = [(aval.shape, aval.dtype) for aval in avals_of(eqn.outvars)]
        self._types = [jax.ShapeDtypeStruct(*x) for x in [*types, ((), np.int32)]]
        self._errors: dict[int, str] = {}

    def stage(self, *args: jax.Array) -> list[jax.Array]:
        """Call it on the values of the equation's distinct variables."""
        eqn, params = self._eqn, self._eqn.params
        values = dict(zip(variables(eqn.invars), args))
        operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        if eqn.primitive.name == "pure_callback":
            method = params["vmap_method"]
            return jax.pure_callback(self, self._types, *operands, vmap_method=method)
        ordered = params.get("ordered", False)
        return io_callback(self, self._types, *operands, ordered=ordered)

    def __call__(self, *args: np.ndarray) -> list[np.ndarray]:
        # Some `vmap_method`s put a batch's axes before those of every operand.
        pairs = zip(args, avals_of(self._eqn.invars))
        batch = np.broadcast_shapes(*(x.shape[: x.ndim - a.ndim] for x, a in pairs))
        *blanks, code = (np.zeros(batch + x.shape, x.dtype) for x in self._types)
        try:
            results = list(map(np.asarray, self._eqn.params["callback"](*args)))
            # JAX checks this too, but where its error cannot be caught.
            if (got := _show(results)) != (promised := _show(blanks)):
                raise TypeError(f"A callback must return {promised}, but gave {got}.")
            return [*results, code]
        except BaseException as error:  # It is raised again, once all devices know.
            blame = "a callback for a batch from this member on: " if batch else ""
            stack = "".join(traceback.format_exception(error))
            text = f"{blame}{type(error).__name__}: {error}\n\n{stack}"
            # A position in a list would name another error on another process.
            number = zlib.crc32(text.encode(errors="replace")) >> 1 or 1
            self._errors[number] = text
            return [*blanks, np.full_like(code, number)]

    def raise_again(self, code: np.ndarray) -> None:
        raise RuntimeError(
            self._errors.get(int(code), "a callback, on another process")
        )


def _show(arrays: list[np.ndarray]) -> list[str]:
    return [f"{jax.dtypes.canonicalize_dtype(x.dtype)}{list(x.shape)}" for x in arrays]
