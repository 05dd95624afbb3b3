"""DataFrames as inputs, and `to_dataframe`."""

import datetime
import pickle
import sys

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support.results import result_of
from support.runs import identity, walk

import shardwise as sw
from shardwise._run.results.goal import Goal

COLUMNS = {"x": [0.1, 2.5, -1.0], "k": [3, 1, 2], "on": [True, False, True]}
either = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def model(row):
    y = jnp.where(row["on"], row["x"] * row["k"], 0)
    return {"y": y, "x": -row["x"], "pair": jnp.stack([y, y])}


def columns_of(table):
    return {name: np.asarray(table[name]).tolist() for name in table.columns}


@either
def test_a_row_is_a_dict_and_the_table_joins_inputs_and_outputs(library):
    table = library.DataFrame(COLUMNS)
    found = sw.run(model, 3, inputs=table).to_dataframe()
    x = np.float32(COLUMNS["x"])
    assert type(found) is library.DataFrame
    assert list(columns_of(found).items()) == [
        *COLUMNS.items(),
        ("x~2", (-x).tolist()),
        ("y", (x * np.float32([3, 0, 2])).tolist()),
    ]
    assert columns_of(table) == COLUMNS


@pytest.mark.parametrize(
    "index",
    [
        [7, 7, 0],
        [2.0, 0.5, 1.0],
        list("cab"),
        pd.MultiIndex.from_tuples([(1, "a"), (0, "b"), (0, "a")]),
    ],
)
def test_rows_go_by_position_and_keep_their_index(index):
    table = pd.DataFrame(COLUMNS, index=index)
    found = sw.run(model, 3, inputs=table).to_dataframe()
    assert found.index.equals(table.index)
    assert found["y"].tolist()[1:] == [0, -2]


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1],
        ["b", 0],
        ["a.b <c>", ""],
        ["dtype", "shape"],
        ["member_failed", "^x.*$"],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 0)]),
    ],
)
def test_columns_may_have_any_distinct_names(labels):
    table = pd.DataFrame([[1.0, 2.0], [3.0, 5.0]], columns=labels)
    first, second = labels
    result = sw.run(lambda row: row[second] - row[first], 2, inputs=table)
    expected = [[1, 2, 1], [3, 5, 2]]
    assert result.to_dataframe().to_numpy().tolist() == expected


def test_repeated_names_are_refused():
    with pytest.raises(ValueError, match="several columns named 'a'"):
        sw.run(identity, 1, inputs=pd.DataFrame([[1, 2, 3]], columns=list("baa")))


@pytest.mark.filterwarnings("ignore:.*members failed")
def test_nullable_and_nested_columns_become_arrays():
    pandas = pd.DataFrame(
        {
            "i": pd.array([1, 2], "Int16"),
            "b": pd.array([True, False], "boolean"),
            "f": pd.array([0.5, None], "Float32"),
            "z": [1j, 2],
        }
    )
    polars = pl.DataFrame(
        {"f": [0.5, None], "v": [[1, 2], [3, 4]]},
        schema_overrides={"v": pl.Array(pl.Int8, 2)},
    )
    inputs = pandas, polars, pandas["i"], pl.Series([True, False])
    result = sw.run(identity, 2, inputs=inputs)
    a, b, series, flags = result.outputs
    assert_array_equal(a["i"], np.int16([1, 2]), strict=True)
    assert_array_equal(a["b"], [True, False], strict=True)
    assert_array_equal(a["f"], np.float32([0.5, np.nan]), strict=True)
    assert_array_equal(a["z"], np.complex64([1j, 2]), strict=True)
    assert_array_equal(b["f"], [0.5, np.nan])
    assert_array_equal(b["v"], np.int8([[1, 2], [3, 4]]), strict=True)
    assert series.tolist() == [1, 2] and flags.tolist() == [True, False]
    assert result.to_dataframe()["member_failed"].tolist() == [False, True]
    assert result.to_dataframe(library="polars")["input.0.z.imag"].to_list() == [1, 0]


DAY = datetime.date(2020, 1, 1)
NESTED = pl.Array(pl.Int8, 1)


@pytest.mark.parametrize(
    ("column", "error", "text"),
    [
        (pd.Series(["a", "b"]), TypeError, "integer codes"),
        (pl.Series(["a", "b"]), TypeError, "integer codes"),
        (pd.Series([5, 7], dtype="category"), TypeError, "integer codes"),
        (pl.Series(["a", "b"], dtype=pl.Categorical), TypeError, "integer codes"),
        (pd.Series([1, 2.0], dtype=object), TypeError, "type is object"),
        (pd.Series(pd.to_datetime([DAY, DAY])), TypeError, "days since"),
        (pd.Series(pd.to_timedelta([1, 2], "s")), TypeError, "days since"),
        (pd.Series(pd.period_range("2020", periods=2)), TypeError, "period"),
        (pl.Series([DAY, DAY]), TypeError, "days since"),
        (pl.Series([[1], [1, 2]]), TypeError, "arrays of one size"),
        (pl.Series([1, 2], dtype=pl.Int128), TypeError, "Int128"),
        (pl.Series([1, 2], dtype=pl.Decimal(5, 2)), TypeError, "cast it to floats"),
        (
            pd.Series([1, None], dtype="Int64"),
            ValueError,
            "1 of its values are missing",
        ),
        (pd.Series([True, None], dtype="boolean"), ValueError, "missing"),
        (pl.Series([1, None]), ValueError, "missing"),
        (pl.Series([True, None]), ValueError, "missing"),
        (pl.Series([[1], [None]], dtype=NESTED), ValueError, "missing"),
        (pd.Series([1, 2**40]), ValueError, "do not fit in int32.*jax_enable_x64"),
        (pl.Series([1, -(2**40)]), ValueError, "do not fit in int32"),
    ],
)
def test_a_column_that_cannot_be_an_array_is_named(column, error, text, tmp_path):
    library = pd if isinstance(column, pd.Series) else pl
    table = library.DataFrame({"fine": [1.0, 2.0], "odd": column})
    with pytest.raises(error, match=rf"^`inputs\['odd'\]` .*{text}"):
        sw.run(identity, 2, inputs=table, store=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_other_faults_of_a_table_are_explained():
    with pytest.raises(TypeError, match=r"(?s)\['a'\].*\['e'\].*2 more columns"):
        sw.run(identity, 1, inputs=pl.DataFrame(dict.fromkeys("abcdefg", ("s",))))
    with pytest.raises(TypeError, match=r"inputs.collect\(\)"):
        sw.run(identity, 3, inputs=pl.LazyFrame(COLUMNS))
    with pytest.raises(ValueError, match="must have a column"):
        sw.run(identity, 3, inputs=pd.DataFrame(index=range(3)))
    with pytest.raises(ValueError, match="must have n=2 rows"):
        sw.run(identity, 2, inputs=pd.DataFrame(COLUMNS))


def test_only_tables_need_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "narwhals", None)
    table = pd.DataFrame(COLUMNS)
    result = sw.run(model, 3, inputs=dict(table))
    with pytest.raises(ImportError, match=r"shardwise\[tables\]"):
        result.to_dataframe()
    with pytest.raises(ImportError, match=r"shardwise\[tables\]"):
        sw.run(model, 3, inputs=table)


def test_inputs_that_change_after_the_run_are_never_shown():
    table, array = pd.DataFrame(COLUMNS), np.array([0.1, 0.2])
    of_table, of_array = (
        sw.run(model, 3, inputs=table),
        sw.run(identity, 2, inputs=array),
    )
    assert columns_of(of_array.to_dataframe())["input"] == [0.1, 0.2]
    copies = pickle.loads(pickle.dumps([of_table, of_array]))
    shown = of_table.to_dataframe()
    table.loc[0, "x"] = shown.loc[0, "x"] = array[0] = 9
    assert of_table.to_dataframe()["x"][0] == copies[0].to_dataframe()["x"][0] == 0.1
    assert copies[1].to_dataframe()["input"][0] == 0.1
    with pytest.raises(ValueError, match="`inputs` has changed since the run"):
        of_array.to_dataframe()


def test_only_scalars_get_columns():
    found = sw.run(walk, 4, key=jr.key(0)).to_dataframe()
    assert list(found.columns) == ["end"]
    inputs = {"a": {"b": np.arange(2)}, "v": np.ones((2, 3)), "k": jr.split(jr.key(0))}
    found = sw.run(lambda x: x["a"]["b"], 2, inputs=inputs).to_dataframe()
    assert columns_of(found) == {"a.b": [0, 1], "output": [0, 1]}


@either
def test_a_store_is_joined_with_any_table_of_its_members(library, tmp_path):
    table = library.DataFrame(COLUMNS)
    first = sw.run(model, 3, inputs=table, store=tmp_path).to_dataframe()
    again = sw.run(model, 3, inputs=table, store=tmp_path).to_dataframe()
    opened = sw.open_run(tmp_path)
    assert list(opened.to_dataframe().columns) == ["x", "y"]
    joined = opened.to_dataframe(inputs=table)
    assert columns_of(joined) == columns_of(again) == columns_of(first)
    assert opened.to_dataframe(inputs={"site": list("abc")})["site"][2] == "c"
    with pytest.raises(ValueError, match="n=3 members, but it has 2"):
        opened.to_dataframe(inputs=table[:2])


@pytest.mark.parametrize("as_table", [pd.DataFrame, pl.DataFrame, dict])
def test_an_unfinished_run_has_the_rows_that_ran(as_table, monkeypatch):
    two = lambda self, statistics, next=Goal.next: next(Goal(2), statistics)
    monkeypatch.setattr(Goal, "next", two)
    monkeypatch.setattr("shardwise._run.shortfalls.describe", lambda *args: [])
    inputs = as_table({name: np.array(x) for name, x in COLUMNS.items()})
    found = columns_of(sw.run(model, 3, inputs=inputs).to_dataframe())
    assert found["x"] == COLUMNS["x"][:2] and found["y"][1] == 0


def test_a_sweep_has_a_row_for_each_member_that_ran():
    rows = np.arange(9).reshape(3, 3)
    result = result_of({"a": rows}, rows == 5, done=[3, 0, 2])
    assert columns_of(result.to_dataframe()) == {
        "a": [0, 0, 0, 2, 2],
        "replicate": [0, 1, 2, 0, 1],
        "a~2": [0, 3, 6, 2, 5],
        "member_failed": [False] * 4 + [True],
    }
    study = sw.sweep(lambda u, v: u * v, {"u": [0.1, 2], "v": [3, 1]})
    found = study.to_dataframe(library="polars")
    assert found.columns == ["u", "v", "output"]
    assert found["u", "v"].rows() == [(0.1, 3), (0.1, 1), (2, 3), (2, 1)]
    assert_array_equal(found["output"], study.outputs.ravel())


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, jnp.int4, np.uint64])
def test_any_type_of_output_gets_a_column(library, dtype):
    found = result_of(np.arange(3).astype(dtype)).to_dataframe(library=library)
    assert found["output"].to_list() == [0, 1, 2]


def test_a_table_needs_kept_outputs_and_a_known_library():
    with pytest.raises(ValueError, match="keep=True"):
        result_of(np.ones(2), keep=False).to_dataframe()
    with pytest.raises(ValueError, match="`library` must be"):
        result_of(np.ones(2)).to_dataframe(library="numpy")
