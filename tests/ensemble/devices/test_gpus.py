"""The whole way to a GPU, but for the launch, against the bits of the CPU's lanes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close, assert_same_bits, keys_of, mesh_of
from support.grid import SIMULATED
from support.launches import launches

import shardwise as sw
from shardwise._compat import forget_failed_effects
from shardwise._compiler import settings

X = np.linspace(0.5, 2, 23, dtype=np.float32)
WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (192, 192)).astype(np.float32)


def lanes(member, *args, **options):
    return sw.ensemble(member, *args, backend="lanes", **options)


def on_gpu(compute):
    with settings(gpu=SIMULATED):
        return jax.block_until_ready(compute())


def test_collectives_on_an_uneven_mesh_have_the_cpus_bits():
    def member(x):
        ring = [(k, (k + 1) % len(X)) for k in range(len(X))]
        return jnp.exp(x) / lax.pmax(x, "i") + lax.ppermute(jnp.sin(x), "i", ring)

    found = on_gpu(lambda: lanes(member, axis_name="i", mesh=mesh_of(3))(X))
    assert_same_bits(found, lanes(member, axis_name="i")(X))


def test_a_failed_member_is_named_under_jit_too():
    checked = lanes(lambda x: eqx.error_if(x, x > 1.95, "too large"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="member 22 raised: too large"):
        on_gpu(lambda: jax.jit(checked)(X))
    forget_failed_effects()


def test_a_run_records_failed_members():
    member = lambda x: eqx.error_if(jnp.exp(x), x > 1.9, "too large")
    options = {"backend": "lanes", "on_error": "record", "progress": False}
    with settings(gpu=SIMULATED), pytest.warns(RuntimeWarning, match="2 of 23"):
        found = sw.run(member, len(X), inputs=X, **options)

    assert list(found.failed) == [21, 22]
    assert_same_bits(found.outputs[:21], np.asarray(lanes(jnp.exp)(X[:21])))


def test_a_kernel_takes_the_gpus_branch_of_a_choice_by_platform():
    member = lambda x: lax.platform_dependent(x, cpu=jnp.negative, cuda=jnp.square)
    assert_close(on_gpu(lambda: lanes(member)(X)), X**2)


def test_shared_comparisons_of_floats_are_not_left_to_xla():
    """It keeps subnormals on a GPU, where the CPU takes them for zero."""
    member = lambda x, tiny: (lax.psum(x, "i"), tiny > 0)
    f = lanes(member, (0, None), None, axis_name="i")
    assert any("1xi1" in x.results for x in launches(f, np.arange(3), X[0]))


def recurrent(x, weights):
    step = lambda h, _: (jnp.tanh(weights @ h), None)
    return lax.scan(step, jnp.cos(x * jnp.arange(192)), length=2)[0].sum()


def test_a_large_product_stays_with_xla_and_the_report_says_so():
    f = lanes(recurrent, (0, None))
    with settings(gpu=SIMULATED):
        report, found = f.explain(X, WEIGHTS), f(X, WEIGHTS)

    (product,) = (region for region in report.regions if region.backend == "xla")
    assert (product.primitive, report.reproducible) == ("dot_general", False)
    assert_close(found, jax.vmap(recurrent, (0, None))(X, WEIGHTS))
    assert f.explain(X, WEIGHTS).reproducible


@pytest.mark.parametrize("by", [0, 1])
def test_a_gradient_through_a_large_product_is_vmaps(by):
    def slope(over):
        total = lambda *args: over(recurrent, (0, None))(*args).sum()
        return jax.jit(jax.grad(total, by))(X / 100, WEIGHTS)

    assert_close(on_gpu(lambda: slope(lanes)), slope(jax.vmap), 1e-4)


def test_a_callback_is_made_between_kernels():
    def member(x):
        return jnp.exp(jax.pure_callback(np.negative, x, jnp.sin(x), **sequential))

    sequential = {"vmap_method": "sequential"}
    assert_close(on_gpu(lambda: lanes(member)(X)), np.exp(-np.sin(X)))


def test_lanes_still_refuses_what_no_kernel_can_run():
    with pytest.raises(ValueError, match="cannot run `eig`"):
        launches(lanes(lambda x: jnp.linalg.eigvals(x * jnp.eye(2))), X)


def test_samplers_have_the_cpus_bits_where_a_gpu_is_the_default(monkeypatch):
    """They are then traced as whole arrays, and not element by element."""

    def member(key):
        return sw.random.uniform(key, (4096,), minval=0.3), sw.random.t(key, 3.0, (2,))

    expected = lanes(member)(keys_of(5))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_same_bits(on_gpu(lambda: lanes(member)(keys_of(5))), expected)
