"""The callable that `ensemble` returns: the quickest way from a call to its program."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, Self, TypeVar, cast, overload

import jax
from jax import Array
from jax.sharding import NamedSharding

from shardwise._compat import api_boundary, trace_state_clean
from shardwise._compiler import DEFAULT_SETTINGS, Settings, current_settings
from shardwise._jaxpr.conversions import unseen
from shardwise._jaxpr.nesting import primitives
from shardwise._regions import Report, describe_plain_vmap

from .arguments import PLAIN, Mixed, Skeleton, Splitter, split
from .launching import Outcome, launch
from .options import Options
from .plain_vmap import plain_vmap
from .staging import Unstaged, compiled_before, stage

_P = ParamSpec("_P")
_R = TypeVar("_R")

# A new shortcut costs a compilation. After a change, it is made once nothing has
# changed for this many calls, which have by then lost about as much time in Python.
_SETTLED = 256


class _Shortcut:
    """Keeps repeated calls on one device inside jit's C++ dispatch."""

    def __init__(self, options: Options):
        def without_statics(*args: object, **kwargs: object) -> Outcome:
            return _run(options, *split(args, kwargs), DEFAULT_SETTINGS, eager=True)

        def with_statics(call: Skeleton, settings: Settings, *traced: Array) -> Outcome:
            return _run(options, call, traced, settings, eager=True)

        self.without_statics = jax.jit(without_statics)
        self.with_statics = jax.jit(with_statics, static_argnums=(0, 1))


class Ensemble(Generic[_P, _R]):
    """A member function mapped over many members. `ensemble` makes one."""

    def __init__(self, options: Options):
        functools.update_wrapper(self, options.member, updated=())
        self._options = options
        self._shortcut: _Shortcut | None = _Shortcut(options)
        self._unchanged_calls = 0
        self._split = Splitter()
        self._last: Skeleton | None = None

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Run every member, and return what `jax.vmap` would."""
        if self._options.watch.has_changed():
            self._forget_traces()
        # Flattening would be a tenth of a small call's time.
        if not kwargs and PLAIN.issuperset(map(type, args)):
            call, traced = None, cast("Sequence[Array]", args)
        else:
            call, traced = self._split(args, kwargs)
            call = call if call.state is None else self._after_last(call)
        options, settings = self._options, current_settings()
        eager = trace_state_clean()
        is_local = eager and options.mesh is None and not _on_a_mesh(traced)
        shortcut = is_local and (self._shortcut or self._settle())
        is_plain = call is None or not (call.state or any(call.static))
        if shortcut and is_plain and settings is DEFAULT_SETTINGS:
            results, verdict = shortcut.without_statics(*args, **kwargs)
        elif shortcut:
            call = call or split(args, kwargs)[0]
            results, verdict = shortcut.with_statics(call, settings, *traced)
        else:
            call = call or split(args, kwargs)[0]
            traced = list(map(unseen, traced))  # A shortcut converts them anew too.
            results, verdict = _run(options, call, traced, settings, eager)
        if verdict is not None:
            verdict.enforce()
        return results.rebuild() if type(results) is Mixed else results

    def _forget_traces(self) -> None:
        self._options = self._options.renewed()
        self._shortcut, self._unchanged_calls = None, 0

    def _settle(self) -> _Shortcut | None:
        self._unchanged_calls += 1
        if self._unchanged_calls > _SETTLED:
            self._shortcut = _Shortcut(self._options)
        return self._shortcut

    def _after_last(self, call: Skeleton) -> Skeleton:
        """`call`, once we know whether the last call had its objects in another state.

        The caches would tell them apart, but would keep and compile for every state.
        """
        last = self._last
        if last == call:  # The caches then find the key by its identity, in C++.
            return cast(Skeleton, last)
        if last is not None and last[:2] == call[:2]:
            self._forget_traces()
        self._last = call
        return call

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Report:
        """Report what would run where for these arguments, and why. Nothing runs.

        A `jax.ShapeDtypeStruct` can stand in for an array.
        """
        if self._options.watch.has_changed():
            self._forget_traces()
        found = stage(self._options, *split(args, kwargs), current_settings())
        if isinstance(found, Unstaged):
            return describe_plain_vmap(*found)
        return found[0].explain()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self, instance: object, owner: type | None = None
    ) -> Callable[..., _R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., _R]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        # As a decorator it took its member's name, so pickle cannot find the member.
        name = getattr(self, "__qualname__", "")
        decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        options = dataclasses.replace(self._options, first=None)
        return name if decorated else (Ensemble, (options,))

    def __repr__(self) -> str:
        return f"ensemble({self._options.member!r})"


@functools.cache
def _has_several_devices() -> bool:
    return jax.device_count() > 1


def _on_a_mesh(arrays: Sequence[Array]) -> bool:
    """Whether to stay out of jit, inside which an Auto mesh's shardings are unseen."""
    return _has_several_devices() and any(
        type(getattr(x, "sharding", None)) is NamedSharding for x in arrays
    )


@api_boundary
def _run(
    options: Options,
    call: Skeleton,
    traced: Sequence[Array],
    settings: Settings,
    eager: bool,
) -> Outcome:
    # Plain vmap cannot record errors.
    if getattr(jax.config, "jax_disable_jit", False) and not options.record:
        return plain_vmap(options, call, traced), None
    found = stage(options, call, traced, settings)
    if isinstance(found, Unstaged):
        return plain_vmap(options, call, traced, found.reason), None
    staged, consts = found
    # A traced call may be differentiated, and the change may have been to a rule.
    if eager and options.first is not None:
        staged = compiled_before(options.first, staged)
    try:
        return launch(staged, consts, traced, eager)
    except FloatingPointError:
        # `jax_debug_nans` cannot see into a kernel. Let it find the operation at fault,
        # unless that would make an `io_callback` again, or be refused for one.
        if "io_callback" not in primitives(staged.members.jaxpr.jaxpr):
            plain_vmap(options, call, traced)
        raise
