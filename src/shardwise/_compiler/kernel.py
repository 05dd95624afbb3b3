"""Compiles a member's jaxpr, and calls the kernel from JAX."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from shardwise import _compat
from shardwise._jaxpr.nesting import constants_of, opened
from shardwise._jaxpr.types import AnyJaxpr, Aval, avals_of, is_key

from . import cpu, gpu
from .debugging import dump
from .ir import Mode, Program
from .lower.arrays import SMALL
from .pipeline import Known, program_of
from .settings import current_settings

MAX_MEMBERS = 2**31 - 1  # A member's index is an int32.
# One thread compiles at a time, so that two never make the same program.
_lock = threading.RLock()

_member_index_p = core.Primitive("member_index")
_member_index_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(np.int32)))


def member_index() -> jax.Array:
    """The member's position in its kernel call. It works only inside `run_kernel`."""
    return _member_index_p.bind()


@dataclass(frozen=True)
class Faults:
    """The members that reached `equinox.error_if`: where `codes[:, 0]` is not zero."""

    codes: jax.Array
    callbacks: tuple[Callable[..., object], ...]

    @property
    def message(self) -> Callable[[np.ndarray], str]:
        """Gives the text for one row of `codes`. It holds no tracer, so can be kept."""
        callbacks = self.callbacks

        def message(row: np.ndarray) -> str:
            try:
                # The text exists only inside Equinox's callback, which raises it.
                callbacks[int(row[0]) - 1](np.asarray(row[1]))
            except Exception as error:
                # What follows is advice about `jax.jit` that does not apply here.
                return str(error).partition("\n\n\n-----")[0]
            return "equinox.error_if was reached"

        return message


def _known(consts: Sequence[object], avals: Sequence[Aval]) -> Known:
    """The constants worth compiling in: libraries keep flags and indices in them."""
    return tuple(
        (position, np.asarray(value, aval.dtype).tobytes())
        for position, (value, aval) in enumerate(zip(consts, avals))
        if getattr(aval.dtype, "kind", "") in ("b", "i", "u")
        and aval.size <= SMALL
        and not isinstance(value, jax.core.Tracer)
        and getattr(value, "is_fully_addressable", True)
    )


def program_maker(
    closed: AnyJaxpr, mapped: Sequence[bool]
) -> Callable[[Mode, int], Program]:
    """What lowers a member for a mode and a vector size. Its constants come first."""
    jaxpr, consts = opened(closed), list(constants_of(closed).values())
    known = _known(consts, avals_of(jaxpr.constvars))
    return partial(program_of, jaxpr, [False] * len(consts) + list(mapped), known=known)


# A kernel sees a key as its words, and a float0, which holds nothing, as a bool.


def _buffer_type(aval: Aval, *leading: int) -> jax.ShapeDtypeStruct:
    shape, dtype = (*leading, *aval.shape), aval.dtype
    if is_key(aval):
        shape, dtype = (*shape, *_compat.key_generator(dtype).key_shape), np.uint32
    return jax.ShapeDtypeStruct(shape, bool if dtype == jax.dtypes.float0 else dtype)


def _operand(x: ArrayLike, aval: Aval, *leading: int) -> ArrayLike:
    if aval.dtype == jax.dtypes.float0:
        x = np.zeros(np.shape(x), bool)
    elif is_key(aval):
        x = jax.random.key_data(x)
    # A kernel trusts its buffers' sizes, so a mismatch must never reach it.
    found, due = jax.typeof(x), _buffer_type(aval, *leading)
    if (found.shape, found.dtype) != (due.shape, due.dtype):
        raise TypeError(f"A kernel compiled for {due} was given {found}.")
    return x


def _result(x: jax.Array, aval: Aval) -> jax.Array:
    if aval.dtype == jax.dtypes.float0:  # JAX itself holds these in NumPy arrays.
        return cast(jax.Array, np.zeros(x.shape, aval.dtype))
    if is_key(aval):
        return jax.random.wrap_key_data(x, impl=_compat.key_generator(aval.dtype))
    return x


def _prepare(
    program_in: Callable[[Mode, int], Program], members: int
) -> tuple[Program, Callable[..., list[jax.Array]]]:
    """A member's program, and what runs it, given operands and the results' types."""
    forced = current_settings()
    if forced.gpu is not None:
        code = gpu.generate(program_in)
        return code.program, partial(gpu.run, code, forced.gpu, members=members)
    kernel = cpu.prepare(
        *(program_in, members, forced.target, forced.width, forced.threads),
        nested=forced.nested,
        packed=forced.packed,
        split=forced.split,
        cores=forced.cores,
    )
    return kernel.program, kernel


def run_kernel(
    closed: AnyJaxpr, args: Sequence[ArrayLike], mapped: Sequence[bool], members: int
) -> tuple[list[jax.Array], Faults | None]:
    """Runs one member's jaxpr for each of `members`, as a single call from XLA.

    `args[i]` has a leading axis of members if `mapped[i]`, and so has every result. The
    jaxpr must have no `obstacle`.
    """
    if members > MAX_MEMBERS:
        raise ValueError(
            f"One call takes at most {MAX_MEMBERS:,} members, but got {members:,}."
            " Divide them among several calls."
        )
    jaxpr = opened(closed)
    consts = cast(list[ArrayLike], list(constants_of(closed).values()))
    ins, outs = avals_of([*jaxpr.constvars, *jaxpr.invars]), avals_of(jaxpr.outvars)
    types = [_buffer_type(aval, members) for aval in outs]
    if members == 0 or not outs:
        empty = [jnp.zeros(t.shape, t.dtype) for t in types]
        return list(map(_result, empty, outs)), None

    program_in = program_maker(closed, mapped)
    mapped = [False] * len(consts) + list(mapped)
    operands = [
        _operand(x, aval, members) if has_rows else _operand(x, aval)
        for x, aval, has_rows in zip([*consts, *args], ins, mapped, strict=True)
    ]
    with _lock:
        dump("member.jaxpr", lambda: str(closed))
        program, kernel = _prepare(program_in, members)
    if errors := tuple(program.errors):
        types.append(jax.ShapeDtypeStruct((members, 2), np.int32))
    results = kernel(operands, types)
    faults = Faults(results.pop(), errors) if errors else None
    return list(map(_result, results, outs)), faults
