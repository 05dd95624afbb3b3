from types import SimpleNamespace

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import xarray
from jax import lax
from support.ensembles import keys_of

import shardwise as sw

KEYS = keys_of(10)


def member(keys, params):
    return {"draw": jr.normal(keys) * params["rate"]}


def test_mismatched_counts_name_both_arguments_and_the_remedy():
    with pytest.raises(ValueError) as caught:
        sw.ensemble(member)(KEYS, {"rate": jnp.ones(9)})
    message = str(caught.value)
    assert "`keys` has 10 members on axis 0, but `params['rate']` has 9" in message
    assert "in_axes=(0, None)" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_axes": 0}, r"maps `params\['rate'\]` over axis 0.*\n.*\(0, None\)"),
        ({"in_axes": (1, None)}, r"maps `keys` over axis 1, but its shape is \(10,\)"),
        ({"in_axes": (0,)}, "`in_axes` has 1 entries, but the call has 2"),
        ({"in_axes": (0, {"other": None})}, "`in_axes` must be a prefix"),
        ({"in_axes": None}, "member count is unknown"),
        ({"in_axes": "0"}, "`in_axes` must be an int"),
        ({"in_axes": (0.5, None)}, "`in_axes` must be an int.*0.5"),
        ({"out_axes": True}, "`out_axes` must be an int"),
        ({"out_axes": (0, 0)}, "`out_axes` must be a prefix"),
        ({"out_axes": 1}, r"members of `result\['draw'\]` on axis 1"),
        ({"out_axes": None}, r"None for `result\['draw'\]`, but it differs"),
        ({"backend": "gpu"}, "`backend` must be one of.*'gpu'"),
        ({"mesh": 8}, "`mesh` must be a jax.sharding.Mesh"),
        ({"axis_name": ["i"]}, "`axis_name` must be hashable"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sw.ensemble(member, **{"in_axes": (0, None)} | options)(KEYS, {"rate": 1.0})


def test_a_mismatched_keyword_is_named():
    with pytest.raises(ValueError, match=r"`rate` has 3.\nArray keywords map"):
        sw.ensemble(lambda key, rate: rate)(KEYS, rate=jnp.ones(3))


def test_the_member_must_be_a_function():
    with pytest.raises(TypeError, match="`member` must be a function"):
        sw.ensemble(KEYS)


@pytest.mark.parametrize("axis_name", [None, "other"])
def test_a_collective_needs_its_axis_name(axis_name):
    with pytest.raises(ValueError, match=r"chains\).\nPass that name.*`axis_name`"):
        sw.ensemble(lambda x: lax.pmean(x, "chains"), axis_name=axis_name)(jnp.ones(3))


@pytest.mark.parametrize("column", [range(10), xarray.DataArray(np.ones(10))])
def test_a_column_that_is_no_array_is_not_silently_shared(column):
    with pytest.raises(ValueError, match=r"`y` is a .*\nConvert it"):
        sw.ensemble(lambda key, y: jnp.asarray(y))(KEYS, column)


def test_a_single_key_gets_the_advice_to_split_it():
    with pytest.raises(ValueError, match=r"jax.random.split\(key, n\)"):
        sw.ensemble(jr.normal)(KEYS[0])


@pytest.mark.parametrize("hide", [lambda x: SimpleNamespace(x=x), lambda x: lambda: x])
def test_a_result_that_hides_its_arrays_is_refused(hide):
    with pytest.raises(TypeError, match="holds arrays, but it is not a pytree"):
        sw.ensemble(hide)(np.ones(3))


def test_a_numpy_string_is_static():
    assert sw.ensemble(lambda x, name: name)(np.ones(3), np.str_("a")) == "a"
