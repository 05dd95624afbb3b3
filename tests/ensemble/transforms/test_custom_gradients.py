import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close, mesh_of

import shardwise as sw

X = np.linspace(0.1, 1.5, 7, dtype=np.float32)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1.2, 1.2),))


def everywhere(x, w):
    step = lambda x, _: (x + clipped(w) * x, None)
    return (
        clipped(w * x) * 2 * x
        + jax.jit(clipped)(w) * x
        + lax.scan(step, x, length=2)[0]
        + lax.cond(w > 0, lambda: clipped(w) * x, lambda: x)
        + lax.cond(x > 0.3, lambda: clipped(w) * x, lambda: x)
    )


def scaled(x, w):
    return clipped(w) * x


def chosen(x, w):
    return lax.cond(w > 0, scaled, jnp.add, x, w)


LOSSES = {
    "cond in vmap": lambda m: lambda w: jax.vmap(m(chosen, (0, None)), (None, 0))(X, w),
    "one level": lambda m: lambda w: m(everywhere, (0, None))(X, w[0]),
    "nested": lambda m: (
        lambda w: m(m(scaled, (0, None)), (0, None))(X * w[:, None], w[0])
    ),
    "in vmap": lambda m: lambda w: jax.vmap(m(scaled, (0, None)), (None, 0))(X, w),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_rule_for_shared_values_sees_the_sum_over_members(name):
    def gradient(mapper):
        return jax.jit(jax.grad(lambda w: LOSSES[name](mapper)(w).sum()))(X[:2])

    assert_close(gradient(sw.ensemble), gradient(jax.vmap))


def test_a_rule_for_shared_values_sees_the_sum_over_devices():
    mapped = sw.ensemble(scaled, (0, None), mesh=mesh_of(3), backend="lanes")
    assert jax.jit(jax.grad(lambda w: mapped(X, w).sum()))(1.0) == np.float32(1.2)


def test_the_forward_rule_gives_the_value_and_can_be_differentiated_forward():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
    hessian = jax.hessian(lambda x: jnp.sum(sw.ensemble(f)(x) ** 2))
    assert_close(jax.jit(hessian)(X), 4 * np.eye(7, dtype=np.float32))


def with_rule(f, rule):
    """`f`, whose backward rule is `rule(arguments, cotangents)`."""
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), rule)
    return g


def clip(g):
    return jnp.clip(g, -1.2, 1.2)


pair = with_rule(lambda w, x: (w, x), lambda _, g: (clip(g[0]), jnp.sign(g[1])))
decayed = with_rule(jnp.multiply, lambda args, g: (args[0], clip(g)))
centred = with_rule(lambda x: lax.pmean(x, "i"), lambda _, g: (clip(g),))


def product(x, w):
    return jnp.multiply(*pair(w, x))


def stepped(x, w):
    return lax.scan(
        lambda c, _: (pair(c[0] * 0.9, c[0] * c[1]), None), (w, x), length=2
    )[0][1]


def solved(x, w):
    product = lambda v: clipped(w) * v
    return lax.custom_linear_solve(product, x, lambda _, b: b / w, symmetric=True)


def in_a_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


MIXED = {
    "in a linear solve": solved,
    "in a custom_jvp": in_a_custom_jvp(scaled),
    "a shared and an own result": product,
    "jit": jax.jit(product),
    "checkpoint": jax.checkpoint(product),
    "scan": stepped,
    "shared cond": lambda x, w: lax.cond(w > 0, product, jnp.add, x, w),
    "own cond": lambda x, w: lax.cond(x > 0.5, product, jnp.add, x, w),
    "a rule of shared values alone": lambda x, w: decayed(w, x) * x,
    "a collective in the function": lambda x, w: centred(x * w) * x,
    "a shared tangent of an own value": lambda x, w: clipped(x + w) * x,
    "nested": lambda x, w: sw.ensemble(lambda y: clipped(y + w))(x * X).sum() * x,
}


@pytest.mark.parametrize("name", MIXED)
def test_a_rule_with_shared_and_own_values_gives_the_gradient_of_vmap(name):
    def gradient(mapper):
        mapped = mapper(MIXED[name], (0, None), axis_name="i")
        return jax.jit(jax.grad(lambda w: mapped(X, w).sum()))(0.7)

    assert_close(gradient(sw.ensemble), gradient(jax.vmap))


def test_a_mixed_rule_sees_the_sum_over_devices():
    mapped = sw.ensemble(product, (0, None), mesh=mesh_of(3), backend="lanes")
    by_x, by_w = jax.jit(jax.grad(lambda *a: mapped(*a).sum(), (0, 1)))(X, 0.5)
    assert_close((by_x, by_w), (np.ones_like(X), np.float32(1.2)))


@pytest.mark.parametrize("member", [scaled, product])
def test_a_rule_that_only_a_second_derivative_reaches_is_applied_once(member):
    def second(mapper):
        mapped = mapper(lambda x, w, v: member(x / 8, w) * v**2, (0, None, None))
        return jax.jit(jax.grad(jax.grad(lambda w, v: mapped(X, w, v).sum(), 1)))(
            0.5, 0.3
        )

    assert_close(second(sw.ensemble), second(jax.vmap))


def tangled_gradient(change):
    rule = lambda args, g: (change(2 * g[0] + g[1] * args[1]), g[1] * args[0])
    f = with_rule(lambda w, x: (2 * w, w * x), rule)
    mapped = sw.ensemble(lambda x, w: jnp.add(*f(w, x)), (0, None))
    return jax.grad(lambda w: mapped(X, w).sum())(0.5)


def test_a_linear_rule_counts_a_shared_results_cotangent_once():
    assert_close(tangled_gradient(lambda g: g), np.sum(2 + X))


@pytest.mark.parametrize("change", [clip, jnp.sign])
def test_a_non_linear_mix_of_a_total_and_own_values_is_refused(change):
    with pytest.raises(ValueError, match=r"`custom_vjp` at .*not linear"):
        tangled_gradient(change)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX 0.10 refuses its jvp")
def test_a_rule_of_the_new_kind_sees_each_members_cotangent():
    jax.config.update("jax_custom_vjp3", True)
    try:
        f = with_rule(lambda x: x, lambda _, g: (clip(g),))
        mapped = sw.ensemble(lambda x, w: f(x + w) * x, (0, None))
        actual = jax.grad(lambda w: mapped(X, w).sum())(0.5)
    finally:
        jax.config.update("jax_custom_vjp3", False)
    assert_close(actual, np.minimum(X, 1.2).sum())
