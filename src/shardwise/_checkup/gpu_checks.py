"""Each check of a GPU. It returns what it found, or raises."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.testing import assert_allclose, assert_array_equal

import shardwise as sw
from shardwise import _compiler
from shardwise._compiler import gpu, known_answers
from shardwise._jaxpr.types import PyTree

from . import members

_Member = Callable[..., PyTree]


class Rig(NamedTuple):
    """The devices to compare, and how many members to compare bits and speed with.

    With a `simulator`, the `gpus` are CPU devices whose kernels it runs.
    """

    gpus: Sequence["jax.Device"]  # pyright: ignore[reportInvalidTypeForm]
    cpu: "jax.Device"  # pyright: ignore[reportInvalidTypeForm]
    simulator: gpu.Device | None = None
    some: int = 10_001
    many: int = 2**19 + 1  # More than a grid has threads.

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        with jax.default_device(self.gpus[0]), _compiler.settings(gpu=self.simulator):
            yield

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        with jax.default_device(self.cpu), _compiler.settings(gpu=None):
            yield


def _numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def _lanes(member: _Member, *args: PyTree, **options: PyTree) -> _Member:
    return sw.ensemble(member, *args, backend="lanes", **options)


def _require_same_bits(found: PyTree, expected: PyTree) -> str:
    """It lists every array that differs, since the pattern points to the cause."""
    lines, count = [], 0
    leaves = jax.tree.leaves_with_path(found), jax.tree.leaves(expected)
    for (path, ours), theirs in zip(*leaves, strict=True):
        ours, theirs = np.atleast_1d(ours), np.atleast_1d(theirs)
        a, b = (np.ascontiguousarray(x).view(f"u{x.itemsize}") for x in (ours, theirs))
        count += a.size
        if len(places := np.argwhere(a != b)):
            at = tuple(places[0].tolist())
            lines.append(
                f"result{jax.tree_util.keystr(path)}: {len(places):,} of {a.size:,},"
                f" first at {at}: GPU {ours[at]} ({a[at]:#x}),"
                f" CPU {theirs[at]} ({b[at]:#x})"
            )
    if lines:
        raise AssertionError("\n".join(["Bits differ from the CPU's.", *lines]))
    return f"{count:,} values have the CPU's bits"


def _compare(rig: Rig, compute: Callable[[], PyTree]) -> str:
    with rig.on_gpu():
        found = jax.device_get(compute())
    with rig.on_cpu():
        return _require_same_bits(found, jax.device_get(compute()))


def launch(rig: Rig) -> str:
    """The least of kernels, called so that no other check stands before it."""
    numbers = _numbers(100)

    def successors(numbers: Array) -> Array:
        member = jax.make_jaxpr(lambda x: x + 1)(np.int32(0))
        return _compiler.run_kernel(member, [numbers], [True], len(numbers))[0][0]

    with rig.on_gpu(), _compiler.settings(gpu=rig.simulator or gpu.CUDA):
        assert_array_equal(jax.jit(successors)(numbers), numbers + 1)
    return "XLA loads and starts a kernel"


def answers(rig: Rig) -> str:
    for device in rig.gpus:
        known_answers.require_known_answers(rig.simulator or gpu.CUDA, device)
    return "loops, scratch memory, the queue and rounding agree with NumPy"


def _bits(member: _Member, rig: Rig) -> str:
    return _compare(rig, lambda: _lanes(member)(_numbers(rig.some)))


def float64(rig: Rig) -> str:
    with jax.enable_x64(True):
        return _bits(members.arithmetic, rig)


def _gradient(count: int, mesh: jax.sharding.Mesh | None = None) -> PyTree:
    """Each member's result, and the gradient of their sum by a shared argument."""
    grow = _lanes(members.growth, (0, None), axis_name="members", mesh=mesh)

    def both(rates: Array) -> PyTree:
        results, pull_back = jax.vjp(functools.partial(grow, _numbers(count)), rates)
        return results, pull_back(jnp.ones_like(results))

    return jax.jit(both)(np.array([0.1, 0.2, 0.3], np.float32))


def gradient(rig: Rig) -> str:
    return _compare(rig, lambda: _gradient(rig.some))


def mesh(rig: Rig) -> str:
    devices = jax.sharding.Mesh(rig.gpus, ("gpus",))
    with rig.on_gpu():
        found = jax.device_get(_gradient(rig.some, devices))
    with rig.on_cpu():
        same = _require_same_bits(found, _gradient(rig.some))
    return f"{same}, from a mesh of {devices.size}"


def errors(rig: Rig) -> str:
    if importlib.util.find_spec("equinox") is None:
        return "not tried, as Equinox is not installed"
    import equinox

    checked = _lanes(lambda x: equinox.error_if(x, x == 77, "unlucky") + 1)
    with rig.on_gpu():
        assert_array_equal(checked(_numbers(100) + 78), _numbers(100) + 79)
        with np.testing.assert_raises_regex(RuntimeError, "member 77 raised: unlucky"):
            checked(_numbers(100))
    return "`error_if` names the member that fails"


def callbacks(rig: Rig) -> str:
    heard = []

    def member(x: Array) -> Array:
        tell = lambda: jax.debug.callback(lambda y: heard.append(int(y)), 2 * x)
        jax.lax.cond(x % 4 == 1, tell, lambda: None)
        return x + 1

    with rig.on_gpu():
        assert_array_equal(_lanes(member)(_numbers(10)), _numbers(10) + 1)
        jax.effects_barrier()
    assert_array_equal(sorted(heard), [2, 10, 18])
    return "only members that reach a callback make it"


def product(rig: Rig) -> str:
    weights = np.random.default_rng(0).normal(0, 0.01, (200, 200)).astype(np.float32)
    args = _numbers(20), weights
    with rig.on_gpu():
        found = _lanes(members.layer, (0, None))(*args)
    inputs = np.arange(200) % (args[0][:, None] + 2) / 9
    assert_allclose(found, np.tanh(inputs @ weights.T), atol=1e-5)
    return "XLA makes a large product between two kernels"


def run(rig: Rig) -> str:
    def outputs() -> PyTree:
        key, chunk = jax.random.key(0), rig.some // 2
        options = {"key": key, "chunk": chunk, "progress": False}
        return sw.run(jax.random.normal, rig.some, backend="lanes", **options).outputs

    return _compare(rig, outputs)


def jit(rig: Rig) -> str:
    def collatz(n: Array) -> Array:
        step = lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1)
        return jax.lax.while_loop(lambda s: s[0] > 1, step, (n, 0 * n))[1]

    def program(starts: Array) -> Array:
        return jnp.sort(jax.vmap(collatz)(starts))

    with rig.on_gpu():
        ours, starts = sw.jit(program, backend="lanes"), jnp.arange(1000)
        assert_array_equal(ours(starts), jax.jit(program)(starts))
        backends = [region.backend for region in ours.explain(starts).regions]
    assert_array_equal(backends.count("lanes"), 1, "the number of kernels")
    return "agrees with `jax.jit`, and has a kernel"


def _seconds(function: _Member, numbers: Array) -> tuple[float, float]:
    """The time of a first call, and the best of a few more."""
    times = []
    while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 1):
        start = time.perf_counter()
        jax.block_until_ready(function(numbers))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def _speed(member: _Member, rig: Rig) -> str:
    every = _numbers(rig.many)[:: -(-rig.many // rig.some)]
    with rig.on_gpu():
        numbers, lanes = jnp.asarray(_numbers(rig.many)), _lanes(member)
        ours_first, ours = _seconds(lanes, numbers)
        theirs_first, theirs = _seconds(jax.jit(jax.vmap(member)), numbers)
        found = jax.tree.map(lambda x: np.asarray(x)[every], lanes(numbers))
    with rig.on_cpu():
        _require_same_bits(found, _lanes(member)(every))
    return (
        f"the CPU's bits, and {theirs / ours:.3g}x the speed of jit(vmap) for"
        f" {rig.many:,} members ({ours * 1e3:.3g} ms against {theirs * 1e3:.3g} ms;"
        f" first calls {ours_first:.1f} s and {theirs_first:.1f} s)"
    )


# The rest cannot pass unless these do.
FOUNDATIONS: dict[str, Callable[[Rig], str]] = {"launch": launch, "answers": answers}
# If time runs out, the last are left, and a mesh may wait long for a broken network.
CHECKS: dict[str, Callable[[Rig], str]] = FOUNDATIONS | {
    "float32": functools.partial(_bits, members.arithmetic),
    "heston": functools.partial(_speed, members.heston),
    "epidemic": functools.partial(_speed, members.epidemic),
    "lorenz": functools.partial(_speed, members.lorenz),
    "float64": float64,
    "samplers": functools.partial(_bits, members.draws),
    "matrices": functools.partial(_bits, members.matrices),
    "gradient": gradient,
    "errors": errors,
    "callbacks": callbacks,
    "product": product,
    "run": run,
    "jit": jit,
    "mesh": mesh,
}
