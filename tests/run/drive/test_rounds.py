"""Two processes run `work`, and leave what they found for this one to compare."""

import itertools
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from support.processes import join_pair, run_pair
from support.runs import bits, result_bits, snapshot

import shardwise as sw
from shardwise._run.drive.shares import Dealer
from shardwise._run.members import Members
from shardwise._run.places.folder import Folder, _Renames
from shardwise._run.store import manifest
from shardwise._run.team import Team

pytestmark = pytest.mark.filterwarnings("ignore:.*members failed")
WIDTH, BLOCK = 500, 16
X = np.arange(1024, dtype=np.float32)


def wide(key):
    x = jr.uniform(key, (WIDTH,))
    return {"x": x, "odd": jnp.where(x[0] < 0.01, jnp.nan, x[1])}


def noisy(key, scale, shift):
    return shift + scale * jr.normal(key)


def run(n, **options):
    return sw.run(wide, n, key=jr.key(0), **{"chunk": 128} | options)


def sweep(tolerance, **options):
    grid = {"scale": [0.5, 1.0, 2.0], "shift": np.arange(2.0)}
    options |= {"key": jr.key(1), "replicates": 999, "until_stderr": tolerance}
    return sw.sweep(noisy, grid, chunk=512, quantiles=True, **options)


def found(result, *more):
    fields = [result.done, result.failed, result.mean, result.var, result.max, *more]
    return [
        np.frombuffer(x, np.uint8) for _, _, x in bits(jax.tree.map(np.asarray, fields))
    ]


class Inputs:
    """Row 700 makes something happen."""

    shape, dtype = X.shape, X.dtype

    def __init__(self, event):
        self.event = event

    def __getitem__(self, span):
        if span.start <= 700 < span.stop:
            self.event()
        return X[span]


def scaled(key, x):
    return x * jr.uniform(key, (3,))


def from_inputs(inputs, **options):
    return sw.run(scaled, len(X), key=jr.key(2), inputs=inputs, chunk=64, **options)


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "BLOCK_ROWS", BLOCK)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_blocks):
    folder = tmp_path_factory.mktemp("pair")
    with warnings.catch_warnings(action="ignore"):
        run(37, store=folder / "rows")
    pair = run_pair(__file__, str(folder))
    codes = [p.returncode for p in pair]
    assert codes == [0, -signal.SIGKILL], pair[0].stderr + pair[1].stderr
    return folder


@pytest.fixture(scope="module")
def both(folder):
    return [sw.load(folder / f"found{rank}") for rank in range(2)]


def test_only_statistics_travel_and_no_more_for_more_members(both):
    expected = bits(found(run(4096, keep=False)))
    for own in both:
        assert bits(own["statistics"]) == expected
        few, many = own["bytes"]
        assert many <= few < 16 * 4 * WIDTH


def test_each_process_writes_its_own_rows(both, folder, tmp_path):
    run(4099, store=tmp_path / "rows")
    assert snapshot(folder / "rows") == snapshot(tmp_path / "rows")
    for own in both:
        assert own["blocks"] > 0.45 * 4099 / BLOCK
        assert own["store bytes"] < 0.1 * 4099 * 4 * WIDTH


def test_a_process_that_cannot_write_sends_its_rows(both, folder):
    assert both[1]["read-only blocks"] == 0
    assert result_bits(sw.open_run(folder / "read-only")) == result_bits(run(300))


def test_points_stop_at_the_same_counts_and_go_on_to_a_finer_tolerance(
    both, folder, tmp_path
):
    alone = sweep(0.12, store=tmp_path / "sweep")
    assert len(set(alone.done.ravel())) > 2
    for own in both:
        assert bits(own["sweep"]) == bits(
            found(alone, alone.outputs[:], alone.quantile(0.2))
        )
    files = [snapshot(x / "sweep") for x in (folder, tmp_path)]
    assert files[0] == files[1]


def test_an_error_on_one_process_is_raised_or_recorded_on_all(both):
    for own in both:
        assert "member 700 raised" in own["raised"] and "unlucky" in own["raised"]
        assert own["recorded"].tolist() == [700]
        assert "unreadable" in own["unreadable"]


def test_ctrl_c_on_one_process_stops_all_at_the_same_member(both):
    done = both[0]["interrupted"][0].view(np.int64).item()
    assert 600 < done <= 700
    expected = sw.run(scaled, done, key=jr.key(2), inputs=X[:done], chunk=64)
    for own in both:
        assert bits(own["interrupted"]) == bits(found(expected, expected.outputs))


def test_a_run_that_loses_a_process_resumes_on_one(folder):
    assert "lost contact" in (folder / "lost.txt").read_text()
    assert 0 < sw.open_run(folder / "lost").done <= 700
    assert result_bits(from_inputs(X, store=folder / "lost")) == result_bits(
        from_inputs(X)
    )


def test_rounds_cover_the_members_in_order_and_evenly():
    cases = itertools.product([[1, 1], [2, 1, 4]], [1, 7, 1000], [1, 13, 4000], [0, 5])
    for weights, points, replicates, first in cases:
        lot = Members.of(range(points), range(replicates), points)[first:]
        dealer, loads = Dealer(weights, lot.span.stop, 4, alike=False, timed=False), []
        left = lot
        while left:
            shares = dealer.deal(left, 0)
            for share in shares:
                assert share.span.start == left.span.start
                left = left[len(share) :]
            loads.append(list(map(len, shares)))
        assert len(loads) <= 8 and np.sum(loads) == len(lot)
        due = len(lot) * np.array(weights) / sum(weights)
        assert np.all(abs(np.sum(loads, axis=0) - due) <= len(lot) / 32 + 8)


def message_of(call):
    try:
        call()
    except (RuntimeError, OSError) as error:
        return str(error)


def work(folder, rank):
    mesh, counts, own = jax.make_mesh((2,), ("i",)), {"bytes": 0, "blocks": 0}, {}

    def gather(team, row, gather=Team._gather):
        counts["bytes"] += len(row)
        return gather(team, row)

    def put(staged, name, parts, put=_Renames.put):
        counts["blocks"] += name.startswith("x/c/")
        put(staged, name, parts)

    def counted(call):
        counts.update(bytes=0, blocks=0)
        return call(), counts["bytes"], counts["blocks"]

    Team._gather, _Renames.put = gather, put
    valid = lambda _: True
    own["bytes"] = [
        counted(lambda n=n: run(n, keep=False, mesh=mesh, valid=valid))[1]
        for n in (512, 4096)
    ]
    own["statistics"] = found(run(4096, keep=False, mesh=mesh))
    _, own["store bytes"], own["blocks"] = counted(
        lambda: run(4099, store=folder / "rows", mesh=mesh)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "accepts", lambda *_: rank == 0)
        call = lambda: run(300, store=folder / "read-only", mesh=mesh)
        own["read-only blocks"] = counted(call)[2]

    result = sweep(0.12, mesh=mesh)
    own["sweep"] = found(result, result.outputs, result.quantile(0.2))
    for tolerance in 0.2, 0.12:
        sweep(tolerance, store=folder / "sweep", mesh=mesh)
    if rank == 0:
        (folder / "sweep/_shardwise/progress.npz").unlink()
        (folder / "sweep/output/c/0/0/3").unlink()
    sweep(0.12, store=folder / "sweep", mesh=mesh)

    def unlucky(x):
        if (x == 700).any():
            raise ArithmeticError("unlucky")
        return x

    member = lambda x: jax.pure_callback(unlucky, x, x, vmap_method="expand_dims")
    call = lambda **options: sw.run(
        member, len(X), inputs=X, mesh=mesh, chunk=32, **options
    )
    own["raised"] = message_of(call)
    own["recorded"] = call(on_error="record", keep=False).failed

    def on_one(event):
        return Inputs(event if rank else lambda: None)

    def fail():
        raise OSError("unreadable")

    own["unreadable"] = message_of(lambda: from_inputs(on_one(fail), mesh=mesh))
    presses = iter([signal.SIGINT])
    press = lambda: [signal.raise_signal(x) for x in presses]
    result = from_inputs(on_one(press), mesh=mesh)
    own["interrupted"] = found(result, result.outputs)
    sw.save(folder / f"found{rank}", own)

    die = on_one(lambda: os.kill(os.getpid(), signal.SIGKILL))
    message = message_of(lambda: from_inputs(die, mesh=mesh, store=folder / "lost"))
    (folder / "lost.txt").write_text(message)


if __name__ == "__main__":
    # Leave at once, where JAX would wait for the other process.
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    manifest.BLOCK_ROWS, os.fsync = BLOCK, lambda descriptor: None
    (path,) = join_pair()
    work(Path(path), jax.process_index())
    os._exit(0)
