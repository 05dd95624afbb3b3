"""What a rule is: a function that writes a node's IR, and how it uses its operands."""

import enum
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

from ..graph.nodes import Node, Var
from ..registry import Accepted, Advice, Form, Numbers, register
from ..registry.parameters import Function
from .arrays import Array

_F = TypeVar("_F", bound=Function)
_Lower = Callable[..., Array | Sequence[Array]]


class Access(enum.Enum):
    """How a node's results read its operands, which decides what is fused."""

    MAP = enum.auto()  # at the same index
    VIEW = enum.auto()  # it only rearranges them, and is free
    COMPUTE = enum.auto()  # at other indices
    STORE = enum.auto()  # once, into memory


class Rule(NamedTuple):
    """How to lower one kind of node.

    Attributes:
        function: What was registered. Its signature names the parameters that it reads.
        rereads: The operands whose elements it reads more than once.
        updates: The operands that it may overwrite.
        sequential: Whether its loop carries a scalar, and so cannot be vectorised.
    """

    lower: _Lower
    function: Function
    access: Access
    rereads: Callable[[Node], Container[int]]
    updates: Callable[[Node], Sequence[Var]]
    sequential: Callable[[Node], bool]


RULES: dict[str, Rule] = {}  # by the node's name


def rule(
    *names: str,
    access: Access,
    rereads: Callable[[Node], Container[int]] = lambda node: (),
    updates: Callable[[Node], Sequence[Var]] = lambda node: (),
    sequential: Callable[[Node], bool] = lambda node: False,
    adapter: Callable[..., Array] | None = None,
    on: Numbers | None = Numbers.REAL,
    accepts: Accepted | None = None,
    advice: Advice | None = None,
) -> Callable[[_F], _F]:
    """Registers `function(context, node, *operands, **params)` for `names`.

    With an `adapter`, that is called in its place, and is given the function first.
    `on=None` is for the graph's own nodes, which stand for no primitive directly.
    """

    def add(function: _F) -> _F:
        if on is not None:
            register(Form.RULE, *names, on=on, accepts=accepts, advice=advice)(function)
        lower = partial(adapter, function) if adapter else cast(_Lower, function)
        for name in names:
            RULES[name] = Rule(lower, function, access, rereads, updates, sequential)
        return function

    return add


def if_it_grows(node: Node) -> tuple[int, ...]:
    """The `rereads` of a node that makes several elements from each of its first's."""
    return (0,) if node.outs[0].size > node.ins[0].size else ()
