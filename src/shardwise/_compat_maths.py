"""Differences between JAX releases in what special functions return."""

import jax

# JAX 0.10 gives NaN for digamma(0), zeta(s, inf) and igamma(inf, x). JAX 0.12 gives
# their limits.
SPECIAL_FUNCTIONS_TAKE_LIMITS = jax.__version_info__ >= (0, 11)
