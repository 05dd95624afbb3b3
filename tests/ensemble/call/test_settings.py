"""JAX's settings hold in an ensemble, also when they change between two calls."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close, keys_of, mesh_of

import shardwise as sw

X = np.float32([1, 2, 3])


def twice(key):
    return jr.normal(key) + jr.uniform(key)


def after(member, use):
    def program(mapper, keys):
        return use(keys, mapper(member)(keys))

    return program


def walk(key, w):
    def step(key, _):
        key, draw = jr.split(key)
        return key, jnp.exp(w) * jr.normal(draw)

    return lax.pmean(lax.scan(step, key, length=2)[1].sum(), "i")


draws = jax.vmap(jr.uniform)
REUSES = {
    "in the member": lambda m, keys: m(twice)(keys),
    "under vmap": lambda m, keys: jax.vmap(m(twice))(keys.reshape(2, 2)),
    "afterwards": after(jr.uniform, lambda keys, _: draws(keys)),
    "of a returned key": after(lambda k: (jr.uniform(k), k), lambda _, r: draws(r[1])),
    "of a closed-over key": lambda m, keys: m(lambda x: x * twice(keys[0]))(X),
}
SOUND = {
    "returned keys": after(lambda k: jr.split(k)[0], lambda _, new: draws(new)),
    "folded keys": after(lambda k: jr.fold_in(k, 1), lambda a, b: draws(a) + draws(b)),
    "another axis": lambda m, keys: m(lambda k: draws(k), 1)(keys.reshape(2, 2)),
    "shared under vmap": lambda m, keys: jax.vmap(
        m(lambda x, k: x * jr.uniform(k), (0, None))
    )(jnp.ones((4, 3)), keys),
    "gradient": lambda m, keys: jax.value_and_grad(
        lambda w: m(walk, (0, None), axis_name="i")(keys, w).sum()
    )(0.5),
    "jvp": lambda m, keys: jax.jvp(
        lambda w: m(lambda k: w * jr.uniform(k))(keys), (1.0,), (1.0,)
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", REUSES)
def test_a_reused_key_is_found(name, wrap):
    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        wrap(lambda keys: REUSES[name](sw.ensemble, keys))(keys_of(4))


@pytest.mark.parametrize("name", SOUND)
def test_the_check_for_reuse_passes_sound_programs(name):
    program = lambda mapper: jax.jit(lambda keys: SOUND[name](mapper, keys))(keys_of(4))
    expected = program(jax.vmap)
    with jax.debug_key_reuse(True):
        assert_close(program(sw.ensemble), expected)


def test_the_check_for_reuse_passes_keys_that_are_split_over_devices():
    with jax.debug_key_reuse(True):
        actual = sw.ensemble(jr.uniform, mesh=mesh_of(3))(keys_of(4))
    assert_close(actual, draws(keys_of(4)))


def seeded(x):
    return jr.uniform(jr.key(1), (3,)) * x


@pytest.mark.parametrize(
    ("setting", "member"),
    [
        (lambda: jax.default_prng_impl("rbg"), seeded),
        (lambda: jax.threefry_partitionable(False), seeded),
        (lambda: jax.enable_x64(True), lambda x: x * jnp.ones(2)),
    ],
)
def test_a_new_setting_gives_the_new_result(setting, member):
    mapped = sw.ensemble(member)
    before = mapped(X)
    with setting():
        assert_close(mapped(X), jax.vmap(member)(X))
    assert_close(mapped(X), before)


@pytest.mark.parametrize(
    ("setting", "member", "error"),
    [
        (lambda: jax.debug_nans(True), lambda x: jnp.log(-x), FloatingPointError),
        (lambda: jax.debug_infs(True), lambda x: x / 0, FloatingPointError),
        (
            lambda: jax.legacy_prng_key("error"),
            lambda _: jr.bits(jr.PRNGKey(0)),
            ValueError,
        ),
        (
            lambda: jax.numpy_rank_promotion("raise"),
            lambda x: x * X + X[None],
            ValueError,
        ),
        (
            lambda: jax.numpy_dtype_promotion("strict"),
            lambda x: x + np.int32(1),
            ValueError,
        ),
    ],
)
def test_a_new_check_raises(setting, member, error):
    mapped = sw.ensemble(member)
    mapped(X)
    with setting(), pytest.raises(error):
        mapped(X)


@pytest.mark.skipif(
    not hasattr(jax.config, "jax_cpu_flush_subnormals"), reason="JAX always flushes"
)
def test_subnormals_are_kept_if_jax_keeps_them():
    mapped, x = sw.ensemble(lambda x: x * x), X * np.float32(1e-20)
    assert not mapped(x).any()
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        np.testing.assert_array_equal(mapped(x), x * x)
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)


def test_the_transfer_guard_stops_arguments_and_not_closed_over_arrays():
    table, mesh = np.arange(300, dtype=np.float32), mesh_of(3)
    mapped = sw.ensemble(lambda x: (x * table).sum(), mesh=mesh)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P()))
    with jax.transfer_guard("disallow"):
        result = mapped(x)
        with pytest.raises(RuntimeError, match="Disallowed host-to-device"):
            mapped(X)
    assert_close(result, X * table.sum())
