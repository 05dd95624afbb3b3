"""`checkify` of an ensemble: it sees the member through plain vmap."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .._compat import checkify_through
from .layout import Layout
from .primitive import ensemble_p
from .regions import vmapped


def _as_vmap(*args: Any, jaxpr: ClosedJaxpr, layout: Layout) -> ClosedJaxpr:
    f = vmapped(jaxpr, layout.mapped, layout.out_mapped, layout.size, layout.axis)
    return jax.make_jaxpr(f)(*args)


checkify_through(ensemble_p, _as_vmap)
