"""A small kernel with known answers, which a GPU must pass before it gets any other.

It has what a launch could get wrong: several operands and results, shared work, scratch
memory, more members than threads, and a second call, which needs a fresh queue. Its
floats have one right rounding each. NumPy gives the answers.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from shardwise._compat import outside_every_trace

from . import gpu
from .kernel import run_kernel
from .settings import DEFAULT_SETTINGS, settings

_MEMBERS, _GRID = 101, gpu.Grid(2, 32)
_STEPS = 100  # The loop ends, whatever a wrong launch has passed to it.


class _Answers(NamedTuple):
    loop_length: ArrayLike
    scratch_memory: ArrayLike
    quotient: ArrayLike
    square_root: ArrayLike
    fused_product: ArrayLike
    unfused_product: ArrayLike
    subnormal_product: ArrayLike


def _member(n: Array, pair: Array, table: Array) -> _Answers:
    weights, one = lax.cumsum(table), np.uint32(1)

    def collatz(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        n, steps, seen = state
        seen = seen.at[n % np.uint32(_STEPS)].add(weights[steps])
        return jnp.where(n & one, np.uint32(3) * n + one, n >> one), steps + one, seen

    _, steps, seen = lax.while_loop(
        lambda state: (state[0] > one) & (state[1] < np.uint32(_STEPS)),
        collatz,
        (n, jnp.uint32(0), jnp.zeros(_STEPS, np.uint32)),
    )
    x, y = pair
    product = x * y  # It has two readers, so it is rounded before each.
    floats = (
        *(x / y, jnp.sqrt(x), x * x + y),
        jnp.stack([product - x, product - y]),
        x * np.float32(2.0**-64) * (y * np.float32(2.0**-63)),
    )
    # As integers, so that a wrong answer does not set off `jax_debug_nans`.
    return _Answers(steps, seen, *(x.view(np.uint32) for x in floats))


def _expected(starts: np.ndarray, pairs: np.ndarray, table: np.ndarray) -> _Answers:
    weights, lengths = table.cumsum(dtype=np.uint32), np.zeros_like(starts)
    seen = np.zeros((len(starts), _STEPS), np.uint32)
    for member, n in enumerate(starts.tolist()):
        while n > 1 and lengths[member] < _STEPS:
            seen[member, n % _STEPS] += weights[lengths[member]]
            n = 3 * n + 1 if n & 1 else n >> 1
            lengths[member] += 1
    x, y = pairs.T
    # Between 1 and 2, float64 holds this sum exactly.
    fused = (x.astype(np.float64) ** 2 + y).astype(np.float32)
    small = np.where(
        x * y < 2, np.float32(0), np.maximum(x * y, 2) * 2.0**-64 * 2.0**-63
    )
    floats = x / y, np.sqrt(x), fused, np.stack([x * y - x, x * y - y], 1), small
    return _Answers(lengths, seen, *(x.view(np.uint32) for x in floats))


@dataclass(frozen=True)
class _FewThreads:
    device: gpu.Device

    def grid(self, code: gpu.Code, members: int) -> gpu.Grid:
        return _GRID

    def launch(
        self,
        call: gpu.Launch,
        operands: Sequence[ArrayLike],
        types: Sequence[jax.ShapeDtypeStruct],
    ) -> list[Array]:
        return self.device.launch(call, operands, types)


def _twice(starts: Array, pairs: Array, table: Array) -> list[_Answers]:
    rows = (jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (starts, pairs))
    jaxpr = jax.make_jaxpr(_member)(*rows, table)

    def call(starts: ArrayLike) -> _Answers:
        operands, mapped = [starts, pairs, table], [True, True, False]
        return _Answers(*run_kernel(jaxpr, operands, mapped, _MEMBERS)[0])

    first = call(starts)
    return [first, call(first.loop_length)]


def _wrong_answers(device: gpu.Device, where: "jax.Device") -> list[str]:  # pyright: ignore[reportInvalidTypeForm]
    random = np.random.default_rng(0)
    starts = np.arange(_MEMBERS, dtype=np.uint32)
    pairs = random.uniform(1, 1.99, (_MEMBERS, 2)).astype(np.float32)
    table = random.integers(0, 1000, _STEPS, np.uint32)
    # This runs while JAX lowers the user's program, under any of JAX's settings.
    with (
        outside_every_trace(),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        settings(DEFAULT_SETTINGS, gpu=_FewThreads(device)),
    ):
        # JAX's cache of traces does not see `device`, so each gets a new function.
        program = jax.jit(functools.partial(_twice))
        found = jax.device_get(program(*jax.device_put((starts, pairs, table), where)))
    first = _expected(starts, pairs, table)
    second = _expected(np.asarray(first.loop_length), pairs, table)
    return [
        f"{name.replace('_', ' ')} in the {call} call"
        for call, *both in zip(("first", "second"), found, (first, second))
        for name, ours, due in zip(_Answers._fields, *both)
        if not np.array_equal(ours, due)
    ]


@functools.cache
def require_known_answers(device: gpu.Device, where: "jax.Device") -> None:  # pyright: ignore[reportInvalidTypeForm]
    """Raises unless kernels that `device` launches on `where` answer rightly."""
    start = f'backend="lanes" cannot be used on this {where.device_kind}: a test kernel'
    remedy = (
        'Pass backend="auto" to run through XLA, and please report the output of'
        " `python -m shardwise --gpu`."
    )
    try:
        wrong = _wrong_answers(device, where)
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(f"{start} did not run: {error}\n{remedy}") from error
    if wrong:
        listed = ", ".join(wrong)
        raise RuntimeError(f"{start} gave wrong answers: {listed}.\n{remedy}")
