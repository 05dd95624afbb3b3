"""The progress bar, and stopping at Ctrl-C."""

import contextlib
import math
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from tqdm import TqdmWarning

from ..results.statistics import Statistics
from ..serialise import names, structure
from ..tracing.recipe import Recipe


class Show(Protocol):
    def __call__(self, statistics: Statistics | None, done: int | None = None) -> None:
        """Several processes know how many members are done before they merge them."""


@contextlib.contextmanager
def progress_bar(
    recipe: Recipe, done: int, n: int, wanted: bool
) -> Iterator[Show]:
    """A function that shows the statistics so far, if anyone is there to see them."""
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    if not (wanted and done < n and (is_terminal or _in_notebook())):
        yield lambda statistics, done=None: None
        return
    with warnings.catch_warnings():
        # Without ipywidgets, a notebook gets the text bar, which serves as well.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    with tqdm(total=n, initial=done, unit=" members", unit_scale=n >= 1000) as bar:

        def show(statistics: Statistics | None, done: int | None = None) -> None:
            if statistics is not None:
                bar.set_postfix_str(estimate(recipe, statistics), refresh=False)
                done = statistics.done if done is None else done
            bar.update((done or 0) - bar.n)

        yield show


def _in_notebook() -> bool:
    # Importing IPython is slow, and a notebook has done so already.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def estimate(recipe: Recipe, statistics: Statistics) -> str:
    """The running mean of the first scalar output, or else of the first value."""
    sizes = [0 if x.is_key else math.prod(x.shape) for x in recipe.leaves]
    candidates = [i for i, size in enumerate(sizes) if size]
    parts = []
    if candidates:
        i = min(candidates, key=lambda i: sizes[i] > 1)
        name = names.label(structure.paths(recipe.structure)[i])
        summary = statistics.summary(i)
        mean, stderr = (np.asarray(x).flat[0] for x in (summary.mean, summary.stderr))
        parts.append(f"{name}{'[0]' * (sizes[i] > 1)}={mean:.6g} +/- {stderr:.2g}")
    if failed := statistics.done - statistics.count:
        parts.append(f"{failed:,} failed")
    return ", ".join(parts)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C sets. The second one raises as usual."""
    requested = threading.Event()
    default = signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    # Only the main thread may set a handler, and one that the user set stays.
    if not is_main or signal.getsignal(signal.SIGINT) is not default:
        yield requested
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, default)
        requested.set()

    signal.signal(signal.SIGINT, handle)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, default)
