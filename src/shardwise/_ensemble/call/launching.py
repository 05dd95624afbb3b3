"""Run a staged member: move its operands to the devices, and bind its equations."""

import weakref
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Var

from shardwise._compat import trace_state_clean
from shardwise._jaxpr.editing import build
from shardwise._jaxpr.nesting import constants_of
from shardwise._jaxpr.types import PyTree
from shardwise._regions import Sites, Verdict

from ..devices import hosts, placement
from ..keys import unused
from ..primitive import bind_pruned
from .arguments import Mixed
from .prelude import Mapped
from .staging import Staged

# All members' results, and a verdict on their errors if the caller must enforce one.
Outcome = tuple[PyTree, Verdict | None]
_Program = Callable[..., Outcome]

# For each staged member, its program for an eager call and that for a traced one.
_programs: weakref.WeakKeyDictionary[Staged, dict[bool, _Program]]
_programs = weakref.WeakKeyDictionary()


def launch(
    staged: Staged, consts: Sequence[Array], traced: Sequence[Array], eager: bool
) -> Outcome:
    """An `eager` call leaves raising to Python, where it costs no callback."""
    where = staged.layout.placement
    if trace_state_clean():
        consts = [placement.put(x, where) for x in consts]
    operands = [*consts, *traced]
    if where is not None:
        hosts.check_agreement(staged.layout)
        operands = placement.release(operands, where)
    with placement.context(where, operands):
        return _program(staged, eager)(*operands)


def _program(staged: Staged, eager: bool) -> _Program:
    programs = _programs.setdefault(staged, {})
    if eager not in programs:
        if not eager:
            programs[eager] = _jitted(staged, staged.members)
        elif staged.layout.record or not staged.plans()[-1].may_fault:
            programs[eager] = _program(staged, False)
        else:
            programs[eager] = _jitted(staged, _with_verdict(staged.members))
    return programs[eager]


def _with_verdict(members: Mapped) -> Mapped:
    """The members, with one more result, in which lowering puts a verdict's row."""
    (closed, layout), row = members, Var(ShapedArray((4,), np.dtype(np.int32)))
    jaxpr, consts = closed.jaxpr, constants_of(closed) | {row: np.zeros(4, np.int32)}
    return Mapped(
        build(jaxpr, consts, jaxpr.invars, jaxpr.eqns, [*jaxpr.outvars, row]),
        layout.replace(out_mapped=(*layout.out_mapped, False), sites=Sites()),
    )


def _moved(x: Array, source: int, destination: int) -> Array:
    return unused(jnp.moveaxis(x, source, destination))


def _jitted(staged: Staged, members: Mapped) -> _Program:
    # The program must not hold `staged`, or neither would ever be freed.
    prelude, in_axes, out_axes = staged.prelude, staged.in_axes, staged.out_axes
    rest, sites = staged.results, members.layout.sites

    def ensemble(*operands: Array) -> Outcome:
        args = [_moved(x, a, 0) if a else x for x, a in zip(operands, in_axes)]
        shared = [x for x, axis in zip(args, in_axes) if axis is None]
        once = bind_pruned(*prelude, shared) if prelude else []
        outs = bind_pruned(*members, [*once, *args])
        arrays = [_moved(x, 0, a) if a else x for x, a in zip(outs, out_axes)]
        results = Mixed(arrays, rest) if any(rest.static) else rest.rebuild(arrays)
        return results, Verdict(outs[-1], sites) if sites else None

    return jax.jit(ensemble)
