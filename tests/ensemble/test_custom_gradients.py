import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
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


LOSSES = {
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
