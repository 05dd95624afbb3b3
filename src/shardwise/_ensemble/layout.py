"""Everything about an ensemble, other than its member, that compilation depends on."""

import dataclasses
import math

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardwise._compiler import Settings
from shardwise._compiler.cpu import Meter
from shardwise._jaxpr.masks import Mask
from shardwise._jaxpr.types import AxisName, Spec
from shardwise._regions import MapJob, Sites

# Members without an `axis_name` still have an axis: gradients are summed over it.
UNNAMED_AXIS = "shardwise.members"
AnyMesh = Mesh | AbstractMesh


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices that share an ensemble's members.

    Attributes:
        axes: The mesh axes that members are split over, major to minor.
        may_shard: False if the results must be replicated for any member count.
    """

    mesh: AnyMesh
    axes: tuple[AxisName, ...]
    may_shard: bool = True

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def replicated(self) -> "Placement":
        """The placement on which every device does all of the work."""
        return Placement(self.mesh, (), may_shard=False)

    @property
    def is_typed(self) -> bool:
        """Whether the mesh has Explicit axes, whose shardings are part of types."""
        return AxisType.Explicit in self.mesh.axis_types

    def shards(self, size: int) -> bool:
        """Whether arrays of `size` members are sharded, rather than replicated."""
        return self.may_shard and size > 0 and size % self.devices == 0

    def spec(self, size: int, mapped: bool) -> Spec:
        sharded = mapped and self.shards(size)
        return PartitionSpec(self.axes) if sharded else PartitionSpec()

    def typed(self, size: int, mapped: bool) -> NamedSharding:
        """The part of an array's sharding that its type records: the Explicit axes."""
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types))
        axes = tuple(a for a in self.axes if types[a] == AxisType.Explicit)
        sharded = axes and mapped and self.shards(size)
        spec = PartitionSpec(axes) if sharded else PartitionSpec()
        return NamedSharding(self.mesh.abstract_mesh, spec)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one member's jaxpr is mapped.

    Attributes:
        size: The member count.
        mapped: Which inputs have a leading member axis. The others are shared.
        out_mapped: The same for the outputs.
        axis: The name by which the member's collectives refer to the members.
        backend: "auto", "lanes" or "xla".
        placement: The devices, or None to run where the inputs are.
        settings: The lane compiler's settings when the ensemble was traced.
        backward: Whether the member carries cotangents back through another.
        record: Instead of raising, set the last output for members that fail.
        sites: If given, instead of raising, make the last output a `Verdict`'s row.
        tangents: If one equation gives values and tangents, which inputs are tangents.
        meter: Where a call shows its progress.
    """

    size: int
    mapped: Mask
    out_mapped: Mask
    axis: AxisName
    backend: str
    placement: Placement | None
    settings: Settings
    backward: bool = False
    record: bool = False
    sites: Sites | None = None
    tangents: Mask = ()
    meter: Meter | None = None

    @property
    def devices(self) -> int:
        return self.placement.devices if self.placement else 1

    @property
    def platform(self) -> str:
        """The kind of device, as far as can be told before lowering."""
        mesh = self.placement and self.placement.mesh
        if isinstance(mesh, Mesh):
            return mesh.devices.flat[0].platform
        default = jax.default_device.value
        return getattr(default, "platform", default) or jax.default_backend()

    def job(self, jaxpr: ClosedJaxpr) -> MapJob:
        """What the regions need to know to run the member `jaxpr`."""
        mapping = self.size, self.mapped, self.out_mapped, self.axis
        if (meter := self.meter) and meter.ends and self.backward:
            meter = meter._replace(name=f"{meter.name} (backward)")
        errors = self.record, self.sites
        return MapJob(jaxpr, *mapping, self.backend, self.backward, *errors, meter)

    def heading(self) -> str:
        """The first line of a report."""
        size, placement, platform = self.size, self.placement, self.platform
        members = f"{size} member{'' if size == 1 else 's'}"
        if placement is None or placement.mesh.size == 1:
            return f"{members} on one {platform} device"
        results = "sharded" if placement.shards(size) else "replicated"
        return (
            f"{members} on {placement.devices} {platform} devices (mesh axes "
            f"{placement.axes}), at most {-(-size // placement.devices)} on each; "
            f"results are {results}"
        )

    def replace(self, **changes: object) -> "Layout":
        return dataclasses.replace(self, **changes)
