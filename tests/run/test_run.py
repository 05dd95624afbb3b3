import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.sparse
import zarr
from jax.experimental import sparse
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from support.runs import (
    bits,
    identity,
    keys_of,
    plain,
    result_bits,
    scaled,
    unbroken,
    walk,
)

import shardwise as sw
from shardwise import _compiler
from shardwise._run.drive import chunks, engine
from shardwise._run.members import Members
from shardwise._run.results import memory


def test_outputs_and_statistics_are_those_of_vmap():
    result = sw.run(walk, 300, key=jr.key(0))
    expected = jax.jit(lambda key: jax.vmap(walk)(jr.split(key, 300)))(jr.key(0))
    assert bits(result.outputs["key"]) == bits(expected["key"])
    assert_array_equal(result.outputs["path"]["ups"], expected["path"]["ups"])
    assert_allclose(result.outputs["end"], expected["end"], atol=1e-6)
    ends = result.outputs["end"].astype(np.float64)
    assert_allclose(result.mean["end"], ends.mean(), rtol=1e-12)
    assert_allclose(result.var["end"], ends.var(ddof=1), rtol=1e-12)
    assert_array_equal(result.max["path"]["ups"], [1, 1, 1])
    assert result.mean["key"] is None
    assert (result.count, result.complete, result.reproducible) == (300, True, True)
    assert result.failed.tolist() == []


@pytest.mark.parametrize("chunk", [None, 1, 7, 64, 1000])
def test_bits_do_not_depend_on_the_chunk(chunk):
    assert result_bits(sw.run(walk, 100, key=jr.key(0), chunk=chunk)) == unbroken(100)


@pytest.mark.parametrize(
    ("shape", "kind", "chunk"),
    [((3,), AxisType.Auto, None), ((2, 4), AxisType.Explicit, 13)],
)
def test_bits_do_not_depend_on_the_mesh(shape, kind, chunk):
    devices = np.array(jax.devices()[-np.prod(shape) :]).reshape(shape)
    mesh = Mesh(devices, ("x", "y")[: len(shape)], (kind,) * len(shape))
    with jax.set_mesh(mesh):
        result = sw.run(walk, 100, key=jr.key(0), mesh=mesh, chunk=chunk)
    assert result_bits(result) == unbroken(100)


def test_bits_are_those_of_ensemble_and_of_replay():
    def member(key):
        return jnp.exp(jr.normal(key)) * 1.1 + 0.3

    result = sw.run(member, 50, key=jr.key(0), keep=False, chunk=16)
    expected = sw.ensemble(member)(keys_of(jr.key(0), 50))
    assert result.outputs is None
    assert bits([result.replay(i) for i in range(50)]) == bits(
        list(np.asarray(expected))
    )


@pytest.mark.parametrize("key", [jr.PRNGKey(3), jr.key(3, impl="philox4x32")])
def test_members_get_the_kind_of_key_that_was_given(key):
    outputs = sw.run(lambda key: key, 5, key=key).outputs
    assert outputs.dtype == key.dtype
    assert bits(outputs) == bits(keys_of(key, 5))


def test_the_last_possible_member_gets_its_own_key():
    result = sw.run(lambda key: key, 1, key=jr.key(0))
    (key,) = result._recompute(Members(range(2**32 - 1, 2**32)))
    assert key == jr.fold_in(jr.key(0), np.uint32(2**32 - 1))


def test_inputs_may_be_any_kind_of_array(tmp_path):
    values = np.arange(40.0).reshape(20, 2)
    np.save(tmp_path / "values.npy", values.astype(">f4"))
    line = jax.make_mesh((4,), ("i",))
    inputs = {
        "numpy": values,
        "map": np.load(tmp_path / "values.npy", mmap_mode="r"),
        "zarr": zarr.create_array({}, data=values, chunks=(3, 2)),
        "sharded": jax.device_put(values, NamedSharding(line, P("i"))),
        "keys": jr.split(jr.key(0), 20),
    }
    outputs = sw.run(lambda row: row, 20, inputs=inputs, chunk=8).outputs
    assert bits(outputs.pop("keys")) == bits(inputs["keys"])
    assert bits(outputs) == bits([values.astype(np.float32)] * 4)


def test_inputs_are_read_a_chunk_at_a_time():
    class Rows:
        shape, dtype = (25,), np.dtype(np.float32)

        def __getitem__(self, span):
            reads.append((span.start, span.stop))
            return np.ones(25, np.float32)[span]

    reads = []
    sw.run(scaled, 25, key=jr.key(0), inputs=Rows(), chunk=10)
    assert reads == [(0, 10), (10, 20), (20, 25)]


def test_chunks_share_one_compilation_and_so_do_calls():
    def member(key):
        return jr.uniform(key)

    for seed, n in (0, 95), (1, 31):
        sw.run(member, n, key=jr.key(seed), chunk=10)
    assert list(engine._CODE[member][1].by_size) == [10]


def test_a_second_call_uses_its_own_key_and_closure():
    table = {}

    def member(key):
        return table["offsets"] + (jr.key_data(key)[0] >> 8).astype(int)

    for seed, offset in (0, 1), (1, 1), (1, 2):
        table["offsets"] = np.full(2, offset)
        expected = table["offsets"] + (plain(keys_of(jr.key(seed), 4))[:, :1] >> 8)
        assert_array_equal(sw.run(member, 4, key=jr.key(seed)).outputs, expected)


@pytest.mark.filterwarnings("ignore:`member` runs partly")
def test_a_second_call_uses_its_own_callbacks():
    def member(x):
        jax.debug.callback(logs[-1].append, x)
        return x

    logs = []
    for _ in range(2):
        logs.append([])
        sw.run(member, 1, inputs=np.ones(1))
    jax.effects_barrier()
    assert logs == [[1], [1]]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_member_may_be_a_module_on_another_mesh(kind):
    shapes = jax.eval_shape(lambda: eqx.nn.Linear(2, 4, key=jr.key(0)))
    layer = jax.tree.map(lambda x: jnp.arange(x.size * 1.0).reshape(x.shape), shapes)
    xs = np.linspace(0, 1, 12, dtype=np.float32).reshape(6, 2)
    expected = xs @ np.asarray(layer.weight).T + np.asarray(layer.bias)
    other = jax.make_mesh((4,), ("i",), (kind,))
    layer = jax.device_put(layer, NamedSharding(other, P("i")))
    for mesh in None, Mesh(jax.devices()[6:], ("j",)):
        assert_allclose(sw.run(layer, 6, inputs=xs, mesh=mesh).outputs, expected, 1e-5)


def test_no_members_give_an_empty_result():
    result = sw.run(walk, 0, key=jr.key(0))
    assert result.outputs["path"]["ups"].shape == (0, 3)
    assert result.count == 0 and np.isnan(result.mean["end"])


@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_is_respected(x64):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        result = sw.run(scaled, 9, key=jr.key(0), inputs=np.ones(9), chunk=4)
    assert result.outputs.dtype == (np.float64 if x64 else np.float32)
    assert result.replay(8) == result.outputs[8]


def test_jaxs_debugging_switches_are_safe():
    with jax.disable_jit():
        assert result_bits(sw.run(walk, 100, key=jr.key(0))) == unbroken(100)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        sw.run(jnp.sqrt, 2, inputs=np.array([1.0, -1.0]))


def test_the_check_for_reused_keys_sees_a_member_that_has_run_before():
    member = lambda key: jr.uniform(key) + jr.normal(key)
    sw.run(member, 4, key=jr.key(0))
    with jax.debug_key_reuse(True):
        assert sw.run(jr.uniform, 4, key=jr.key(0), chunk=2).count == 4
        with pytest.raises(jax.errors.KeyReuseError):
            sw.run(member, 4, key=jr.key(0))


def test_a_region_left_to_xla_is_reported_once():
    with pytest.warns(RuntimeWarning, match="through XLA") as caught:
        result = sw.run(identity, 20, inputs=np.ones(20), chunk=5, backend="xla")
    assert [w.filename for w in caught] == [__file__]
    assert not result.reproducible


def test_chunks_shrink_to_fit_the_members_working_memory(monkeypatch):
    def member(x):
        return jnp.sort(x * np.arange(1000.0))[1]

    monkeypatch.setattr(chunks, "available_memory", lambda: 800_000)
    monkeypatch.setattr(chunks, "available_cores", lambda: 4)
    # On several cores, blocks run in a program of their own, with their own bound.
    with _compiler.settings(cores=1), pytest.warns(RuntimeWarning, match="through XLA"):
        assert sw.run(member, 128, inputs=np.ones(128), backend="xla").mean == 1
    assert min(engine._CODE[member][1].by_size) * 4000 <= 200_000


def rbg_in_a_loop(_):
    draw = jax.jit(lambda i, x: x + jr.uniform(jr.key(i, impl="rbg")))
    return jax.lax.fori_loop(0, 2, draw, 0.0)


def raw_rbg(key):
    return jax.lax.rng_bit_generator(jnp.tile(jr.key_data(key), 2), (2,))[1]


BAD_CALLS = [
    ({"n": -1}, ValueError, r"between 0 and 2\*\*32"),
    ({"n": 2**32 + 1}, ValueError, r"between 0 and 2\*\*32"),
    ({"n": 1e6}, TypeError, r"Write 10\*\*6"),
    ({"chunk": 0}, ValueError, "`chunk` must be at least 1"),
    ({"member": 3}, TypeError, "`member` must be a function"),
    ({"member": sw.ensemble(walk)}, TypeError, "Pass the function itself"),
    ({"key": None}, ValueError, "neither `key` nor `inputs`"),
    ({"key": 0}, TypeError, "`key` must be a key, but got int"),
    ({"key": np.zeros(3, np.uint32)}, TypeError, r"uint32\[3\]"),
    ({"key": jr.split(jr.key(0), 4)}, ValueError, "single key"),
    ({"key": jr.key(0, impl="rbg")}, ValueError, "'rbg'"),
    ({"inputs": jr.split(jr.key(0, impl="unsafe_rbg"), 4)}, ValueError, "unsafe_rbg"),
    ({"member": rbg_in_a_loop}, ValueError, "`member` uses the generator 'rbg'"),
    ({"valid": lambda _: rbg_in_a_loop(0) < 2}, ValueError, "`valid` uses.*'rbg'"),
    ({"member": raw_rbg}, ValueError, "rng_bit_generator"),
    ({"member": lambda _: sparse.eye(2)}, TypeError, "todense"),
    ({"inputs": {"a": np.ones(5)}}, ValueError, r"inputs\['a'\].*n=4 rows.*has 5"),
    ({"inputs": np.float32(1)}, ValueError, "is a scalar"),
    ({"inputs": [1, 2, 3, 4]}, TypeError, "numpy.asarray"),
    ({"inputs": np.array(list("abcd"))}, TypeError, "must hold numbers"),
    ({"member": lambda _: [np.zeros((), jax.float0)]}, TypeError, r"outputs\[0\]"),
    ({"member": lambda _, r=jax.new_ref(1.0): r[...]}, TypeError, "mutable"),  # noqa: B008
    ({"mesh": 8}, TypeError, "`mesh` must be"),
    ({"backend": "gpu"}, ValueError, "backend"),
    ({"on_error": "skip"}, ValueError, "`on_error` must be"),
    ({"valid": True}, TypeError, "`valid` must be a function"),
    ({"valid": lambda out: out["path"]["ups"] > 0}, TypeError, r"bool\[3\]"),
    ({"valid": lambda out: 0 < out["end"] < 1}, TypeError, "written in JAX"),
    ({"store": {}}, TypeError, "`store` must be a path"),
    ({"store": "memory://run"}, ValueError, "a folder, or a URL"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_named_and_make_no_store(tmp_path, change, error, message):
    call = {"member": walk, "n": 4, "key": jr.key(0), "store": tmp_path / "run"}
    with pytest.raises(error, match=message):
        sw.run(**call | change)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (np.array([1, 2**40]), ValueError, "do not fit in int32"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked values"),
        (scipy.sparse.coo_array(np.eye(2)).tocsr(), TypeError, "dense array"),
    ],
)
def test_rows_that_jax_would_get_wrong_are_refused(inputs, error, message):
    with pytest.raises(error, match=message):
        sw.run(identity, 2, inputs=inputs, chunk=2)


def test_outputs_too_big_for_memory_are_refused_before_starting():
    with pytest.raises(MemoryError, match=r"keep=False.*store="):
        sw.run(lambda key: jr.uniform(key, (10_000,)), 2**32, key=jr.key(0))


@pytest.mark.parametrize("where", ["inputs", "outputs"])
def test_a_row_too_big_for_memory_is_refused_from_its_shape(monkeypatch, where):
    monkeypatch.setattr(memory, "available_memory", lambda: 2**32)
    monkeypatch.setattr(engine.Engine, "__init__", None)
    row = (2**30,) if where == "inputs" else ()
    inputs = np.broadcast_to(np.float32(0), (2, *row))
    member = jnp.sum if row else lambda x: jnp.full(2**30, x)
    with pytest.raises(MemoryError, match="One member's"):
        sw.run(member, 2, inputs=inputs, keep=False)


def reader(read):
    members = {"shape": (6, 2), "dtype": np.dtype(np.int32)}
    return type("Reader", (), members | {"__getitem__": lambda _, at: read(at)})()


ROWS = np.arange(12, dtype=np.int32).reshape(6, 2)


@pytest.mark.parametrize("rows", [ROWS[:5], ROWS[:, :1], ROWS[:, 0], ROWS / 2])
def test_a_reader_must_give_the_rows_that_it_promised(rows):
    with pytest.raises(ValueError, match=r"`inputs\[0:6\]` must be int32\[6,2\]"):
        sw.run(identity, 6, inputs=reader(rows.__getitem__), chunk=6)


def test_a_reader_may_reuse_its_buffer():
    def read(at):
        buffer[: at.stop - at.start] = ROWS[at]
        return buffer[: at.stop - at.start]

    buffer = np.empty_like(ROWS)
    result = sw.run(identity, 6, inputs=reader(read), chunk=2)
    assert_array_equal([result.replay(i) for i in range(6)], ROWS)


@pytest.mark.parametrize("stored", [False, True])
def test_replay_refuses_inputs_that_have_changed(tmp_path, monkeypatch, stored):
    monkeypatch.setattr("shardwise._run.tracing.inputs._CHECKED_BYTES", 16)
    rows, store = ROWS.copy(), tmp_path if stored else None
    for n in 3, 6:
        result = sw.run(identity, n, inputs=rows[:n], store=store, chunk=3)
    rows[2:4] = rows[[3, 2]]
    assert_array_equal([result.replay(1), result.replay(5)], ROWS[[1, 5]])
    with pytest.raises(ValueError, match="`inputs` has changed"):
        result.replay(2)


@pytest.mark.parametrize("wrap", [identity, jax.jit])
def test_replay_keeps_the_arrays_that_the_member_closed_over(wrap):
    weights = np.ones(2, np.int32)
    result = sw.run(wrap(lambda x: weights * x), 6, inputs=ROWS)
    weights[:] = 7
    assert_array_equal(result.replay(3), ROWS[3])


@pytest.mark.filterwarnings("ignore:`member` runs partly")
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_each_member_gets_one_matrix_of_a_sparse_batch(kind):
    dense = np.stack([np.eye(5, k=k, dtype=np.float32) for k in range(3)])
    member = lambda a: (a.data.sum() / a.shape[0], a.todense())
    compress = jax.jit(lambda x: kind.fromdense(x, nse=5, n_batch=x.ndim - 2))
    result = sw.run(member, 3, inputs=compress(dense), chunk=2)
    assert_allclose(result.outputs[0], dense.sum(2).mean(1), rtol=1e-6)
    assert_array_equal(result.outputs[1], dense)
    with pytest.raises(ValueError):
        sw.run(member, 5, inputs=compress(dense[0]))


@pytest.mark.filterwarnings("ignore:`member` runs partly")
def test_a_second_call_uses_its_own_rule_for_vmap():
    member = jax.custom_batching.custom_vmap(lambda x: x)
    for c in 2, 3:
        member.def_vmap(lambda size, batched, x, c=c: (c * x, True))
        assert_array_equal(sw.run(member, 6, inputs=ROWS).outputs, c * ROWS)


def test_running_under_a_transformation_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda key: sw.run(walk, 4, key=key))(jr.key(0))
    with pytest.raises(TypeError, match="outside jit, grad"):
        jax.grad(lambda c: sw.run(lambda x: c * x, 4, inputs=np.ones(4)).mean)(1.0)
