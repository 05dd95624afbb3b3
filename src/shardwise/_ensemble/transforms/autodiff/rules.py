"""The `jvp` and the transpose of an `ensemble` equation.

The tangents come from an ensemble of their own, which repeats the member's work. So
reverse mode saves nothing but the inputs, and the values that a member needs on its
way back live in one thread's scratch memory rather than in arrays of all members.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from shardwise._jaxpr.callbacks import muted
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import has_effects
from shardwise._regions import Variation

from ...keys import unused
from ...layout import Layout
from ...primitive import bind, bind_pruned, ensemble_p
from .linear import split_linear
from .repeats import without_repeats
from .sharing import Roles, has_custom_vjp
from .tangents import with_tangents
from .transposition import transposed
from .weights import better_left_to_jax, through_vmap

_Results = tuple[list[Array], list[Array]]


class _Derivative(NamedTuple):
    """A member, and `both`: the same with tangents for its `moving` inputs."""

    member: ClosedJaxpr
    layout: Layout
    moving: Mask
    both: ClosedJaxpr
    moved: Mask

    def _extended(self) -> Layout:
        """The layout of `both`. A tangent is mapped if its value is."""
        mapped, out_mapped = self.layout.mapped, self.layout.out_mapped
        return self.layout.replace(
            mapped=(*mapped, *compress(mapped, self.moving)),
            out_mapped=(*out_mapped, *compress(out_mapped, self.moved)),
            record=False,
        )

    def _roles(self) -> Roles:
        linear = (False,) * len(self.moving) + (True,) * sum(self.moving)
        return Roles.of(self._extended(), linear)

    def _tangents(self) -> Mask:
        return (False,) * len(self.moved) + (True,) * sum(self.moved)

    def _split(self) -> tuple[ClosedJaxpr, ClosedJaxpr]:
        return split_linear(self.both, self._roles(), self._tangents())

    def quiet(self) -> ClosedJaxpr | None:
        """`both` without the member's prints, if it then has no effects left."""
        if not has_effects(self.both):
            return self.both
        if not has_effects(self.member) or has_effects(member := muted(self.member)):
            return None
        both, moved = with_tangents(member, Roles.of(self.layout, self.moving))
        return both if moved == self.moved and not has_effects(both) else None

    def recomputing(
        self, primals: Sequence[Array], tangents: list[Array], quiet: ClosedJaxpr
    ) -> _Results:
        member, layout, operands = self.member, self.layout, primals
        if has_custom_vjp(member):
            # The results come from its forward rule, which has a `jvp` of its own.
            known, _ = self._split()
            results = (i < len(self.moved) for i in range(len(known.out_avals)))
            member, kept = prune(known, tuple(results))
            operands = list(compress(primals, kept))
            layout = layout.replace(mapped=tuple(compress(layout.mapped, kept)))
        outs = bind(member, layout, operands)
        if not any(self.moved):
            return outs, []
        operands = [*map(unused, primals), *tangents]
        return outs, bind_pruned(quiet, self._extended(), operands, self._tangents())

    def saving(self, primals: Sequence[Array], tangents: list[Array]) -> _Results:
        """For a member whose derivative calls the host, which must not happen twice."""
        layout, roles, count = self.layout, self._roles(), len(self.moved)
        known, rest = self._split()
        if (rest := without_repeats(rest, known, roles)) is None:
            # One equation cannot be transposed, but neither can that `while` loop.
            together = self._extended().replace(tangents=roles.moving)
            outs = bind(self.both, together, [*primals, *tangents])
            return outs[:count], outs[count:]
        saved = Variation(layout.axis, pooled=False)(known, layout.mapped)[count:]
        first = layout.replace(out_mapped=layout.out_mapped + saved, record=False)
        outs = bind(known, first, primals)
        second = first.replace(
            mapped=(*saved, *compress(layout.mapped, self.moving)),
            out_mapped=tuple(compress(layout.out_mapped, self.moved)),
        )
        return outs[:count], bind(rest, second, [*map(unused, outs[count:]), *tangents])


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    *,
    jaxpr: ClosedJaxpr,
    layout: Layout,
) -> tuple[list[Array], Sequence[Array | ad.Zero]]:
    moving = tuple(type(t) is not ad.Zero for t in tangents)
    tangents, layout = list(compress(tangents, moving)), layout.replace(tangents=())
    if better_left_to_jax(jaxpr, layout, moving):
        f = through_vmap(jaxpr, layout, moving)
        fixed = list(compress(primals, invert(moving)))
        g = lambda *xs: f(*merge(moving, fixed, xs))
        return jax.jvp(g, list(compress(primals, moving)), tangents)
    both, moved = with_tangents(jaxpr, Roles.of(layout, moving))
    derivative = _Derivative(jaxpr, layout, moving, both, moved)
    if (quiet := derivative.quiet()) is None:
        outs, out_tangents = derivative.saving(primals, tangents)
    else:
        outs, out_tangents = derivative.recomputing(primals, tangents, quiet)
    still = (jax.typeof(x).to_tangent_aval() for x in compress(outs, invert(moved)))
    return outs, merge(moved, map(ad.Zero, still), out_tangents)


def _transpose(
    cotangents: Sequence[Array], *args: Array, jaxpr: ClosedJaxpr, layout: Layout
) -> list[Array | None]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(x) is not ad.Zero for x in cotangents)
    with jax.debug_key_reuse(False):  # Shared draws may be repeated on the way.
        member, nonzero = transposed(jaxpr, layout, linear, given)
    backward = layout.replace(
        mapped=(
            *compress(layout.mapped, invert(linear)),
            *compress(layout.out_mapped, given),
        ),
        out_mapped=tuple(compress(compress(layout.mapped, linear), nonzero)),
        backward=True,
    )
    operands = [*compress(args, invert(linear)), *compress(cotangents, given)]
    results = bind_pruned(member, backward, operands)
    nothing = [None] * len(args)
    return merge(linear, nothing, merge(nonzero, nothing, results))


ad.primitive_jvps[ensemble_p] = _jvp
ad.primitive_transposes[ensemble_p] = _transpose
