import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special
from support.accuracy import FUNCTIONS, arguments, worst_errors
from support.definitions import (
    assert_agrees,
    assert_same_bits,
    by_vmap,
    combinations,
    normals,
    on_lanes,
    precision_of,
)

from shardwise._compiler.registry import ENTRIES, Numbers

FLOATS = [np.float32, np.float64]
EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, -2.5, np.inf, -np.inf, np.nan]
EXTREMES = [1e30, -1e30, 1e-30, 1000, -1000]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [f for f in FUNCTIONS if f.primitive], ids=str)
def test_is_within_its_bound_and_has_the_special_values_of_jax(function, dtype):
    points = arguments(function, dtype, 40 if function.slow else 200)
    # XLA's own answers are not reliable at the extremes of the special functions.
    elementary = len(points) == 1 or function.name in ("pow", "atan2", "atan2pi")
    edges = combinations(EDGES + EXTREMES * elementary, len(points), dtype)
    both = np.concatenate([points, edges], axis=1)
    with precision_of(dtype):
        ours, at_edges = np.split(
            on_lanes(function.primitive, *both), [points.shape[1]]
        )
        expected = by_vmap(function.primitive, *edges)

    assert worst_errors(function, points, ours)[0] <= function.bound
    np.testing.assert_allclose(at_edges, expected, rtol=1e-4, atol=1e-5)
    zeros = (expected == 0) & elementary
    np.testing.assert_array_equal(at_edges[zeros], 0)
    np.testing.assert_array_equal(
        np.signbit(at_edges[zeros]), np.signbit(expected[zeros])
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_exponentials_overflow_and_underflow_where_the_exact_value_does(dtype):
    info = np.finfo(dtype)
    ends = np.log(np.array([info.tiny, info.max], np.longdouble))
    x = (ends.astype(dtype)[:, None] * (1 + info.eps * np.arange(-4, 5))).astype(dtype)
    with precision_of(dtype):
        low, high = on_lanes(jnp.exp, x)
    np.testing.assert_array_equal(low == 0, x[0] < ends[0])
    np.testing.assert_array_equal(high == np.inf, x[1] > ends[1])


def test_subnormal_arguments_count_as_zero():
    functions = [lax.log, lax.rsqrt, lax.exp, lax.lgamma, lambda x: x**-1.5]
    x = np.array([1e-40, -1e-40, 0.0, -0.0], np.float32)
    for y in on_lanes(lambda x: [f(x) for f in functions], x):
        np.testing.assert_array_equal(y[:2], y[2:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_results_stay_exact(dtype):
    n = np.arange(1, 16).astype(dtype)

    def member(n, cube):
        return lax.exp2(n), jnp.cbrt(cube), lax.pow(n, jnp.full_like(n, 3)), 2.0**n

    with precision_of(dtype):
        results = on_lanes(member, n, n**3)
    np.testing.assert_array_equal(results, [2**n, n, n**3, 2**n])


def test_power_takes_an_integer_exponent():
    x, n = combinations([-3, -2, -1, 0, 1, 2, 5], 2, np.int32)
    assert_agrees(lax.pow, x.astype(np.float32) / 2, n, ulp=2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_incomplete_gamma_is_accurate_for_a_huge_shape(dtype):
    a = np.repeat([9e3, 2e4, 9e5, 2e6], 5).astype(dtype)
    x = (a + np.sqrt(a) * np.tile([-3, -1, 0, 0.5, 4], 4)).astype(dtype)
    member = lambda a, x: (lax.igammac(a, x), lax.igamma_grad_a(a, x))
    with precision_of(dtype):
        tail, slope = on_lanes(member, a, x)
    a, x = a.astype(float), x.astype(float)
    np.testing.assert_allclose(
        tail, special.gammaincc(a, x), 1000 * np.finfo(dtype).eps
    )
    step = 1e-3 * np.sqrt(a)
    change = special.gammaincc(a - step, x) - special.gammaincc(a + step, x)
    np.testing.assert_allclose(slope, change / (2 * step), rtol=1e-4)


def test_zeta_sums_the_terms_of_a_very_negative_offset():
    q = np.array([-0.25, -7.5, -123.75])
    with precision_of(np.float64):
        y = on_lanes(lambda q: lax.zeta(jnp.full_like(q, 2), q), q)
    np.testing.assert_allclose(y, special.zeta(2, q), rtol=1e-13)


@pytest.mark.parametrize("dtype", FLOATS)
def test_normal_draws_are_those_of_jax(dtype):
    draw = lambda key: jax.random.normal(key, (500,), dtype)
    with precision_of(dtype):
        keys = jax.random.split(jax.random.key(0), 40)
        ours, theirs = on_lanes(draw, keys), by_vmap(draw, keys)
    # Older releases of XLA lose this much in the tails.
    np.testing.assert_allclose(ours, theirs, rtol=2000 * np.finfo(dtype).eps)
    assert np.median(np.abs(ours / theirs - 1)) < 2 * np.finfo(dtype).eps


def test_derivatives_run_on_lanes():
    names = "exp expm1 log log1p tanh logistic sin tan asin atan asinh erf erfc cbrt"
    functions = [getattr(lax, name) for name in names.split()]
    functions += [lax.lgamma, lax.digamma, lax.erf_inv, lax.bessel_i0e, lax.bessel_i1e]
    functions += [lambda x: x**x, lambda x: lax.igamma(x, 2 * x)]
    x = np.linspace(0.1, 0.9, 9, dtype=np.float32)
    assert_agrees(lambda x: jnp.stack([jax.grad(f)(x) for f in functions]), x)


def test_polyval_runs_on_lanes():
    assert_agrees(jnp.polyval, normals(5), normals(3, seed=1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bit_level_functions_are_exact(dtype):
    info = np.finfo(dtype)
    values = [*EDGES, info.max, info.tiny, 65504, 65520, 6e-5, 1 + 2**-11, np.pi]

    def member(x, y):
        formats = [(5, 10), (8, 7), (4, 0), (8, 23), (11, 30)]
        return lax.nextafter(x, y), [lax.reduce_precision(x, *f) for f in formats]

    assert_same_bits(member, *combinations(values, 2, dtype))


@pytest.mark.parametrize(
    "dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"]
)
def test_mulhi_is_the_high_half_of_the_product(dtype):
    info = np.iinfo(dtype)
    draws = np.random.default_rng(0).integers(info.min, info.max, 8, dtype)
    a, b = combinations([info.min, info.max, 0, 1, *draws.tolist()], 2, dtype)
    with precision_of(dtype):
        high = on_lanes(lax.mulhi, a, b)
    assert high.tolist() == [x * y >> info.bits for x, y in zip(a.tolist(), b.tolist())]


def test_definitions_trace_under_strict_promotion():
    x = jax.ShapeDtypeStruct((), np.float32)
    for function in FUNCTIONS:
        name = {"betainc": "regularized_incomplete_beta"}.get(function.name)
        definition = ENTRIES[name or function.name, Numbers.REAL].function
        count = len(arguments(function, np.float32, 10))
        with jax.numpy_dtype_promotion("strict"), jax.enable_x64(True):
            assert jax.eval_shape(definition, *[x] * count).dtype == np.float32
