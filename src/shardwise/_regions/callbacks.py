"""A member's callback on the host: its operands, its results and its errors."""

import contextlib
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from shardwise import _compat
from shardwise._compiler.cpu.calls import Request
from shardwise._compiler.ir.messages import STATUS, UNEXPLAINED, WORD, Caller
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.types import Aval, avals_of, is_key

from .verdicts import Failures

IN_A_BATCH = "in a batch from this member on: "


class _Field(NamedTuple):
    """An operand or a result in a message. A callback gets the words of a key."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, aval: Aval) -> "_Field":
        if is_key(aval):
            return cls(
                (*aval.shape, *_compat.key_generator(aval.dtype).key_shape), WORD
            )
        return cls(aval.shape, aval.dtype)

    @property
    def words(self) -> int:
        return math.prod(self.shape) * max(self.dtype.itemsize // WORD.itemsize, 1)

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        is_narrow = self.dtype.itemsize < WORD.itemsize
        numbers = rows.astype(self.dtype) if is_narrow else rows.copy().view(self.dtype)
        return numbers.reshape(len(rows), *self.shape)

    def encoded(self, batch: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(batch).reshape(len(batch), math.prod(self.shape))
        is_narrow = self.dtype.itemsize < WORD.itemsize
        return rows.astype(WORD) if is_narrow else rows.view(WORD)


def words_of(eqn: JaxprEqn) -> int:
    """The length of a callback's message."""
    return 1 + sum(_Field.of(a).words for a in avals_of([*eqn.invars, *eqn.outvars]))


def checked_results(
    results: Sequence[object],
    promised: Sequence[jax.ShapeDtypeStruct | np.ndarray | _Field],
) -> list[np.ndarray]:
    """What a callback has returned, as arrays, which must have the promised types."""
    arrays = [np.asarray(x) for x in results]
    if [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in promised]:
        return arrays
    # As JAX does, this takes a Python float for a float32, unless x64 is enabled.
    arrays = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    got, due = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (arrays, promised))
    if got != due:
        raise TypeError(f"A callback must return {due}, but gave {got}.")
    return arrays


class Callback(Failures):
    """Answers the requests from one place in a member.

    With `batched`, which says what operands have a row for each member, it takes all
    the members of a request at once. A meter's results are not waited for.
    """

    def __init__(self, eqn: JaxprEqn, caller: Caller, batched: Mask | None = None):
        super().__init__()
        self._caller, self._batched = caller, batched
        self._method = str(eqn.params.get("vmap_method"))
        function = _compat.flat_callback(eqn)
        self._function = lambda *args: function(*map(_compat.on_first_cpu, args))
        self._operands = list(map(_Field.of, avals_of(eqn.invars)))
        self._results = list(map(_Field.of, avals_of(eqn.outvars)))
        self._starts = [*accumulate((x.words for x in self._operands), initial=1)]
        # The setting may belong to this thread alone.
        wide = (x.dtype for x in (*self._operands, *self._results))
        self._x64 = jax.enable_x64.value or any(
            dtype != jax.dtypes.canonicalize_dtype(dtype) for dtype in wide
        )

    def __repr__(self) -> str:
        return "Callback()"

    def answer(self, request: Request) -> None:
        members, words = request.members, request.read(self._starts[-1])
        operands = [
            field.decoded(words[:, start:stop])
            for field, (start, stop) in zip(self._operands, pairwise(self._starts))
        ]
        # The lanes that a block has to spare repeat its last member.
        lanes = [members.index(member) for member in sorted({*members} - {-1})]
        lanes = self._due(request, lanes, operands)
        # By member. Most calls have no results and no error, so nothing is written.
        answers: dict[int, np.ndarray] = {}
        statuses: dict[int, np.ndarray] = {}
        is_set = jax.enable_x64.value == self._x64
        with contextlib.nullcontext() if is_set else jax.enable_x64(self._x64):
            for group in [lanes] if self._batched else ([lane] for lane in lanes):
                if status := self._attempt(request, group, operands, answers):
                    word = np.array([status], np.int32).view(WORD)
                    statuses.update((members[lane], word) for lane in group)
        for start, rows in ((STATUS, statuses), (self._starts[-1], answers)):
            if rows:
                blank = 0 * next(iter(rows.values()))
                request.write(start, np.array([rows.get(m, blank) for m in members]))

    def _due(
        self, request: Request, lanes: list[int], operands: list[np.ndarray]
    ) -> list[int]:
        """Which of the `lanes` that ask are to have their call."""
        calls = request.calls
        if self._caller is Caller.FIRST:
            if request.turn != calls.heard:  # Another thread has asked in the meantime.
                return []
            calls.heard += 1
            return lanes[:1]
        if self._caller is Caller.IN_RANGE:  # A meter never goes back.
            furthest = max(lanes, key=operands[0].__getitem__)
            if not calls.shown < (fraction := float(operands[0][furthest])):
                return []
            calls.shown = fraction
            return [furthest]
        return lanes

    def _attempt(
        self,
        request: Request,
        group: list[int],
        operands: list[np.ndarray],
        answers: dict[int, np.ndarray],
    ) -> int:
        """Makes one call, puts its results in `answers`, and returns its status."""
        calls, member = request.calls, request.members[group[0]]
        if calls.ended or request.is_abandoned():
            return calls.ended or UNEXPLAINED
        try:
            results = self._call(group, operands)
            if results and self._caller is Caller.EACH:
                pairs = zip(self._results, results)
                rows = np.hstack([field.encoded(x) for field, x in pairs])
                answers.update(zip((request.members[lane] for lane in group), rows))
        except BaseException as error:  # It is raised again, in the caller's thread.
            if not isinstance(error, Exception):
                calls.ended = self.note(error)
                return calls.ended
            # Only the error of the lowest member is ever shown.
            if calls.failed and member >= calls.lowest:
                return UNEXPLAINED
            calls.failed, calls.lowest = True, member
            return self.note(error, IN_A_BATCH if len(group) > 1 else "")
        return 0

    def _call(self, group: list[int], operands: list[np.ndarray]) -> list[np.ndarray]:
        """The results, with a row for each lane of the group."""
        if not self._batched:
            results = self._function(*(x[group[0], ...] for x in operands))
            if not (results or self._results):
                return []
            return [x[None] for x in checked_results(results, self._results)]
        shared = {"expand_dims": group[:1], "broadcast_all": group}
        rows = (
            group if own else shared.get(self._method, group[0])
            for own in self._batched
        )
        results = self._function(*(x[at, ...] for x, at in zip(operands, rows)))
        promised = [x._replace(shape=(len(group), *x.shape)) for x in self._results]
        return checked_results(results, promised)
