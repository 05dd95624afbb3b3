"""Two processes run `work`, and leave what they found for this one to compare."""

import os
import sys
import traceback
import warnings
from pathlib import Path

import jax
import jax.random as jr
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_raises_regex
from support.processes import join_pair, run_pair
from support.runs import bits

import shardwise as sw

VALUES = np.arange(300, dtype=np.float32)


def member(key, scale):
    return {"draw": scale * jr.uniform(key), "key": key}


def found(result):
    return result.outputs["draw"][:], result.outputs["key"][:], result.mean, result.var


def test_two_processes_share_a_run_a_store_and_a_checkpoint(tmp_path):
    pair = run_pair(__file__, str(tmp_path), devices=2)
    assert [p.returncode for p in pair] == [0, 0], pair[0].stderr + pair[1].stderr

    alone = bits(found(sw.run(member, 300, key=jr.key(0), inputs=VALUES, chunk=300)))
    for rank in range(2):
        assert [bits(x) for x in sw.load(tmp_path / f"found{rank}")] == [alone] * 2
    assert sw.load(tmp_path / "state").tolist() == VALUES.tolist()


def work(folder, rank):
    mesh = jax.make_mesh((4,), ("i",))
    sharding = NamedSharding(mesh, P("i"))
    spread = jax.make_array_from_callback((300,), sharding, lambda at: VALUES[at])

    def run(n=300, **change):
        call = {"key": jr.key(0), "inputs": VALUES[:n], "mesh": mesh, "chunk": 64}
        return sw.run(member, n, **call | change)

    result = run(inputs=spread, chunk=None)
    assert result.replay(299)["draw"] == result.outputs["draw"][299]

    store = folder / "run"
    run(100, store=store)
    with assert_raises_regex(ValueError, "another key"):
        run(store=store, key=jr.key(1))
    if rank == 0:
        (store / "draw/c/0").unlink()
    with warnings.catch_warnings(action="ignore"):
        resumed = run(store=store)
    sw.save(folder / f"found{rank}", [found(result), found(resumed)])

    own = {"key": jr.key(rank), "inputs": VALUES + rank, "n": 8 + rank}
    for name, value in own.items():
        with assert_raises_regex(ValueError, f"`{name}` must be the same on every"):
            run(**{name: value})

    sw.save(folder / "state", spread)
    loaded = sw.load(folder / "state", like=spread)
    assert loaded.sharding == sharding
    assert all(
        np.array_equal(s.data, VALUES[s.index]) for s in loaded.addressable_shards
    )


if __name__ == "__main__":
    # Leave at once, where JAX would wait for the other process.
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
    (folder,) = join_pair()
    work(Path(folder), jax.process_index())
