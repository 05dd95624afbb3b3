"""Leave plain vmap where it would make a callback for members that do not reach it.

With its references as values, such a member is an ensemble like any other.
"""

from collections.abc import Sequence
from itertools import compress

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from jax.ref import AbstractRef

from shardwise._compat import lift_consts, without_references, written_references
from shardwise._compiler import current_settings
from shardwise._jaxpr.callbacks import muted
from shardwise._jaxpr.editing import prune
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.masks import Mask, invert, merge
from shardwise._jaxpr.nesting import closed_over, has_effects, primitives
from shardwise._regions import Variation, disturbed_by_vmap, on_words

from ..layout import Layout
from ..primitive import bind
from .options import Options

_EFFECTS = frozenset({"io_callback", "debug_callback", "debug_print"})


def run_apart(
    closed: ClosedJaxpr,
    args: Sequence[Array],
    mapped: Mask,
    options: Options,
    size: int,
) -> list[Array]:
    """Run a member, inside a vmap of its `mapped` inputs over the members' axis."""
    # A symbolic count is only ever traced or exported, and no export has a callback.
    is_symbolic = jax.export.is_symbolic_dim(size)
    if is_symbolic or primitives(closed.jaxpr).isdisjoint(_EFFECTS):
        return run_jaxpr(closed, *args)
    jaxpr, consts = lift_consts(closed)
    pure, axis = without_references(closed_over(jaxpr)), options.axis
    if not disturbed_by_vmap(pure.jaxpr):
        return run_jaxpr(closed, *args)

    operands, mapped = [*consts, *args], (False,) * len(consts) + mapped
    is_reference = [isinstance(v.aval, AbstractRef) for v in jaxpr.invars]
    values = [x[...] if bit else x for x, bit in zip(operands, is_reference)]
    whole = lambda x: on_words(lambda x: lax.all_gather(x, axis), x)
    rows = [whole(x) if own else x for x, own in zip(values, mapped)]
    # What Equinox's `unvmap_*` give may differ between members, as it would alone.
    out_mapped = Variation(axis, pooled=False, unchecked=True)(pure, mapped)
    where = options.backend, None, current_settings()
    outs = bind(pure, Layout(size, mapped, out_mapped, axis, *where), rows)
    outs = [x[lax.axis_index(axis)] if own else x for x, own in zip(outs, out_mapped)]
    agreed = invert(Variation(axis, pooled=True)(pure, mapped))
    if any(pools := tuple(a and own for a, own in zip(agreed, out_mapped))):
        part, kept = prune(muted(pure), pools)
        if not has_effects(part):  # Then these can cover all members, as under vmap.
            pooled = run_jaxpr(part, *compress(values, kept))
            outs = merge(pools, compress(outs, invert(pools)), pooled)
    count = len(jaxpr.outvars)
    references = compress(zip(jaxpr.invars, operands), is_reference)
    for (var, reference), value in zip(references, outs[count:]):
        if var in written_references(jaxpr):
            reference[...] = value
    return outs[:count]
