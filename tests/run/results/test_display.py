import re
import shutil
from xml.etree import ElementTree

import jax.random as jr
import numpy as np
import pytest
from support.results import result_of
from support.runs import identity, walk

import shardwise as sw
from shardwise._run.places.folder import Folder


def page(result):
    """The HTML, which is well formed."""
    return ElementTree.fromstring(result._repr_html_().encode())


def cells(result):
    return [[cell.text or "" for cell in row] for row in page(result).iter("tr")]


def bars(result):
    paths = page(result).iter("{http://www.w3.org/2000/svg}path")
    return [list(map(float, re.findall(r"v-([\d.]+)", x.get("d")))) for x in paths]


@pytest.mark.parametrize("keep", [True, False])
def test_each_row_has_a_histogram_of_the_valid_members(keep):
    values = np.array([0, 0, 0, 0, 1, 1, 2, 9])
    result = result_of({"k": values}, values == 9, keep=keep, quantiles=not keep)
    assert cells(result) == [
        ["", "mean", "stderr", "min", "max", "histogram"],
        ["k", "0.571429", "0.3", "0", "2", "0", "", "2"],
    ]
    assert bars(result) == [[20, 10, 5]]


@pytest.mark.parametrize("keep", [True, False])
def test_a_sweep_has_a_row_for_each_point(keep):
    rows = np.random.default_rng(0).normal(size=(20_000, 3)) + np.array([0, 10, 20])
    result = result_of(rows, done=[20_000, 0, 64], keep=keep, quantiles=not keep)
    assert [row[:3] for row in cells(result)] == [
        ["", "a", "count"],
        ["output", "0", "20,000"],
        ["output", "1", "0"],
        ["output", "2", "64"],
    ]
    assert repr(result).splitlines()[4].split()[:3] == ["output", "2", "64"]
    many, _ = bars(result)
    assert 9 <= np.argmax(many) <= 14
    assert 17 < float(cells(result)[3][-3]) < 20


def test_names_stay_text():
    name = "<script>alert(\"&amp;\")</script><img src=x onerror='a'>"
    result = result_of({name: np.ones(2), "\ud800": np.ones(2)})
    assert cells(result)[1][0] == name
    assert {x.tag.split("}")[-1] for x in page(result).iter()}.isdisjoint(
        {"script", "img"}
    )


def test_text_has_the_themes_colour_and_bars_suit_any_theme():
    text = result_of(np.arange(9.0))._repr_html_()
    (colour,) = re.findall(r'(?:color|background|fill|stroke)[:=]"?#?(\w+)', text)
    # Luminance and contrast as the Web Content Accessibility Guidelines define them.
    channels = (np.array(list(bytes.fromhex(colour))) / 255 + 0.055) / 1.055
    luminance = channels**2.4 @ [0.2126, 0.7152, 0.0722] + 0.05
    assert min(1.05 / luminance, luminance / 0.07) > 3


def test_odd_values_can_be_shown():
    outputs = {
        "constant": np.full(3, 0.1),
        "empty": np.ones((3, 0)),
        "flag": np.array([True, False, True]),
        "huge": np.array([-1.7e308, 0, 1.7e308]),
        "infinite": np.array([np.inf, np.nan, -np.inf]),
        "long": 2**62 + np.arange(3),
        "tiny": np.array([0, 5e-324, 1e-323]),
        "z": np.ones(3, complex),
    }
    assert [len(x) for x in bars(result_of(outputs))] == [1, 2, 3, 1, 2]
    assert not bars(result_of(outputs, keep=False))
    assert not bars(sw.run(walk, 0, key=jr.key(0)))
    assert len(cells(sw.run(identity, 2, key=jr.key(0)))) == 1


@pytest.mark.filterwarnings("ignore:.*members failed")
def test_a_large_store_is_hardly_read_and_a_lost_one_still_shows(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise._run.store.manifest.BLOCK_ROWS", 8)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    options = {"store": tmp_path / "run", "chunk": 2000, "valid": lambda x: x != 0}
    result = sw.run(identity, 2000, inputs=np.arange(2000.0), **options)
    files, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *x: files.append(x) or read(*x))
    *_, low, _, high = cells(result)[1]
    assert 0 < float(low) < 10 and float(high) > 1800
    assert len(files) <= 2 * 48
    shutil.rmtree(tmp_path / "run")
    assert cells(result)[1] == ["output", "1000", "13", "1", "1999"]
