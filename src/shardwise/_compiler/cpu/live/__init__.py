"""The host's side of running kernels: Ctrl-C and progress.

One thread, the `watcher`, sleeps while no kernel runs. Otherwise it looks at the block
that it shares with them (`control`) many times a second, and has another thread draw
their `bars`. `hooks` wake it at Ctrl-C. `interrupts` then stops the kernels if Python's
handler raises, which it learns from `exceptions`.
"""

from .bars import TALLY, bar_class, has_audience
from .control import SYMBOLS
from .interrupts import Interrupter
from .watcher import Watcher

__all__ = ["SYMBOLS", "TALLY", "Interrupter", "Watcher", "bar_class", "has_audience"]
