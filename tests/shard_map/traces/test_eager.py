"""Calls outside `jit`: traced each time, but compiled once for each program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import (
    assert_close,
    auto_mesh,
    explicit_mesh,
    mapped,
    ramp,
    running_total,
)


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

    with pytest.raises(ValueError, match="require replication"):
        mapped(count, out_specs=P())(ramp(4))


def test_gradient_through_a_python_branch_follows_each_shard():
    def body(w, x):
        if lax.psum(w * x.sum(), "i") > 0:
            return x * lax.cond(x[0] > 1, lambda w: 2 * w, lambda w: 5 * w, w)
        return x

    fn = mapped(body, (P(), P("i")))
    gradient = jax.grad(lambda w: fn(w, ramp(4)).sum())
    assert_close(gradient(1.0), np.float32([5, 5, 2, 2]) @ ramp(4))
    assert gradient(-1.0) == 0


def mean_of_gradients(loss, w):
    return lax.pmean(jax.grad(loss)(w), "i")


def gradient_of_mean(loss, w):
    return jax.grad(lambda w: lax.pmean(loss(w), "i"))(w)


@pytest.mark.parametrize("gradient", [mean_of_gradients, gradient_of_mean])
@pytest.mark.parametrize("make_mesh", [auto_mesh, explicit_mesh])
def test_python_loop_may_run_until_an_inner_gradient_is_small(gradient, make_mesh):
    def descend(x):
        w, steps = jnp.zeros(()), 0
        loss = lambda w: jnp.mean((w - x) ** 2) / 2
        while abs(slope := gradient(loss, w)) > 0.2:
            w, steps = w - slope / 2, steps + 1
        return w, steps

    with jax.set_mesh(make_mesh()):
        w, steps = mapped(descend, out_specs=P(), mesh=None)(ramp(8))
    assert steps == 3
    assert_close(w, np.float32(1.25 * 7 / 8))


def test_python_may_count_to_a_sum_and_effects_happen_once(capfd):
    @jax.jit
    def count(x):
        jax.debug.print("counting")
        return lax.psum(jnp.sum(running_total(x) > 1), "i")

    fn = mapped(lambda x: sum(x for _ in range(count(x))))
    assert_close(fn(ramp(4)), 2 * ramp(4))
    jax.effects_barrier()
    assert capfd.readouterr().out.count("counting") == 4


def test_python_branch_on_a_varying_value_is_refused():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        mapped(lambda x: x if x[0] > 0 else -x)(ramp(4))


@pytest.mark.parametrize("error", [KeyError, ValueError, RuntimeError])
def test_function_that_raises_runs_at_most_twice(error):
    runs = []

    def body(w, x):
        runs.append(None)
        raise error("from the body")

    with pytest.raises(error, match="from the body"):
        mapped(body, (P(), P("i")))(1.0, ramp(4))
    assert len(runs) <= 2
