"""Run one XLA computation for several tasks at once, each on a thread of its own.

XLA cannot do so within a program: it gives independent loops the same temporary memory,
and so has to run them in turn. Here a callback starts a program of their own once for
each task. That is compiled once, and has a client of its own, so it never waits for the
threads that are waiting for it.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.sharding import Sharding
from jax.typing import DTypeLike

from shardwise import _compat
from shardwise._compiler import cpu
from shardwise._jaxpr.editing import build, map_equations
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import constants_of, equations
from shardwise._jaxpr.types import Aval, aval_of, avals_of, is_key

from .metering import with_checkpoints

_tasks_p = Primitive("tasks")
_tasks_p.multiple_results = True
# Primitives, and parameters of `jit` and `device_put`, that place values on devices.
_PLACING = frozenset({"sharding_constraint", "shard_map", "custom_partitioning"})
_PLACES = "in_shardings", "out_shardings", "devices"


def map_tasks(closed: ClosedJaxpr, tasks: int, threads: int) -> list[Array]:
    """The stacked results of a pure jaxpr, for each int32 below `tasks`."""
    consts = constants_of(closed)
    # A float0 holds nothing, so it can stay a constant.
    real = (var for var in consts if aval_of(var).dtype != jax.dtypes.float0)
    passed = {var: cast(Array, consts[var]) for var in real}
    binders, kept = [*closed.jaxpr.invars, *passed], consts.keys() - passed.keys()
    ends = binders, closed.eqns, closed.jaxpr.outvars
    opened = build(closed.jaxpr, {var: consts[var] for var in kept}, *ends)

    def task(number: Array, *plain: Array) -> list[Array]:
        args = map(_with_keys, plain, avals_of(passed))
        return [_as_words(_without_keys(x)) for x in run_jaxpr(opened, number, *args)]

    operands = list(map(_without_keys, passed.values()))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, operands)]
    jaxpr = jax.make_jaxpr(task)(np.int32(0), *types)
    outs = _tasks_p.bind(*operands, jaxpr=jaxpr, tasks=tasks, threads=threads)
    return [
        _with_keys(x, aval) if is_key(aval) else _from_words(x, aval.dtype)
        for x, aval in zip(outs, avals_of(closed.jaxpr.outvars))
    ]


def _without_keys(x: Array) -> Array:
    return jax.random.key_data(x) if is_key(jax.typeof(x)) else x


def _with_keys(x: Array, aval: Aval) -> Array:
    if not is_key(aval):
        return x
    return jax.random.wrap_key_data(x, impl=_compat.key_generator(aval.dtype))


# JAX narrows a callback's 64-bit results unless `jax_enable_x64` is set on its thread.


def _is_wide(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).itemsize > 4 and dtype != np.complex64


def _as_words(x: Array) -> Array:
    if x.dtype == np.complex128:
        x = jnp.stack([x.real, x.imag], axis=-1)
    return lax.bitcast_convert_type(x, np.uint32) if _is_wide(x.dtype) else x


def _from_words(x: Array, dtype: DTypeLike) -> Array:
    if dtype == np.complex128:
        return lax.complex(*jnp.unstack(_from_words(x, np.float64), axis=-1))
    return lax.bitcast_convert_type(x, dtype) if _is_wide(dtype) else x


@_tasks_p.def_abstract_eval
def _abstract_eval(
    *_: Aval, jaxpr: ClosedJaxpr, tasks: int, threads: int
) -> list[Aval]:
    avals = avals_of(jaxpr.jaxpr.outvars)
    return [ShapedArray((tasks, *aval.shape), aval.dtype) for aval in avals]


@functools.cache
def _place() -> Sharding:
    with _plainly():
        return jax.device_put(np.int32(0), _compat.private_cpu_device()).sharding


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="shardwise")


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Whatever the user has set by now, dtypes stay, and a NaN may be a passing one."""
    with (
        jax.core.eval_context(),  # pyright: ignore
        _compat.no_mesh(),
        jax.enable_x64(True),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def _outwait(locks: Sequence[contextlib.AbstractContextManager[bool]]) -> None:
    """Waits for each lock. What a signal's handler raises meanwhile comes after."""
    left, raised = list(locks), None
    while left:
        try:
            with left[-1]:
                left.pop()
        except BaseException as error:
            raised = error
    if raised is not None:
        raise raised


class _Runner:
    """The callback, which holds the tasks' program."""

    def __init__(
        self, jaxpr: ClosedJaxpr, tasks: int, threads: int, devices: int
    ) -> None:
        self.devices, self.watcher = devices, cpu.watcher()
        # Threads that both ask first for the place get two, so it is asked for once.
        self.tasks, self.threads, self.place = tasks, threads, _place()
        ins, self.types = avals_of(jaxpr.jaxpr.invars), avals_of(jaxpr.jaxpr.outvars)
        placed = functools.partial(jax.ShapeDtypeStruct, sharding=self.place)
        with _compat.no_mesh():
            task = jax.jit(functools.partial(run_jaxpr, jaxpr), keep_unused=True)
            lowered = task.lower(*(placed(x.shape, x.dtype) for x in ins))
            self.program = lowered.compile()
        with _plainly():
            numbers = list(np.arange(tasks, dtype=np.int32))
            self.numbers = jax.device_put(numbers, self.place)

    def __call__(self, *operands: np.ndarray) -> list[np.ndarray]:
        run = functools.partial(self._run, operands)
        return self.watcher.call(run, self.devices) if self.watcher else run()

    def _run(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        outs = [np.empty((self.tasks, *x.shape), x.dtype) for x in self.types]
        numbers = count()

        def work(busy: contextlib.AbstractContextManager[bool]) -> None:
            with busy, _plainly():
                while (number := next(numbers)) < self.tasks:
                    for out, x in zip(outs, self.program(self.numbers[number], *args)):
                        out[number] = x

        with _plainly():
            args = jax.device_put(operands, self.place, may_alias=True)
        own, *others = (threading.Lock() for _ in range(self.threads))
        helpers: list[Future[None]] = []
        try:
            # A pool refuses work once the main thread has ended, or threads run out.
            with contextlib.suppress(RuntimeError):
                helpers.extend(_pool().submit(work, busy) for busy in others)
            work(own)
        finally:
            # XLA takes the operands back once this returns, even after a Ctrl-C.
            numbers = count(self.tasks)
            _outwait(others)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return outs


def _names_devices(eqn: JaxprEqn) -> bool:
    """Whether `eqn` may tie its program to devices of the user's client."""
    places = jax.tree.leaves([eqn.params.get(name) for name in _PLACES])
    named = any(isinstance(place, Sharding) for place in places)
    return named or eqn.primitive.name in _PLACING


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    jaxpr: ClosedJaxpr,
    tasks: int,
    threads: int,
) -> Sequence[mlir.ir.Value]:
    def in_turn(*args: Array) -> list[Array]:
        return lax.map(lambda k: run_jaxpr(jaxpr, k, *args), lax.iota(np.int32, tasks))

    # An exported program must run without this process.
    if _compat.is_for_export(ctx) or any(map(_names_devices, equations(jaxpr.jaxpr))):
        return mlir.lower_fun(in_turn)(ctx, *operands)
    devices = cpu.local_devices(ctx)

    def shared(eqn: JaxprEqn) -> JaxprEqn:
        """The tasks' own program would take its device for the only one."""
        meter = eqn.params.get("meter")
        if not isinstance(meter, cpu.Meter):
            return eqn
        meter = meter._replace(worth=meter.worth / devices)
        return eqn.replace(params=eqn.params | {"meter": meter})

    jaxpr = with_checkpoints(map_equations(jaxpr, shared))
    runner = _Runner(jaxpr, tasks, threads, devices)
    types = cast(list[list[ShapedArray]], [ctx.avals_in, ctx.avals_out])
    outs, _, _ = mlir.emit_python_callback(
        ctx, runner, None, operands, *types, has_side_effect=False, returns_token=False
    )
    return cast(Sequence[mlir.ir.Value], outs)


mlir.register_lowering(_tasks_p, _lower)
