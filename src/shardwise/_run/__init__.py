"""Long runs: chunks, statistics, progress, the store, and checkpoints.

A run is a sweep whose `grid` has one point. `api` has `tracing` make a recipe of its
arguments. `drive` computes its `members` a chunk at a time, and hands each chunk to a
record: one in memory (`results`), or a `store`. `results` shows that record to the
user. `serialise` serves them all, and `checkpoint` too.
"""

from . import pickles as pickles
from .api import open_run, run, sweep
from .checkpoint import load, save
from .results.result import Result

__all__ = ["Result", "load", "open_run", "run", "save", "sweep"]
