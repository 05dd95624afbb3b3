"""Math functions, their exact values from mpmath, and errors in ULP."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from jax import lax

Sampler = Callable[[np.random.Generator, int, np.finfo], np.ndarray]


def uniform(low, high) -> Sampler:
    return lambda rng, n, info: rng.uniform(low, high, n)


def magnitudes(low=None, high=None) -> Sampler:
    """Positive numbers spread evenly over exponents; by default, all normal ones."""

    def sample(rng, n, info):
        ends = np.log2([low or float(info.tiny), high or float(info.max) * 0.99])
        return 2 ** rng.uniform(*ends, n) * rng.uniform(1, 1.001, n)

    return sample


def signed(sampler: Sampler) -> Sampler:
    return lambda rng, n, info: sampler(rng, n, info) * rng.choice([-1, 1], n)


def near(centre, side) -> Sampler:
    """Numbers that crowd towards `centre` from one side."""

    def sample(rng, n, info):
        return centre + side * magnitudes(float(info.eps), 0.5)(rng, n, info)

    return sample


def exponents(scale=1.0) -> Sampler:
    """Arguments that take exp(x / scale) across all normal numbers."""

    def sample(rng, n, info):
        return scale * rng.uniform(np.log(float(info.tiny)), np.log(float(info.max)), n)

    return sample


def near_multiples_of_half_pi(rng, n, info):
    return np.round(magnitudes(1, 1e15)(rng, n, info)) * (np.pi / 2)


def powers_in_range(rng, n, info):
    """Pairs whose power spans all normal numbers, where errors are largest."""
    x = np.where(
        rng.random(n) < 0.5, rng.uniform(0.5, 2, n), 2 ** rng.uniform(-60, 60, n)
    )
    return np.stack([x, exponents()(rng, n, info) / np.log(x)])


def together(*samplers: Sampler) -> Sampler:
    return lambda *args: np.stack([sampler(*args) for sampler in samplers])


def around_the_mean(rng, n, info):
    a = magnitudes(1, 300)(rng, n, info)
    return np.stack([a, a * np.exp(rng.normal(size=n) / np.sqrt(a))])


def orders(rng, n, info):
    return rng.integers(1, 6, n)


@dataclass(frozen=True)
class Function:
    """A primitive, its exact value, where to sample it, and our bound in ULP.

    The error of a result smaller than `floor` is counted in ULP of `floor`.
    """

    name: str
    exact: Callable
    samplers: tuple[Sampler, ...]
    bound: float = 4
    domain: str = "all"
    floor: float = 0

    @property
    def primitive(self):
        return getattr(lax, self.name, None)

    @property
    def slow(self):
        """Whether mpmath takes long over it."""
        return any(word in self.name for word in ("gamma", "eta", "bessel", "inv"))

    def __str__(self):
        return self.name if self.domain == "all" else f"{self.name}, {self.domain}"


def _erfc(x):
    return mp.erfc(x) if abs(x) < 100 else 1 - mp.sign(x)


def _scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def _igamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def _igammac(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


def _igamma_grad_a(a, x):
    tail = (lambda s: _igamma(s, x)) if x < a else (lambda s: -_igammac(s, x))
    return (tail(a * (1 + mp.mpf(1e-15))) - tail(a * (1 - mp.mpf(1e-15)))) / a / 2e-15


ANY, POSITIVE = signed(magnitudes()), magnitudes()
SMALL = signed(magnitudes(high=0.99))
GROWING = (uniform(-2, 2), exponents(), SMALL)
ANGLES = (uniform(-7, 7), signed(magnitudes(1, 1e14)), near_multiples_of_half_pi, ANY)
UNIT = (uniform(-1, 1), SMALL, signed(near(1, -1)))
LINE = (uniform(-5, 5), ANY)
LOGS = (uniform(0, 3), POSITIVE, near(1, 1), near(1, -1))
SHIFTED_LOGS = (uniform(-1, 2), SMALL, POSITIVE, near(-1, 1))
PLANE = (together(uniform(-3, 3), uniform(-3, 3)), together(ANY, ANY))
GAMMAS = (uniform(0, 3), uniform(0, 12), POSITIVE, near(1, 1), near(2, -1))
MODERATE = magnitudes(0.01, 100)
INCOMPLETE = (together(MODERATE, MODERATE), around_the_mean)

FUNCTIONS = [
    Function("exp", mp.exp, GROWING),
    Function("exp2", lambda x: 2**x, (*GROWING, exponents(1 / np.log(2)))),
    Function("expm1", mp.expm1, GROWING),
    Function("exp2m1", lambda x: mp.expm1(x * mp.ln2), GROWING),
    Function("logistic", lambda x: 1 / (1 + mp.exp(-x)), (*GROWING, uniform(-20, 20))),
    Function("log", mp.log, LOGS),
    Function("log2", lambda x: mp.log(x, 2), LOGS),
    Function("log1p", mp.log1p, SHIFTED_LOGS),
    Function("log2p1", lambda x: mp.log1p(x) / mp.ln2, SHIFTED_LOGS),
    Function(
        "pow", mp.power, (together(uniform(0, 9), uniform(-9, 9)), powers_in_range)
    ),
    Function("rsqrt", lambda x: 1 / mp.sqrt(x), LOGS),
    Function("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), LINE),
    Function("sin", mp.sin, ANGLES),
    Function("cos", mp.cos, ANGLES),
    Function("tan", mp.tan, ANGLES),
    Function("sinpi", mp.sinpi, ANGLES),
    Function("cospi", mp.cospi, ANGLES),
    Function("tanpi", lambda x: mp.sinpi(x) / (mp.cospi(x) or mp.nan), ANGLES),
    Function("asin", mp.asin, UNIT),
    Function("acos", mp.acos, UNIT),
    Function("atan", mp.atan, LINE),
    Function("atan2", mp.atan2, PLANE),
    Function("asinpi", lambda x: mp.asin(x) / mp.pi, UNIT),
    Function("acospi", lambda x: mp.acos(x) / mp.pi, UNIT),
    Function("atanpi", lambda x: mp.atan(x) / mp.pi, LINE),
    Function("atan2pi", lambda y, x: mp.atan2(y, x) / mp.pi, PLANE),
    Function("sinh", mp.sinh, GROWING),
    Function("cosh", mp.cosh, GROWING),
    Function("tanh", mp.tanh, (*GROWING, uniform(-20, 20))),
    Function("asinh", mp.asinh, LINE),
    Function("acosh", mp.acosh, (uniform(1, 5), magnitudes(1), near(1, 1))),
    Function("atanh", mp.atanh, UNIT),
    Function("erf", mp.erf, (uniform(-7, 7), uniform(0, 2), ANY)),
    Function("erfc", _erfc, (uniform(-3, 10), uniform(0, 2), uniform(0, 27), ANY)),
    Function("erf_inv", mp.erfinv, UNIT),
    Function(
        "lgamma",
        lambda x: mp.loggamma(x).real,
        (*GAMMAS, uniform(-50, 0), near(-2.4570247382208006, 1), near(-9, 1), ANY),
    ),
    Function("digamma", mp.digamma, GAMMAS, domain="x > 0"),
    Function("digamma", mp.digamma, (uniform(-20, 0),), 4, "x < 0", floor=4),
    Function("bessel_i0e", _scaled_bessel(0), (uniform(-12, 12), ANY)),
    Function("bessel_i1e", _scaled_bessel(1), (uniform(-12, 12), ANY)),
    Function(
        "polygamma",
        lambda n, x: mp.psi(int(n), x),
        (together(orders, magnitudes(0.01, 1e4)),),
        6,
        "orders 1 to 5, x > 0",
    ),
    Function(
        "zeta",
        mp.zeta,
        (together(uniform(1, 12), MODERATE),),
        domain="s < 12, q < 100",
    ),
    Function("igamma", _igamma, INCOMPLETE, 1000, "a < 300"),
    Function("igammac", _igammac, INCOMPLETE, 1000, "a < 300"),
    Function("igamma_grad_a", _igamma_grad_a, INCOMPLETE, 1000, "a < 300"),
    Function(
        "betainc",
        lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
        (together(MODERATE, MODERATE, uniform(0, 1)),),
        1000,
        "a, b < 100",
    ),
]


def arguments(function: Function, dtype, count: int) -> np.ndarray:
    """About `count` seeded points, with a row for each argument."""
    rng = np.random.default_rng(zlib.crc32(str(function).encode()))
    share = count // len(function.samplers)
    parts = [sample(rng, share, np.finfo(dtype)) for sample in function.samplers]
    return np.concatenate([np.atleast_2d(part) for part in parts], axis=1).astype(dtype)


def worst_errors(function: Function, points: np.ndarray, *results) -> list[float]:
    """Each result's largest error, where the exact value is a normal number."""
    info = np.finfo(points.dtype)
    worst = [0.0] * len(results)
    with mp.workdps(40):
        for point, *values in zip(points.T, *map(np.asarray, results)):
            try:
                exact = function.exact(*(mp.mpf(float(x)) for x in point))
            except ValueError:  # A pole.
                continue
            size = max(abs(exact), function.floor)
            if not 2 * float(info.tiny) < size < float(info.max):
                continue
            unit = mp.ldexp(1, mp.frexp(size)[1] - 1 - info.nmant)
            errors = (float(abs(float(value) - exact) / unit) for value in values)
            worst = [max(w, e if e == e else np.inf) for w, e in zip(worst, errors)]
    return worst
