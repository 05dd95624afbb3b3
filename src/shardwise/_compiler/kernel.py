"""Compiles a member's jaxpr, and calls the kernel from JAX."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.core
import numpy as np
from jax.extend import core

from shardwise import _compat

from .analysis.arrangement import Plan
from .cpu import abi, loader
from .cpu.module import modules
from .cpu.tuning import make_plan
from .graph.flatten import flatten
from .ir import Mode, Program
from .lower.arrays import SMALL
from .lower.program import lower
from .passes import optimise
from .settings import current_settings

_MAX_MEMBERS = 2**31 - 1

_member_index_p = core.Primitive("member_index")
_member_index_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(np.int32)))


def member_index() -> jax.Array:
    """The member's position in its kernel call. It works only inside `run_kernel`."""
    return _member_index_p.bind()


@dataclass(frozen=True)
class Faults:
    """The members that reached `equinox.error_if`: where `codes[:, 0]` is not zero."""

    codes: jax.Array
    callbacks: tuple[Callable[..., Any], ...]

    @property
    def message(self) -> Callable[[np.ndarray], str]:
        """Gives the text for one row of `codes`. It holds no tracer, so can be kept."""
        callbacks = self.callbacks

        def message(row: np.ndarray) -> str:
            try:
                callbacks[int(row[0]) - 1](np.asarray(row[1]))
            except Exception as error:
                # What follows is advice about `jax.jit` that does not apply here.
                return str(error).partition("\n\n\n-----")[0]
            return "equinox.error_if was reached"

        return message


_lock = threading.RLock()
_programs: WeakKeyDictionary[Any, dict[Any, Program]] = WeakKeyDictionary()
_codes: WeakKeyDictionary[Program, dict[Any, str]] = WeakKeyDictionary()


def program_of(
    jaxpr: Any,
    mapped: Sequence[bool],
    mode: Mode = "across",
    known: tuple[tuple[int, bytes], ...] = (),
) -> Program:
    """The lane IR of a jaxpr whose constants are passed before its arguments."""
    config: Any = jax.config
    key = (tuple(mapped), mode, known, config.jax_enable_x64)
    programs = _programs.setdefault(jaxpr, {})
    if key not in programs:
        program = lower(flatten(jaxpr, known), mapped, mode)
        optimise(program)
        programs[key] = program
    return programs[key]


def _known(
    consts: Sequence[Any], avals: Sequence[Any]
) -> tuple[tuple[int, bytes], ...]:
    """The constants worth compiling in: libraries keep flags and indices in them."""
    return tuple(
        (position, np.asarray(value, aval.dtype).tobytes())
        for position, (value, aval) in enumerate(zip(consts, avals))
        if getattr(aval.dtype, "kind", "") in ("b", "i", "u")
        and aval.size <= SMALL
        and not isinstance(value, jax.core.Tracer)
        and getattr(value, "is_fully_addressable", True)
    )


def _code_of(plan: Plan) -> str:
    known = _codes.setdefault(plan.program, {})
    key = (plan.target, plan.block, plan.checked)
    if key not in known:
        known[key] = loader.packed(modules(plan), plan.target)
    return known[key]


def _operand(x: Any, aval: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, bool)
    return jax.random.key_data(x) if _compat.is_key_dtype(aval.dtype) else x


def _result_type(aval: Any, members: int) -> jax.ShapeDtypeStruct:
    shape, dtype = (members, *aval.shape), aval.dtype
    if _compat.is_key_dtype(dtype):
        shape, dtype = (*shape, *_compat.key_generator(dtype).key_shape), np.uint32
    return jax.ShapeDtypeStruct(shape, bool if dtype == jax.dtypes.float0 else dtype)


def _result(x: Any, aval: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(x.shape, aval.dtype)
    if _compat.is_key_dtype(aval.dtype):
        return jax.random.wrap_key_data(x, impl=_compat.key_generator(aval.dtype))
    return x


def _check_operands(operands: Sequence[Any], expected: Sequence[Any]) -> None:
    # A kernel trusts its buffers' sizes, so a mismatch must never reach it.
    for operand, due in zip(operands, expected, strict=True):
        found = jax.typeof(operand)
        if (found.shape, found.dtype) != (due.shape, due.dtype):
            raise TypeError(f"A kernel compiled for {due} was given {found}.")


def run_kernel(
    closed: Any, args: Sequence[Any], mapped: Sequence[bool], members: int
) -> tuple[list[Any], Faults | None]:
    """Runs one member's jaxpr for each of `members`, as a single call from XLA.

    `args[i]` has a leading axis of members if `mapped[i]`, and so has every result. The
    jaxpr must have no `obstacle`.
    """
    if members > _MAX_MEMBERS:
        raise ValueError(
            f"One call takes at most {_MAX_MEMBERS:,} members, but got {members:,}."
            " Use shardwise.run, which works in chunks."
        )
    jaxpr, consts = _compat.open_jaxpr(closed)
    ins: list[Any] = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
    outs = [var.aval for var in jaxpr.outvars]
    types = [_result_type(aval, members) for aval in outs]
    if members == 0 or not outs:
        empty = [jax.numpy.zeros(t.shape, t.dtype) for t in types]
        return list(map(_result, empty, outs)), None

    mapped = [False] * len(consts) + list(mapped)
    operands = list(map(_operand, [*consts, *args], ins))
    due = [_result_type(aval, members) for aval in ins]
    _check_operands(
        operands, [t if m else t.update(shape=t.shape[1:]) for t, m in zip(due, mapped)]
    )
    with _lock:
        plan = make_plan(
            partial(program_of, jaxpr, mapped, known=_known(consts, ins)),
            members,
            current_settings(),
        )
        code = _code_of(plan)
    if plan.faults:
        types.append(jax.ShapeDtypeStruct((members, 2), np.int32))
    launch = abi.Launch(members=members, threads=plan.threads, grain=plan.grain)
    operands.append(np.frombuffer(bytes(launch), np.int32))
    results = list(jax.ffi.ffi_call(loader.TARGET, types)(*operands, code=code))
    faults = Faults(results.pop(), tuple(plan.program.errors)) if plan.faults else None
    return list(map(_result, results, outs)), faults
