"""`sw.jit(backend="lanes")` gives a GPU kernels. Nothing else does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close
from support.grid import SIMULATED
from support.launches import launches, lowered_for_cuda

import shardwise as sw
from shardwise._compiler import settings

X = np.linspace(0.1, 1, 64, dtype=np.float32)


def rollout(x):
    step = lambda y, _: (y + 0.01 * jnp.sin(y * x), None)
    return lax.scan(step, x, length=500)[0]


def test_only_lanes_gives_a_gpu_kernels():
    (launch,) = launches(sw.jit(rollout, backend="lanes"), X)
    plain, jaxs = (lowered_for_cuda(jit(rollout), X) for jit in (sw.jit, jax.jit))

    assert launch.results[0] == "64xf32"
    assert plain.as_text() == jaxs.as_text()


def test_lanes_changes_nothing_on_a_cpu():
    decorated = sw.jit(backend="lanes")(rollout)
    assert decorated.lower(X).as_text() == sw.jit(rollout).lower(X).as_text()


def test_the_choice_lasts_through_transformations_and_an_outer_jit():
    f = lambda jit: jax.vmap(jax.grad(lambda x: jit(rollout)(x).sum()))
    ours, rows = sw.jit(f(sw.jit(backend="lanes"))), np.stack([X, X + 1])
    with settings(gpu=SIMULATED):
        assert "shardwise_test_grid" in ours.lower(rows).as_text()
        assert "lanes" in {region.backend for region in ours.explain(rows).regions}
        assert_close(ours(rows), jax.jit(f(jax.jit))(rows), 1e-4)


def test_a_program_that_can_fail_lowers_without_a_gpu():
    checked = jax.vmap(lambda x: rollout(eqx.error_if(x, x < 0, "negative")))
    assert launches(sw.jit(checked, backend="lanes"), X)


@pytest.mark.parametrize(
    ("members", "width", "has_kernel"), [(64, 8, True), (8, 300, False)]
)
def test_one_thread_gets_no_long_array(members, width, has_kernel):
    def smooth(y):
        step = lambda s: (s[0] + 1, (jnp.roll(s[1], 1) + jnp.sin(s[1])) / 2)
        return lax.while_loop(lambda s: s[1].max() > 0.01, step, (0, y))

    f, rows = sw.jit(jax.vmap(smooth), backend="lanes"), np.ones((members, width), "f4")
    assert any(region.backend == "lanes" for region in f.explain(rows).regions)
    assert bool(launches(f, rows)) == has_kernel


@pytest.mark.parametrize(("width", "has_kernel"), [(20, True), (5000, False)])
def test_one_thread_reduces_no_long_array(width, has_kernel):
    def program(rows):
        return lax.scan(lambda x, row: (jnp.sin(x) + row.sum(), None), 0.0, rows)[0]

    rows = jax.ShapeDtypeStruct((100_000, width), np.float32)
    report = sw.jit(program, backend="lanes").explain(rows).on("cuda")
    alone = [region.backend for region in report.regions] == ["lanes"]
    assert alone == has_kernel
