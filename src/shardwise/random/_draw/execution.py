"""The ways to run a `draw`: on lanes, on several devices, in a member, or by XLA."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from shardwise import _compiler
from shardwise._compat import no_mesh, partitioned_devices
from shardwise._generators import Word
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.tracing import struct
from shardwise._jaxpr.types import Aval, avals_of, has_mesh, is_rbg

# Below this, every device makes the whole draw sooner than they could exchange parts.
_WORTH_SHARING = 4096

# The identity, with a result whose type has no mesh, like the types in `element`.
_bare_p = Primitive("draw_operand")
_bare_p.def_abstract_eval(lambda a: ShapedArray(a.shape, a.dtype, a.weak_type))
mlir.register_lowering(_bare_p, lambda _, x: [x])

# The identity, through which Shardy infers no sharding.
_barrier_p = Primitive("sharding_barrier")
_barrier_p.def_abstract_eval(lambda aval: aval)


def _lower_barrier(_: mlir.LoweringRuleContext, x: ir.Value) -> Sequence[ir.Value]:
    in_no_direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return sdy.PropagationBarrierOp(x, in_no_direction).results


mlir.register_lowering(_barrier_p, _lower_barrier)


@dataclasses.dataclass(frozen=True)
class _Flat:
    """A draw as a list of elements, each of which finds its values by its position."""

    element: ClosedJaxpr
    shape: tuple[int, ...]
    batch: int
    operands: Sequence[Aval]

    @property
    def extents(self) -> list[tuple[int, ...]]:
        """For each operand, its lengths along the axes of `shape`."""
        return [x.shape[: len(self.shape)] for x in self.operands]

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @property
    def mapped(self) -> list[bool]:
        """Operands with a row for each element. Elements look theirs up in the rest."""
        return [extent == self.shape and self.total > 1 for extent in self.extents]

    def rows(self, operands: Sequence[Array]) -> list[Array]:
        rank = len(self.shape)
        return [
            x.reshape(math.prod(extent), *x.shape[rank:])
            for x, extent in zip(operands, self.extents)
        ]

    def shaped(self, results: Sequence[Array]) -> list[Array]:
        return [x.reshape(*self.shape, *x.shape[1:]) for x in results]

    def own(self, number: Word, rows: Sequence[Array]) -> list[Array]:
        """What `at` takes for the element in row `number` of the mapped operands."""
        return [
            lax.dynamic_index_in_dim(x, number, keepdims=False) if mapped else x
            for x, mapped in zip(rows, self.mapped)
        ]

    def at(self, position: Word, *rows: Array) -> list[Array]:
        """One element, given its own row of mapped operands and all of the others."""
        values = [
            x if mapped else self._look_up(x, extent, position)
            for x, extent, mapped in zip(rows, self.extents, self.mapped)
        ]
        size = math.prod(self.shape[self.batch :])
        index = position if size == self.total else lax.rem(position, np.uint32(size))
        return run_jaxpr(self.element, index, *values)

    def _look_up(self, rows: Array, extent: tuple[int, ...], position: Word) -> Array:
        if len(rows) == 1:
            return rows[0]
        row = np.uint32(0)
        for axis, length in enumerate(extent):
            if length > 1:
                stride = np.uint32(math.prod(self.shape[axis + 1 :]))
                along = lax.rem(lax.div(position, stride), np.uint32(length))
                row = row * np.uint32(length) + along
        return lax.dynamic_index_in_dim(rows, row, keepdims=False)


def in_sequence(
    *operands: Array,
    element: ClosedJaxpr,
    shape: tuple[int, ...],
    batch: int,
    **_: object,
) -> list[Array]:
    """One element after another, for a member that is itself on a lane."""
    flat = _Flat(element, shape, batch, list(map(jax.typeof, operands)))
    rows = flat.rows(operands)
    if flat.total == 1:
        return flat.shaped([x[None] for x in flat.at(np.uint32(0), *rows)])
    if flat.total == 0:
        avals = avals_of(element.jaxpr.outvars)
        return [jnp.zeros((*shape, *a.shape), a.dtype) for a in avals]

    def step(position: Word, _: None) -> tuple[Word, list[Array]]:
        return position + np.uint32(1), flat.at(position, *flat.own(position, rows))

    return flat.shaped(lax.scan(step, np.uint32(0), length=flat.total)[1])


def _on_device(
    flat: _Flat, use_lanes: bool, count: int, first: Array, *rows: Array
) -> list[Array]:
    """`count` elements, from position `first`."""
    if use_lanes and count <= _compiler.MAX_MEMBERS:

        def member(first: Array, *rows: Array) -> list[Array]:
            return flat.at(first + _compiler.member_index().astype(np.uint32), *rows)

        types = [struct(jax.typeof(x), x.shape[m:]) for x, m in zip(rows, flat.mapped)]
        jaxpr = jax.make_jaxpr(member)(np.uint32(0), *types)
        if not (_compiler.too_large(jaxpr) or any(map(_compiler.obstacle, jaxpr.eqns))):
            mapped = [False, *flat.mapped]
            return _compiler.run_kernel(jaxpr, [first, *rows], mapped, count)[0]
    numbers = lax.iota(np.uint32, count)
    if any(is_rbg(x.dtype) for x in rows):
        # Under `vmap`, every element would draw from the first one's key.
        return lax.map(lambda i: flat.at(first + i, *flat.own(i, rows)), numbers)
    axes = [0 if mapped else None for mapped in flat.mapped]
    return jax.vmap(flat.at, (0, *axes))(first + numbers, *rows)


def _on_devices(
    flat: _Flat,
    run: Callable[..., list[Array]],
    mesh: AbstractMesh,
    rows: Sequence[Array],
) -> list[Array]:
    """An equal run of positions on each device, as XLA cannot partition a kernel."""
    count = -(-flat.total // mesh.size)
    extra = count * mesh.size - flat.total
    split = jax.P(mesh.axis_names)

    def padded(x: Array) -> Array:
        # A real row, since an element's loop may never end on made-up values.
        return jnp.concatenate([x, jnp.broadcast_to(x[:1], (extra, *x.shape[1:]))])

    def shard(*rows: Array) -> list[Array]:
        device = lax.axis_index(mesh.axis_names).astype(np.uint32)
        return run(count, device * np.uint32(count), *rows)

    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.shard_map(
            shard,
            mesh=mesh,
            in_specs=tuple(split if mapped else jax.P() for mapped in flat.mapped),
            out_specs=split,
            check_vma=False,
        )(*(padded(x) if m and extra else x for x, m in zip(rows, flat.mapped)))
        return [x[: flat.total] for x in results]


def lower(
    ctx: mlir.LoweringRuleContext,
    *args: ir.Value,
    element: ClosedJaxpr,
    shape: tuple[int, ...],
    batch: int,
    settings: _compiler.Settings,
) -> Sequence[ir.Value]:
    """The lowering rule of `draw`."""
    flat = _Flat(element, shape, batch, cast(Sequence[Aval], ctx.avals_in))
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    # An exported program may be loaded by a process that lacks the kernel.
    portable = ctx.module_context.lowering_parameters.for_export
    use_lanes = platforms == ("cpu",) and not (
        portable or _compiler.unsupported_platform()
    )
    devices = partitioned_devices(ctx)

    def run(count: int, *operands: Word) -> list[Array]:
        with no_mesh(), _compiler.settings(settings):
            return _on_device(flat, use_lanes, count, *map(_bare_p.bind, operands))

    def whole(*operands: Array) -> list[Array]:
        if flat.total == 0:
            return in_sequence(*operands, element=element, shape=shape, batch=batch)
        rows = flat.rows(operands)
        if devices == 1 or not use_lanes or flat.total < _WORTH_SHARING:
            return flat.shaped(run(flat.total, np.uint32(0), *rows))
        results = flat.shaped(
            _on_devices(flat, run, _mesh(flat.operands, devices), rows)
        )
        uses_shardy = jax.config.jax_use_shardy_partitioner  # pyright: ignore
        if not uses_shardy or any(len(x) > 1 for x in rows):
            return results
        # As in JAX, only its uses decide how a draw with scalar parameters is sharded.
        return [lax.optimization_barrier(_barrier_p.bind(x)) for x in results]

    return mlir.lower_fun(whole)(ctx, *args)


def _mesh(operands: Sequence[Aval], devices: int) -> AbstractMesh:
    """The operands' mesh, or a flat one if their types do not show it."""
    for aval in filter(has_mesh, operands):
        return aval.sharding.mesh.abstract_mesh
    automatic = (jax.sharding.AxisType.Auto,)
    return AbstractMesh((devices,), ("shardwise.draw",), automatic)
