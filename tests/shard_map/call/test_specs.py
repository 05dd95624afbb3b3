"""A spec that does not fit is reported with its array's path and a remedy."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support.shards import auto_mesh, mapped, ramp

import shardwise as sw


def first(tree):
    return tree["a"]


MISTAKES = {
    "indivisible": (
        P("i"),
        P("i"),
        r"args\[0\]\['a'\].*\(6, 4\).*divisible.*\nPad it to 8",
    ),
    "unknown_in": (P("k"), P(), r"args\[0\]\['a'\].*\(6, 4\).*refers to 'k'.*\['i'\]"),
    "unknown_out": (P(), P("k"), r"`output`.*\(6, 4\).*out_specs refers to 'k'"),
    "long_in": (P(None, None, "i"), P(), r"length 3.*rank 2.*\nShorten"),
    "long_out": (P(), P(None, None, "i"), r"`output`.*length 3.*rank 2"),
    "repeated": (P("i", "i"), P(), "names a mesh axis twice"),
    "structure": (({"b": P()},), P(), r"shard_map in_specs\[0\]"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_explained(name):
    in_specs, out_specs, message = MISTAKES[name]
    with pytest.raises(ValueError, match=message):
        mapped(first, in_specs, out_specs)({"a": ramp(6, 4)})


def test_spec_for_the_words_of_typed_keys_explains_their_rank():
    keys = jax.random.split(jax.random.key(0), 4)
    with pytest.raises(ValueError, match=r"(?s)\(4,\).*typed keys.*raw uint32 keys"):
        mapped(lambda keys: keys, P("i", None))(keys)


def test_scalar_output_with_a_split_spec_suggests_a_new_axis():
    with pytest.raises(ValueError, match=r"x\[None\]"):
        mapped(jnp.sum)(ramp(4))


def test_axis_left_out_of_axis_names_is_explained():
    with pytest.raises(ValueError, match="Add it to axis_names"):
        mapped(jnp.sin, P("j"), mesh=auto_mesh(i=2, j=2), axis_names={"i"})(ramp(4))


def test_string_is_not_a_spec():
    with pytest.raises(TypeError, match=r"in_specs\[0\] must be a .*PartitionSpec"):
        mapped(jnp.sin, ("i",))(ramp(4))


def test_function_must_be_callable():
    with pytest.raises(TypeError, match="callable"):
        mapped(3)


def test_mesh_is_needed():
    with pytest.raises(ValueError, match="set_mesh"):
        sw.shard_map(jnp.sin, in_specs=P(), out_specs=P())(ramp(4))
