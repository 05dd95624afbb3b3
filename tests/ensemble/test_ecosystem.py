import os
import subprocess
import sys
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import checkify
from support.ensembles import assert_close, mesh_of

import shardwise as sw

X = np.linspace(0.1, 1, 12, dtype=np.float32).reshape(4, 3)


def filled(make):
    """`make(key)` with fixed weights: drawing them would compile threefry for each."""
    rng = np.random.default_rng(0)

    def fill(x):
        abstract = isinstance(x, jax.ShapeDtypeStruct)
        return jnp.asarray(rng.normal(size=x.shape), x.dtype) if abstract else x

    return jax.tree.map(fill, eqx.filter_eval_shape(make, jr.key(0)))


def test_filter_jit_and_filter_grad():
    model = filled(lambda key: eqx.nn.MLP(3, 1, 4, 1, activation=jnp.tanh, key=key))

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model, mapper):
        return mapper(lambda model, x: model(x))(model, X).sum()

    ours = gradient(model, lambda f: sw.ensemble(f, (None, 0)))
    assert_close(ours, gradient(model, lambda f: eqx.filter_vmap(f, in_axes=(None, 0))))


def test_an_ensemble_can_be_wrapped_by_filter_jit_itself():
    mapped = eqx.filter_jit(sw.ensemble(lambda x, f: f(x)))
    assert_close(mapped(X, jnp.sin), np.sin(X))


def test_flax_linen_modules():
    model = linen.Dense(2)
    params = filled(lambda key: model.init(key, X[0]))
    assert_close(sw.ensemble(model.apply, (None, 0))(params, X), model.apply(params, X))


def test_flax_nnx_modules_as_arguments_and_as_members():
    # Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = filled(lambda key: nnx.Linear(3, 2, rngs=nnx.Rngs(key)))
    assert_close(sw.ensemble(model)(X), model(X))
    loss = lambda model: sw.ensemble(lambda m, x: m(x), (None, 0))(model, X).sum()
    assert_close(nnx.grad(loss)(model), nnx.grad(lambda m: m(X).sum())(model))


@pytest.mark.parametrize("ordered", [False, True])
def test_debug_print_prints_each_member_and_keeps_the_bits(capsys, ordered):
    def member(x):
        jax.debug.print("twice {}", x * 2, ordered=ordered)
        return x + 1

    mapped = sw.ensemble(member)
    assert_close(mapped(jnp.arange(3)), jnp.arange(1, 4))
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "twice 0",
        "twice 2",
        "twice 4",
    ]
    assert mapped.explain(X).reproducible


@pytest.mark.parametrize("mesh", [None, mesh_of(2, explicit=True)])
def test_debug_nans_points_at_the_operation(mesh):
    def member(x):
        return jnp.log(x - 0.5) + 1

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log") as caught:
        sw.ensemble(member, mesh=mesh)(jnp.asarray(X))
    assert "jnp.log(x - 0.5)" in "".join(traceback.format_exception(caught.value))


def test_disable_jit_runs_the_members_python_on_every_call():
    calls = []

    def member(x, scale):
        calls.append(float(scale))
        return x - lax.pmean(x * scale, "i"), "label"

    mapped = sw.ensemble(member, (0, None), axis_name="i")
    with jax.disable_jit():
        results = [mapped(X, 1.0), mapped(X, 1.0)]
    assert calls == [1.0, 1.0]
    assert_close(results[1][0], X - X.mean(axis=0))
    assert results[1][1] == "label"


@pytest.mark.parametrize("mesh", [None, mesh_of(2, explicit=True)])
def test_checkify_sees_inside_the_member(mesh):
    def member(x, i):
        checkify.check(i >= 0, "negative index {}", i)
        return x[i]

    errors = checkify.user_checks | checkify.index_checks
    checked = jax.jit(checkify.checkify(sw.ensemble(member, mesh=mesh), errors))
    error, values = checked(X, jnp.array([0, 1, 2, 0]))
    assert error.get() is None
    assert_close(values, X[range(4), [0, 1, 2, 0]])
    assert "negative index -1" in checked(X, jnp.array([0, -1, 2, 0]))[0].get()
    assert "out-of-bounds" in checked(X, jnp.array([0, 1, 7, 0]))[0].get()


@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_with_collectives_errors_padding_and_gradients(x64):
    def member(x, w):
        x = eqx.error_if(x, x[0] < 0, "negative")
        x = lax.ppermute(x, "i", [(0, 1), (1, 0), (2, 3), (3, 2)])
        top = lax.pmax(lax.stop_gradient(x), "i")
        return (w * x * lax.pmean(w * x, "i") * top).sum()

    def gradient(mapper, **options):
        mapped = mapper(member, (0, None), axis_name="i", **options)
        loss = lambda w: mapped(X.astype(w.dtype), w).sum()
        return jax.jit(jax.grad(loss))(jnp.ones(3))

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_close(gradient(sw.ensemble, mesh=mesh_of(3)), gradient(jax.vmap))


def test_x64_can_be_switched_within_a_process():
    mapped, x = sw.ensemble(lambda x: jnp.exp(x) + jnp.ones(())), X.astype(float)
    for x64, tolerance in [(False, 1e-6), (True, 1e-14), (False, 1e-6)]:
        with jax.enable_x64(x64):
            expected = (np.exp(x) + 1).astype(np.float64 if x64 else np.float32)
            assert_close(mapped(x), expected, tolerance)


def test_donated_buffers():
    step, x = (
        jax.jit(sw.ensemble(lambda x: x[::-1] * 2), donate_argnums=0),
        jnp.array(X),
    )
    assert_close(step(step(x)), X * 4)
    assert x.is_deleted()


def test_a_traceback_points_at_the_users_line():
    def member(x):
        return x if x[0] > 0 else -x

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"member at .* argument x"
    ) as caught:
        sw.ensemble(member)(X)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert frames[-1].line == "return x if x[0] > 0 else -x"
    assert not any(frame.filename.endswith("staging.py") for frame in frames)


def test_a_pmap_inside_a_member():
    member = lambda x: jax.pmap(lambda x: x / lax.psum(x, "p"), "p")(x)
    assert_close(sw.ensemble(member)(X), X / X.sum(axis=1, keepdims=True))


CACHED_RUN = """
import jax, numpy as np, shardwise as sw
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name))
print(sw.ensemble(lambda x: x * x + 1)(np.arange(3.0)), end=" ")
print("/jax/compilation_cache/cache_hits" in hits)
"""


def test_the_persistent_cache_revives_a_kernel_in_another_process(tmp_path):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", CACHED_RUN]
    outputs = [
        subprocess.check_output(command, env=environment, text=True) for _ in "12"
    ]
    assert outputs == ["[1. 2. 5.] False\n", "[1. 2. 5.] True\n"]


def test_jaxs_own_checks_of_types_and_leaks_pass():
    mean = lambda w: sw.ensemble(lambda x: lax.pmean(x * w, "i"), axis_name="i")(X)
    with jax.enable_checks(True), jax.check_tracer_leaks():
        assert_close(jax.jit(jax.grad(lambda w: mean(w).sum()))(1.0), X.sum())
