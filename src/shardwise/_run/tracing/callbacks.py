"""A member's calls to Python: which it has, what they raise, and not repeating them."""

import collections
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from shardwise._compat import callback_function

from ..serialise.leaves import as_bytes, to_host

EFFECTS = frozenset({"io_callback", "debug_callback", "debug_print"})
CALLBACKS = EFFECTS | {"pure_callback"}
# The callbacks of `error_if` and of Diffrax's progress meters change no member's rows.
_HARMLESS_MODULES = ("equinox._errors", "diffrax._progress_meter")


def is_a_librarys(eqn: JaxprEqn) -> bool:
    """Whether an equation is a callback that is known to leave the outputs alone."""
    if eqn.primitive.name not in ("pure_callback", "io_callback"):
        return False
    return getattr(callback_function(eqn), "__module__", None) in _HARMLESS_MODULES


class Journal:
    """What the callbacks of one chunk did.

    JAX keeps only the text of a callback's error, so the error itself is kept here. To
    find its member the chunk is run again in parts, and an effect that has happened
    then gets its earlier outcome, without a second call.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._calls: list[tuple[Hashable, object]] = []
        self._earlier: dict[Hashable, list[object]] = collections.defaultdict(list)

    def begin(self) -> None:
        """Start an attempt."""
        self.error, self._calls = None, []

    def rewind(self) -> None:
        """The members of the last attempt are about to run again."""
        for key, outcome in reversed(self._calls):
            self._earlier[key].append(outcome)
        self.begin()

    def clear(self) -> None:
        """Whatever runs from now on has its effects."""
        self.begin()
        self._earlier.clear()

    def watch(self, eqn: JaxprEqn) -> JaxprEqn:
        """The same equation, but a user's callback goes through this journal."""
        if eqn.primitive.name not in CALLBACKS or is_a_librarys(eqn):
            return eqn
        if eqn.primitive.name == "debug_print":
            eqn = _as_callback(eqn)
        once = eqn.primitive.name in EFFECTS
        call = functools.partial(self._call, eqn.params["callback"], once)
        return eqn.replace(params=eqn.params | {"callback": call})

    def _call(self, callback: Callable[..., object], once: bool, *args: Any) -> object:
        key = (id(callback), _fingerprint(args)) if once else None
        try:
            outcome = self._earlier.get(key, []).pop()
        except IndexError:
            outcome = _outcome(callback, args)
        if once:
            self._calls.append((key, outcome))
        if isinstance(outcome, BaseException):
            if not isinstance(self.error, KeyboardInterrupt):
                self.error = outcome
            raise outcome
        return outcome


def _outcome(callback: Callable[..., object], args: tuple[Any, ...]) -> object:
    try:
        return callback(*args)
    except BaseException as error:  # The journal raises it again.
        return error


def _fingerprint(args: tuple[Any, ...]) -> bytes:
    state = hashlib.sha256()
    for x in args:
        state.update(as_bytes(to_host(x)).data)
    return state.digest()


def _as_callback(eqn: JaxprEqn) -> JaxprEqn:
    """A `debug_print`, which has no function among its parameters, as a callback."""

    def show(*args: object) -> tuple[()]:
        eqn.primitive.impl(*args, **eqn.params)
        return ()

    options = {name: eqn.params[name] for name in ("ordered", "partitioned")}
    (model,) = jax.make_jaxpr(lambda: jax.debug.callback(print, **options))().eqns
    params = model.params | {"callback": show}
    return eqn.replace(primitive=model.primitive, params=params)
