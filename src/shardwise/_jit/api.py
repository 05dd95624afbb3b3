"""`jit`, as users call it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, Protocol, TypeVar, cast, overload

import jax

from shardwise._compat import UNSPECIFIED, check_callable, function_name
from shardwise._compiler.cpu import meter_for
from shardwise._jaxpr.types import PyTree

from .function import Function, function_for
from .primitive import Flavour
from .report import ProgramReport, describe_program

_P = ParamSpec("_P")
_R_co = TypeVar("_R_co", covariant=True)
_R = TypeVar("_R")


class Jitted(Protocol[_P, _R_co]):
    """What `jit` returns: the result of a `jax.jit`, with `explain` as well."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...

    def explain(self, *args: object, **kwargs: object) -> ProgramReport:
        """Report what would run where for these arguments, and why. Nothing runs.

        A `jax.ShapeDtypeStruct` can stand in for an array.
        """
        ...

    def trace(self, *args: object, **kwargs: object) -> jax.stages.Traced: ...

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered: ...

    def eval_shape(self, *args: object, **kwargs: object) -> PyTree: ...

    def clear_cache(self) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> "Jitted[_P, _R_co]": ...

    @overload
    def __get__(self, instance: object, owner: type, /) -> Callable[..., _R_co]: ...


@overload
def jit(fun: Callable[_P, _R], /, **options: object) -> Jitted[_P, _R]: ...


@overload
def jit(**options: object) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...


def jit(  # pyright: ignore[reportInconsistentOverload]
    fun: Callable[_P, _R] = UNSPECIFIED,
    /,
    *,
    in_shardings: PyTree = UNSPECIFIED,
    out_shardings: PyTree = UNSPECIFIED,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: "jax.Device | None" = None,  # pyright: ignore[reportInvalidTypeForm]
    backend: str | None = None,
    inline: bool = False,
    compiler_options: Mapping[str, object] | None = None,
    progress: bool | str = False,
) -> Jitted[_P, _R] | Callable[[Callable[_P, _R]], Jitted[_P, _R]]:
    """`jax.jit`, with SIMD kernels for the parts of the program that gain by them.

    It finds the axes along which the program's work is independent, whether they come
    from a `vmap`, a library or broadcasting, and runs their elements as members. Long
    runs of small operations become kernels too. The rest stays with XLA, and a program
    that gains nothing is exactly `jax.jit`'s.

    The arguments and their meaning are those of `jax.jit`. So `backend` names a
    platform here, with one addition: "lanes" lets a GPU have kernels too. This is also
    a decorator, with or without options.

    With `progress`, each call shows a bar, in a terminal or a notebook. A string is its
    label.

    Returns:
        What `jax.jit` returns, with `lower`, `trace`, `eval_shape` and `clear_cache`.
        Its `explain` method takes the arguments of a call, and reports what runs where.
    """
    options = {
        "in_shardings": in_shardings,
        "out_shardings": out_shardings,
        "static_argnums": _hashable(static_argnums),
        "static_argnames": _hashable(static_argnames),
        "donate_argnums": _hashable(donate_argnums),
        "donate_argnames": _hashable(donate_argnames),
        "keep_unused": keep_unused,
        "device": device,
        "backend": backend,
        "inline": inline,
        "compiler_options": compiler_options,
    }
    if fun is UNSPECIFIED:
        return lambda fun: jit(fun, **options, progress=progress)
    check_callable(fun)
    static = options["static_argnums"], options["static_argnames"]
    flavour = Flavour(meter_for(progress, function_name(fun)), backend == "lanes")
    options["backend"] = None if flavour.lanes else backend
    function = function_for(fun, *static, flavour)
    # This is JAX's own object, so a later call never leaves its C++ dispatch.
    jitted = functools.update_wrapper(jax.jit(function, **options), fun, updated=())
    # `function` does not keep alive the one that it stands for, so this does.
    plain = function_for(fun, *static, flavour._replace(meter=None))
    explain = functools.partial(_explain, plain, function.__wrapped__, options)
    vars(jitted)["explain"] = explain
    return cast("Jitted[_P, _R]", jitted)


def _hashable(which: object) -> object:
    """Arguments' numbers or names, in a form that can be read twice, and be a key."""
    is_one = isinstance(which, str) or getattr(which, "ndim", None) == 0
    return tuple(which) if isinstance(which, Iterable) and not is_one else which


def _explain(
    function: Function,
    _: object,
    options: Mapping[str, PyTree],
    /,
    *args: object,
    **kwargs: object,
) -> ProgramReport:
    # Holding the first `jax.jit` would put it in a cycle, and delay its release.
    return describe_program(jax.jit(function, **options).trace(*args, **kwargs))
