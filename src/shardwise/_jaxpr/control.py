"""One view of calls, loops and branches.

A view splits anything that has an item for each operand: values, flags or tags.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jax.extend.core import JaxprEqn

from shardwise._compat import ClosedJaxpr, scan_counts

from .nesting import closed_over
from .types import Params

_T = TypeVar("_T")

CONTROL_FLOW = frozenset({"cond", "scan", "while"})
CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})


class Rules(enum.Flag):
    """The transformations under which a call means something other than its body."""

    NONE = 0
    DERIVATIVE = enum.auto()
    BATCHING = enum.auto()
    ALL = DERIVATIVE | BATCHING


# The primitives that only call a jaxpr, on all of their operands.
CALLS: Mapping[str, Rules] = {
    **dict.fromkeys(("jit", "call", "closed_call", "eval_jaxpr"), Rules.NONE),
    **dict.fromkeys(("remat2", "checkpoint", "composite"), Rules.NONE),
    "custom_jvp_call": Rules.DERIVATIVE,
    "custom_vjp_call": Rules.DERIVATIVE,
    "custom_vmap_call": Rules.BATCHING,
}
# JAX's releases, like its primitives, differ in what they call the body.
BODY_NAMES = "jaxpr", "call_jaxpr", "call"


def callee(eqn: JaxprEqn, losing: Rules = Rules.DERIVATIVE) -> ClosedJaxpr | None:
    """The jaxpr that `eqn` calls, if it is a call with no rules but those `losing`."""
    rules = CALLS.get(eqn.primitive.name)
    if rules is None or rules not in losing:
        return None
    bodies = (eqn.params[name] for name in BODY_NAMES if name in eqn.params)
    return next(map(closed_over, bodies), None)


class While(NamedTuple, Generic[_T]):
    """A while loop. Its test and its body each take their constants, then the carry."""

    test: ClosedJaxpr
    body: ClosedJaxpr
    test_consts: list[_T]
    body_consts: list[_T]
    carry: list[_T]


def view_while(params: Params, operands: Sequence[_T]) -> While[_T]:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    items = list(operands)
    parts = items[:middle], items[middle:end], items[end:]
    return While(params["cond_jaxpr"], params["body_jaxpr"], *parts)


class Scan(NamedTuple, Generic[_T]):
    """A scan. Its body takes the constants, the carry and a row of each of `xs`.

    The body returns the carry, and then a row of each stacked result.
    """

    body: ClosedJaxpr
    length: int
    reverse: bool
    consts: list[_T]
    carry: list[_T]
    xs: list[_T]


def view_scan(params: Params, operands: Sequence[_T]) -> Scan[_T]:
    start, count = scan_counts(params)
    items = list(operands)
    parts = items[:start], items[start : start + count], items[start + count :]
    return Scan(params["jaxpr"], params["length"], params["reverse"], *parts)


class Cond(NamedTuple, Generic[_T]):
    """A choice among branches, which all take the same operands.

    If `platforms` is set, it says where each branch runs, and None stands for the rest.
    Some of those branches cannot even be lowered elsewhere.
    """

    branches: tuple[ClosedJaxpr, ...]
    platforms: tuple[tuple[str, ...] | None, ...] | None
    which: _T
    operands: list[_T]


def view_cond(params: Params, operands: Sequence[_T]) -> Cond[_T]:
    which, *rest = operands
    return Cond(params["branches"], params.get("branches_platforms"), which, rest)


def branch_for(platform: str, platforms: Sequence[Sequence[str] | None]) -> int:
    """Which branch of a choice by `platforms` runs on `platform`."""
    return next(i for i, p in enumerate(platforms) if p is None or platform in p)
