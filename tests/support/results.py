"""Results made straight from their outputs, with nothing to compile."""

import itertools

import jax
import numpy as np

from shardwise._run.grid import Grid
from shardwise._run.members import Members
from shardwise._run.results.goal import Goal
from shardwise._run.results.memory import MemoryRecord
from shardwise._run.results.records import Chunk
from shardwise._run.results.result import Result
from shardwise._run.serialise import structure
from shardwise._run.serialise.leaves import LeafType


def result_of(outputs, failed=None, *, keep=True, quantiles=False, done=None):
    """A run's result, or with `done` a sweep's, from `outputs[replicate, point]`."""
    arrays = jax.tree.leaves(outputs)
    n, grid = len(arrays[0]), Grid()
    if done is None:
        arrays, done = [x[:, None] for x in arrays], [n]
    else:
        grid = Grid({"a": np.arange(len(done))})
    done = np.array(done)
    failed = np.zeros(n * len(done), bool) if failed is None else failed
    failed = failed.reshape(n, len(done))
    leaves = [LeafType.of(x, skip=2) for x in arrays]
    record = MemoryRecord(leaves, grid, Goal(n), keep=keep, quantiles=quantiles)
    stops = np.union1d(done, np.arange(0, done.max(), n // 3 + 1)).tolist()
    for start, stop in itertools.pairwise(stops):
        points = np.flatnonzero(done >= stop)
        members = Members.of(points, range(start, stop), len(done))
        *rows, flags = (
            x[start:stop, points].reshape(len(members), *x.shape[2:])
            for x in (*arrays, failed)
        )
        record.append(Chunk(members, [], rows, flags))
    tree = structure.describe(outputs)
    return Result(record, tree, leaves, grid=grid, goal=Goal(n), reproducible=True)
