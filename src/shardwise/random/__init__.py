"""A replacement for `jax.random`, with better samplers, named generators and an audit.

Every name of `jax.random` is here, with its signature. Those that this module does
not define are JAX's own.
"""

from typing import TYPE_CHECKING, Any

import jax.random

if TYPE_CHECKING:  # Editors cannot see the names that are copied below.
    from jax.random import *  # noqa: F403  # pyright: ignore

from ._audit import Finding, audit
from ._keys import (
    PRNGKey,
    generators,
    key,
    key_dtype,
    key_impl,
    register,
    wrap_key_data,
)
from ._samplers import (
    ball,
    bernoulli,
    beta,
    binomial,
    bits,
    categorical,
    cauchy,
    chisquare,
    choice,
    dirichlet,
    double_sided_maxwell,
    exponential,
    f,
    gamma,
    generalized_normal,
    geometric,
    gumbel,
    laplace,
    loggamma,
    logistic,
    lognormal,
    maxwell,
    multinomial,
    multivariate_normal,
    normal,
    orthogonal,
    pareto,
    poisson,
    rademacher,
    randint,
    rayleigh,
    t,
    triangular,
    truncated_normal,
    uniform,
    wald,
    weibull_min,
)

__all__ = [
    "Finding",
    "PRNGKey",
    "audit",
    "ball",
    "bernoulli",
    "beta",
    "binomial",
    "bits",
    "categorical",
    "cauchy",
    "chisquare",
    "choice",
    "dirichlet",
    "double_sided_maxwell",
    "exponential",
    "f",
    "gamma",
    "generalized_normal",
    "generators",
    "geometric",
    "gumbel",
    "key",
    "key_dtype",
    "key_impl",
    "laplace",
    "loggamma",
    "logistic",
    "lognormal",
    "maxwell",
    "multinomial",
    "multivariate_normal",
    "normal",
    "orthogonal",
    "pareto",
    "poisson",
    "rademacher",
    "randint",
    "rayleigh",
    "register",
    "t",
    "triangular",
    "truncated_normal",
    "uniform",
    "wald",
    "weibull_min",
    "wrap_key_data",
]

_FROM_JAX = {n for n in dir(jax.random) if not n.startswith("_")} - set(__all__)
globals().update({name: getattr(jax.random, name) for name in _FROM_JAX})
__all__ += sorted(_FROM_JAX)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    # Names that JAX has deprecated are not in its `dir`, and warn when they are read.
    if not name.startswith("_") and hasattr(jax.random, name):
        return getattr(jax.random, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
