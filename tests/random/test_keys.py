"""The module's surface, generators' names, and `register`."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_array_equal
from support.generators import SQUARE, square

import shardwise.random as jr


@pytest.mark.parametrize("name", [n for n in dir(jax.random) if n[0] != "_"])
def test_name_of_jax_is_here_with_its_signature(name):
    ours, theirs = getattr(jr, name), getattr(jax.random, name)
    assert name in jr.__all__
    if ours is not theirs:
        defaults = [
            [
                (p.name, p.kind, p.default)
                for p in inspect.signature(f).parameters.values()
            ]
            for f in (ours, theirs)
        ]
        assert defaults[0] == defaults[1]


def test_every_listed_generator_makes_keys():
    square()
    assert {"threefry2x32", "philox4x32", "rbg", "square"} <= set(jr.generators())
    for name in jr.generators():
        assert jr.key_impl(jr.key(0, impl=name)) == name


def test_unknown_generator_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'twister'.*philox4x32.*threefry2x32"):
        jr.key(0, impl="twister")


def test_registered_generator_is_used_under_jit_and_vmap():
    def program(impl, seed):
        keys = jr.split(jr.fold_in(jr.key(seed, impl=impl), 7), 3)
        return jax.vmap(lambda key: jr.normal(key, (2,)))(keys)

    run = jax.jit(jax.vmap(program, (None, 0)), static_argnums=0)
    assert_array_equal(run(square(), jnp.arange(4)), run("threefry4x32", jnp.arange(4)))


def test_registered_keys_survive_key_data():
    keys = jr.split(jr.key(1, impl=square()), 3)
    words = jr.key_data(keys)
    assert words.shape == (3, 2, 2)
    again = jr.wrap_key_data(words, impl=jr.key_impl(keys))
    assert again.dtype == jr.key_dtype("square")
    assert (again == keys).all()


@pytest.mark.parametrize("name", ["square", "threefry2x32"])
def test_name_cannot_be_taken_twice(name):
    square()
    with pytest.raises(ValueError, match=f"{name}.*exists already"):
        jr.register(name, **SQUARE)


@pytest.mark.parametrize(
    ("part", "error", "message"),
    [
        ({"key_shape": 4}, TypeError, "`key_shape`"),
        ({"key_shape": ()}, ValueError, "`key_shape`"),
        ({"key_shape": (4,)}, ValueError, r"`seed`.*uint32\[4\].*uint32\[2, 2\]"),
        ({"seed": None}, TypeError, "`seed` must be a function"),
        ({"seed": lambda s: jnp.full((2, 2), s)}, TypeError, "`seed`.*returned int32"),
        ({"split": lambda k, s: jnp.stack([k] * s[0])}, ValueError, "`split`"),
        ({"fold_in": lambda k, d: tuple(k)}, TypeError, "`fold_in`.*tuple"),
        ({"bits": lambda k, n, s: jnp.full(s, k[0, 0])}, TypeError, "`bits`.*uint8"),
    ],
)
def test_faulty_generator_is_refused(part, error, message):
    with pytest.raises(error, match=message):
        jr.register("faulty", **(SQUARE | part))
    assert "faulty" not in jr.generators()
