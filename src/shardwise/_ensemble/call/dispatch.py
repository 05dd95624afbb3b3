"""The callable that `ensemble` returns."""

import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding

from shardwise import _compiler
from shardwise._compat import api_boundary, trace_state_clean
from shardwise._jaxpr.masks import invert, merge
from shardwise._regions import Report, Verdict, describe_plain_vmap

from ..devices import hosts, placement
from ..layout import Placement
from . import arguments
from .arguments import PLAIN, Call, Mixed
from .staging import Options, compiled_before, members_of, stage

_P = ParamSpec("_P")
_R = TypeVar("_R")

_DEFAULTS = _compiler.DEFAULT_SETTINGS
_config: Any = jax.config


class Ensemble(Generic[_P, _R]):
    """A member function mapped over many members. `ensemble` makes one."""

    def __init__(self, options: Options):
        functools.update_wrapper(self, options.member, updated=())
        self._options = options
        self._last: Call | None = None

        # These two keep repeated calls on one device inside jit's C++ dispatch.
        def without_statics(*args: Any, **kwargs: Any) -> Any:
            return _run(options, *arguments.split(args, kwargs), _DEFAULTS, eager=True)

        def with_statics(call: Call, settings: Any, *traced: Any) -> Any:
            return _run(options, call, traced, settings, eager=True)

        self._without_statics = jax.jit(without_statics)
        self._with_statics = jax.jit(with_statics, static_argnums=(0, 1))

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Run every member, and return what `jax.vmap` would."""
        options, settings = self._current(), _compiler.current_settings()
        eager = trace_state_clean()
        # Flattening would be a tenth of a small call's time.
        flat = not kwargs and PLAIN.issuperset(map(type, args))
        call, traced = (None, args) if flat else arguments.split(args, kwargs)
        if call is not None and call.state is not None and self._was_changed(call):
            options = self._options = options.renewed()
        # jit's caches cannot be renewed without compiling again.
        local = eager and options.first is None and options.mesh is None
        local = local and not _on_a_mesh(traced)
        plain = call is None or not (call.state or any(call.static))
        if local and plain and settings is _DEFAULTS:
            results, verdict = self._without_statics(*args, **kwargs)
        elif local:
            call = call or arguments.split(args, kwargs)[0]
            results, verdict = self._with_statics(call, settings, *traced)
        else:
            call = call or arguments.split(args, kwargs)[0]
            results, verdict = _run(options, call, traced, settings, eager)
        if verdict is not None:
            verdict.enforce()
        return results.rebuild() if type(results) is Mixed else results

    def _current(self) -> Options:
        """The options, without their traces if anything they read has changed."""
        if self._options.watch.has_changed():
            self._options = self._options.renewed()
        return self._options

    def _was_changed(self, call: Call) -> bool:
        """Whether the last call had these objects, in another state.

        The caches would tell them apart, but would keep and compile for every state.
        """
        last, self._last = self._last, call
        return last is not None and last.state != call.state and last[:2] == call[:2]

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Report:
        """Report what would run where for these arguments, and why. Nothing runs.

        A `jax.ShapeDtypeStruct` can stand in for an array.
        """
        options, (call, traced) = self._current(), arguments.split(args, kwargs)
        found = stage(options, call, _types(traced), _compiler.current_settings())
        if isinstance(found, str):
            size = members_of(options, call, list(map(jax.typeof, traced)))[-1]
            return describe_plain_vmap(size, found)
        return found[0].explain()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        home = sys.modules.get(self.__module__)
        decorated = getattr(home, name, None) is self
        options = dataclasses.replace(self._options, first=None)
        return name if decorated else (Ensemble, (options,))

    def __repr__(self) -> str:
        return f"ensemble({self._options.member!r})"


@functools.cache
def _has_several_devices() -> bool:
    return jax.device_count() > 1


def _on_a_mesh(arrays: Sequence[Any]) -> bool:
    return _has_several_devices() and any(
        type(getattr(x, "sharding", None)) is NamedSharding for x in arrays
    )


def _types(traced: Sequence[Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple((jax.typeof(x), placement.sharding_of(x)) for x in traced)


def _put(x: Any, where: Placement | None) -> Any:
    """Copy a closed-over NumPy array explicitly, as no transfer guard forbids."""
    if isinstance(x, jax.Array | jax.Ref):
        return x
    if where is None:
        return jax.device_put(x)
    is_here = isinstance(where.mesh, Mesh) and not where.mesh.is_multi_process
    return jax.device_put(x, NamedSharding(where.mesh, jax.P())) if is_here else x


@api_boundary
def _run(
    options: Options, call: Call, traced: Sequence[Any], settings: Any, eager: bool
) -> tuple[Any, Verdict | None]:
    """The results. If `eager`, the caller must enforce the verdict on their errors."""
    debugging = _config.jax_disable_jit and not options.record
    found = None if debugging else stage(options, call, _types(traced), settings)
    if found is None or isinstance(found, str):
        return _plain_vmap(options, call, traced), None
    staged, consts = found
    if eager and options.first is not None:
        staged = compiled_before(options.first, staged)
    if trace_state_clean():
        consts = [_put(x, staged.layout.placement) for x in consts]
    operands = [*consts, *traced]
    if staged.layout.placement is not None:
        hosts.check_agreement(staged.layout)
        operands = placement.release(operands, staged.layout.placement)
    try:
        with placement.context(staged.layout.placement, operands):
            return staged.launcher(eager)(*operands)
    except FloatingPointError:
        # `jax_debug_nans` cannot see into a kernel. Let it find the operation at fault.
        _plain_vmap(options, call, traced)
        raise


def _plain_vmap(options: Options, call: Call, traced: Sequence[Any]) -> Any:
    """Run the member's Python under vmap, without tracing it ahead."""
    call, leaves, _ = members_of(options, call, list(map(jax.typeof, traced)))
    found: list[Call] = []

    def member(*traced: Any) -> Any:
        rest, arrays = arguments.split_result(options.apply(call, traced))
        found.append(rest)
        # vmap returns arrays only. A number takes the place of each other leaf.
        return rest.treedef.unflatten(merge(rest.static, arrays, itertools.repeat(0)))

    results = jax.vmap(
        member,
        in_axes=tuple(leaf.axis for leaf in leaves),
        out_axes=options.out_axes,
        axis_name=options.axis_name,
    )(*traced)
    (rest,) = found
    arrays = itertools.compress(jax.tree.leaves(results), invert(rest.static))
    return Mixed(list(arrays), rest._replace(treedef=jax.tree.structure(results)))
