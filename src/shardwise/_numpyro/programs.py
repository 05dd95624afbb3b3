"""Compile a traced chain: one program finds the starts, and another draws from them.

They are apart so that a bad start is refused at once. From one, HMC's step shrinks
without end, and its trajectories take ever more steps.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import Mesh

from shardwise._compat import ClosedJaxpr
from shardwise._ensemble import ensemble
from shardwise._ensemble.call.api import Backend
from shardwise._jaxpr.editing import build, prune
from shardwise._jaxpr.hashing import closed_fingerprint
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.nesting import constants_of, variables
from shardwise._jaxpr.types import PyTree

from .templates import filled, template_of

_NAMES = "parallel", "sequential", "vectorized"
# How many fits keep their programs, the latest first.
_KEPT = 16
# From the arrays that chains share and those with a row for each, to their results.
Mapped = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


class Method(NamedTuple):
    """How to map over chains: by `ensemble` with these options, or by `other`."""

    mesh: Mesh | None = None
    backend: Backend = "auto"
    progress: bool | str = False
    other: Callable[..., Callable[..., PyTree]] | None = None

    @staticmethod
    def of(chain_method: object) -> "Method":
        if chain_method is ensemble or chain_method in _NAMES:
            return Method()
        if not callable(chain_method):
            raise ValueError(
                f"`chain_method` must be one of {_NAMES} or a function like `jax.vmap`,"
                f" but it is {chain_method!r}.\nLeave it out to run on lanes."
            )
        if (
            isinstance(chain_method, functools.partial)
            and chain_method.func is ensemble
            and chain_method.keywords.keys() <= {"mesh", "backend", "progress"}
        ):
            return Method(**chain_method.keywords)
        return Method(other=cast("Callable[..., PyTree]", chain_method))

    def mapped(self, jaxpr: ClosedJaxpr) -> Mapped:
        def chain(shared: Sequence[Array], own: Sequence[Array]) -> list[Array]:
            return run_jaxpr(jaxpr, *shared, *own)

        if other := self.other:
            return jax.jit(lambda shared, own: other(lambda x: chain(shared, x))(own))
        mesh, backend, progress, _ = self
        return ensemble(chain, (None, 0), mesh=mesh, backend=backend, progress=progress)


class Programs(NamedTuple):
    """`start` gives whether each start is valid, and then what `draw` goes on from."""

    start: Mapped
    draw: Mapped


def _only(closed: ClosedJaxpr) -> ClosedJaxpr:
    """`closed` without what no result needs, and with all of its inputs."""
    pruned, kept = prune(closed, (True,) * len(closed.jaxpr.outvars))
    body, rest = pruned.jaxpr, iter(pruned.jaxpr.invars)
    invars = [next(rest) if k else x for k, x in zip(kept, closed.jaxpr.invars)]
    return build(body, constants_of(pruned), invars, body.eqns, body.outvars)


def programs_of(closed: ClosedJaxpr, shared: int, method: Method) -> Programs:
    """The first `shared` inputs are shared, and the first result says "valid"."""
    closed = _only(closed)
    jaxpr, consts = closed.jaxpr, constants_of(closed)
    valid, *results = jaxpr.outvars
    needed, first = set(variables([valid])), list[JaxprEqn]()
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            first.insert(0, eqn)
    # What all chains share is computed again, so that it is still known to be shared.
    own, done = dict.fromkeys(jaxpr.invars[shared:]), set[int]()
    for eqn in first:
        if not own.keys().isdisjoint(variables(eqn.invars)):
            own |= dict.fromkeys(eqn.outvars)
            done.add(id(eqn))
    rest = [eqn for eqn in jaxpr.eqns if id(eqn) not in done]
    read = set(variables([*results, *(x for eqn in rest for x in eqn.invars)]))
    passed = [var for var in own if var in read or var is jaxpr.invars[shared]]
    start = build(jaxpr, consts, jaxpr.invars, first, [valid, *passed])
    draw = build(jaxpr, consts, [*jaxpr.invars[:shared], *passed], rest, results)
    quiet = method._replace(progress=False)
    return Programs(quiet.mapped(start), method.mapped(draw))


@dataclasses.dataclass(frozen=True)
class _Alike:
    """Equal to another that computes the same from its operands. It holds no data."""

    program: Hashable
    types: tuple[jax.ShapeDtypeStruct, ...]
    template: ClosedJaxpr = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT)
def _programs(alike: _Alike, shared: int, method: Method) -> Programs:
    jaxpr = filled(alike.template, alike.types)
    return programs_of(jaxpr, len(alike.types) + shared, method)


def reused_programs(
    closed: ClosedJaxpr, shared: Sequence[Array], method: Method
) -> tuple[Programs, list[Array]]:
    """The programs of an earlier fit, if only its data differed, and their operands."""
    template, data = template_of(closed)
    arrays = list(map(jnp.asarray, data))
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    alike = _Alike(closed_fingerprint(template), types, template)
    return _programs(alike, len(shared), method), [*arrays, *shared]
