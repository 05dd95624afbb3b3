"""A gradient taken inside does not depend on what JAX records of the source."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import source_info_util
from jax.sharding import PartitionSpec as P
from jaxlib import _jax
from support.shards import assert_close, mapped, ramp, running_total

W, X = ramp(3) / 2, ramp(8, 3)
# All on one line, and compiled apart, as the cells of a notebook are.
SOURCES = {
    "call": "lambda f, *args: f(*args)",
    "loss": "lambda w, x: jnp.sum(jnp.tanh(x @ w) ** 2)",
    "mean_loss": "lambda w, x: lax.pmean(loss(w, x), 'i') + jnp.sum(w**2)",
    "centred": "lambda w, x: jnp.sum((x @ w - lax.pmean(x @ w, 'i')) ** 2 * x[:, 0])",
}
RIGHT = [
    "mode(loss, 1)(w, x)",
    "mode(loss)(jnp.ones(3), x)",
    "lax.psum(mode(loss)(w, x), 'i')",
    "mode(loss)(w, x) + 0 * running_total(x)",
    "mode(mean_loss)(w, x)",
    "mode(mean_loss)(w, x) + mode(loss)(jnp.ones(3), x)",
    "mode(mean_loss)(w, x) + lax.psum(mode(loss)(w, x), 'i')",
    "lax.pmean(mode(centred)(w, x), 'i')",
]
REFUSED = [
    "mode(loss)(w, x)",
    "mode(loss)(w, x) + mode(mean_loss)(w, x)",
    "mode(centred)(w, x)",
]
HIDDEN = "/hidden_library"
FILES = {
    "exec": "<string>",
    "installed": str(Path(np.__file__).with_name("training.py")),
    "hidden": f"{HIDDEN}/training.py",  # Flax hides its frames so.
}
source_info_util.register_exclusion(HIDDEN)


@pytest.fixture
def no_locations():
    names = "traceback_in_locations_limit", "include_full_tracebacks_in_locations"
    before = {f"jax_{name}": jax.config.values[f"jax_{name}"] for name in names}
    for name, value in before.items():
        jax.config.update(name, type(value)(0))
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def no_tracebacks():
    _jax.set_tracebacks_enabled(False)
    yield
    _jax.set_tracebacks_enabled(True)


def defined(expression, mode, file):
    scope = {"jnp": jnp, "lax": lax, "mode": mode, "running_total": running_total}
    for name, source in {**SOURCES, "f": f"lambda w, x: ({expression})[None]"}.items():
        scope[name] = eval(compile(source, file, "eval"), scope)
    return scope["f"]


@functools.cache
def in_forward_mode(expression):
    each = jax.vmap(defined(expression, jax.jacfwd, ""), (None, 0), axis_name="i")
    return jax.jit(each)(W, X.reshape(4, 2, 3))[:, 0]


def on_shards(expression, file, out_specs=None, mode=jax.grad):
    fn = mapped(defined(expression, mode, file), (P(), P("i")), out_specs)
    return jax.jit(fn)(W, X)


@pytest.mark.parametrize("place", FILES)
@pytest.mark.parametrize("expression", RIGHT)
def test_gradient_is_that_of_forward_mode(expression, place, no_locations):
    assert_close(on_shards(expression, FILES[place]), in_forward_mode(expression), 1e-4)


@pytest.mark.parametrize("place", FILES)
@pytest.mark.parametrize("expression", REFUSED)
def test_gradient_that_jax_would_sum_is_refused(expression, place, no_locations):
    for out_specs in (P("i"), P()):
        with pytest.raises(ValueError, match=r"lax\.psum"):
            on_shards(expression, FILES[place], out_specs)


@pytest.mark.parametrize("place", FILES)
@pytest.mark.parametrize(
    "expression",
    [
        "lax.pmean(mode(loss)(w, x), 'i')",
        # One expression calls both the product and the sum.
        "call(lax.psum, mode(lambda w, x: call(jnp.dot, x, w).sum())(w, x), 'i')",
    ],
)
def test_sum_does_not_excuse_one_in_a_backward_rule(expression, place):
    def by_a_rule(f):
        wrapped = jax.custom_vjp(f)
        wrapped.defvjp(lambda *a: (f(*a), a), lambda a, ct: jax.vjp(f, *a)[1](ct))
        return jax.grad(wrapped)

    result = on_shards(expression, FILES[place], mode=by_a_rule)
    assert_close(result, in_forward_mode(expression))


@pytest.mark.parametrize("expression", RIGHT + REFUSED)
def test_without_any_traceback_a_gradient_is_right_or_refused(
    expression, no_tracebacks
):
    try:
        result = on_shards(expression, __file__)
    except ValueError as error:
        assert "lax.psum" in str(error)
    else:
        assert_close(result, in_forward_mode(expression), 1e-4)
