import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardwise as sw

VALUES = np.array([4, -1, 9, np.inf, 1, -2, 16], np.float32)


def root(x):
    return {"root": jnp.sqrt(x), "sign": jnp.sign(x).astype(int)}


def checked(x):
    return eqx.error_if(x, x < 0, "needs a positive value") + 1


def test_members_with_a_nan_are_left_out_with_one_warning():
    with pytest.warns(
        RuntimeWarning, match=r"2 of 7 members failed \(1, 5\)"
    ) as caught:
        result = sw.run(root, 7, inputs=VALUES, chunk=2)
    assert len(caught) == 1
    assert (result.failed.tolist(), result.count) == ([1, 5], 5)
    assert (result.min["sign"], result.max["root"]) == (1, np.inf)
    assert result.outputs["sign"][5] == -1


def test_valid_replaces_the_default():
    with pytest.warns(RuntimeWarning, match="1 of 7"):
        result = sw.run(root, 7, inputs=VALUES, valid=lambda out: out["root"] != 3)
    assert result.failed.tolist() == [2]
    assert np.isnan(result.mean["root"]) and result.min["sign"] == -1


def test_a_run_in_which_everything_fails_has_no_statistics():
    with pytest.warns(RuntimeWarning, match=r"\(0, 1, 2, 3, 4, \.\.\.\)"):
        result = sw.run(root, 7, inputs=VALUES, valid=lambda _: False)
    assert result.count == 0 and np.isnan(result.mean["sign"])


def test_an_error_names_the_member_by_its_place_in_the_run():
    with pytest.raises(RuntimeError, match=r"(?s)member 3 .*positive value.*on_error"):
        sw.run(checked, 5, inputs=VALUES[2:], chunk=2)


@pytest.mark.filterwarnings("ignore:`member` runs partly")
@pytest.mark.parametrize(("backend", "devices"), [("auto", 1), ("auto", 4), ("xla", 1)])
def test_recorded_errors_do_not_end_the_run(backend, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    options = {"on_error": "record", "backend": backend, "mesh": mesh, "chunk": 3}
    with pytest.warns(RuntimeWarning, match="2 of 7"):
        result = sw.run(checked, 7, inputs=VALUES, **options)
    assert result.failed.tolist() == [1, 5]
    assert_array_equal(result.outputs, np.where(VALUES < 0, np.nan, VALUES + 1))
    with pytest.raises(RuntimeError, match=r"member 5 raised: .*positive value"):
        result.replay(5)


def test_a_solve_that_runs_out_of_steps_is_recorded():
    def decay(rate):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: -rate * y),
            diffrax.Heun(),
            *(0.0, 1.0, 0.1, 1.0),
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
            max_steps=200,
        ).ys[0]

    rates = np.array([0.5, 1e6, 1.0])
    with pytest.warns(RuntimeWarning, match="1 of 3"):
        result = sw.run(decay, 3, inputs=rates, on_error="record")
    assert result.failed.tolist() == [1]
    assert_allclose(result.mean, np.exp(-rates[::2]).mean(), rtol=1e-2)


@pytest.mark.filterwarnings("ignore:`member` runs partly")
def test_a_host_callback_that_raises_fails_only_its_member():
    def invert(x):
        return np.float32(1 / float(x))

    def member(x):
        return jax.pure_callback(invert, x, x, vmap_method="sequential")

    values = np.arange(40.0) - 21
    with pytest.raises(RuntimeError, match="member 21 raised: ZeroDivisionError"):
        sw.run(member, 40, inputs=values)
    with pytest.warns(RuntimeWarning, match="1 of 40"):
        result = sw.run(member, 40, inputs=values, on_error="record")
    assert result.failed.tolist() == [21]
    assert_allclose(np.delete(result.outputs * values, 21), 1, rtol=1e-6)


def test_a_judge_counts_even_if_python_takes_it_for_false():
    class AllOf(list):
        def __call__(self, x):
            return all(test(x) for test in self)

    assert sw.run(jnp.sqrt, 2, inputs=np.array([-1.0, 1.0]), valid=AllOf()).count == 2
