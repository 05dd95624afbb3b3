"""Calls outside `jit`: traced each time, but compiled once for each program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, mapped, ramp, running_total


def test_same_program_is_not_compiled_again(caplog):
    def call(table):
        body = lambda x: jax.nn.relu(running_total(table * x))[None]
        return mapped(body)(ramp(8))

    call(np.ones(2, np.float32))
    with jax.log_compiles():
        result = call(np.full(2, 3, np.float32))
    assert "Compiling" not in caplog.text
    assert_close(result, 3 * ramp(4, 2).sum(1))


def test_changed_python_state_is_seen():
    state = {}
    inner = lambda x: jax.jit(lambda x: state["table"] * x)(x) / state["zero"]
    fn = mapped(inner)
    for table, zero, sign in [(1, 0.0, 1), (1, -0.0, -1), (-1, -0.0, 1)]:
        state.update(table=np.float32([table]), zero=zero)
        assert_close(fn(ramp(4)), np.full(4, sign * np.inf))


def test_changed_derivative_rule_is_seen():
    for slope in (2.0, 3.0):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda t, *_, slope=slope: slope * t)
        _, tangent = jax.jvp(mapped(identity), (ramp(4),), (ramp(4),))
        assert_close(tangent, slope * ramp(4))


def test_python_branch_does_not_hide_an_output_that_varies():
    def count(x):
        assert lax.psum(x, "i") > 0
        return lax.while_loop(lambda n: n < x[0], lambda n: n + 1, jnp.int32(0))

    with pytest.raises(ValueError, match="its shards differ"):
        mapped(count, out_specs=P())(ramp(4))


def test_gradient_through_a_python_branch_warns_that_it_is_unchecked():
    fn = mapped(lambda x: 2 * x if lax.psum(x, "i") > 0 else x)
    with pytest.warns(UserWarning, match="cannot be checked"):
        assert_close(jax.grad(lambda x: fn(x).sum())(ramp(4)), np.full(4, 2.0))
