import pickle
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import bits, result_bits

import shardwise as sw


def test_a_result_pickled_by_the_first_release_opens_whole():
    # Six members x = 0 to 5 gave these outputs, and member 2 was not valid.
    x = np.arange(6)
    result = pickle.loads(Path(__file__).with_name("result_0_1_0.pickle").read_bytes())
    assert_array_equal(result.outputs["half"], x / 2)
    assert_array_equal(result.outputs["pair"], np.stack([x, -x], axis=1))
    assert_array_equal(result.failed, [2])
    assert_allclose(result.mean["half"], np.delete(x, 2).mean() / 2)
    assert_array_equal(result.replay(3)["pair"], [3, -3])
    assert result.complete and "6 members, 1 failed" in repr(result)
    assert result.quantile(0.5)["half"] == np.median(np.delete(x, 2) / 2)
    assert result.to_dataframe()["member_failed"].tolist() == (x == 2).tolist()
    assert "<svg" in pickle.loads(pickle.dumps(result))._repr_html_()


def test_a_stores_result_pickled_by_the_first_release_reads_its_store(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("store"))
    result = pickle.loads(Path("../stored_result_0_1_0.pickle").read_bytes())
    opened = sw.open_run("format_1.zarr")
    assert result_bits(result) == result_bits(opened)
    assert bits(result.quantile(0.3)) == bits(opened.quantile(0.3))
