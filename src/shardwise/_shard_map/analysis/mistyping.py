"""Find where JAX's own types call a value shared although it differs between shards.

They miss a loop's or a branch's predicate, a callback's operands and what is written
to a reference. The values are still right, but JAX sums their cotangents wrongly.
"""

from collections.abc import Sequence

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise._jaxpr.nesting import cached_per_jaxpr, find
from shardwise._jaxpr.types import Atom, is_inexact, varying_axes

from ..call.specs import Axes, Specs, spec_axes
from .flow import Tags
from .gradients import transposed
from .variance import Variance


class _Mistyped(Variance):
    """Collects the results that vary along more axes than their types say."""

    def __init__(self, axes: Axes):
        super().__init__(axes)
        self.found: set[Var] = set()

    def equation(self, eqn: JaxprEqn, ins: list[Tags], control: Tags) -> list[Tags]:
        if eqn.primitive.name == "pallas_call":  # Its author declares the types.
            return [varying_axes(var.aval) & self.axes for var in eqn.outvars]
        outs = super().equation(eqn, ins, control)
        for var, tags in zip(eqn.outvars, outs):
            aval = var.aval
            is_array = isinstance(aval, ShapedArray)
            if is_array and tags - aval.mat.varying - aval.mat.unreduced:
                self.found.add(var)
        return outs


@cached_per_jaxpr
def _mistyped(jaxpr: Jaxpr, in_specs: Specs, axes: Axes) -> set[Var]:
    analysis = _Mistyped(axes)
    analysis.run(jaxpr, [spec_axes(spec) & axes for spec in in_specs])
    return analysis.found


def _shared_in_own_branch(eqn: JaxprEqn, atoms: Sequence[Atom]) -> bool:
    """Whether `eqn` is a per-shard cond, and JAX types any of `atoms` as shared."""
    return eqn.primitive.name == "cond" and any(
        isinstance(atom, Var)
        and is_inexact(atom.aval)
        and varying_axes(eqn.invars[0].aval) - varying_axes(atom.aval)
        for atom in atoms
    )


def spoils_inner_gradient(jaxpr: Jaxpr, in_specs: Specs, axes: Axes) -> bool:
    """Whether a gradient that this typed jaxpr computes is wrong."""
    backward = list(transposed(jaxpr))
    found = _mistyped(jaxpr, in_specs, axes) if backward else set()
    return any(
        _shared_in_own_branch(eqn, eqn.outvars)
        or any(var in found and is_inexact(var.aval) for var in eqn.outvars)
        for eqn in backward
    )


def spoils_outer_gradient(jaxpr: Jaxpr, in_specs: Specs, axes: Axes) -> bool:
    """Whether a gradient of this typed jaxpr might be wrong."""
    return bool(_mistyped(jaxpr, in_specs, axes)) or any(
        _shared_in_own_branch(eqn, eqn.invars) for eqn in find(jaxpr, {"cond"})
    )


def has_rule_of_mixed_types(jaxpr: Jaxpr) -> bool:
    """Whether a `custom_vjp` takes a float that varies less than its other values."""
    return any(
        is_inexact(atom.aval) and varying_axes(other.aval) - varying_axes(atom.aval)
        for eqn in find(jaxpr, {"custom_vjp_call"})
        for atom in eqn.invars[eqn.params["num_consts"] :]
        for other in (*eqn.invars, *eqn.outvars)
    )
