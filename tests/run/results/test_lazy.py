import tracemalloc

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

from shardwise._run.results.lazy import LazyRows
from shardwise._run.serialise.leaves import LeafType, to_host

ROWS = np.arange(10 * 3 * 2).reshape(10, 3, 2)
INDICES = [
    *(0, -1, np.int32(5), s_[:], s_[3:9:2], s_[::-3], s_[5:5], s_[8:99], (), ...),
    *(s_[2, 1], s_[:, 0, -1], s_[..., 1], s_[4, ...], s_[1:7, None], s_[None, 2]),
    *([9, 0, 9, -2], [], np.array([[1], [6]]), ROWS[:, 0, 0] % 4 == 0, ROWS > 30),
    *(s_[[1, 8], [0, 2]], s_[2:7, [2, 0]], s_[[1, 8], :, [0, 1]], s_[:, True]),
    *(s_[:, [0, 2], None, [1, 0]], s_[1:9, ..., np.int64(1)], s_[:, ROWS[0] > 2]),
]


def lazy(array, reads=None):
    def read(block):
        (reads if reads is not None else []).append(block)
        return to_host(array)[4 * block : 4 * block + 4]

    return LazyRows(LeafType.of(array, skip=1), len(array), 4, read)


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_indexing_means_what_it_does_in_numpy(index):
    assert_array_equal(lazy(ROWS)[index], ROWS[index], strict=True)


def random_part(rng):
    shape = [(), (), (1,), (2,), (2, 1), (0,)][rng.integers(6)]
    mask = [(), (), (10,), (3,), (2,), (10, 3), (3, 2), (10, 3, 2)][rng.integers(8)]
    ends = [None, *range(-11, 12)]
    steps = [None, 1, 2, 5, -1, -3]
    numbers, flags = rng.integers(-2, 2, shape), np.asarray(rng.random(mask) < 0.6)
    parts = [None, ..., int(rng.integers(-11, 11)), s_[:], s_[:]]
    parts += [slice(rng.choice(ends), rng.choice(ends), rng.choice(steps))]
    parts += [numbers, numbers.tolist(), flags, flags.tolist()]
    return parts[rng.integers(len(parts))]


def test_random_indices_give_what_numpy_gives_or_raise_as_it_does():
    rng, rows, valid = np.random.default_rng(0), lazy(ROWS), 0
    for _ in range(6000):
        index = tuple(random_part(rng) for _ in range(rng.integers(5)))
        try:
            expected = ROWS[index]
        except IndexError:
            with pytest.raises(IndexError):
                rows[index]
        else:
            found, valid = rows[index], valid + 1
            assert (type(found), found.shape) == (type(expected), expected.shape), index
            assert (found == expected).all(), index
    assert valid > 2000


@pytest.mark.parametrize(
    "index", [3, s_[..., True], s_[2:9], s_[..., 1], s_[5, 2], ...]
)
def test_indexing_keys_never_reaches_their_words(index):
    keys = jr.split(jr.key(0), (10, 3))
    assert lazy(keys).dtype == keys.dtype
    assert_array_equal(to_host(lazy(keys)[index]), to_host(keys[index]), strict=True)


def test_only_the_blocks_that_are_needed_are_read():
    reads = []
    lazy(ROWS, reads)[[9, 1, 8, 2]]
    assert reads == [0, 2]


@pytest.mark.parametrize("index", [s_[:, np.int64(1)], s_[:, [0, 2]], s_[:, ..., 1]])
def test_a_part_of_each_row_needs_no_memory_for_the_rest(index):
    block = np.zeros((4, 1000, 3))
    huge = LazyRows(LeafType((1000, 3), block.dtype), 400, 4, lambda _: block)
    tracemalloc.start()
    try:
        part = huge[index]
        assert tracemalloc.get_traced_memory()[1] < part.nbytes + 10 * block.nbytes
    finally:
        tracemalloc.stop()


def test_rows_convert_and_iterate():
    assert_array_equal(np.asarray(lazy(ROWS)), ROWS)
    assert_array_equal(jnp.asarray(lazy(ROWS)), ROWS)
    assert_array_equal(2 * lazy(ROWS) == 6, ROWS == 3)
    with pytest.raises(TypeError, match="read-only"):
        np.negative(ROWS, out=lazy(ROWS))
    with pytest.raises(AttributeError, match=r"x\[:\].mean"):
        lazy(ROWS).mean()
    assert_array_equal(list(lazy(ROWS)), ROWS)


@pytest.mark.parametrize(
    "index", [10, -11, [0, 10], s_[0, 0, 0, 0], s_[..., 0, 0, 0, 0], 0.5]
)
def test_bad_indices_raise(index):
    with pytest.raises(IndexError):
        lazy(ROWS)[index]
