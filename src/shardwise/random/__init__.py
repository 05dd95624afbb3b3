"""A replacement for `jax.random`, with better samplers, named generators and an audit.

Every name of `jax.random` is here, with its signature. Those that this module does
not define are JAX's own.
"""

# A sampler's call is checked in `_requests`, and drawn by its family in `_samplers`.
# That uses the algorithms of `_variates`, which `_draw` runs for each element.

import jax.random
from jax.random import *  # noqa: F403  # pyright: ignore

from ._audit import Finding as Finding
from ._audit import audit as audit
from ._keys import PRNGKey as PRNGKey
from ._keys import generators as generators
from ._keys import key as key
from ._keys import key_dtype as key_dtype
from ._keys import key_impl as key_impl
from ._keys import register as register
from ._keys import wrap_key_data as wrap_key_data
from ._samplers.continuous import gumbel as gumbel
from ._samplers.continuous import logistic as logistic
from ._samplers.continuous import pareto as pareto
from ._samplers.continuous import rayleigh as rayleigh
from ._samplers.continuous import triangular as triangular
from ._samplers.continuous import uniform as uniform
from ._samplers.continuous import wald as wald
from ._samplers.continuous import weibull_min as weibull_min
from ._samplers.counts import binomial as binomial
from ._samplers.counts import multinomial as multinomial
from ._samplers.counts import poisson as poisson
from ._samplers.discrete import bernoulli as bernoulli
from ._samplers.discrete import geometric as geometric
from ._samplers.discrete import rademacher as rademacher
from ._samplers.discrete import randint as randint
from ._samplers.gammas import ball as ball
from ._samplers.gammas import beta as beta
from ._samplers.gammas import chisquare as chisquare
from ._samplers.gammas import dirichlet as dirichlet
from ._samplers.gammas import f as f
from ._samplers.gammas import gamma as gamma
from ._samplers.gammas import generalized_normal as generalized_normal
from ._samplers.gammas import loggamma as loggamma
from ._samplers.gammas import t as t
from ._samplers.truncated import truncated_normal as truncated_normal
from ._samplers.unchanged import bits as bits
from ._samplers.unchanged import cauchy as cauchy
from ._samplers.unchanged import double_sided_maxwell as double_sided_maxwell
from ._samplers.unchanged import exponential as exponential
from ._samplers.unchanged import laplace as laplace
from ._samplers.unchanged import lognormal as lognormal
from ._samplers.unchanged import maxwell as maxwell
from ._samplers.unchanged import multivariate_normal as multivariate_normal
from ._samplers.unchanged import normal as normal
from ._samplers.unchanged import orthogonal as orthogonal
from ._samplers.weighted import categorical as categorical
from ._samplers.weighted import choice as choice

__all__ = ["Finding", "audit", "generators", "register"]
__all__ += [name for name in dir(jax.random) if not name.startswith("_")]  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> object:
    # Names that JAX has deprecated are not in its `dir`, and warn when they are read.
    if not name.startswith("_") and hasattr(jax.random, name):
        return getattr(jax.random, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
