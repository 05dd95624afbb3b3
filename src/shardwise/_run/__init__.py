"""Long runs: chunks, statistics, progress, the store, and checkpoints."""

from .api import open_run, run
from .checkpoint import load, save
from .result import Result

__all__ = ["Result", "load", "open_run", "run", "save"]
