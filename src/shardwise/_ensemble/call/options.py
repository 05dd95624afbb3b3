"""The arguments of `ensemble`, and their checks."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from jax import Array

from shardwise._compat import function_name
from shardwise._compiler.cpu import TALLY, Meter, meter_for
from shardwise._jaxpr.closures import State, Watch
from shardwise._jaxpr.types import Aval, AxisName, PyTree
from shardwise._regions import BACKENDS

from ..layout import UNNAMED_AXIS, AnyMesh
from .arguments import Skeleton, split_result
from .axes import Argument, check_axes, check_size, find_members
from .vmappables import is_spec


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `ensemble`. Traces are cached for one such object.

    Attributes:
        first: If this took another's place when something changed, the first of them.
        watch: What its traces may have read.
    """

    member: Callable[..., PyTree]
    in_axes: PyTree
    out_axes: PyTree
    axis_name: AxisName
    mesh: AnyMesh | None
    backend: str
    record: bool = False
    first: "Options | None" = None
    axis_size: int | None = None
    progress: bool | str = False
    watch: Watch = dataclasses.field(default_factory=Watch, init=False)

    def __post_init__(self) -> None:
        member, mesh, in_axes = self.member, self.mesh, self.in_axes
        if not callable(member):
            raise TypeError(
                f"`member` must be a function, but it is {member!r}.\nPass the "
                "function that computes one member, and call the result with the "
                "arrays."
            )
        if self.backend not in BACKENDS:
            raise ValueError(
                f"`backend` must be one of {BACKENDS}, but it is "
                f'{self.backend!r}.\nUse "auto" to choose region by region.'
            )
        if mesh is not None and (not isinstance(mesh, AnyMesh) or mesh.empty):
            raise ValueError(
                "`mesh` must be a jax.sharding.Mesh with devices, or None, but it is "
                f"{mesh!r}.\nMake one with "
                "`jax.make_mesh((jax.device_count(),), ('x',))`."
            )
        if not isinstance(self.axis_name, Hashable):
            raise ValueError(
                f"`axis_name` must be hashable, but it is {self.axis_name!r}.\n"
                "Use a string."
            )
        if not (isinstance(in_axes, int | tuple | list | None) or is_spec(in_axes)):
            raise ValueError(
                "`in_axes` must be an int, or a tuple with an entry for each "
                f"positional argument, but it is {in_axes!r}.\nUse 0 for an argument "
                "that has a row for each member, and None for one that they share."
            )
        check_axes("in_axes", in_axes)
        check_size(self.axis_size)
        check_axes("out_axes", self.out_axes)
        self.meter(0)

    @property
    def axis(self) -> AxisName:
        return UNNAMED_AXIS if self.axis_name is None else self.axis_name

    def meter(self, size: int) -> Meter | None:
        if self.record:  # A run counts these members into a bar of its own.
            return Meter(TALLY, size, ends=False)
        return meter_for(self.progress, function_name(self.member))

    def renewed(self) -> "Options":
        """The same arguments, without their traces."""
        return dataclasses.replace(self, first=self.first or self)

    def members(
        self, call: Skeleton, avals: Sequence[Aval]
    ) -> tuple[Skeleton, list[Argument], int]:
        return find_members(call, avals, self.in_axes, self.member, self.axis_size)

    def apply(
        self, call: Skeleton, traced: Sequence[Array]
    ) -> tuple[Skeleton, list[Array]]:
        """Call the member. When recording, the last result stands for its failure."""
        args, kwargs = call.rebuild(traced)
        with self.watch.tracing(self.member, *State([args, kwargs]).code):
            outputs = self.member(*args, **kwargs)
        return split_result((outputs, False) if self.record else outputs)
