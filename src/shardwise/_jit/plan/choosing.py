"""Choose a route for each node: members first, then a lone member, and else XLA."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from shardwise import _compat, _compiler
from shardwise._regions.plan.hosting import fits

from ..axes.proof import Proof, Split
from ..axes.rules import ways_of
from ..axes.search import Blocked, axes_through
from ..axes.ways import Share, Way, dimension
from ..program.nodes import Block, Node, Value, walk
from ..program.primitives import DTYPES
from . import costs
from .fission import split_off
from .kernels import Kernel, chunk_of
from .regions import Exports, leaking, spread
from .stages import Footprint, Stage, stages_of, whole

# Why the compiler will not take an equation, by its id and whether it is to run alone.
Refusals: TypeAlias = Mapping[tuple[int, bool], str]

_MARGIN = 1.25  # How much faster a kernel must promise to be.
# Kernels and XLA that take turns in a loop lose their caches. Each turn costs up to
# `_TURN` nanoseconds more than the estimates say, and all together up to this factor.
_HANDING_OVER = 1.4
_TURN = 100_000
_LISTENING = 30_000  # Before and after a kernel that calls the host.
_SIZES = 6  # How many lengths of axis are tried in one block.
_ATTEMPTS = 4
_FEW = 6  # Kernels in one block.
_MANY = 1024  # From this length on, an axis is long enough for chunks.
_SMALL = 4096  # Shared work on more elements than this is not repeated by members.
_MOST_SHARES = 2**24  # Members' shares of sums are all in memory at once.
_LEFT_ALONE = frozenset(
    {"device_put", "ensemble", "layout_constraint", "reshard", "shard_map"}
    | {"sharding_constraint", "remat2", "checkpoint"}
)


class Chooser:
    """Replaces nodes by kernels.

    Attributes:
        blocked: For each loop or branch, the axes that do not get through it.
        hosts: Whether a kernel may make callbacks.
    """

    def __init__(self, program: Block, refusals: Refusals, eager: bool, hosts: bool):
        self.refusals, self.eager, self.hosts = refusals, eager, hosts
        # A short axis fills few lanes, but still saves members waiting for others.
        self.least = 2 if eager or any(map(_waits, walk(program.nodes))) else 8
        self.blocked: dict[Node, list[Blocked]] = {}
        self.ways = functools.cache(self._ways)
        self.proofs = functools.cache(self._proofs)
        self.footprints = functools.cache(self._footprints)
        self.obstacle = functools.cache(self._obstacle)
        self.time = functools.cache(self._time)
        self.alone = functools.cache(costs.alone)
        self.driven = functools.cache(self._driven)

    def block(self, block: Block) -> Block:
        """`block`, with kernels in place of some nodes."""
        nodes, tried = [new for node in block.nodes for new in self._freed(node)], set()
        while len(tried) < _SIZES:
            seeds = [n for n in nodes if self.footprints(n)]
            seeds.sort(key=self.time, reverse=True)
            sizes = [self.footprints(node)[0].split.size for node in seeds]
            if not (size := next((n for n in sizes if n not in tried), 0)):
                break
            tried.add(size)
            seeds = [node for node, n in zip(seeds, sizes) if n == size]
            nodes = self._with_members(nodes, block.results, seeds, size)
        nodes = self._finished(nodes, block.results)
        # Each kernel is compiled by itself, and a Python loop that mixes makes many.
        if not self.eager and (count := _kernel_count(nodes)) > _FEW:
            others = self._finished(block.nodes, block.results)
            ours, theirs = (sum(map(self.time, x)) for x in (nodes, others))
            if _kernel_count(others) < count and theirs < ours * (1 + count / _FEW / 2):
                nodes = others
        return Block(block.params, nodes, block.results)

    def _finished(self, nodes: list[Node], results: list[Value]) -> list[Node]:
        nodes = self._with_lone_members(nodes, results)
        return [self.driven(node) if node.blocks else node for node in nodes]

    # What one node can do

    def _time(self, node: Node) -> float:
        """The time of a node as it stands: XLA's, unless it is or holds a kernel."""
        if node.name == "kernel":
            return node.params["kernel"].time
        if not node.blocks:
            return costs.in_xla(node)
        inside = sum(self.time(n) for block in node.blocks for n in block.nodes)
        return costs.trips(node) * (inside + costs.driving(node))

    def _obstacle(self, node: Node, lone: bool) -> str | None:
        """Why no kernel can hold `node`, as far as can be told without tracing one."""
        inner = (n for block in node.blocks for n in block.nodes)
        if reason := next(filter(None, (self.obstacle(n, lone) for n in inner)), None):
            return reason
        name = node.eqn.primitive.name
        if node.name == "kernel" or node.effectful:
            return f"`{name}` has an effect"
        if reason := self.refusals.get((id(node.eqn), lone)):
            return f"`{name}`: {reason}"
        for x in (*node.ins, *node.outs):
            if x.dtype not in DTYPES and not _compat.is_key_dtype(x.dtype):
                return f"lanes have no {x.dtype} arithmetic"
        if node.name != "opaque":
            return None
        if name in _LEFT_ALONE:
            return f"`{name}` is left as it is"
        found = _compiler.obstacle(node.eqn)
        return found and f"`{found.primitive}`: {found.reason}"

    def _ways(self, node: Node) -> Sequence[Way]:
        return ways_of(node, self.least)

    def _proofs(self, node: Node) -> list[Proof]:
        """The axes that run through a loop or a branch."""
        found = list(axes_through([node], self.ways, self.least))
        self.blocked[node] = [x for x in found if isinstance(x, Blocked)]
        proofs = [x for x in found if isinstance(x, Proof)]
        return [] if self.obstacle(node, False) else proofs

    def _footprints(self, node: Node) -> list[Footprint]:
        """The ways to split a node that are worth having, with the best first."""
        if node.blocks:
            return self._exchanges(node)
        found = []
        for way in self.ways(node) if not self.obstacle(node, False) else ():
            reads = list(zip(node.ins, map(dimension, way.ins)))
            sliced = sum(x.size for x, d in reads if d is not None)
            is_share = isinstance(way.outs[0], Share) and way.outs[0] is not Share.OWN
            # Shares are combined outside, so they must be few beside what they come
            # from. Those of a sum are first added up a chunk at a time.
            shares = node.outs[0].size * way.size
            if way.outs[0] is Share.SUM and way.size >= _MANY and node.outs[0].size > 1:
                shares /= 4
            if not is_share or shares < sliced:
                found.append(
                    Footprint(Split(way.size, {node: way}, {}), reads, way.outs)
                )
        # A long product is XLA's, unless it is cheaper than cutting the region there.
        cut = sum(x.size for x in (*node.ins, *node.outs))
        if not self.eager and costs.work(node) > 4 * self.time(node) + cut:
            return []
        return sorted(found, key=lambda footprint: -footprint.split.size)

    def _exchanges(self, node: Node) -> list[Footprint]:
        proofs = [proof for proof in self.proofs(node) if not proof.together]
        proofs.sort(key=lambda proof: self._members_time(proof, node.outs))
        ideal = costs.total_work([node])

        def pays(proof: Proof) -> bool:
            if self.eager or self._members_time(proof, node.outs) == math.inf:
                return self._members_time(proof, node.outs) < math.inf
            # What it reads and makes may well stay in the member, as residuals do.
            size = proof.split.size
            time = costs.among_threads(costs.on_lanes([node], proof.roles, size), size)
            # Other routes take time to plan, and cannot beat one that wastes little.
            if size >= 8 and time < 1.5 * costs.among_threads(ideal, size):
                return True
            return time < min(self._lone_time([node]), self.time(self.driven(node)))

        return [
            Footprint(
                proof.split, list(proof.reads), [proof.roles[x] for x in node.outs]
            )
            for proof in filter(pays, proofs)
        ]

    def _freed(self, node: Node, attempts: int = 3) -> list[Node]:
        """A scan, or else two if the first can then be exchanged."""
        if node.name != "scan" or not node.carries or self.footprints(node):
            return [node]
        for blocked in self.blocked[node] if attempts else ():
            if halves := split_off(node, set(blocked.nodes), blocked.shares):
                first, *rest = self._freed(halves[0], attempts - 1)
                if self.footprints(first):
                    return [first, *rest, halves[1]]
        return [node]

    def _driven(self, node: Node) -> Node:
        """A loop or branch that XLA drives, or one that members run in rounds."""
        for proof in self.proofs(node):
            if proof.together and Share.OWN not in map(proof.roles.get, node.outs):
                time = self._members_time(proof, node.outs) + 4 * costs.LAUNCH
                ideal = costs.among_threads(costs.total_work([node]), proof.split.size)
                if time < math.inf and (self.eager or time < 2 * ideal):
                    return Kernel([node], node.outs, proof, time).as_node()
        driven = dataclasses.replace(node, blocks=list(map(self.block, node.blocks)))
        # A loop with callbacks is a kernel by itself, and so keeps its turn.
        calls = node.name != "cond" and any(map(_is_callback, walk([node])))
        if calls and self.hosts and self._may_call(node):
            time = self._lone_time((), node.outs) + self.alone(node) + _LISTENING
            if _MARGIN * time < self.time(driven):
                return Kernel([node], node.outs, None, time, calls_host=True).as_node()
        return driven

    def _may_call(self, node: Node) -> bool:
        """Whether nothing but callbacks keeps `node` from a lone member."""
        if (id(node.eqn), True) in self.refusals:
            return False
        if node.blocks:
            return all(self._may_call(n) for block in node.blocks for n in block.nodes)
        return _is_callback(node) or not self.obstacle(node, True)

    # What a region would take

    def _members_time(self, proof: Proof, results: Sequence[Value]) -> float:
        size, writes = proof.split.size, [(x, proof.roles[x]) for x in results]
        shares = sum(x.size for x, role in writes if isinstance(role, Share))
        chunk = chunk_of(proof, results)
        if (
            size * shares / chunk > max(_MOST_SHARES, 16 * size)
            or size > _compiler.MAX_MEMBERS
        ):
            return math.inf
        time = costs.on_lanes(proof.nodes, proof.roles, size)
        return costs.among_threads(
            time + costs.moving(proof.reads, writes, size, chunk), size
        )

    def _lone_time(self, nodes: Sequence[Node], results: Sequence[Value] = ()) -> float:
        if any(self.obstacle(node, True) for node in nodes):
            return math.inf
        return sum(map(self.alone, nodes)) + costs.copying(results)

    # Regions

    def _with_members(
        self, nodes: list[Node], results: list[Value], seeds: list[Node], size: int
    ) -> list[Node]:
        chosen, barred = spread(nodes, seeds, size, self.footprints), set()

        def may_join(node: Node) -> bool:
            is_small = all(x.size <= _SMALL for x in (*node.ins, *node.outs))
            return is_small and node not in barred and not self.obstacle(node, False)

        def prove(region: Sequence[Node]) -> Proof:
            ways, dimensions = {}, {}
            for node in filter(chosen.__contains__, region):
                ways |= chosen[node].split.ways
                dimensions |= chosen[node].split.dimensions
            return Proof(region, Split(size, ways, dimensions))

        for _ in range(_ATTEMPTS):
            stages = stages_of(nodes, chosen, may_join)
            exports = Exports(nodes, results)
            proofs = {r[0]: prove(r) for stage in stages for r in stage.regions}
            leaks = {n for p in proofs.values() for n in leaking(p, exports(p.nodes))}
            if not leaks:
                break
            barred |= leaks
            chosen = {node: x for node, x in chosen.items() if node not in leaks}
        else:
            return nodes

        def kernel(region: Sequence[Node]) -> Kernel | None:
            proof = proofs[region[0]]
            proof = proof if len(proof.nodes) == len(region) else prove(region)
            if proof.culprits or proof.together or not proof.split.ways:
                return None
            outs = exports(region)
            time = self._members_time(proof, outs)
            if self.eager and time < math.inf:
                return Kernel(region, outs, proof, time)
            is_faster = time < self._lone_time(region, outs)
            if time > 1.5 * costs.among_threads(costs.total_work(region), size):
                driven = (self.driven(n) if n.blocks else n for n in region)
                is_faster = is_faster and time < sum(map(self.time, driven))
            return (
                self._if_it_pays(Kernel(region, outs, proof, time))
                if is_faster
                else None
            )

        return self._carved(nodes, stages, kernel)

    def _with_lone_members(self, nodes: list[Node], results: list[Value]) -> list[Node]:
        def suits(node: Node) -> bool:
            if self.obstacle(node, True):
                return False
            if not node.blocks:
                return self.eager or self.alone(node) < 3 * self.time(node) + 100
            driven = self.driven(node)
            if self.eager:
                return all(
                    inner.name != "kernel" or not inner.params["kernel"].proof
                    for inner in walk([driven])
                )
            time = self.time(driven)
            turns = costs.trips(node) * _kernel_count([driven])
            return self.alone(node) < min(_HANDING_OVER * time, time + _TURN * turns)

        def kernel(region: Sequence[Node]) -> Kernel | None:
            outs = exports(region)
            found = Kernel(region, outs, None, self._lone_time(region, outs))
            if self.eager:
                return found if any(node.blocks for node in region) else None
            return self._if_it_pays(found)

        exports = Exports(nodes, results)
        chosen = {node: whole(node, 1) for node in nodes if suits(node)}
        return self._carved(nodes, stages_of(nodes, chosen), kernel)

    def _if_it_pays(self, kernel: Kernel) -> Kernel | None:
        return kernel if _MARGIN * kernel.time < self.replaced(kernel) else None

    def replaced(self, kernel: Kernel) -> float:
        """The time that XLA would take for a kernel's nodes."""
        return sum(map(self.time, kernel.nodes))

    def _carved(
        self,
        nodes: list[Node],
        stages: Sequence[Stage],
        kernel: Callable[[Sequence[Node]], Kernel | None],
    ) -> list[Node]:
        """The nodes, with one kernel for the regions of each stage that gain by it."""
        carved: list[Node] = []
        for before, regions in stages:
            carved += before
            found = [kernel(region) for region in regions]
            good = [each for each in found if each]
            merged = [node for each in good for node in each.nodes]
            if joint := kernel(merged) if len(good) > 1 else next(iter(good), None):
                joint.time += costs.LAUNCH
                joint = joint if self.eager else self._if_it_pays(joint)
            for region, each in zip(regions, found):
                carved += () if each and joint else region
            carved += [joint.as_node()] if joint else []
        return carved if len(set(carved) - set(nodes)) else nodes


def _is_callback(node: Node) -> bool:
    return node.name == "opaque" and fits(node.eqn)


def _kernel_count(nodes: Sequence[Node]) -> int:
    return sum(node.name == "kernel" for node in walk(nodes))


def _waits(node: Node) -> bool:
    """Whether `node` is part of a loop in which members wait for each other."""
    is_vmaps = node.name == "while" and bool(node.blocks[0].results[0].shape)
    return is_vmaps or node.name == "pool"
