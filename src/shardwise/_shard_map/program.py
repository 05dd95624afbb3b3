"""Run a traced call. Outside `jit`, compile it, unless the same was compiled before.

The function is traced on every call, as it may read Python state that has changed.
So it is the trace that is compared, and not the function.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardwise import _compat
from shardwise._jaxpr.hashing import fingerprint

from .placement import moved, moved_constant
from .specs import Layout


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr with the way to map it. It holds none of the call's arguments."""

    evaluate: Callable[["Program", Sequence], list]
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    in_specs: tuple[PartitionSpec, ...]
    out_specs: tuple[PartitionSpec, ...]
    layout: Layout
    check: bool

    def run(self, args: Sequence) -> list:
        mesh = self._devices()
        if not _compat.is_eager():
            if mesh is not None:
                args = [
                    moved_constant(*both, mesh) for both in zip(args, self.in_specs)
                ]
            return self.evaluate(self, args)

        shardings = None
        is_transformed = any(isinstance(arg, Tracer) for arg in args)
        if not is_transformed and not self.layout.mesh.manual_axes:
            if mesh is None:
                mesh = _compat.mesh_of_arguments(args, self.layout.mesh)
            if not self.layout.is_partial:
                shardings = tuple(NamedSharding(mesh, s) for s in self.out_specs)
        if mesh is not None:
            args = [moved(*both, mesh) for both in zip(args, self.in_specs)]
        compiled = _jitted(self, fingerprint(self.jaxpr, is_transformed), shardings)
        with jax.disable_jit(False):
            return compiled(*args)

    def _devices(self) -> Mesh | None:
        """The mesh with its devices, if it is known and no axis is manual yet."""
        mesh = self.layout.mesh
        if mesh.manual_axes:
            return None
        mesh = mesh if isinstance(mesh, Mesh) else _compat.concrete_mesh()
        return None if mesh.empty else mesh


@functools.lru_cache(maxsize=32)
def _jitted(program: Program, _: Hashable, shardings: tuple | None) -> Any:
    def shard_map(*args: Any) -> tuple:
        return tuple(program.evaluate(program, args))

    options: dict[str, Any] = {"out_shardings": shardings} if shardings else {}
    return jax.jit(shard_map, **options)
