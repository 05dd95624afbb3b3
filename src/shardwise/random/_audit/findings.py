"""The record of each use of a key, and the findings that pairs of uses give."""

import dataclasses
import linecache
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from shardwise._jaxpr.sources import is_library

from .identities import Ids

Action = Literal["draw", "split", "fold_in"]
Kind = Literal["reused", "split_and_drawn", "loop", "fold_in", "shared"]

_OWN_CODE = tuple(
    f"{Path(p).parent}/" for p in (jax.__file__, Path(__file__).parents[1])
)

_ADVICE: dict[Kind, str] = {
    "reused": "A key is consumed twice. Split it, and give each use its own key.",
    "split_and_drawn": "A key is both split and drawn from. Draw only from the keys "
    "that the split returns.",
    "loop": "A loop draws from the same key on every pass. Carry a new key from "
    "`split`, or `fold_in` the loop's index.",
    "fold_in": "Two calls of `fold_in` give the same key. Fold in different values. "
    "With `unsafe_rbg`, their order makes no difference.",
    "shared": "All members or shards draw from one key. Give each a key from `split`, "
    "or `fold_in` its index.",
}


class Line(NamedTuple):
    """A line of source. It prints as `file:number`."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


Stack = tuple[Line, ...]


def stack_of(eqn: JaxprEqn) -> Stack:
    """The calls that made an equation, innermost first, without JAX's or ours."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    lines = (Line(frame.file_name, frame.line_num) for frame in frames)
    return tuple(line for line in lines if not line.file.startswith(_OWN_CODE))


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One unsound use of a key. Print it for the two lines and a remedy.

    Attributes:
        kind: `"reused"`, `"split_and_drawn"`, `"loop"`, `"fold_in"` or `"shared"`.
        first: The first use, as `"file:line"`. For `"loop"` and `"shared"`, the loop,
            ensemble or `shard_map` that repeats the draw.
        second: The second use, or the draw that is repeated.
        message: What is wrong, and the remedy.
    """

    kind: Kind
    first: str
    second: str
    message: str

    def __repr__(self) -> str:
        return self.message


class Repeat(NamedTuple):
    """One pass of a loop, or one member or shard."""

    kind: Kind
    identity: int
    turn: int
    stack: Stack


class Whereabouts(NamedTuple):
    """Where in the program the interpreter is."""

    stack: Stack = ()
    # The equations that lead here. They are the same on every pass of a loop.
    path: tuple[int, ...] = ()
    repeats: tuple[Repeat, ...] = ()
    # The identity of each predicate that guards this place, with the branch taken.
    branches: frozenset[tuple[int, int]] = frozenset()
    # True in a branch that is known not to run on this pass.
    skipped: bool = False
    axes: tuple[tuple[object, int], ...] = ()


class Use(NamedTuple):
    action: Action
    # The keys consumed. For `fold_in`, which consumes nothing, the keys produced.
    ids: Ids
    place: Whereabouts
    # Its bit in a value's `sources`.
    bit: int


class Ledger:
    """Every use so far, and the findings among them."""

    def __init__(self) -> None:
        self.uses: list[Use] = []
        # Each with the bits of the uses that must all matter for it to be reported.
        self._faults: list[tuple[Kind, Stack, Stack, int]] = []
        self._by_key: dict[int, list[Use]] = {}
        self._batches: list[Use] = []

    def record(self, action: Action, ids: Ids, place: Whereabouts) -> bool:
        """Note a use, and return whether it repeats an earlier one."""
        use = Use(action, np.unique(ids), place, 1 << len(self.uses))
        # One key twice in a batch is what `vmap` makes of a key that members share.
        if action == "draw" and use.ids.size < ids.size:
            self._faults.append(
                ("shared", place.stack[1:] or place.stack, place.stack, 0)
            )
        faults = [self._judge(earlier, use) for earlier in self._overlapping(use.ids)]
        self.uses.append(use)
        if use.ids.size == 1:
            self._by_key.setdefault(use.ids.item(), []).append(use)
        else:
            self._batches.append(use)
        return any(faults)

    def _overlapping(self, ids: Ids) -> list[Use]:
        singles = self._by_key.keys() & set(ids.tolist())
        found = [use for key in sorted(singles) for use in self._by_key[key]]
        return found + [use for use in self._batches if np.isin(use.ids, ids).any()]

    def _judge(self, first: Use, second: Use) -> bool:
        actions = {first.action, second.action}
        a, b = first.place, second.place
        taken = dict(a.branches)
        if any(taken.get(which, branch) != branch for which, branch in b.branches):
            return False
        # `fold_in` is recorded by the key that it makes, which is there to be used.
        if "fold_in" in actions and len(actions) > 1:
            return False
        repeat = _parting(a, b)
        if repeat is not None:
            # Each pass may derive the same keys again, and then take its own from them.
            if "draw" not in actions or a.skipped or b.skipped:
                return False
            if a.path == b.path:
                self._faults.append((repeat.kind, repeat.stack, b.stack, 0))
                return True
        same = "fold_in" if first.action == "fold_in" else "reused"
        kind = same if len(actions) == 1 else "split_and_drawn"
        # A library may run a model only for its shapes, with the key that it then uses.
        needed = first.bit | second.bit if _part_in_library(a.stack, b.stack) else 0
        self._faults.append((kind, a.stack, b.stack, needed))
        return True

    def findings(self, used: int) -> list[Finding]:
        """One for each pair of lines, given the uses that the results depend on."""
        found: dict[tuple[str, ...], Finding] = {}
        for kind, first, second, needed in self._faults:
            if used & needed == needed:
                found.setdefault(*self._describe(kind, first, second))
        return list(found.values())

    @staticmethod
    def _describe(
        kind: Kind, first: Stack, second: Stack
    ) -> tuple[tuple[str, ...], Finding]:
        first, second = _users_lines(first), _users_lines(second)
        shown = [first[:1], second[:1]]
        if kind not in ("loop", "shared"):
            shown = _until_common(first, second)
        one, other = (str(lines[0]) if lines else "unknown" for lines in shown)
        texts = ["\n    called from ".join(map(_quote, lines)) for lines in shown]
        message = "\n  ".join([_ADVICE[kind], *texts])
        return (kind, *sorted(texts)), Finding(kind, one, other, message)


def _part_in_library(a: Stack, b: Stack) -> bool:
    """Whether it is one file of a library that leads to both places."""
    for x, y in zip(reversed(a), reversed(b)):
        if x != y:
            return x.file == y.file and is_library(x.file)
    return False


def _parting(a: Whereabouts, b: Whereabouts) -> Repeat | None:
    """The outermost loop or map in different turns of which two places lie."""
    for x, y in zip(a.repeats, b.repeats):
        if x.identity == y.identity and x.turn != y.turn:
            return x
    return None


def _users_lines(stack: Stack) -> Stack:
    own = tuple(line for line in stack if not is_library(line.file))
    return own or stack


def _until_common(a: Stack, b: Stack) -> list[Stack]:
    """Two stacks without the callers they share, so a helper's two calls both show."""
    while len(a) > 1 and len(b) > 1 and a[-1] == b[-1]:
        a, b = a[:-1], b[:-1]
    return [a, b]


def _quote(line: Line) -> str:
    return f"{line}: {linecache.getline(line.file, line.number).strip()}"
