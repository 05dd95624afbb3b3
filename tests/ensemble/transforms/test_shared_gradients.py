"""Work on shared values alone is transposed after the sum over members."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.ensembles import assert_close, assert_same_bits, mesh_of

import shardwise as sw

# Times exp(80), the first two overflow float32, and their sum does not.
X = np.float32([2**14, -(2**14), 1])
STEPS = np.float32([0, 1])


@jax.custom_jvp
def grown(w, x):
    return jnp.exp(w) * x


grown.defjvp(lambda p, t: (grown(*p), (t[0] * jnp.exp(p[0])) * p[1]))


def plain(w, x):
    return jnp.exp(w) * x


def loop(step):
    return lambda w, x: lax.scan(lambda y, t: (y + step(w, x, t), None), x, STEPS)[0]


def carried(w, x):
    step = lambda c, _: ((c[0] - 1, c[1] + jnp.exp(c[0]) * x), None)
    return lax.scan(step, (w, x), length=2)[0][1]


MEMBERS = {
    "plain": plain,
    "jit": jax.jit(plain),
    "custom_jvp": grown,
    "cond": lambda w, x: lax.cond(w > 0, plain, lambda w, x: w * w * x, w, x),
    "same at each step": loop(lambda w, x, t: plain(w, x)),
    "new at each step": loop(lambda w, x, t: plain(w - t, x)),
    "carried": carried,
    "checkpointed step": loop(jax.checkpoint(lambda w, x, t: plain(w - t, x))),
    "checkpointed loop": jax.checkpoint(carried),
    "loop in a loop": loop(lambda w, x, t: carried(w - t, x)),
    "after a collective": lambda w, x: plain(lax.pmean(w + 0 * x, "i"), x),
    "collective in a loop": loop(lambda w, x, t: plain(lax.pmean(w + 0 * x, "i"), x)),
}


def gradient(mapper, member, at, x=X, **options):
    mapped = mapper(member, (None, 0), axis_name="i", **options)
    return jax.jit(jax.grad(lambda w, x: mapped(w, x).sum()))(np.float32(at), x)


@pytest.mark.parametrize("name", MEMBERS)
def test_shares_that_overflow_leave_a_finite_total(name):
    expected = gradient(jax.vmap, MEMBERS[name], 80)
    assert np.isfinite(expected)
    assert_close(gradient(sw.ensemble, MEMBERS[name], 80, backend="lanes"), expected)


def test_an_inner_ensemble_leaves_shared_work_to_the_outer():
    inner = lambda w, x: sw.ensemble(plain, (None, 0))(w, x * jnp.ones(2)).sum()
    assert_close(gradient(sw.ensemble, inner, 80), 2 * np.exp(np.float32(80)))


@pytest.mark.parametrize("backend", ["lanes", "xla"])
def test_an_infinite_slope_gives_an_infinite_gradient(backend):
    member = lambda w, x: jnp.sqrt(w) * x
    assert gradient(sw.ensemble, member, 0, backend=backend) == np.inf


def test_a_half_precision_weight_gets_its_total_before_it_is_rounded():
    mapped = sw.ensemble(lambda w, x: w.astype(np.float32) * x, (None, 0))
    assert jax.grad(lambda w: mapped(w, 8 * X).sum())(np.float16(1)) == 8


def scaled_steps(start, term):
    step = lambda c, _: ((c + term) / 8, None)
    return lax.scan(step, start, length=1)[0]


OWN_VALUES = {
    "sum": lambda w, x: (x + w) / 8,
    "stack": lambda w, x: jnp.stack([w, x]) / 8,
    "cond": lambda w, x: lax.cond(w > 0, lambda: w, lambda: x) / 8,
    "added in a loop": lambda w, x: scaled_steps(x, w),
    "start of a loop": scaled_steps,
}


@pytest.mark.parametrize("name", OWN_VALUES)
def test_a_members_own_value_is_scaled_before_the_sum(name):
    mapped = sw.ensemble(OWN_VALUES[name], (None, 0), backend="lanes")
    out, pull = jax.vjp(lambda w: mapped(w, jnp.ones(8)), np.float32(1))
    # Eight of these cotangents add up to more than float32 holds.
    assert pull(jnp.full_like(out, 2.0**126)) == (2.0**126,)


def test_second_derivatives_are_finite_too():
    mapped = sw.ensemble(plain, (None, 0))
    second = jax.jit(jax.grad(jax.grad(lambda w: mapped(w, X).sum())))
    assert_close(second(np.float32(80)), np.exp(np.float32(80)))


def test_totals_have_the_same_bits_on_a_mesh():
    x = np.random.default_rng(0).normal(size=101).astype(np.float32)
    here = gradient(sw.ensemble, carried, 0.3, x)
    assert_close(here, gradient(jax.vmap, carried, 0.3, x))
    assert_same_bits(gradient(sw.ensemble, carried, 0.3, x, mesh=mesh_of(3)), here)


def test_a_loop_with_shared_work_keeps_its_steps_out_of_memory():
    x, steps = jnp.linspace(0, 1, 4000), 100

    def member(w, x):
        return lax.fori_loop(0, steps, lambda _, x: x + jnp.sin(jnp.exp(w) * x), x)

    loss = lambda w, x: sw.ensemble(member, (None, 0))(w, x).sum()
    compiled = jax.jit(jax.grad(loss)).lower(0.5, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes * steps / 4


def test_vmap_of_an_ensemble_sums_before_shared_work():
    def gradients(mapper):
        inner = mapper(plain, (None, 0))
        many = lambda w: jax.vmap(inner, (0, None))(w, X).sum()
        rows = X[:, None] * np.ones(256, np.float32)
        one = lambda w: jax.vmap(inner, (None, 0))(w, rows).sum()
        return jax.grad(many)(np.float32([80, 79])), jax.grad(one)(np.float32(80))

    assert_close(gradients(sw.ensemble), gradients(jax.vmap))


def test_groups_of_members_sum_before_shared_work(monkeypatch):
    monkeypatch.setattr(
        "shardwise._ensemble.transforms.autodiff.weights._GROUP_NUMBERS", 1
    )
    x = np.append(np.tile(X[:2], 63), np.float32([1, 0]))
    member = lambda w, x: (jnp.exp(w) * x).sum()
    actual = gradient(sw.ensemble, member, np.full(1025, 80), x, backend="xla")
    assert_close(actual, np.full(1025, np.exp(np.float32(80))))
