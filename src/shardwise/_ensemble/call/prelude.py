"""Find heavy work that is the same for every member, so that it is done only once.

Inside a kernel it would be repeated for each block of members, and its derivative
for each member.
"""

import math
from itertools import compress
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from shardwise._jaxpr.editing import build
from shardwise._jaxpr.nesting import children, constants_of, has_effects, variables
from shardwise._regions import collectives_in, holds_guard

from ..keys import is_tracked
from ..layout import Layout

# Less work than this, in numbers touched, is not worth a kernel of its own.
_HEAVY = 4096
# A kernel reads through these without computing or storing anything.
_VIEWS = frozenset(
    {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "slice", "squeeze"}
    | {"transpose", "copy", "stop_gradient"}
)
_POSITIONAL = frozenset({"iota", "add", "eq", "ge"})
_CUBIC = frozenset({"cholesky", "lu", "triangular_solve", "dot_general", "eigh", "qr"})


class Mapped(NamedTuple):
    """The parameters of one `ensemble` equation."""

    jaxpr: ClosedJaxpr
    layout: Layout


def _cost(eqn: JaxprEqn) -> float:
    """A rough count of the operations in `eqn`."""
    name = eqn.primitive.name
    inner = [sum(map(_cost, jaxpr.eqns)) for jaxpr in children(eqn)]
    if inner:  # A `while` has no length, so it is taken for a short loop.
        return sum(inner) * eqn.params.get("length", 16 if name == "while" else 1)
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sizes = [math.prod(getattr(aval, "shape", ())) for aval in avals]
    # For a product of an m by k and a k by n matrix, this is m * k * n.
    if name in _CUBIC and len(sizes) > 1:
        return math.sqrt(sizes[0] * sizes[1] * sizes[-1])
    return 0 if name in _VIEWS else max(sizes, default=0)


def _from_positions(eqns: list[JaxprEqn]) -> set[Var]:
    """Masks such as `tril`'s. A kernel that sees one can skip what it hides."""
    found: set[Var] = set()
    for eqn in eqns:
        if eqn.primitive.name in _POSITIONAL and found.issuperset(
            variables(eqn.invars)
        ):
            found.update(eqn.outvars)
    return found


def split_prelude(closed: ClosedJaxpr, layout: Layout) -> tuple[Mapped | None, Mapped]:
    """An ensemble of one for the heavy shared work, and the ensemble of the rest.

    The first takes the shared operands; the second, its results and all operands.
    """
    jaxpr = closed.jaxpr
    own = set(compress(jaxpr.invars, layout.mapped))
    shared = []
    for eqn in jaxpr.eqns:
        # Collectives and checks belong to members, whatever their operands.
        personal = collectives_in(eqn, layout.axis) or has_effects(eqn)
        personal = personal or holds_guard(eqn)
        if personal or not own.isdisjoint(variables(eqn.invars)):
            own.update(eqn.outvars)
        else:
            shared.append(eqn)
    # Light work stays in the member too, where it is cheaper to redo than to load.
    masks = _from_positions(shared)
    heavy = [
        eqn for eqn in shared if _cost(eqn) >= _HEAVY and masks.isdisjoint(eqn.outvars)
    ]
    rest = [eqn for eqn in jaxpr.eqns if not any(eqn is other for other in heavy)]
    # Both parts may split one key, which JAX's check would take for reuse.
    if not heavy or any(is_tracked(var.aval) for var in jaxpr.invars if var not in own):
        return None, Mapped(closed, layout)

    consts, results = constants_of(closed), [v for eqn in heavy for v in eqn.outvars]
    inputs = [var for var in jaxpr.invars if var not in own]
    once = layout.replace(
        size=1,
        mapped=(False,) * len(inputs),
        out_mapped=(False,) * len(results),
        placement=layout.placement and layout.placement.replicated(),
        record=False,
        meter=None,
    )
    member = build(jaxpr, consts, [*results, *jaxpr.invars], rest, jaxpr.outvars)
    return (
        Mapped(build(jaxpr, consts, inputs, shared, results), once),
        Mapped(member, layout.replace(mapped=once.out_mapped + layout.mapped)),
    )
