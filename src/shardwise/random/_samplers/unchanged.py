"""Samplers that keep JAX's arithmetic, but compute narrow floats in float32."""

import jax

from .._requests import CLOSE, EQUAL, OPTIONS, Request, sampler

bits = sampler(jax.random.bits, "The values are JAX's.")(Request.by_jax_on_lanes)
normal = sampler(jax.random.normal, CLOSE)(Request.by_jax_on_lanes)
exponential = sampler(jax.random.exponential, CLOSE)(Request.by_jax_on_lanes)

cauchy = sampler(jax.random.cauchy, EQUAL)(Request.by_jax)
double_sided_maxwell = sampler(jax.random.double_sided_maxwell, EQUAL)(Request.by_jax)
laplace = sampler(jax.random.laplace, EQUAL)(Request.by_jax)
lognormal = sampler(jax.random.lognormal, EQUAL)(Request.by_jax)
maxwell = sampler(jax.random.maxwell, EQUAL)(Request.by_jax)
multivariate_normal = sampler(jax.random.multivariate_normal, EQUAL)(Request.by_jax)
orthogonal = sampler(jax.random.orthogonal, EQUAL, lambda _: OPTIONS | {"n", "m"})(
    Request.by_jax
)
