"""Which way each sampler draws, for each generator, dtype and size."""

import dataclasses
import functools
import math
from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from shardwise import _compiler

from . import _continuous, _counts, _discrete, _from_gammas, _truncated, _weighted
from ._calls import OPTIONS, Call, Method, sampler
from ._draw import draw
from ._elements import (
    MOST_ELEMENTS,
    Element,
    Positions,
    Whole,
    counter_based,
    element_of,
    has_positions,
)
from ._floats import nan_if_negative, nudge
from ._keys import is_rbg

# For fewer values than this, compiling a kernel for a sampler with no loop never pays.
_SMALL = 4096
# A lane makes a whole row of categories if there are enough rows, and not too long.
_FEWEST_ROWS, _LONGEST_ROW = 256, 1024
# The most Gumbel variates to hold at once for draws that share their logits.
_MOST_NOISE = 2**24

# A function of a site, a key and parameters.
Formula = Callable[..., Array]


def _has_lanes(key: Array, shape: tuple[int, ...]) -> bool:
    """Whether a kernel can make each element of a draw by itself."""
    return (
        counter_based(key) is not None
        and has_positions(shape)
        and jax.default_backend() == "cpu"
        and _compiler.unsupported_platform() is None
    )


def _evaluate(
    formula: Formula,
    key: Array,
    shape: tuple[int, ...],
    *values: Array,
    fewest: int = _SMALL,
) -> Array:
    """A formula on lanes, if it has at least `fewest` elements, or else by XLA."""
    size = math.prod(shape)
    if not _has_lanes(key, shape) or size < fewest:
        return formula(Whole(shape), key, *values)
    element = lambda index, *args: formula(Element(index, Positions(size)), *args)
    return draw(element, shape, [key, *values])


def _direct(call: Call) -> Array:
    """JAX's own arithmetic, on lanes."""
    shape, size = call.result.shape, call.result.size
    if "order" in call.options or not _has_lanes(call.key, shape) or size < _SMALL:
        return call.by_jax()
    element = element_of(call.jax_sampler(shape=()), Positions(size))
    return draw(element, shape, call.operands)


def _by_xla(formula: Formula, *names: str) -> Method:
    return lambda call: formula(
        Whole(call.result.shape), call.key, *call.floats(*names)
    )


def _beside(bound: Array, towards: float, call: Call) -> Array:
    """The neighbour of a bound among the values of the result's final dtype."""
    rounded = lax.stop_gradient(bound).astype(call.final)
    if not np.isinf(np.asarray(towards, call.final)):  # Some float8s have no infinity.
        towards = math.copysign(jnp.finfo(call.final).max, towards)
    return jnp.nextafter(rounded, np.asarray(towards, call.final)).astype(bound.dtype)


def _uniform(call: Call) -> Array:
    if not call.arrays and call.final == call.dtype:
        return _direct(call)
    shape = call.result.shape
    bounds = call.arrays.get("minval", 0), call.arrays.get("maxval", 1)
    # JAX accepts bounds with extra axes of length one.
    low, high = (
        jnp.asarray(x, call.dtype).reshape(
            np.shape(x)[max(np.ndim(x) - len(shape), 0) :]
        )
        for x in bounds
    )
    least = lax.stop_gradient(low)
    most = jnp.maximum(_beside(high, -np.inf, call), least)
    most = jnp.where(high == np.inf, np.inf, most)
    return _evaluate(_continuous.uniform, call.key, shape, low, high, least, most)


def _truncated_normal(call: Call) -> Array:
    lower, upper = call.floats("lower", "upper")
    least, most = _beside(lower, np.inf, call), _beside(upper, -np.inf, call)
    most = jnp.where(lower <= upper, jnp.maximum(most, lax.stop_gradient(lower)), most)
    if call.options.get("mode", "low") != "low":
        key = jax.random.clone(call.key)
        x = _truncated.beyond_high_mode(key, call.by_jax(), lower, upper)
        return nudge(x, least, most)

    def inside(*args: Any) -> Array:
        return nudge(_truncated.truncated_normal(*args[:-2]), *args[-2:])

    # In a tail, the last bit of a bound's `erf` moves every draw, so XLA computes it.
    values = lower, upper, *_truncated.levels(lower, upper), least, most
    return _evaluate(inside, call.key, call.result.shape, *values)


def _weibull_min(call: Call) -> Array:
    # JAX shares one uniform among all the parameters that `shape` does not cover.
    x = call.jax_sampler(shape=call.result.shape)(*call.operands)
    is_invalid = (call.arrays["scale"] < 0) | (call.arrays["concentration"] < 0)
    return jnp.where(is_invalid, np.nan, x)


def _pareto(call: Call) -> Array:
    return call.jax_sampler()(call.key, nan_if_negative(*call.floats("b")))


def _rademacher(call: Call) -> Array:
    if call.final == np.bool_ or jnp.issubdtype(call.final, jnp.unsignedinteger):
        raise ValueError(
            f"`rademacher` draws -1 and 1, but `dtype` is {call.final}, which cannot "
            "hold -1. Choose a signed or a floating dtype, or use `bernoulli`."
        )
    return call.by_jax()


def _bernoulli(call: Call) -> Array:
    if "p" not in call.arrays or call.options.get("mode", "low") != "low":
        return _direct(call)
    p = lax.stop_gradient(call.arrays["p"])
    return _evaluate(_discrete.bernoulli, call.key, call.result.shape, p)


def _integers(key: Array, low: Array, high: Array, result: Any) -> Array:
    bounds = _discrete.integer_range(low, high, result.dtype)
    formula = lambda *args: _discrete.randint(*args).astype(result.dtype)
    return _evaluate(formula, key, result.shape, *bounds)


def _randint(call: Call) -> Array:
    return _integers(
        call.key, call.arrays["minval"], call.arrays["maxval"], call.result
    )


def _inexact(x: Array) -> Array:
    """A parameter of a discrete distribution, as the float that JAX makes of it."""
    return lax.stop_gradient(jnp.true_divide(x, 1))


def _geometric(call: Call) -> Array:
    site, p = Whole(call.result.shape), _inexact(call.arrays["p"])
    return _discrete.geometric(site, call.key, p, dtype=call.result.dtype)


def _of_gammas(formula: Formula, *names: str) -> Method:
    def method(call: Call) -> Array:
        if call.options.get("method", "exact") != "exact":
            return call.by_jax()
        values = call.floats(*names)
        return _evaluate(formula, call.key, call.result.shape, *values, fewest=1)

    return method


def _ball(call: Call) -> Array:
    p = jnp.asarray(call.arrays.get("p", 2), call.dtype)
    return _from_gammas.ball(Whole(call.result.shape), call.key, p)


def _suits_rows(rows: int, width: int) -> bool:
    return rows >= _FEWEST_ROWS and width <= _LONGEST_ROW


def _dirichlet(call: Call) -> Array:
    *shape, width = call.result.shape
    rows, (alpha,) = math.prod(shape), call.floats("alpha")
    in_steps = functools.partial(_from_gammas.dirichlet, Whole(call.result.shape))
    if not (_has_lanes(call.key, call.result.shape) and _suits_rows(rows, width)):
        return in_steps(call.key, alpha)

    def row(index: Array, key: Array, alpha: Array) -> Array:
        site = Element(index, Positions(rows, width), (width,))
        return _from_gammas.dirichlet(site, key, alpha)

    @jax.custom_jvp
    def by_row(*operands: Array) -> Array:
        return draw(row, tuple(shape), operands, ranks=[0, 1])

    # `draw` differentiates by scalars only.
    by_row.defjvp(functools.partial(jax.jvp, in_steps))
    return by_row(call.key, alpha)


def _noise(call: Call, logits: Array) -> Formula:
    mode = call.options.get("mode")
    return functools.partial(_weighted.gumbel_noise, dtype=logits.dtype, mode=mode)


def _categorical(call: Call) -> Array:
    key, logits = call.key, lax.stop_gradient(call.arrays["logits"])
    shape, size, noise = call.result.shape, call.result.size, _noise(call, logits)
    axis = call.options.get("axis", -1) % logits.ndim - logits.ndim
    rows, width = jnp.moveaxis(logits, axis, -1), logits.shape[axis]
    if not call.options.get("replace", True):
        count = math.prod(shape[: len(shape) + 1 - logits.ndim])
        moved = jnp.moveaxis(noise(Whole(logits.shape), key), axis, -1)
        return jnp.moveaxis(_weighted.best_few(moved, rows, count), -1, 0).reshape(
            shape
        )
    split = len(shape) + 1 + axis
    full = (*shape[:split], width, *shape[split:])
    # JAX's noise has a value for each category of each draw.
    bulky = isinstance(size * width, int) and size * width > max(
        _MOST_NOISE, logits.size
    )
    if bulky and (size * width > MOST_ELEMENTS or not counter_based(key)):
        return _weighted.rows_by_inversion(key, rows, shape)
    on_lanes = _has_lanes(key, full) and size * width >= _SMALL
    if on_lanes and (bulky or _suits_rows(size, width)):
        positions = Positions(size, width, math.prod(shape[split:]))

        def one(index: Array, key: Array, row: Array) -> Array:
            site = Element(index, positions, (width,))
            return _weighted.best(noise(site, key), row, -1)

        return draw(one, shape, [key, rows], ranks=[0, 1])
    return _weighted.best(_evaluate(noise, key, full), logits, axis)


def _choice(call: Call) -> Array:
    key, items, p = call.key, call.arrays.get("a"), call.arrays.get("p")
    shape, replace = call.options.get("shape", ()), call.options.get("replace", True)
    if math.prod(shape) == 0 or (p is None and not replace):
        return call.by_jax()
    axis = call.options.get("axis", 0)
    count = int(call.options["a"]) if items is None else items.shape[axis]
    if p is None:
        result = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(int))
        picks = _integers(key, jnp.asarray(0), jnp.asarray(count), result)
    elif replace:
        picks = _weighted.by_inversion(key, _inexact(p), shape)
    else:
        logits = jnp.log(jnp.maximum(_inexact(p), 0))
        noise = _noise(call, logits)(Whole(logits.shape), key)
        picks = _weighted.best_few(noise, logits, math.prod(shape)).reshape(shape)
    if items is None:
        return picks
    # Out of range, `take` gives NaN or an extreme integer.
    return jnp.take(items, picks, axis)


def _choices_options(arguments: dict[str, Any]) -> Set[str]:
    """A scalar `a` is the number of items."""
    return OPTIONS | {"a"} if np.ndim(arguments.get("a", 0)) == 0 else OPTIONS


def _require_enough(name: str, possible: np.ndarray, needed: int) -> None:
    if (possible < needed).any():
        raise ValueError(
            f"This draw needs {needed} or more items whose chance is above zero, but "
            f"`{name}` gives only {possible.min()}. Draw fewer, or weight more items."
        )


def _check_choice(arguments: dict[str, Any]) -> None:
    if "p" not in arguments or isinstance(arguments["p"], Tracer):
        return
    p, draws = np.asarray(arguments["p"]), math.prod(arguments.get("shape", ()))
    if not (p >= 0).all():
        raise ValueError(
            f"`p` of `choice` must hold weights of zero or more, but has {p.min()}. "
            "For log-probabilities, use `categorical`."
        )
    needed = min(draws, 1) if arguments.get("replace", True) else draws
    _require_enough("p", np.asarray((p > 0).sum()), needed)


def _check_categorical(arguments: dict[str, Any]) -> None:
    if arguments.get("replace", True) or isinstance(arguments["logits"], Tracer):
        return
    logits = np.asarray(arguments["logits"])
    possible = (logits != -np.inf).sum(arguments.get("axis", -1))
    shape = arguments.get("shape", possible.shape)
    _require_enough("logits", possible, math.prod(shape[: len(shape) - possible.ndim]))


def _count_operands(call: Call, *parameters: Any) -> list[Any]:
    """A key for the counts' own streams, and the parameters as floats of one width."""
    if call.result.size >= 2**32:
        raise ValueError(
            f"`{call.reference.__name__}` draws fewer than 2**32 values at once, but "
            f"`shape` is {call.result.shape}. Draw it in parts, each with its own key."
        )
    wide = any(x.dtype.itemsize == 8 for x in (call.result, *parameters))
    dtype = np.float64 if wide else np.float32
    words = jax.random.bits(call.key, (2,), np.uint32)
    return [words, *(lax.stop_gradient(x).astype(dtype) for x in parameters)]


def _poisson(call: Call) -> Array:
    mean = call.arrays["lam"]
    if call.options.get("method", "exact") != "exact":
        return call.jax_sampler()(call.key, jnp.minimum(mean, _counts.BEYOND_ANY_COUNT))
    element = functools.partial(_counts.poisson, dtype=call.result.dtype)
    return draw(element, call.result.shape, _count_operands(call, mean), ranks=[1, 0])


def _jaxs_for_rbg(call: Call, ours: Array, categories: int) -> Array:
    """An rbg key keeps JAX's counts, except where many trials make them inexact."""
    if not is_rbg(call.key):
        return ours
    n = call.arrays["n"]
    few = n.astype(np.float32) < 2**16
    arrays = call.arrays | {"n": jnp.where(few, n, 0)}
    jaxs = dataclasses.replace(call, key=jax.random.clone(call.key), arrays=arrays)
    return jnp.where(few.reshape(few.shape + (1,) * categories), jaxs.by_jax(), ours)


def _binomial(call: Call) -> Array:
    element = lambda *args: _counts.binomial(*args).astype(call.result.dtype)
    operands = _count_operands(call, call.arrays["n"], call.arrays["p"])
    counts = draw(element, call.result.shape, operands, ranks=[1, 0, 0])
    return _jaxs_for_rbg(call, counts, categories=0)


def _multinomial(call: Call) -> Array:
    trials, p, dtype = call.arrays["n"], call.arrays["p"], call.result.dtype
    p = jnp.broadcast_to(p, (*p.shape[:-1], call.result.shape[-1]))
    words, n, p = _count_operands(call, trials, p)
    whole = jnp.issubdtype(dtype, jnp.integer)
    if whole and trials.dtype in (np.int32, np.int64):
        n = trials  # Floats would not add up to it.

    def element(*args: Array) -> Array:
        counts = _counts.multinomial(*args)
        return _discrete.saturated(counts, dtype) if whole else counts.astype(dtype)

    operands = [words, n, *_counts.shares(p)]
    counts = draw(element, call.result.shape[:-1], operands, ranks=[1, 0, 1, 1])
    return _jaxs_for_rbg(call, counts, categories=1)


_EQUAL = "The values are JAX's wherever JAX's distribution is right."
_CLOSE = "The values agree with JAX's to rounding wherever its distribution is right."
_OWN = "The distribution is the same, but the values are not JAX's."

bits = sampler(jax.random.bits, _direct, "The values are JAX's.")
uniform = sampler(jax.random.uniform, _uniform, _EQUAL)
normal = sampler(jax.random.normal, _direct, _CLOSE)
truncated_normal = sampler(jax.random.truncated_normal, _truncated_normal, _CLOSE)
exponential = sampler(jax.random.exponential, _direct, _CLOSE)

randint = sampler(jax.random.randint, _randint, _EQUAL)
bernoulli = sampler(jax.random.bernoulli, _bernoulli, _EQUAL)
rademacher = sampler(jax.random.rademacher, _rademacher, _EQUAL)
geometric = sampler(jax.random.geometric, _geometric, _EQUAL)
categorical = sampler(
    jax.random.categorical, _categorical, _CLOSE, check=_check_categorical
)
choice = sampler(jax.random.choice, _choice, _CLOSE, _choices_options, _check_choice)

gamma = sampler(jax.random.gamma, _of_gammas(_from_gammas.gamma, "a"), _CLOSE)
loggamma = sampler(jax.random.loggamma, _of_gammas(_from_gammas.loggamma, "a"), _CLOSE)
beta = sampler(jax.random.beta, _of_gammas(_from_gammas.beta, "a", "b"), _CLOSE)
chisquare = sampler(
    jax.random.chisquare, _of_gammas(_from_gammas.chisquare, "df"), _CLOSE
)
t = sampler(jax.random.t, _of_gammas(_from_gammas.t, "df"), _CLOSE)
f = sampler(jax.random.f, _of_gammas(_from_gammas.f, "dfnum", "dfden"), _CLOSE)
generalized_normal = sampler(
    jax.random.generalized_normal,
    _of_gammas(_from_gammas.generalized_normal, "p"),
    _CLOSE,
)
dirichlet = sampler(jax.random.dirichlet, _dirichlet, _CLOSE)
ball = sampler(jax.random.ball, _ball, _CLOSE, lambda _: OPTIONS | {"d"})

poisson = sampler(jax.random.poisson, _poisson, _OWN)
binomial = sampler(jax.random.binomial, _binomial, _OWN)
multinomial = sampler(jax.random.multinomial, _multinomial, _OWN)

triangular = sampler(
    jax.random.triangular,
    _by_xla(_continuous.triangular, "left", "mode", "right"),
    _CLOSE,
    lambda _: OPTIONS - {"mode"},
)
wald = sampler(jax.random.wald, _by_xla(_continuous.wald, "mean"), _EQUAL)
rayleigh = sampler(jax.random.rayleigh, _by_xla(_continuous.rayleigh, "scale"), _EQUAL)
weibull_min = sampler(jax.random.weibull_min, _weibull_min, _EQUAL)
pareto = sampler(jax.random.pareto, _pareto, _EQUAL)
gumbel = sampler(
    jax.random.gumbel, lambda call: _continuous.mended_gumbel(call.by_jax()), _EQUAL
)
logistic = sampler(
    jax.random.logistic, lambda call: _continuous.mended_logistic(call.by_jax()), _EQUAL
)

# These differ from JAX's only in that narrow floats are computed in float32.
cauchy = sampler(jax.random.cauchy, Call.by_jax, _EQUAL)
laplace = sampler(jax.random.laplace, Call.by_jax, _EQUAL)
lognormal = sampler(jax.random.lognormal, Call.by_jax, _EQUAL)
maxwell = sampler(jax.random.maxwell, Call.by_jax, _EQUAL)
double_sided_maxwell = sampler(jax.random.double_sided_maxwell, Call.by_jax, _EQUAL)
multivariate_normal = sampler(jax.random.multivariate_normal, Call.by_jax, _EQUAL)
orthogonal = sampler(
    jax.random.orthogonal, Call.by_jax, _EQUAL, lambda _: OPTIONS | {"n", "m"}
)
