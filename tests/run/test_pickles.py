import pickle
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal


def test_a_result_pickled_by_the_first_release_opens_whole():
    # Six members x = 0 to 5 gave these outputs, and member 2 was not valid.
    x = np.arange(6)
    result = pickle.loads(Path(__file__).with_name("result_0_1_0.pickle").read_bytes())
    assert_array_equal(result.outputs["half"], x / 2)
    assert_array_equal(result.outputs["pair"], np.stack([x, -x], axis=1))
    assert_array_equal(result.failed, [2])
    assert_allclose(result.mean["half"], np.delete(x, 2).mean() / 2)
    assert_array_equal(result.replay(3)["pair"], [3, -3])
