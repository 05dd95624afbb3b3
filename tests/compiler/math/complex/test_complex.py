import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.definitions import (
    assert_agrees,
    assert_same_bits,
    by_vmap,
    combinations,
    normals,
    on_lanes,
    precision_of,
)

COMPLEX = [np.complex64, np.complex128]
ALGEBRAIC = ["sqrt", "square", "abs", "sign", "conj", "negative"]
EXPONENTIAL = ["exp", "exp2", "expm1", "log", "log2", "log1p"]
TRIGONOMETRIC = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
UNARY = ALGEBRAIC + EXPONENTIAL + TRIGONOMETRIC + [f"arc{f}" for f in TRIGONOMETRIC]


def grid(values, dtype=np.complex64):
    real, imag = combinations(values, 2, np.finfo(dtype).dtype)
    return np.stack([real, imag], axis=1).copy().view(dtype)[:, 0]


def apply_all(z):
    return {name: getattr(jnp, name)(z) for name in UNARY}


@pytest.mark.parametrize("dtype", COMPLEX)
def test_functions_match_numpy_in_the_plane_and_on_both_sides_of_cuts(dtype):
    scales = np.array([1e-12, 1e-3, 0.3, 1, 4])
    z = (normals(5, dtype=dtype, members=20) * scales).ravel().astype(dtype)
    z = np.concatenate([z, grid([0.0, 1e-18, -1e-18, 0.5, -0.5, 2, -2], dtype)])
    z = z[z != 0]
    with precision_of(dtype):
        results = on_lanes(apply_all, z)
    wide = z.astype(np.clongdouble)
    # NumPy's own log1p loses a tiny real part.
    series = wide - wide**2 / 2
    for name, y in results.items():
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(wide)
        exact = np.where(abs(z) < 1e-9, series, exact) if name == "log1p" else exact
        np.testing.assert_allclose(y, exact, 12 * np.finfo(dtype).eps, err_msg=name)


def test_parts_near_the_ends_of_the_range_neither_overflow_nor_underflow():
    z = grid([1e-30, -3e-30, 2e37, -3e38])
    z = z[np.abs(z.astype(complex)) < 3.3e38]
    names = ["abs", "sqrt", "log", "log1p", "arcsin", "arccosh", "arctanh"]
    results = on_lanes(lambda z: [getattr(jnp, name)(z) for name in names], z)
    for name, y in zip(names, results):
        exact = getattr(np, name)(z.astype(complex))
        np.testing.assert_allclose(y, exact, rtol=1e-6, atol=1e-29, err_msg=name)


def parts(z):
    return np.asarray(z, np.complex64).view(np.float32).reshape(-1, 2)


def test_zero_parts_choose_the_side_of_a_cut_and_come_out_as_in_jax():
    names = "sqrt rsqrt sign exp expm1 log log1p sin cos tan sinh cosh tanh"
    names += " asin acos atan asinh acosh atanh"

    def member(z):
        results = {name: getattr(lax, name)(z) for name in names.split()}
        results |= {f"power {k}": z**k for k in (2, 1.0, 2.0, 3.0, -1.0)}
        results |= {f"over {w}": z / w for w in (2, -2 + 0j, 2j)}
        raised = z.real.astype(z.dtype)
        return results | {
            "unchanged": (z + 0j) * (1 + 0j),
            "evanescent": jnp.sqrt(1 - raised**2),
            "negated": jnp.log(-raised),
            "conjugated": lax.conj(z.real),
        }

    z = grid([0.0, -0.0, 0.5, -0.5, 2, -2])
    z = z[(z.real == 0) != (z.imag == 0)]
    ours, theirs = on_lanes(member, z), by_vmap(member, z)
    for name in ours:
        x, y = parts(ours[name]), parts(theirs[name])
        np.testing.assert_allclose(x, y, rtol=1e-6, atol=1e-6, err_msg=name)
        zeros = (x == 0) & (y == 0)
        np.testing.assert_array_equal(np.signbit(x[zeros]), np.signbit(y[zeros]), name)


def test_infinities_and_nans_give_what_they_give_in_jax_or_else_in_c():
    z = grid([0.0, 1, -1, 2, np.inf, -np.inf, np.nan])
    ours, theirs = on_lanes(apply_all, z), by_vmap(apply_all, z)
    for name, y in ours.items():
        with np.errstate(all="ignore"):  # NumPy follows the C standard.
            references = theirs[name], getattr(np, name)(z)
        jaxs, standard = (parts(x) for x in references)
        # Beside a NaN, the standard leaves the sign of an infinity open.
        is_open = np.isinf(standard) & np.isnan(standard[:, ::-1])
        standard = np.where(is_open, np.copysign(standard, parts(y)), standard)
        close = [np.isclose(parts(y), x, 1e-6, 1e-6, True) for x in (jaxs, standard)]
        agrees = close[0].all(1) | close[1].all(1)
        assert agrees.all(), (name, z[~agrees], y[~agrees])


def test_nan_in_either_part_spreads():
    z = np.array([complex(np.nan, 1), complex(1, np.nan)] * 18, np.complex64)
    assert all(np.isnan(y).all() for y in on_lanes(apply_all, z).values())


@pytest.mark.parametrize("dtype", COMPLEX)
def test_binary_operations_match_vmap(dtype):
    def member(z, w):
        powers = [z**w, z**1.5, z**3, z**-2, z**0, lax.rsqrt(z), lax.logistic(z)]
        return z + w, z - w, z * w, z / w, lax.atan2(z, w), *powers

    assert_agrees(member, normals(dtype=dtype), normals(dtype=dtype, seed=1), ulp=30)


def test_division_by_zero_and_infinity_is_that_of_jax():
    values = grid([0.0, 1, -2, np.inf, np.nan])
    z, w = combinations(values, 2, np.complex64)
    ours, theirs = on_lanes(lax.div, z, w), by_vmap(lax.div, z, w)
    np.testing.assert_allclose(ours.view(np.float32), theirs.view(np.float32), 1e-6)


def test_powers_of_zero_are_those_of_jax():
    z, w = combinations([0, 1, 2, 1 + 1j], 2, np.complex64)
    assert_agrees(lax.pow, z, w)


def test_comparisons_are_lexicographic():
    z, w = combinations(grid([0.0, 1, -2]), 2, np.complex64)
    assert_same_bits(lambda z, w: (z == w, z != w, lax.max(z, w), lax.min(z, w)), z, w)


def test_array_operations_match_vmap():
    def member(a, b):
        rows = jnp.array([2, 0, 2])
        return (
            (a @ b, a.real @ b, a.sum(0), a.prod(1), a.max(), a.min(0)),
            (jnp.cumsum(a, 1), lax.cumprod(a, 0, reverse=True), lax.cummax(a, 1)),
            (a.at[rows].add(b.T), a.at[rows].subtract(b.T), jnp.sort(a, 1)),
            jax.grad(lambda a: jnp.abs(jnp.exp(a) @ b).sum())(a),
        )

    a, b = normals(3, 4, dtype=np.complex64), normals(4, 3, dtype=np.complex64, seed=1)
    assert_agrees(member, a, b)


def test_an_array_of_one_constant_keeps_the_side_of_a_cut_as_a_scalar_does():
    def member(z):
        full = lambda value: jnp.full(z.shape, value, z.dtype)
        return jnp.log(z + full(0)), jnp.log(full(1) * z), jnp.log(z ** full(1))

    z = np.full((3, 2), complex(-2, -0.0), np.complex64)
    for found in on_lanes(member, z):
        np.testing.assert_allclose(found, np.log(z), rtol=1e-6)


def test_functions_of_two_arguments_take_jaxs_side_of_their_cuts():
    axes = grid([0.0, -0.0, 0.5, -0.5, 2, -2])
    z, w = combinations(axes[(axes.real == 0) != (axes.imag == 0)], 2, np.complex64)

    def member(z, w):
        angle = lax.atan2(z, w)
        if jax.__version_info__ < (0, 12):
            # XLA takes a root in polar form, and cos(pi / 2)'s rounding picks the side.
            angle = jnp.where((z * z + w * w).real < 0, 0, angle)
        return angle, z**w, jnp.log(z / w), jnp.log(z * w)

    for ours, theirs in zip(on_lanes(member, z, w), by_vmap(member, z, w)):
        np.testing.assert_allclose(parts(ours), parts(theirs), rtol=1e-4, atol=1e-5)
