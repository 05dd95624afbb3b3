"""Long runs: chunks, statistics, progress, the store, and checkpoints."""

from shardwise._run.api import open_run, run
from shardwise._run.checkpoint import load, save
from shardwise._run.result import Result

__all__ = ["Result", "load", "open_run", "run", "save"]
