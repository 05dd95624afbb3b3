import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.definitions import assert_agrees, assert_same_bits, normals

LAYOUTS = {
    "unrolled": ((2, 2), (2, 1), "VALID"),
    "looped": ((4, 3), (1, 2), "SAME"),
    "dilated": ((2, 3), (1, 2), ((1, 0), (2, 1)), (2, 1), (1, 2)),
    "too wide": ((9, 2), (1, 1), "VALID"),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_pooling_matches_vmap(layout):
    def member(x):
        counts = (3 * x).astype(np.int32)
        return (
            lax.reduce_window(x, 0.0, lax.add, *layout),
            lax.reduce_window(x, -np.inf, lax.max, *layout),
            lax.reduce_window(counts, np.iinfo(np.int32).max, lax.min, *layout),
            lax.reduce_window(x, 2.0, lambda a, b: a * b, *layout),
        )

    assert_agrees(member, normals(6, 7))


@pytest.mark.parametrize("name", ["unrolled", "looped"])
def test_derivatives_of_pooling_break_ties_as_xla_does(name):
    def member(x, tangent):
        highest = lambda x: lax.reduce_window(x, -np.inf, lax.max, *LAYOUTS[name])
        lowest = lambda x: lax.reduce_window(x, np.inf, lax.min, *LAYOUTS[name])
        loss = lambda x: jnp.sum((highest(x) + 2 * lowest(x)) ** 2)
        return jax.jvp(highest, (x,), (tangent,)), jax.grad(loss)(x) + 1

    assert_same_bits(member, np.round(normals(6, 7)) + 5, normals(6, 7, seed=1))


CONVOLUTIONS = {
    "one channel": ((1, 1, 8, 7), (1, 1, 3, 3), {}),
    "strided": ((2, 3, 8, 7), (4, 3, 4, 3), {"window_strides": (2, 1)}),
    "dilated": (
        (1, 2, 5, 7),
        (3, 2, 2, 2),
        {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "padding": ((2, -1), (0, 1))},
    ),
    "feature groups": ((2, 4, 5, 5), (6, 2, 2, 2), {"feature_group_count": 2}),
    "batch groups": ((4, 2, 5, 5), (6, 2, 2, 2), {"batch_group_count": 2}),
    "channels last": (
        (2, 6, 5, 3),
        (2, 2, 3, 4),
        {"dimension_numbers": ("NHWC", "HWIO", "NWHC")},
    ),
}


@pytest.mark.parametrize(("x", "w", "options"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolution_and_its_gradients_match_vmap(x, w, options):
    options = {"window_strides": (1, 1), "padding": "SAME"} | options

    def member(x, w):
        y, pull = jax.vjp(lambda x, w: lax.conv_general_dilated(x, w, **options), x, w)
        return y, pull(y)

    assert_agrees(member, normals(*x), normals(*w, seed=1))


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_convolve_and_correlate_match_vmap(dtype):
    member = lambda x, w: (jnp.convolve(x, w), jnp.correlate(x, w[:3], "same"))
    assert_agrees(member, normals(20, dtype=dtype), normals(12, dtype=dtype, seed=1))


def test_a_window_of_masked_elements_has_no_forward_derivative():
    pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, (3,), (1,), "SAME")
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -np.inf, 1, 2]), (20, 5))
    tangents = normals(5, members=20)
    assert_agrees(lambda x, tangent: jax.jvp(pool, (x,), (tangent,)), x, tangents)


def test_a_complex_window_sums_from_zero_and_so_loses_a_zeros_sign():
    def member(z):
        pooled = lax.reduce_window(z, 0j, lax.add, (2,), (1,), "VALID")
        return jnp.log(pooled), jnp.log(jnp.convolve(z, z[:1] * z[:1].conj()))

    assert_agrees(member, np.full((3, 4), complex(-2, -0.0), np.complex64))
