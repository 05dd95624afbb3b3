"""`ensemble`, and the checks of its arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
from jax.sharding import AbstractMesh, Mesh

from shardwise._regions import BACKENDS

from . import arguments
from .dispatch import Ensemble
from .staging import Options
from .vmappables import is_spec

_P = ParamSpec("_P")
_R = TypeVar("_R")
Backend = Literal["auto", "lanes", "xla"]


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
    if not (isinstance(in_axes, int | tuple | list | None) or is_spec(in_axes)):
        raise ValueError(
            "`in_axes` must be an int, or a tuple with an entry for each positional "
            f"argument, but it is {in_axes!r}.\nUse 0 for an argument that has a row "
            "for each member, and None for one that they share."
        )
    arguments.check_axes("in_axes", in_axes)
    arguments.check_axes("out_axes", options.out_axes)
    return options


@overload
def ensemble(
    member: Callable[_P, _R],
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Ensemble[_P, _R]: ...


@overload
def ensemble(
    *,
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Callable[[Callable[_P, _R]], Ensemble[_P, _R]]: ...


def ensemble(
    member: Callable[..., Any] | None = None,
    in_axes: int | Sequence[Any] | None = 0,
    out_axes: Any = 0,
    *,
    axis_name: Hashable | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Any:
    """Map `member` over many members, on every SIMD lane, core and device.

    The result computes what `jax.jit(jax.vmap(member, ...))` does, and can be used
    under `jit`, `vmap`, `scan`, `jvp` and `grad`. This is also a decorator, with or
    without options.

    Arrays and Python floats are traced. Other leaves, Python ints and bools included,
    are shared and static: they can be shapes, and a new value traces again. So does
    a change to such an object, or to anything else that `member` can read. Array
    keywords map over axis 0. Results that are not arrays or numbers, such as an
    Equinox module's functions, are returned as they are.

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
    if member is None:
        options = {"axis_name": axis_name, "mesh": mesh, "backend": backend}
        return lambda member: ensemble(member, in_axes, out_axes, **options)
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
