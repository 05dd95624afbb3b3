"""Find heavy work that is the same for every member, so that it is done only once.

Inside a kernel it would be repeated for each block of members, and its derivative
for each member.
"""

import math
from itertools import compress
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from shardwise._jaxpr.editing import build
from shardwise._jaxpr.nesting import constants_of, has_effects, variables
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
_CUBIC = frozenset({"cholesky", "lu", "triangular_solve", "dot_general", "eigh", "qr"})


class Part(NamedTuple):
    """The parameters of one `ensemble` equation."""

    jaxpr: ClosedJaxpr
    layout: Layout


def _work(eqn: JaxprEqn) -> float:
    """A rough count of the operations in `eqn`."""
    name = eqn.primitive.name
    inner = [sum(map(_work, jaxpr.eqns)) for jaxpr in jaxprs_in_params(eqn.params)]
    if inner:
        return sum(inner) * eqn.params.get("length", 16 if name == "while" else 1)
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sizes = [math.prod(getattr(aval, "shape", ())) for aval in avals]
    if name in _CUBIC and len(sizes) > 1:
        return math.sqrt(sizes[0] * sizes[1] * sizes[-1])
    return 0 if name in _VIEWS else max(sizes, default=0)


def split_prelude(closed: ClosedJaxpr, layout: Layout) -> tuple[Part | None, Part]:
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
    heavy = [eqn for eqn in shared if _work(eqn) >= _HEAVY]
    rest = [eqn for eqn in jaxpr.eqns if not any(eqn is other for other in heavy)]
    # Both parts may split one key, which JAX's check would take for reuse.
    if not heavy or any(is_tracked(var.aval) for var in jaxpr.invars if var not in own):
        return None, Part(closed, layout)

    consts, results = constants_of(closed), [v for eqn in heavy for v in eqn.outvars]
    inputs = [var for var in jaxpr.invars if var not in own]
    once = layout.replace(
        size=1,
        mapped=(False,) * len(inputs),
        out_mapped=(False,) * len(results),
        placement=layout.placement and layout.placement.replicated(),
        record=False,
    )
    member = build(jaxpr, consts, [*results, *jaxpr.invars], rest, jaxpr.outvars)
    return (
        Part(build(jaxpr, consts, inputs, shared, results), once),
        Part(member, layout.replace(mapped=once.out_mapped + layout.mapped)),
    )
