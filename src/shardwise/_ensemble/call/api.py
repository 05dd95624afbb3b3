"""`ensemble`, as users call it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, ParamSpec, TypeVar, overload

import jax
from jax.sharding import AbstractMesh, Mesh

from shardwise._jaxpr.types import PyTree

from .dispatch import Ensemble
from .options import Options

_P = ParamSpec("_P")
_R = TypeVar("_R")
Backend = Literal["auto", "lanes", "xla"]


@overload
def ensemble(
    member: Callable[_P, _R],
    in_axes: int | Sequence[PyTree] | None = 0,
    out_axes: PyTree = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
    progress: bool | str = False,
) -> Ensemble[_P, _R]: ...


@overload
def ensemble(
    *,
    in_axes: int | Sequence[PyTree] | None = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
    progress: bool | str = False,
) -> Callable[[Callable[_P, _R]], Ensemble[_P, _R]]: ...


def ensemble(
    member: Callable[_P, _R] | None = None,
    in_axes: int | Sequence[PyTree] | None = 0,
    out_axes: PyTree = 0,
    *,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
    progress: bool | str = False,
) -> Ensemble[_P, _R] | Callable[[Callable[_P, _R]], Ensemble[_P, _R]]:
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
        axis_size: The member count. It is needed only when no argument is mapped.
        mesh: Split the members over all devices of this mesh. Results are sharded if
            the device count divides the member count, and replicated otherwise. By
            default, run on the devices that the inputs are on.
        backend: "lanes" compiles the member to SIMD kernels, and raises if any part
            other than a collective cannot be. "xla" uses vmap. "auto" chooses region
            by region.
        progress: Show a bar during each call, in a terminal or a notebook. A string is
            its label.

    Returns:
        A function of the members' inputs. Its `explain` method takes the same
        arguments, and reports what runs where.
    """
    axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    options = axes, out_axes, axis_name, mesh, backend
    of = lambda f: Ensemble(
        Options(f, *options, axis_size=axis_size, progress=progress)
    )
    return of if member is None else of(member)


def recording_ensemble(
    member: Callable[..., _R],
    in_axes: PyTree = 0,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    backend: Backend = "auto",
) -> Ensemble[..., tuple[_R, jax.Array]]:
    """As `ensemble`, but a member that reaches an `equinox.error_if` does not raise.

    A call returns `(outputs, raised)`, where `raised` is `bool[members]`. The outputs
    of a member that raised mean nothing.
    """
    return Ensemble(Options(member, in_axes, 0, None, mesh, backend, record=True))
