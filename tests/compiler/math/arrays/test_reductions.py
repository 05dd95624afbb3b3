import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.definitions import assert_agrees, assert_same_bits, normals, on_lanes


def test_reduce_takes_the_users_operation_on_several_arrays():
    def larger(a, b):
        return tuple(jnp.where(a[0] > b[0], x, y) for x, y in zip(a, b))

    def member(x, y):
        start = np.float32(-np.inf), np.float32(0)
        return [lax.reduce((x, y), start, larger, axes) for axes in [(1,), (2, 0)]]

    assert_same_bits(member, normals(2, 5, 3), normals(2, 5, 3, seed=1))


def test_reduce_of_nothing_is_the_initial_value():
    member = lambda x: lax.reduce(x, np.float32(0), lambda a, b: a + b + a * b, (0,))
    assert_same_bits(member, normals(0, 2))


def test_cumlogsumexp_matches_vmap_with_special_values():
    x = 30 * normals(3, 6)
    x[0, 0, :2], x[1, 1, 2:4], x[2, 2, 3], x[3] = -np.inf, np.inf, np.nan, -np.inf
    member = lambda x: (lax.cumlogsumexp(x, 1), lax.cumlogsumexp(x, 0, reverse=True))
    assert_agrees(member, x, ulp=4)


def test_cumlogsumexp_keeps_small_terms_of_a_long_sum():
    x = np.full((1, 50_000), 100, np.float32)
    total = on_lanes(lax.cumlogsumexp, x)[0, -1]
    np.testing.assert_allclose(total, 100 + np.log(50_000), rtol=2e-7)


def test_the_gradient_of_cumlogsumexp_runs_on_lanes():
    assert_agrees(jax.grad(lambda x: lax.cumlogsumexp(x).sum()), normals(5))
