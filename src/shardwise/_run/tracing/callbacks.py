"""A member's calls to Python: which it has, what they raise, and not repeating them."""

import collections
import functools
import hashlib
from collections.abc import Callable, Hashable

import jax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from shardwise._compat import callback_function
from shardwise._jaxpr.control import CALLBACKS

from ..serialise.leaves import as_bytes, to_host

EFFECTS = CALLBACKS - {"pure_callback"}


def is_error_ifs(eqn: JaxprEqn) -> bool:
    return _module_of(eqn) == "equinox._errors"


def is_a_librarys(eqn: JaxprEqn) -> bool:
    """Whether an equation is a callback that is known to change no member's rows."""
    return is_error_ifs(eqn) or _module_of(eqn) == "diffrax._progress_meter"


def _module_of(eqn: JaxprEqn) -> str | None:
    has_function = eqn.primitive.name in ("pure_callback", "io_callback")
    return getattr(callback_function(eqn), "__module__", None) if has_function else None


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

    def _call(
        self, callback: Callable[..., object], once: bool, *args: ArrayLike
    ) -> object:
        # A retry has other batches, so only its arguments tell which call this is.
        key = (id(callback), _fingerprint(args)) if once else None
        try:
            outcome = self._earlier.get(key, []).pop()
        except IndexError:
            outcome = _outcome(callback, args)
        if once:
            self._calls.append((key, outcome))
        if isinstance(outcome, BaseException):
            # Other members' callbacks may still fail, and must not hide a Ctrl-C.
            if not isinstance(self.error, KeyboardInterrupt):
                self.error = outcome
            raise outcome
        return outcome


def _outcome(callback: Callable[..., object], args: tuple[ArrayLike, ...]) -> object:
    try:
        return callback(*args)
    except BaseException as error:  # The journal raises it again.
        return error


def _fingerprint(args: tuple[ArrayLike, ...]) -> bytes:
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
    # The primitive is private to JAX, so take it from a trace.
    (model,) = jax.make_jaxpr(lambda: jax.debug.callback(print, **options))().eqns
    params = model.params | {"callback": show}
    return eqn.replace(primitive=model.primitive, params=params)
