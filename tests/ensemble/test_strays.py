"""Where plain vmap runs an ensemble, a member does no harm where it does not go."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close

import shardwise as sw

X = np.float32([0.2, 0.7, 1.5])


def counted(calls):
    """A callback that notes its operand, and returns one."""

    def note(x):
        calls.append(float(x))
        return np.float32(1)

    like = jax.ShapeDtypeStruct((), np.float32)
    return lambda x: io_callback(note, like, lax.stop_gradient(x))


def pooled_loop(call):
    return lambda x: eqx.internal.while_loop(
        lambda c: c < 1, lambda c: c + call(c) / 2, x, max_steps=4, kind="checkpointed"
    )


def with_reference(member):
    return lambda x: member(jax.new_ref(x)[...])


def symbolic(member):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    return lambda _: jax.eval_shape(sw.ensemble(member), like)


ROUTES = {
    "references": lambda member: sw.ensemble(with_reference(member)),
    "checkify": lambda member: checkify.checkify(sw.ensemble(member)),
    "symbolic": symbolic,
}


@pytest.mark.parametrize("route", ["references", "checkify"])
def test_a_finished_member_makes_no_callback(route):
    calls = []
    jax.block_until_ready(ROUTES[route](pooled_loop(counted(calls)))(X))
    assert sorted(calls) == pytest.approx([0.2, 0.7, 0.7])


def test_a_callback_that_only_some_reach_is_traced_with_symbolic_shapes():
    assert str(ROUTES["symbolic"](pooled_loop(counted([])))(X).shape) == "(n,)"


def test_references_are_written_beside_a_print_that_only_some_reach(capsys):
    factor = jax.new_ref(2.0)

    def member(row):
        total = lax.psum(row[...], "i")
        lax.cond(row[...] > 1, lambda: jax.debug.print("{:.1f}", total), lambda: None)
        row[...] *= factor[...]
        return total

    rows = jax.new_ref(jnp.asarray(X))
    assert_close(sw.ensemble(member, out_axes=None, axis_name="i")(rows), X.sum())
    assert_close(rows[...], 2 * X)
    jax.effects_barrier()
    assert capsys.readouterr().out == "2.4\n"


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_vjp3"), reason="JAX lacks it")
def test_a_hidden_backward_rule_leaves_each_member_its_own_callbacks():
    calls, before = [], jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", True)
    try:
        twice = jax.custom_vjp(lambda x: 2 * x)
        twice.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
        member = lambda x: twice(x) + lax.cond(x > 1, counted(calls), jnp.zeros_like, x)
        gradient = jax.grad(lambda x: sw.ensemble(member)(x).sum())(X)
    finally:
        jax.config.update("jax_custom_vjp3", before)
    assert_close(gradient, np.full_like(X, 2))
    assert calls == [1.5]


@pytest.mark.parametrize("route", ["references", "checkify"])
def test_a_callback_that_all_members_reach_runs_once_for_each(route):
    calls = []
    call = counted(calls)
    member = lambda x: lax.fori_loop(0, 1, lambda _, c: call(c), x)
    jax.block_until_ready(ROUTES[route](member)(X))
    assert sorted(calls) == X.tolist()


def test_a_nan_is_reported_beside_a_callback_that_vmap_would_refuse():
    member = lambda x: jnp.log(x - lax.cond(x < 1, counted([]), jnp.zeros_like, x))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        sw.ensemble(member)(X)


def doubled_twice(call):
    step = lambda c: (c[0] + 1, 2 * c[1] * call(c[1]))
    return lambda x: lax.while_loop(lambda c: c[0] < 2, step, (0, x))[1]


@pytest.mark.parametrize(
    ("derivative", "expected"),
    [
        (lambda f: jax.jvp(f, (X,), (X,))[1], 4 * X),
        (lambda f: jax.jacfwd(f)(X), 4 * np.eye(3, dtype=np.float32)),
    ],
    ids=["jvp", "jacfwd"],
)
def test_forward_mode_makes_a_loops_callback_once(derivative, expected):
    calls = []
    assert_close(derivative(sw.ensemble(doubled_twice(counted(calls)))), expected)
    assert sorted(calls) == sorted([*X.tolist(), *(2 * X).tolist()])


def test_a_gradient_of_large_weights_keeps_members_out_of_untaken_loops():
    trips = []

    def count(n):
        trips.append(int(n))
        return n

    def countdown(x):
        like = jax.ShapeDtypeStruct((), np.float32)
        step = lambda c: jax.pure_callback(count, like, c, vmap_method="sequential") - 1
        return lax.while_loop(lambda c: c > 0, step, x)

    def member(x, w):
        return (w * x).sum() + lax.cond(x < 2, countdown, jnp.zeros_like, x)

    mapped = sw.ensemble(member, (0, None), backend="xla")
    x, w = np.float32([1, 50]), np.ones(1025, np.float32)
    _, gradient = jax.value_and_grad(lambda w: mapped(x, w).sum())(w)
    assert_close(gradient, 51 * w)
    assert set(trips) == {1}
