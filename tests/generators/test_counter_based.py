"""The scalar generators against Random123's known answers, and against JAX."""

import inspect
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwise._generators import BLOCK_FUNCTIONS, COUNTER_BASED

ANSWERS = Path(__file__).parent / "data" / "random123_known_answers.txt"
ROWS = [r.split() for r in ANSWERS.read_text().splitlines() if not r.startswith("#")]
LAYOUTS = [*((name, True) for name in COUNTER_BASED), ("threefry2x32", False)]


@pytest.fixture(params=LAYOUTS, ids=str)
def name(request):
    name, partitionable = request.param
    with jax.enable_x64(), jax.threefry_partitionable(partitionable):
        yield name


def sizes():
    """Only the unpartitionable layout treats odd and even sizes differently."""
    return [11] if jax.config.jax_threefry_partitionable else [6, 11]


def words(key):
    return tuple(jax.random.key_data(key))


def each_index(f, size):
    # Operation by operation: XLA takes long to compile an unrolled cipher.
    with jax.disable_jit():
        return jax.vmap(f)(jnp.arange(size, dtype=jnp.uint32))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]}-{row[2]}")
def test_block_gives_the_known_answer(row):
    generator = COUNTER_BASED[row[0]]
    values = [np.uint32(int(word, 16)) for word in row[2:]]
    n = generator.counter_words
    counter, key, expected = values[:n], values[n:-n], values[-n:]
    with jax.disable_jit():
        assert_array_equal(BLOCK_FUNCTIONS[row[0]](*key, *counter), expected)


@pytest.mark.parametrize("seed", [np.int32(-5), np.int64(-(2**40) - 3), np.uint32(7)])
def test_seed_is_jaxs(name, seed):
    with jax.disable_jit():
        ours = COUNTER_BASED[name].seed(jnp.asarray(seed))
    assert_array_equal(ours, words(jax.random.key(seed, impl=name)))


def test_fold_in_is_jaxs(name):
    key, data = jax.random.key(3, impl=name), np.uint32(2**31 + 9)
    with jax.disable_jit():
        ours = COUNTER_BASED[name].fold_in(words(key), data)
    assert_array_equal(ours, words(jax.random.fold_in(key, data)))


def test_split_is_jaxs(name):
    key = jax.random.key(3, impl=name)
    for size in sizes():
        at = partial(COUNTER_BASED[name].split_at, words(key), size=size)
        ours = np.stack(each_index(at, size), 1)
        assert_array_equal(ours, words(jax.random.split(key, size)))


@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_bits_are_jaxs(name, width):
    key = jax.random.key(3, impl=name)
    for size in sizes():
        at = partial(
            COUNTER_BASED[name].bits_at, words(key), size=size, bit_width=width
        )
        theirs = jax.random.bits(key, (size,), f"uint{width}")
        assert_array_equal(each_index(at, size), theirs, strict=True)


@pytest.mark.skipif(
    "num_streams" not in inspect.signature(jax.random.bits).parameters,
    reason="this JAX draws one stream at a time",
)
@pytest.mark.parametrize(("width", "streams"), [(16, 2), (32, 4), (64, 2)])
def test_streams_are_jaxs(name, width, streams):
    key, generator = jax.random.key(3, impl=name), COUNTER_BASED[name]
    ours = each_index(
        lambda i: generator.streams_at(words(key), i, 11, width, streams), 11
    )
    theirs = jax.random.bits(key, (11,), f"uint{width}", num_streams=streams)
    assert_array_equal(ours, theirs)
