"""Run a traced call. Outside `jit`, compile it, unless the same was compiled before.

The function is traced on every call, as it may read Python state that has changed.
So it is the trace that is compared, and not the function.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax import Array
from jax.core import Tracer
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding

from shardwise import _compat
from shardwise._jaxpr.conversions import Renewal, unseen
from shardwise._jaxpr.hashing import fingerprint
from shardwise._jaxpr.nesting import closed_over

from ..call.mapped_call import MappedCall
from ..call.placement import moved, moved_constant
from ..call.specs import ManualMesh, Specs


@dataclasses.dataclass(frozen=True)
class MappedJaxpr:
    """A jaxpr with the way to map it. As a cache's key, it holds no arguments."""

    evaluate: Callable[["MappedJaxpr", Sequence[Array]], list[Array]]
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    in_specs: Specs
    out_specs: Specs
    manual: ManualMesh
    check: bool

    def run(self, args: Sequence[Array], call: MappedCall) -> Sequence[Array]:
        mesh = self._devices()
        if not _compat.is_eager():
            if mesh is not None:
                args = [moved_constant(x, s, mesh) for x, s in zip(args, self.in_specs)]
            return self.evaluate(self, args)

        renewal = Renewal(call.function, call.inputs.statics)
        jaxpr = renewal.jaxpr(closed_over(self.jaxpr)).jaxpr
        args, shardings = list(map(unseen, renewal.constants(args))), None
        is_transformed = any(isinstance(arg, Tracer) for arg in args)
        if not is_transformed and not self.manual.mesh.manual_axes:
            if mesh is None:
                mesh = _compat.mesh_of_arguments(args, self.manual.mesh)
            if not self.manual.is_partial:
                shardings = tuple(NamedSharding(mesh, s) for s in self.out_specs)
        if mesh is not None:
            args = [moved(x, spec, mesh) for x, spec in zip(args, self.in_specs)]
        # Derivative rules are new in each trace, so they count only where they may run.
        renewed = dataclasses.replace(self, jaxpr=jaxpr)
        compiled = _jitted(renewed, fingerprint(jaxpr, is_transformed), shardings)
        with jax.disable_jit(False):
            return compiled(*args)

    def _devices(self) -> Mesh | None:
        """The mesh with its devices, if it is known and no axis is manual yet."""
        mesh = self.manual.mesh
        if mesh.manual_axes:
            return None
        mesh = mesh if isinstance(mesh, Mesh) else _compat.concrete_mesh()
        return None if mesh.empty else mesh


@functools.lru_cache(maxsize=32)
def _jitted(
    mapped: MappedJaxpr, _: Hashable, shardings: tuple[NamedSharding, ...] | None
) -> Callable[..., tuple[Array, ...]]:
    def shard_map(*args: Array) -> tuple[Array, ...]:
        return tuple(mapped.evaluate(mapped, args))

    if shardings:
        return jax.jit(shard_map, out_shardings=shardings)
    return jax.jit(shard_map)
