"""Every continuous sampler at the ends of its parameters, against SciPy or mpmath."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import shardwise as sw
import shardwise.random as jr

N = 20_000
INF = np.inf


def law(cdf):
    return types.SimpleNamespace(cdf=cdf)


def around(mean, variance):
    return stats.norm(mean, variance**0.5)


def log_of_gamma(a):
    if a > 1e9:
        return around(np.log(a), 1 / a)
    tail = lambda y: np.exp(a * np.minimum(y, 0) - special.gammaln(a + 1))
    return law(lambda y: np.where(y < -50, tail(y), special.gammainc(a, np.exp(y))))


def generalized(p):
    if p > 1e9:
        return stats.uniform(-1, 2)
    size = lambda x: log_of_gamma(1 / p).cdf(p * np.log(abs(x)))
    return law(lambda x: 0.5 + np.sign(x) * size(x) / 2)


def truncated(a, b):
    if max(a, -b) > 1e3:  # SciPy cancels, and the tail is an exponential one.
        tail = stats.expon(max(a, -b), 1 / max(a, -b))
        return tail if a > 0 else law(lambda x: tail.sf(-x))
    return stats.uniform(a, b - a) if b - a < 1e-9 else stats.truncnorm(a, b)


def beta(a, b):
    if max(a, b) < 1e-15:
        return law(lambda x: np.select([x <= 0, x >= 1], [0, 1], b / (a + b)))
    if min(a, b) > 1e9:
        return around(a / (a + b), a * b / (a + b) ** 3)
    return stats.gamma(a, scale=1 / b) if b > 1e15 else stats.beta(a, b)


def fisher(m, n):
    if m > 1e9:
        return around(1, 2 / m + 2 / n)
    return stats.chi2(m, scale=1 / m) if n == INF else stats.f(m, n)


def wald(mean):
    if mean < 1e-6:
        return around(mean, mean**3)
    return stats.levy() if mean > 1e12 else stats.invgauss(mean)


def two_sided_maxwell(x):
    return 0.5 + np.sign(x) * stats.maxwell.cdf(abs(x)) / 2


# For each sampler: its parameters' names, its distribution, and the cases.
LAWS = {
    "normal": ("", stats.norm, [()]),
    "exponential": ("", stats.expon, [()]),
    "cauchy": ("", stats.cauchy, [()]),
    "laplace": ("", stats.laplace, [()]),
    "logistic": ("", stats.logistic, [()]),
    "gumbel": ("", stats.gumbel_r, [()]),
    "maxwell": ("", stats.maxwell, [()]),
    "uniform": (
        "minval maxval",
        lambda a, b: stats.uniform(a, b - a),
        [(0, 1), (-3e38, 3e38), (1e6, 1e6 + 1), (-1e-30, 0), (-6e4, 6e4)],
    ),
    "truncated_normal": (
        "lower upper",
        truncated,
        [
            *((-INF, INF), (-2, 2), (0, INF), (2.5, INF), (3, 4), (4, INF), (6, 7)),
            *((-10, -6), (-INF, -40), (7.9, 9), (300, INF), (1e4, INF), (-INF, -1e30)),
            *((1, 1.0001), (0.01, 0.010001), (-8.01, -8), (-1e-20, 1e-20), (50, 50.02)),
        ],
    ),
    "triangular": (
        "left mode right",
        lambda a, c, b: stats.triang((c - a) / (b - a), a, b - a),
        [(0, 0, 1), (0, 1, 1), (-3e38, 1e38, 3e38), (0, 1e-30, 4e-30), (-1, 2, 5)],
    ),
    "gamma": (
        "a",
        lambda a: around(a, a) if a > 1e9 else stats.gamma(a),
        [1e-30, 1e-3, 0.05, 1, 1e4, 1e8, 1e12, 1e30],
    ),
    "loggamma": ("a", log_of_gamma, [1e-30, 1e-4, 0.05, 1, 1e4, 1e12, 1e30]),
    "chisquare": (
        "df",
        lambda k: around(k, 2 * k) if k > 1e9 else stats.chi2(k),
        [1e-3, 1, 1e4, 1e12, 1e30],
    ),
    "t": ("df", stats.t, [0.04, 0.1, 1, 1e4, 1e30, INF]),
    "f": ("dfnum dfden", fisher, [(0.02, 0.02), (1, 0.1), (3, INF), (1e11, 1e11)]),
    "beta": (
        "a b",
        beta,
        [(2e-38, 6e-38), (1e-3, 1e-3), (0.01, 5), (2, 1e30), (1e11, 3e11), (2, 3)],
    ),
    "generalized_normal": ("p", generalized, [0.05, 1, 2, 100, 1e6, INF]),
    "wald": ("mean", wald, [1e-30, 1e-10, 0.01, 1, 30, 1e4, 1e30, INF]),
    "rayleigh": ("scale", lambda s: stats.rayleigh(0, s), [1e-30, 1, 1e30]),
    "pareto": ("b", stats.pareto, [0.01, 1, 1e4, 1e30]),
    "lognormal": ("sigma", stats.lognorm, [1e-6, 1, 100]),
    "weibull_min": (
        "scale concentration",
        lambda s, k: stats.weibull_min(k, 0, s),
        [(1, 0.05), (1e-20, 3), (1e30, 1), (3, 1e4)],
    ),
}


def assert_follows(draws, reference, case=None):
    """A Kolmogorov test and a test of each end, which allow for rounding."""
    info = jnp.finfo(draws.dtype)
    x = np.sort(np.asarray(draws, np.float64))
    assert not np.isnan(x).any(), case
    with np.errstate(all="ignore"):
        finite = np.clip(x, float(info.min), float(info.max))
        slack = abs(finite) * float(info.eps) * (1 if info.bits < 32 else 3)
        slack += float(info.tiny)
        below = np.where(x == -INF, 0, reference.cdf(finite - slack))
        above = np.where(x == INF, 1, reference.cdf(finite + slack))
    ranks = np.arange(x.size) / x.size
    distance = max((below - ranks).max(), (ranks - above).max())
    assert distance < 2.4 / x.size**0.5, case
    assert min(above[0], 1 - below[-1]) * x.size > 1e-4, case


def table_rows():
    """Narrow types share one route, so each sampler takes one of them in turn."""
    for name, narrow in zip(LAWS, itertools.cycle(["bfloat16", "float16"])):
        yield from ((name, dtype) for dtype in ("float32", "float64", narrow))


@pytest.mark.parametrize(("name", "dtype"), list(table_rows()))
def test_draws_follow_their_distribution(name, dtype):
    names, reference, cases = LAWS[name]
    with np.errstate(over="ignore"):
        table = np.reshape(cases, (len(cases), -1)).astype(jnp.dtype(dtype))
    # A narrow type cannot hold every case, and bounds may round to one another.
    exact, held = np.reshape(cases, table.shape), table.astype(np.float64)
    kept = np.isclose(held, exact, rtol=0.01, atol=0).all(1)
    if name in ("uniform", "truncated_normal"):
        kept &= held[:, 0] < held[:, 1]
    # With as many columns as in float32, a narrow draw shares that one's kernel.
    columns = np.resize(np.flatnonzero(kept), len(table))
    arguments = dict(zip(names.split(), table[columns].T[:, None]))
    with jax.enable_x64(dtype == "float64"):
        shape = N, len(table)
        draws = getattr(jr, name)(jr.key(0), shape=shape, dtype=dtype, **arguments)
    assert draws.dtype == dtype
    for column, case in zip(np.asarray(draws).T, held[kept]):
        assert_follows(column, reference(*case), case)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_double_sided_maxwell_follows_its_distribution(dtype):
    draws = jr.double_sided_maxwell(jr.key(0), 0.0, 1.0, (N,), dtype)
    assert_follows(draws, law(two_sided_maxwell))


def test_vector_samplers_have_the_right_margins():
    cov = jnp.array([[4, 1.5], [1.5, 1]])
    x = jr.multivariate_normal(jr.key(1), jnp.zeros(2), cov, (N,), "bfloat16")
    assert_follows(x[:, 0], stats.norm(0, 2))
    assert_allclose(np.cov(np.float64(x).T), np.float64(cov), rtol=0.05)
    # A coordinate of a point on the sphere is uniform, as Archimedes found.
    x = jr.orthogonal(jr.key(1), 3, (N,))
    assert_follows(x[:, 0, 1], stats.uniform(-1, 2))


def test_ball_is_filled_evenly_under_any_norm():
    for p in (0.05, 1.0, 2.0, 200.0, INF):
        x = np.float64(jr.ball(jr.key(2), 3, p, (N,)))
        top = abs(x).max(1, keepdims=True)
        radius = top[:, 0] * np.linalg.norm(x / top, p, axis=1)
        assert stats.kstest(radius**3, "uniform").pvalue > 1e-4, p


@pytest.mark.parametrize("rows", [200, N])
def test_dirichlet_has_beta_margins(rows):
    alpha = np.float32(
        [[2e-38, 4e-38, 2e-38], [1e-3, 1e-3, 0], [1e11, 2e11, 1e11], [2, 1e30, 0.1]]
    )
    alpha = np.concatenate([alpha, np.float32([[1, INF, 0]])])
    draws = np.asarray(jr.dirichlet(jr.key(3), alpha, (rows // 5, 5)))
    assert_allclose(draws.sum(-1), 1, rtol=1e-6)
    assert_array_equal(draws[:, 1, 2], 0)
    assert (draws[:, 4] == [0, 1, 0]).all()
    for column, (a, *rest) in zip(draws[..., 0].T, np.float64(alpha[:4])):
        assert_follows(column, beta(a, sum(rest)), a)


def test_weibull_gives_each_parameter_its_own_draw():
    assert_follows(jr.weibull_min(jr.key(0), jnp.ones(N), 2.0), stats.weibull_min(2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_draws_stay_within_their_bounds(dtype):
    low, high = np.float32([[100, -1, 8], [101, -0.5, 8.25]]).astype(jnp.dtype(dtype))
    x = np.asarray(jr.uniform(jr.key(4), (10**6, 3), dtype, low, high))
    assert ((low <= x) & (x < high)).all()
    x = np.asarray(jr.truncated_normal(jr.key(4), low, high, (N, 3), dtype))
    assert ((low < x) & (x < high)).all()
    assert jr.truncated_normal(jr.key(4), 7.0, 7.0, dtype=dtype) == 7


@pytest.mark.parametrize(
    ("name", "others"),
    [
        *((name, ()) for name in ("chisquare", "pareto", "rayleigh", "wald")),
        ("beta", (2.0,)),
        ("weibull_min", (2.0,)),
        ("triangular", (-0.5, 1.0)),
    ],
)
def test_parameter_outside_its_domain_gives_nan(name, others):
    first = np.float32([0.5, -0.75] if name == "triangular" else [-0.25, 0.5])
    draws = getattr(jr, name)(jr.key(0), first, *others)
    assert_array_equal(np.isnan(draws), [True, False])


def test_uniform_without_an_upper_bound_is_no_finite_number():
    assert jr.uniform(jr.key(0), maxval=INF) == INF


@functools.cache
def extreme_generator():
    """A generator whose bits are all its seed's, to reach a uniform's two ends."""
    same = lambda words, shape: jnp.broadcast_to(words, (*shape, 1))
    jr.register(
        "constant",
        key_shape=(1,),
        seed=lambda seed: seed.astype(jnp.uint32)[None],
        split=same,
        fold_in=lambda words, data: words,
        bits=lambda words, width, shape: jnp.full(shape, words[0], f"uint{width}"),
    )
    return "constant"


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, ()) for name in ("normal", "cauchy", "laplace", "logistic", "gumbel")),
        ("rayleigh", (1.0,)),
        ("truncated_normal", (-INF, INF)),
        ("truncated_normal", (2.0, INF)),
        ("truncated_normal", (-INF, -9.0)),
    ],
)
def test_ends_of_the_uniform_give_plausible_draws(name, case):
    for seed in (0, -1):
        x = float(getattr(jr, name)(jr.key(seed, impl=extreme_generator()), *case))
        level = LAWS[name][1](*case).cdf(x)
        assert np.isfinite(x)
        # Next to a finite bound, a draw may be as extreme as it likes.
        assert min(level, 1 - level) > 1e-8 or np.isclose(x, case).any()


TAILS = [(4, INF), (-10, -6), (2.5, 6), (1, 1.0001), (-30.1, -30), (1e4, INF), (0, 1)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_truncated_normal_and_its_slopes_are_those_of_the_exact_quantile(dtype):
    bounds, shape = np.array(TAILS, dtype).T, (5, len(TAILS))
    draw = lambda a, b: jr.truncated_normal(jr.key(5), a, b, shape, dtype)
    with jax.enable_x64(dtype == "float64"):
        u = np.asarray(jax.random.uniform(jr.key(5), shape, dtype))
        x = np.asarray(draw(*bounds))
        slopes = np.asarray(jax.grad(lambda both: draw(*both).sum())(bounds))
    exact, exact_slopes = np.zeros(shape), np.zeros_like(slopes)
    with mpmath.workdps(40):
        for (i, j), level in np.ndenumerate(np.float64(u)):
            side = -1 if bounds[1, j] < 0 else 1
            a, b = (side * mpmath.mpf(float(bound)) for bound in bounds[:, j])
            mass = (1 - level) * mpmath.ncdf(-a) + level * mpmath.ncdf(-b)
            miss = lambda y, mass=mass: mpmath.log(mpmath.ncdf(-y) / mass)
            y = mpmath.findroot(miss, side * float(x[i, j]), solver="newton")
            exact[i, j] = side * y
            exact_slopes[0, j] += float((1 - level) * mpmath.npdf(a) / mpmath.npdf(y))
            exact_slopes[1, j] += float(level * mpmath.npdf(b) / mpmath.npdf(y))
    tolerance = 1e-6 if dtype == "float32" else 1e-12
    assert_allclose(x, exact, rtol=tolerance)
    assert_allclose(slopes, exact_slopes, rtol=1000 * tolerance, atol=10 * tolerance)


def test_high_mode_of_truncated_normal_has_far_tails_and_slopes():
    draw = functools.partial(jr.truncated_normal, jr.key(6), shape=(N, 4), mode="high")
    if "mode" not in jax.random.truncated_normal.__kwdefaults__:
        pytest.skip("This JAX has one mode.")
    lower, upper = np.float32([[-1, 6, 20, -INF], [2, INF, 21, -3]])
    for column, *case in zip(np.asarray(draw(lower, upper)).T, lower, upper):
        assert_follows(column, truncated(*np.float64(case)), case)
    slopes = jax.grad(lambda shift: draw(lower + shift, upper + shift).sum() / N)
    # Moving both bounds moves the mean by one less the variance.
    expected = 1 - stats.truncnorm(np.float64(lower), np.float64(upper)).var()
    assert_allclose(slopes(jnp.zeros(4)), expected, rtol=0.01)


def trigamma(a):
    return special.polygamma(1, a)


def mean_log_size_of_t(df):
    return 1 / (2 * df) - trigamma(df / 2) / 4


# A function of a key, a parameter and a shape; its mean's derivative; the cases.
SLOPES = {
    "loggamma": (jr.loggamma, trigamma, [1e-15, 1e-3, 0.01, 1, 300, 1e8, 1e20]),
    "gamma": (jr.gamma, np.ones_like, [0.05, 1, 255, 257, 1e8, 1e30]),
    "chisquare": (jr.chisquare, np.ones_like, [0.1, 2, 1e12]),
    "beta": (
        lambda key, a, shape: jr.beta(key, a, 0.05, shape),
        lambda a: 0.05 / (a + 0.05) ** 2,
        [0.01, 0.05, 1],
    ),
    "t": (
        lambda key, df, shape: jnp.log(abs(jr.t(key, df, shape))),
        mean_log_size_of_t,
        [0.4, 2, 5],
    ),
    "f": (
        lambda key, n, shape: jnp.log(jr.f(key, 3.0, n[None], shape)),
        lambda n: 1 / n - trigamma(n / 2) / 2,
        [0.5, 2, 5],
    ),
    "triangular": (
        lambda key, c, shape: jr.triangular(key, 0.0, c, 1.0, shape),
        lambda c: np.full_like(c, 1 / 3),
        [0, 0.5, 1],
    ),
    "wald": (jr.wald, np.ones_like, [1e-30, 1e-10]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_mean_gradient_is_the_derivative_of_the_mean(name):
    draw, derivative, cases = SLOPES[name]
    total = lambda a: draw(jr.key(7), a, (5 * N, len(cases))).sum()
    gradient = jax.jit(jax.grad(total))(np.float32(cases)) / (5 * N)
    assert_allclose(gradient, derivative(np.float64(cases)), rtol=0.05)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_slope_of_loggamma_holds_its_quantile_fixed(dtype):
    a = np.array([1e-10, 1e-3, 0.02, 0.5, 3, 200, 300, 2e5], dtype)
    with jax.enable_x64(dtype == "float64"):
        draw = lambda a: jr.loggamma(jr.key(8), a, dtype=dtype)
        logs, slopes = jax.jvp(draw, (a,), (np.ones_like(a),))

    def level(x, s):
        """The distribution function at `x`, times exp(x)."""
        return x**s * mpmath.rgamma(s + 1) * mpmath.hyp1f1(1, s + 1, x, maxterms=10**5)

    with mpmath.workdps(40):
        for shape, log, slope in np.float64([a, logs, slopes]).T:
            x = mpmath.exp(log)
            by_shape = mpmath.diff(functools.partial(level, x), shape)
            exact = -by_shape * mpmath.gamma(shape) / x**shape
            assert_allclose(slope, float(exact), 1e-4 if dtype == "float32" else 1e-9)


def test_draw_that_has_underflowed_has_no_slope():
    def draws(a):
        key, alpha = jr.key(9), jnp.stack([a, 2.0, 3.0])
        others = jr.gamma(key, a), jr.beta(key, a, a), jr.f(key, a, 2.0)
        return jnp.stack([*jr.dirichlet(key, alpha), *others])

    slopes = jax.jit(jax.vmap(jax.jacrev(lambda a: draws(3 * a))))
    assert_allclose(slopes(jnp.array([1e-7, 1e-13, 1e-20, 1e-37, 2e-38])), 0, atol=1e-6)


def test_member_on_a_lane_draws_in_the_extremes_what_vmap_does():
    def member(key, x):
        keys, weights = iter(jr.split(key, 12)), jnp.stack([x, 0, 1, 2])
        tail = lambda x: jr.truncated_normal(next(keys), x, INF)
        return (
            *jax.value_and_grad(tail)(x),
            *jax.value_and_grad(lambda a: jr.loggamma(next(keys), a))(x / 1e3),
            jr.uniform(next(keys), minval=-x, maxval=x),
            jr.wald(next(keys), 1e3 * x),
            jr.bernoulli(next(keys), x / 20),
            jr.randint(next(keys), (), 0, 1_700_000_000),
            jr.geometric(next(keys), x * 1e-8) % 16,
            jr.choice(next(keys), 4, p=weights),
            jr.categorical(next(keys), jnp.log(weights)),
            jr.categorical(next(keys), 1e9 * weights, shape=(2,), replace=False),
        )

    args = jr.split(jr.key(10), 40), jnp.linspace(0.5, 12, 40)
    ours = sw.ensemble(member, backend="lanes")(*args)
    for x, y in zip(ours, jax.jit(jax.vmap(member))(*args)):
        assert_allclose(x, y, rtol=1e-4 if x.dtype == np.float32 else 0, atol=1e-6)
