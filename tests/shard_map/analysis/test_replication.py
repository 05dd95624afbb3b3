"""The replication check is sound and precise, and explains itself."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.scipy.sparse.linalg import cg
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, mapped, ramp, running_total

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def ragged_count(x):
    return lax.while_loop(lambda n: n < 3 * x, lambda n: n + 1, 0)


def rotate_into_carry(x):
    return lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], x), (0.0, 0.0, 0.0))[0]


def written_in_a_ragged_loop(x):
    count = jax.new_ref(0)

    def step(n):
        count[...] += 1
        return n + 1

    lax.while_loop(lambda n: n < 3 * x, step, 0)
    return count[...]


VARYING = {
    "argument": lambda x: x,
    "axis_index": lambda x: lax.axis_index("i"),
    "ragged_loop": ragged_count,
    "late_carry": rotate_into_carry,
    "branch": lambda x: lax.cond(x > 1, lambda: 1, lambda: 2),
    "pure_callback": lambda x: jax.pure_callback(np.sin, SCALAR, x),
    "io_callback": lambda x: io_callback(lambda: np.float32(1), SCALAR),
    "groups": lambda x: lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]]),
    "partial_permutation": lambda x: lax.ppermute(1.0, "i", [(0, 1)]),
    "scatter_of_shared": lambda x: lax.psum_scatter(jnp.arange(4.0), "i"),
    "shadowed_axis": lambda x: jax.pmap(lambda y: lax.psum(y, "i"), "i")(x[None]),
    "linear_solve": lambda x: jnp.linalg.solve(x * jnp.eye(2), jnp.ones(2)),
    "reference": written_in_a_ragged_loop,
}


@pytest.mark.parametrize("name", VARYING)
def test_value_that_can_differ_is_not_accepted_as_replicated(name):
    fn = mapped(lambda x: VARYING[name](x[0]), out_specs=P())
    with pytest.raises(ValueError, match="out_specs require replication"):
        jax.eval_shape(fn, ramp(4))


def loop_until_all_are_done(x):
    unfinished = lambda c: lax.pmax(c[1], "i") > 0.3
    return lax.while_loop(unfinished, lambda c: (c[0] + 1, c[1] / 2), (0, x))[0]


REPLICATED = {
    "all_gather": (lambda x: lax.all_gather(x, "i").max(), 2.0),
    "counter": (
        lambda x: lax.fori_loop(0, 3, lambda _, c: (c[0] + 1, x), (0, 0.0))[0],
        3,
    ),
    "agreed_loop": (loop_until_all_are_done, 3),
    "gathered_predicate": (
        lambda x: lax.cond(
            lax.all_gather(x, "i")[0] < 1, lambda: lax.psum(x, "i"), lambda: 0.0
        ),
        5.0,
    ),
    "callback_on_sum": (
        lambda x: jax.pure_callback(np.square, SCALAR, lax.psum(x, "i")),
        25.0,
    ),
}


@pytest.mark.parametrize("name", REPLICATED)
def test_value_that_cannot_differ_is_accepted_as_replicated(name):
    fn, expected = REPLICATED[name]
    assert_close(mapped(lambda x: fn(x[0]), out_specs=P())(ramp(4)), expected)


def test_each_mesh_axis_is_checked_on_its_own():
    body = lambda x: lax.psum(running_total(x), "j")
    options = {"in_specs": P("i", "j"), "mesh": auto_mesh(i=2, j=2)}
    result = mapped(body, out_specs=P("i"), **options)(ramp(4, 2))
    assert_close(result, ramp(2, 4).sum(1))
    with pytest.raises(ValueError, match="along mesh axis 'i'"):
        mapped(body, out_specs=P("j"), **options)(ramp(4, 2))


def test_nothing_differs_along_an_axis_of_one_device():
    fn = mapped(jnp.sin, P("i", "j"), P("i"), mesh=auto_mesh(i=2, j=1))
    assert_close(fn(ramp(2, 2)), np.sin(ramp(2, 2)))


HANGS = {
    "branch": lambda x: lax.cond(x > 1, lambda: lax.psum(x, "i"), lambda: x),
    "body": lambda x: lax.while_loop(
        lambda y: y < 9, lambda y: y + lax.psum(y, "i"), x
    ),
    "test": lambda x: lax.while_loop(lambda y: y < lax.pmax(y, "i"), jnp.exp, x),
    "late": lambda x: lax.while_loop(
        lambda y: y < 9, jax.jit(lambda y: x + lax.all_gather(y, "i").sum()), 0.0
    ),
}


@pytest.mark.parametrize("name", HANGS)
def test_collective_that_only_some_shards_reach_is_refused(name):
    with pytest.raises(ValueError, match=r"test_replication\.py.*predicate can differ"):
        jax.eval_shape(mapped(lambda x: HANGS[name](x[0])[None]), ramp(4))


def test_predicate_may_differ_along_another_axis_than_the_collective():
    def body(x):
        by_row = lax.axis_index("i") == 0
        return lax.cond(by_row, lambda: lax.psum(x, "j"), lambda: jnp.zeros((1, 1)))

    fn = mapped(body, P("i", "j"), P("i"), mesh=auto_mesh(i=2, j=2))
    assert_close(fn(ramp(2, 2)), np.float32([[1.5], [0]]))


def test_error_names_the_output_and_the_line_that_made_it_vary():
    lines = {}

    def body(x):
        shared = jnp.ones(3)
        lines["innocent"], unrelated = inspect.currentframe().f_lineno, jnp.sin(x)
        lines["guilty"], y = inspect.currentframe().f_lineno, shared * x
        return {"fine": unrelated, "stats": [y]}

    with pytest.raises(ValueError) as caught:
        mapped(body, out_specs={"fine": P("i"), "stats": P()})(ramp(4))
    message = str(caught.value)
    assert "`output['stats'][0]` has shape (3,)" in message
    assert f"test_replication.py:{lines['guilty']} " in message
    assert f"test_replication.py:{lines['innocent']} " not in message
    assert "lax.psum" in message


def test_linear_solve_whose_operator_sums_over_shards_is_replicated():
    def solve(x):
        return cg(lambda v: lax.psum(v * x, "i"), jnp.ones(1))[0]

    assert_close(mapped(solve, out_specs=P())(ramp(4)), np.float32([0.2]))
