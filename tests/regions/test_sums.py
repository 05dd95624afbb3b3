import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ensembles import assert_same_bits

from shardwise._regions.exchange.sums import Sum

total = jax.jit(lambda x, lanes=True: Sum.of(x, lanes).value(), static_argnums=1)


def awkward(dtype, rows):
    """Columns that are ordinary, of every scale, cancelling, tiny and huge."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    z = rng.normal(size=(7, rows))
    lonely = np.r_[1.0, np.full(rows - 1, info.eps / 64)]
    columns = [
        z[0],
        -np.abs(z[1]),
        z[2] * 10.0 ** rng.uniform(-20, 20, rows),
        z[3] - z[3].mean(),
        (2 + np.abs(z[4])) * info.tiny,
        z[5] * (info.max / 2**12),
        lonely,
    ]
    return np.stack(columns, axis=1).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1001, 40_000])
def test_a_sum_is_within_an_ulp_of_the_exact_sum(dtype, rows):
    x = awkward(dtype, rows)
    exact = np.array([math.fsum(column) for column in x.T.tolist()])
    with jax.enable_x64(dtype == np.float64):
        actual = np.asarray(total(x))
    dropped = np.abs(x).max(axis=0) * (rows * 2.0**-24 * float(np.finfo(dtype).eps))
    assert actual.dtype == dtype
    assert (np.abs(actual - exact) <= np.spacing(np.abs(actual)) + dropped).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_order_and_grouping_do_not_change_a_bit(dtype):
    x = awkward(dtype, 1001)
    rising = np.take_along_axis(x, np.argsort(np.abs(x), axis=0), axis=0)

    @jax.jit
    def in_groups(x):
        parts = (Sum.of(part, True) for part in jnp.split(x, [0, 1, 501]))
        return functools.reduce(Sum.__add__, parts).value()

    with jax.enable_x64(dtype == np.float64):
        for order in (rising, rising[::-1]):
            assert_same_bits(in_groups(order), total(x))


@pytest.mark.parametrize("columns", [7, 70])
def test_xla_and_both_kinds_of_kernel_give_the_same_bits(columns):
    x = np.tile(awkward(np.float32, 3000), columns // 7)
    assert_same_bits(total(x), total(x, False))


def test_ties_and_the_edges_of_bins_do_not_depend_on_the_grouping():
    rng = np.random.default_rng(1)
    mantissas = rng.choice([-1.5, -1, 1, 1.5, 2 - 2.0**-23], (6, 4000))
    x = np.ldexp(mantissas, rng.integers(-40, 40, (6, 4000))).astype(np.float32)
    x[1] = -x[0]  # With the largest terms cancelled, the lowest digits show.
    singly = (Sum.of(row[None], True) for row in x)
    assert_same_bits(functools.reduce(Sum.__add__, singly).value(), total(x))


def test_nan_infinity_and_overflow_are_kept():
    inf, nan, big = np.inf, np.nan, 3e38
    x = np.array(
        [
            [1, 1, 1, inf, big, big],
            [inf, -inf, nan, 2, big, big],
            [3, 3, 3, -inf, 0, -big],
        ],
        np.float32,
    )
    expected = np.array([inf, -inf, nan, nan, inf, big], np.float32)
    np.testing.assert_array_equal(total(x), expected)
    np.testing.assert_array_equal(
        (Sum.of(x[:1], True) + Sum.of(x[1:], True)).value(), expected
    )


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint32, jnp.bfloat16, jnp.complex64])
@pytest.mark.parametrize("shape", [(6, 2, 3), (0, 2), (3, 0)])
def test_other_dtypes_and_empty_arrays(dtype, shape):
    x = (np.arange(math.prod(shape)) % 7).reshape(shape)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same_bits(total(x.astype(dtype)), x.sum(axis=0).astype(dtype))
