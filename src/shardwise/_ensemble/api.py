"""The public face of an ensemble."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import jax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from .. import _lanes
from .._compat_ens import array_types
from . import arguments, hosts, placement
from .arguments import Call
from .backends import BACKENDS
from .report import Report, describe, describe_plain_vmap
from .staging import Options, members_of, stage

_P = ParamSpec("_P")
_R = TypeVar("_R")
Backend = Literal["auto", "lanes", "xla"]

_CONCRETE = array_types()


class Ensemble(Generic[_P, _R]):
    """A member function mapped over many members. `ensemble` makes one."""

    def __init__(self, options: Options):
        functools.update_wrapper(self, options.member, updated=())
        self._options = options

        # These two keep repeated calls on one device inside jit's C++ dispatch.
        def on_arrays(settings: Any, *args: Any) -> Any:
            return _run(options, *arguments.split(args, {}), settings)

        def on_leaves(key: tuple[Call, Any], *traced: Any) -> Any:
            return _run(options, key[0], traced, key[1])

        self._on_arrays = jax.jit(on_arrays, static_argnums=0)
        self._on_leaves = jax.jit(on_leaves, static_argnums=0)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Run every member, and return what `jax.vmap` would."""
        options, settings = self._options, _lanes.current_settings()
        if options.mesh is None and not kwargs:
            for x in args:
                if type(x) not in _CONCRETE or type(x.sharding) is NamedSharding:  # pyright: ignore
                    break
            else:
                return self._on_arrays(settings, *args)
        call, traced = arguments.split(args, kwargs)
        if options.mesh is None and not any(map(_needs_placing, traced)):
            return self._on_leaves((call, settings), *traced)
        return _run(options, call, traced, settings)

    def explain(self, *args: _P.args, **kwargs: _P.kwargs) -> Report:
        """Report what would run where for these arguments, and why. Nothing runs.

        A `jax.ShapeDtypeStruct` can stand in for an array.
        """
        options, (call, traced) = self._options, arguments.split(args, kwargs)
        found = stage(options, call, _types(traced), _lanes.current_settings())
        if found is None:
            size = members_of(options, call, list(map(jax.typeof, traced)))[1]
            return describe_plain_vmap(size, "the member uses mutable references")
        return describe(found[0].plans())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"ensemble({self._options.member!r})"


def _needs_placing(x: Any) -> bool:
    return isinstance(x, Tracer) or type(getattr(x, "sharding", None)) is NamedSharding


def _types(traced: Sequence[Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple((jax.typeof(x), placement.sharding_of(x)) for x in traced)


def _run(options: Options, call: Call, traced: Sequence[Any], settings: Any) -> Any:
    eager = jax.config.jax_disable_jit and not options.record  # pyright: ignore
    found = None if eager else stage(options, call, _types(traced), settings)
    if found is None:
        return _plain_vmap(options, call, traced)
    staged, consts = found
    operands = [*consts, *traced]
    if staged.layout.placement is not None:
        hosts.check_agreement(staged.layout)
        operands = placement.release(operands, staged.layout.placement)
    return staged.launch(*operands)


def _plain_vmap(options: Options, call: Call, traced: Sequence[Any]) -> Any:
    """Run the member's Python under vmap, without tracing it ahead."""
    leaves, _ = members_of(options, call, list(map(jax.typeof, traced)))
    return jax.vmap(
        lambda *traced: options.apply(call, traced),
        in_axes=tuple(leaf.axis for leaf in leaves),
        out_axes=options.out_axes,
        axis_name=options.axis_name,
    )(*traced)


def _checked(options: Options) -> Options:
    member, mesh, in_axes = options.member, options.mesh, options.in_axes
    if not callable(member):
        raise TypeError(
            f"`member` must be a function, but it is {member!r}.\nPass the function "
            "that computes one member, and call the result with the arrays."
        )
    if options.backend not in BACKENDS:
        raise ValueError(
            f"`backend` must be one of {BACKENDS}, but it is {options.backend!r}.\n"
            'Use "auto" to choose region by region.'
        )
    if not (mesh is None or isinstance(mesh, Mesh | AbstractMesh)) or (
        mesh and mesh.empty
    ):
        raise ValueError(
            f"`mesh` must be a jax.sharding.Mesh with devices, or None, but it is "
            f"{mesh!r}.\nMake one with `jax.make_mesh((jax.device_count(),), ('x',))`."
        )
    if not isinstance(options.axis_name, Hashable):
        raise ValueError(
            f"`axis_name` must be hashable, but it is {options.axis_name!r}.\n"
            "Use a string."
        )
    if not (in_axes is None or isinstance(in_axes, int | tuple | list)):
        raise ValueError(
            "`in_axes` must be an int, or a tuple with an entry for each positional "
            f"argument, but it is {in_axes!r}.\nUse 0 for an argument that has a row "
            "for each member, and None for one that they share."
        )
    arguments.check_axes("in_axes", in_axes)
    arguments.check_axes("out_axes", options.out_axes)
    return options


def ensemble(
    member: Callable[_P, _R],
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Ensemble[_P, _R]:
    """Map `member` over many members, on every SIMD lane, core and device.

    The result computes what `jax.jit(jax.vmap(member, ...))` does, and can be used
    under `jit`, `vmap`, `scan`, `jvp` and `grad`. This is also a decorator.

    Arrays and Python floats are traced. Other leaves, Python ints and bools included,
    are shared and static: they can be shapes, and a new value traces again. Array
    keywords map over axis 0.

    Args:
        member: The function for one member: one chain, trajectory or path.
        in_axes: The axis of each positional argument that holds the members, or None
            for an argument that they share, as in `jax.vmap`.
        out_axes: Where the members go in each result, as in `jax.vmap`.
        axis_name: The name by which `jax.lax.psum` and the other collectives refer to
            all members, on all devices.
        mesh: Split the members over all devices of this mesh. Results are sharded if
            the device count divides the member count, and replicated otherwise. By
            default, run on the devices that the inputs are on.
        backend: "lanes" compiles the member to SIMD kernels, and raises if any part
            other than a collective cannot be. "xla" uses vmap. "auto" chooses region
            by region.

    Returns:
        A function of the members' inputs. Its `explain` method takes the same
        arguments, and reports what runs where.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    return Ensemble(
        _checked(Options(member, in_axes, out_axes, axis_name, mesh, backend))
    )


def recording_ensemble(
    member: Callable[..., Any],
    in_axes: Any = 0,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Ensemble[..., tuple[Any, jax.Array]]:
    """As `ensemble`, but a member that reaches an `equinox.error_if` does not raise.

    A call returns `(outputs, raised)`, where `raised` is `bool[members]`. The outputs
    of a member that raised mean nothing.
    """
    return Ensemble(_checked(Options(member, in_axes, 0, None, mesh, backend, True)))
