"""A region that a kernel runs: its member, and how that is fed."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from shardwise import _compiler
from shardwise._compat import ClosedJaxpr
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._regions import MapJob
from shardwise._regions.plan.hosting import hosted_alone

from ..axes.proof import Proof
from ..axes.rules import ways_of
from ..axes.search import axes_through
from ..axes.shares import free_factor
from ..axes.slicing import member_of
from ..axes.ways import Role, Share, Way, dimension
from ..program.builder import Builder
from ..program.constants import Constants
from ..program.nodes import Block, Node, Value, read_by, walk
from ..program.running import run, staged
from . import chunks, costs, rounds
from .branches import restore_branches
from .launching import assembled, launch, rows_of

_AXIS = "shardwise.found"
_PLENTY = 256  # With fewer members than this, a second axis is worth looking for.
_MOST_AXES = 3
# Shared results get a kernel of their own if the members would write this many copies.
_MANY_COPIES = 2**16


class _Source(NamedTuple):
    """A value, and its dimension for each axis. No value is the index on `axis`."""

    value: Value | None
    dimensions: tuple[int | None, ...]
    axis: int = 0

    @property
    def is_mapped(self) -> bool:
        return any(d is not None for d in self.dimensions)


class _Members(NamedTuple):
    """A member, for each element of axes of these `sizes`."""

    block: Block
    sizes: tuple[int, ...]
    sources: Sequence[_Source]
    roles: Sequence[tuple[Role, ...]]
    chunk: int = 1  # How many elements each takes in turn.
    scales_shares: bool = False  # Whether they do so by what may be infinite.

    def split(self, proof: Proof) -> "_Members":
        """These members, each divided further."""
        block, sources = member_of(proof, self.block.results)
        outer, axis = dict(zip(self.block.params, self.sources)), len(self.sizes)

        def source(x: Value | None, d: int | None) -> _Source:
            known = outer.get(x) if x else None
            known = known or _Source(x, (None,) * axis, axis)
            return known._replace(dimensions=(*known.dimensions, d))

        results = zip(self.roles, self.block.results)
        roles = [(*old, proof.roles.get(x)) for old, x in results]
        sizes = (*self.sizes, proof.split.size)
        sources = [source(*pair) for pair in sources]
        scales = self.scales_shares or _scales_shares(proof)
        return _Members(block, sizes, sources, roles, scales_shares=scales)

    def with_constants(self, eqn: JaxprEqn) -> "_Members":
        """These members, making for themselves the inputs that depend on nothing."""
        constants, params, sources = Constants(b := Builder()), [], []
        for param, source in zip(self.block.params, self.sources):
            if source.value and not source.is_mapped and constants.covers(source.value):
                b.alias(constants.copy(source.value), param, eqn)
            else:
                params.append(param)
                sources.append(source)
        block = Block(params, b.nodes + self.block.nodes, self.block.results)
        return self._replace(block=block, sources=sources)

    def in_chunks(self, length: int, eqn: JaxprEqn) -> "_Members":
        block = chunks.in_chunks(self.block, self.mapped, self.summed, length, eqn)
        return self._replace(block=block, chunk=length)

    @property
    def summed(self) -> Mask:
        return tuple(roles == (Share.SUM,) for roles in self.roles)

    def inner_axis(self) -> Proof | None:
        """An axis through the whole member, if it pays to merge it with the others."""
        nodes, count = self.block.nodes, math.prod(self.sizes)
        if count >= _PLENTY and not any(node.blocks for node in nodes):
            return None
        budget = 1.3 * costs.total_work(nodes)
        for proof in axes_through(nodes, functools.cache(_every_way), 2):
            if not isinstance(proof, Proof) or proof.together:
                continue
            size, results = proof.split.size, self.block.results
            if count * size > _compiler.MAX_MEMBERS:
                continue
            if any(proof.roles.get(x) is Share.OWN for x in results):
                continue
            # What lacks the new axis is computed, or copied, for each of its elements.
            mapped = set(compress(self.block.params, self.mapped))
            copies = [(x, proof.roles.get(x)) for x in results]
            copies = [(x, Share.OWN) for x, role in copies if dimension(role) is None]
            copies += [
                (x, Share.OWN if d is None else 1)
                for x, d in proof.reads
                if (x in mapped) == (d is None)
            ]
            time = costs.total_work(nodes, proof.split.ways, size)
            if time + costs.moving((), copies, size) <= budget:
                return proof
        return None

    @property
    def mapped(self) -> Mask:
        return tuple(source.is_mapped for source in self.sources)


def chunk_of(proof: Proof, results: Sequence[Value]) -> int:
    """How many elements of the axis each member should take."""
    size, roles = proof.split.size, [(x, proof.roles[x]) for x in results]
    if proof.together or any(node.blocks for node in proof.nodes):
        return 1  # A loop is work enough for what it writes.
    sliced = sum(x.size for x, d in (*proof.reads, *roles) if isinstance(d, int))
    shares = sum(x.size for x, role in roles if role is Share.SUM)
    return chunks.chunk_length(size, shares, sliced // size)


def _scales_shares(proof: Proof) -> bool:
    """Whether an input bears on a factor of shares, or that is plainly infinite."""
    constants = Constants(Builder())
    factors = filter(None, (free_factor(*pair) for pair in proof.terms.items()))
    return any(x.data is not None or not constants.covers(x) for x in factors)


def _every_way(node: Node) -> Sequence[Way]:
    return ways_of(node, 2)


@dataclasses.dataclass(eq=False)
class Kernel:
    """Nodes that run as one call: by members if there is a proof, and else alone.

    Attributes:
        results: The values of the nodes that are read elsewhere.
        time: What a call is expected to take.
        calls_host: Whether it is a lone member that makes callbacks.
    """

    nodes: Sequence[Node]
    results: list[Value]
    proof: Proof | None
    time: float
    calls_host: bool = False

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return [x for x in read_by(self.nodes) if x.const is None]

    def as_node(self) -> Node:
        call = lambda *args, kernel: kernel.call(args)
        params, eqn = {"kernel": self}, self.nodes[0].eqn
        acts = any(node.effectful for node in self.nodes)
        return Node("kernel", self.inputs, self.results, params, eqn, (), call, acts)

    @property
    def _in_rounds(self) -> bool:
        is_together = self.proof is not None and self.proof.together
        return is_together and any(n.name == "while" for n in self._members.block.nodes)

    @functools.cached_property
    def _members(self) -> _Members:
        block = Block(self.inputs, list(self.nodes), self.results)
        sources = [_Source(x, ()) for x in self.inputs]
        members = _Members(block, (), sources, [()] * len(self.results))
        if (proof := self.proof) is None:
            return members.with_constants(self.nodes[0].eqn)
        members = members.split(proof)
        while not proof.together and len(members.sizes) < _MOST_AXES:
            if (inner := members.inner_axis()) is None:
                break
            members = members.split(inner)
        restore_branches(members.block)
        members = members.with_constants(eqn := self.nodes[0].eqn)
        length = chunk_of(proof, self.results) if len(members.sizes) == 1 else 1
        return members.in_chunks(length, eqn) if length > 1 else members

    @functools.cached_property
    def jaxpr(self) -> ClosedJaxpr:
        block = self._members.block
        jaxpr = staged(rounds.resumed(block) if self._in_rounds else block)
        return hosted_alone(jaxpr) if self.calls_host else jaxpr

    @property
    def size(self) -> int:
        """How many elements its axes have together."""
        return math.prod(self._members.sizes)

    @property
    def job(self) -> MapJob:
        """What the kernel runs, for a report."""
        count, mapped = math.prod(self._members.sizes), self._members.mapped
        count //= self._members.chunk
        mapped += (True,) * (len(self.jaxpr.in_avals) - len(mapped))
        out_mapped = (self.proof is not None,) * len(self.jaxpr.out_avals)
        return MapJob(self.jaxpr, count, mapped, out_mapped, _AXIS)

    def operations(self) -> Iterator[Node]:
        """One member's nodes at any depth, but for its loops and branches."""
        return (node for node in walk(self._members.block.nodes) if not node.blocks)

    def refusals(self) -> Iterator[tuple[Node, str]]:
        """The nodes that keep the compiler from taking this kernel, and its reasons."""
        found = next(filter(None, map(_compiler.obstacle, self.jaxpr.eqns)), None)
        reason = found.reason if found else _compiler.too_large(self.jaxpr)
        if reason is None:
            return
        inner = self.operations() if found else ()
        refused = [(node, why) for node in inner if (why := _refusal(node))]
        yield from refused or ((node, reason) for node in self.nodes)

    def call(self, args: Sequence[Array]) -> list[Array]:
        results, members = self._launched(args), self._members
        is_sum = tuple(Share.SUM in roles for roles in members.roles)
        if not members.scales_shares or not any(is_sum):
            return results
        # An infinite factor makes NaN of shares with mixed signs, but not of their sum.
        # Only each trip's whole sum tells which is right, so XLA then starts again.
        sums = list(compress(results, is_sum))
        whole = Block(self.inputs, list(self.nodes), [*compress(self.results, is_sum)])
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in sums]).all()
        sums = lax.cond(is_finite, lambda: sums, lambda: run(whole, args, {}))
        return merge(is_sum, compress(results, invert(is_sum)), sums)

    def _launched(self, args: Sequence[Array]) -> list[Array]:
        members, known = self._members, dict(zip(self.inputs, args))
        sizes, mapped = members.sizes, members.mapped

        def operand(source: _Source) -> Array:
            if source.value is None:
                x = jnp.arange(sizes[source.axis], dtype=np.int32)
            else:
                x = known.get(source.value, cast(Array, source.value.const))
            return rows_of(x, source.dimensions, sizes) if source.is_mapped else x

        operands, count = list(map(operand, members.sources)), math.prod(sizes)
        if members.chunk > 1:
            rows = self._run_in_chunks(operands, count // members.chunk)
            return [
                assembled(x, roles, [len(x)]) for x, roles in zip(rows, members.roles)
            ]
        if self._in_rounds:
            rows = rounds.run_in_rounds(
                members.block, self.jaxpr, operands, mapped, count
            )
        elif any(shared := self._shared_results()):
            own = _run_part(self.jaxpr, invert(shared), operands, mapped, count)
            # Whatever of the members' own values is still read has no bearing on these.
            first = [x[:1] if bit else x for x, bit in zip(operands, mapped)]
            once = _run_part(self.jaxpr, shared, first, mapped, 1)
            whole = [
                assembled(*x, sizes) for x in zip(own, self._roles(invert(shared)))
            ]
            return merge(shared, whole, [x[0] for x in once])
        else:
            rows = launch(self.jaxpr, operands, mapped, count)
        return [assembled(*pair, sizes) for pair in zip(rows, members.roles)]

    def _run_in_chunks(self, operands: Sequence[Array], count: int) -> list[Array]:
        members = self._members
        folded = [
            x.reshape(count, members.chunk, *x.shape[1:]) if bit else x
            for x, bit in zip(operands, members.mapped)
        ]
        outs = zip(launch(self.jaxpr, folded, members.mapped, count), members.summed)
        return [x if is_sum else lax.collapse(x, 0, 2) for x, is_sum in outs]

    def _roles(self, chosen: Mask) -> Iterator[tuple[Role, ...]]:
        return compress(self._members.roles, chosen)

    def _shared_results(self) -> Mask:
        """The results that are better made once, by a kernel of their own."""
        members = self._members
        shared = tuple(all(role is None for role in roles) for roles in members.roles)
        copies = sum(x.size for x in compress(self.results, shared))
        count = math.prod(members.sizes)
        is_worth = count > 1 and copies > 8 and copies * count > _MANY_COPIES
        # A shared result may be all that keeps the members' checks alive.
        return shared if is_worth and not _compiler.may_fail(self.jaxpr) else ()


def _run_part(
    jaxpr: ClosedJaxpr, wanted: Mask, args: Sequence[Array], mapped: Mask, count: int
) -> list[Array]:
    part, kept = prune(jaxpr, wanted)
    return launch(part, list(compress(args, kept)), list(compress(mapped, kept)), count)


def alone(node: Node) -> ClosedJaxpr:
    """A jaxpr of one node, with its shapes in the member."""
    params: list[Value] = [x for x in dict.fromkeys(node.ins) if x.const is None]
    return staged(Block(params, [node], node.outs))


def _refusal(node: Node) -> str | None:
    found = map(_compiler.obstacle, alone(node).eqns)
    return next((obstacle.reason for obstacle in found if obstacle), None)
