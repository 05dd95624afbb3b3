"""Spare XLA's optimisations, which take most of the time of tests on small arrays."""

import jax
import pytest

_FLAG = "jax_disable_most_optimizations"


@pytest.fixture(autouse=True, scope="module")
def unoptimised():
    before = jax.config.read(_FLAG)
    jax.config.update(_FLAG, True)
    yield
    jax.config.update(_FLAG, before)


def optimised(f):
    """`f` compiled as it is for users, where XLA fuses multiply-adds."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 3})
