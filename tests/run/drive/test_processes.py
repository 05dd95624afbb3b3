"""Two processes run `work`, and leave what they found for this one to compare."""

import io
import os
import signal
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
from shardwise._run.drive import views
from shardwise._run.places.folder import Folder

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
    assert not list((tmp_path / "own").glob("*"))


def work(folder, rank):
    mesh = jax.make_mesh((4,), ("i",))
    sharding = NamedSharding(mesh, P("i"))
    spread = jax.make_array_from_callback((300,), sharding, lambda at: VALUES[at])

    def run(n=300, f=member, **change):
        call = {"key": jr.key(0), "inputs": VALUES[:n], "mesh": mesh, "chunk": 64}
        return sw.run(f, n, **call | change)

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
    own |= {"force": rank == 0, "backend": ["auto", "lanes"][rank]}
    for name, value in own.items():
        with assert_raises_regex(ValueError, f"`{name}` must be the same on every"):
            run(**{name: value})
    with assert_raises_regex(ValueError, "`inputs` must be the same on every"):
        run(store=store, inputs=np.where(VALUES == 299, rank + VALUES, VALUES))
    with assert_raises_regex(ValueError, "`member` must be the same on every"):
        run(f=lambda key, scale: scale + rank, force=True)
    for mistake in {"n": -rank}, {"inputs": VALUES[rank:]}, {"chunk": 1 - rank}:
        with assert_raises_regex(ValueError, f"`{next(iter(mistake))}` must"):
            run(**mistake)
    theirs = jax.sharding.Mesh(mesh.devices[2 - 2 * rank :][:2], ("i",))
    with assert_raises_regex(ValueError, f"no device of process {rank}"):
        run(mesh=theirs)

    def interrupted(key, scale):
        if rank:
            signal.raise_signal(signal.SIGINT)
        return member(key, scale)

    with assert_raises_regex(KeyboardInterrupt, "Repeat the call"):
        run(f=interrupted, store=store)

    # The second process has a finished run where the first would start one.
    with assert_raises_regex(ValueError, "`store` must be one place"):
        run(store=store if rank else folder / "own")

    run(100, store=folder / "lagging")
    old = [io.BytesIO((folder / "lagging/_shardwise/progress.npz").read_bytes())] * rank
    Folder.open = lambda *at, real=Folder.open: old.pop() if old else real(*at)
    assert run(store=folder / "lagging").done == 300 and not old

    sw.save(folder / "state", spread)
    loaded = sw.load(folder / "state", like=spread)
    assert loaded.sharding == sharding
    assert all(
        np.array_equal(s.data, VALUES[s.index]) for s in loaded.addressable_shards
    )


if __name__ == "__main__":
    # Leave at once, where JAX would wait for the other process.
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    views._POLL_SECONDS, os.fsync = 0, lambda descriptor: None
    (folder,) = join_pair()
    work(Path(folder), jax.process_index())
