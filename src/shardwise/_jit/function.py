"""The function that `jax.jit` is given in place of the user's."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax

from shardwise._compat import bind_jitted, function_name, is_eager, weakref_lru_cache
from shardwise._jaxpr.types import PyTree

from .primitive import Flavour, primitive_for

_User = Callable[..., PyTree]


class _Static(NamedTuple):
    static_argnums: PyTree
    static_argnames: PyTree


class Function:
    """Calls the user's function as one equation, and has its name and attributes.

    JAX's caches go by this object and live as long as it does. So that they go by the
    user's function in effect, it is kept while that lives, and refers to it weakly.
    """

    __slots__ = "__weakref__", "_flavour", "_static", "_user"

    def __init__(
        self, user: Callable[[], _User | None], static: _Static, flavour: Flavour
    ):
        self._user, self._static, self._flavour = user, static, flavour

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        user = self.__wrapped__
        # JAX also calls this untraced: without jit, or to find the source of a NaN.
        if getattr(jax.config, "jax_disable_jit", False) or is_eager():
            return user(*args, **kwargs)
        # A new partial has no trace cached, which `clear_cache` could not have reached.
        inner = jax.jit(functools.partial(user), **self._static._asdict())
        return bind_jitted(primitive_for(self._flavour), inner, args, kwargs)

    @property
    def __wrapped__(self) -> _User:
        user = self._user()
        assert user is not None
        return user

    @property
    def __name__(self) -> str:
        return function_name(self.__wrapped__)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return _holding, (self.__wrapped__, self._static, self._flavour)


def _holding(user: _User, static: _Static, flavour: Flavour) -> Function:
    return Function(lambda: user, static, flavour)


@functools.partial(weakref_lru_cache, trace_context_in_key=False)
def function_for(
    user: _User, numbers: PyTree, names: PyTree, flavour: Flavour
) -> Function:
    """The same object for the same function, static arguments and flavour."""
    return Function(weakref.ref(user), _Static(numbers, names), flavour)
