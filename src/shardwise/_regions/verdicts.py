"""How a member's failed `equinox.error_if`, or its callback's error, reaches Python."""

import traceback
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

_KEPT = 256  # errors of one callback


class MemberError(RuntimeError):
    """A member reached an `equinox.error_if`, or one of its callbacks raised."""


class Failures:
    """The latest errors of one callback, each under a number that is its detail."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, BaseException]] = {}

    def note(self, error: BaseException, blame: str = "") -> int:
        """The error's number. It is negative for one that is no member's fault."""
        stack = "".join(traceback.format_exception(error))
        text = f"{blame}{type(error).__name__}: {error}\n\n{stack}"
        # A position in a list would name another error on another process.
        number = zlib.crc32(text.encode(errors="replace")) >> 1 | 2
        number = number if isinstance(error, Exception) else -number
        known = [*self._known.items(), (number, (text, error))]
        self._known = dict(known[-_KEPT:])
        return number

    def cause(self, number: ArrayLike) -> BaseException | None:
        return self._known.get(int(np.asarray(number)), (None, None))[1]

    def __call__(self, number: ArrayLike) -> None:
        """Raise the text, as the callback of an `error_if` does."""
        elsewhere = "an error in a callback, on another process", None
        raise RuntimeError(self._known.get(int(np.asarray(number)), elsewhere)[0])


@jax.tree_util.register_static
class Sites:
    """The places at which a member can fail. Lowering finds them, and numbers them."""

    def __init__(self) -> None:
        self.messages: dict[int, Callable[[np.ndarray], str]] = {}
        self.callbacks: dict[int, Sequence[object]] = {}  # of each site, by its code

    def __repr__(self) -> str:
        return "Sites()"


class Verdict(NamedTuple):
    """The failed member with the lowest index: its row of faults, then that index."""

    row: ArrayLike
    sites: Sites

    def enforce(self) -> None:
        """Wait for the ensemble, and raise if a member failed."""
        row = np.asarray(self.row)
        if not row[0]:
            return
        failures = self.sites.callbacks[row[0]][row[1] - 1]
        cause = failures.cause(row[2]) if isinstance(failures, Failures) else None
        if not isinstance(cause, Exception | None):  # such as `SystemExit`
            raise cause
        text = self.sites.messages[row[0]](row[1:3])
        raise MemberError(f"member {row[3]} raised: {text}") from cause
