import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwise._run.grid import Grid
from shardwise._run.results import gridded
from shardwise._run.serialise.leaves import LeafType

GRID = Grid({"a": np.arange(2), "b": np.arange(3)})
DONE = np.array([4, 2, 4, 0, 1, 3])
WHOLE = np.arange(48).reshape(2, 3, 4, 2)
NEVER_RAN = (np.arange(4) >= DONE.reshape(2, 3, 1))[..., None].repeat(2, axis=3)


def stored(dtype, asked):
    by_number = WHOLE.reshape(6, 4, 2).swapaxes(0, 1).reshape(24, 2).astype(dtype)

    def take(numbers):
        assert (np.diff(numbers) > 0).all() and (numbers // 6 < DONE[numbers % 6]).all()
        asked.extend(numbers.tolist())
        return by_number[numbers]

    return gridded.GridRows(LeafType((2,), np.dtype(dtype)), GRID, DONE, take)


@pytest.mark.parametrize(
    "index",
    [
        (),
        np.s_[:],
        1,
        (0, -1, 2),
        (1, 2, 0, 1),
        np.s_[..., 1],
        np.s_[::-1, None, 2:0:-1, ::3],
        np.s_[[1, 0, 1], :, [3, 0, -1]],
        np.s_[..., [[0], [2]], [1, 0]],
        np.s_[:, 5:],
        np.s_[True, 0],
        [],
        WHOLE[..., 0] % 3 == 0,
        WHOLE % 5 == 0,
        np.s_[0, [True, False, True]],
    ],
)
def test_stored_rows_are_indexed_as_numpy_indexes_them(monkeypatch, index):
    monkeypatch.setattr(gridded, "_SLAB_BYTES", 400)
    expected = np.where(NEVER_RAN, np.nan, WHOLE)[index]
    assert_array_equal(stored(float, [])[index], expected, strict=True)
    integers = np.ma.asarray(stored(int, [])[index])
    assert_array_equal(integers.astype(float).filled(np.nan), expected)


def test_only_the_members_that_are_asked_for_are_read():
    asked = []
    stored(float, asked)[0, 1]
    assert asked == [1, 7]


@pytest.mark.parametrize("index", [2, (0, -4), (0,) * 5, np.ones(3, bool), 0.5])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError):
        stored(float, [])[index]
