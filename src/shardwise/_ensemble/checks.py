"""`checkify` of an ensemble: it sees the member through plain vmap."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .._compat import checkify_through
from .layout import Layout
from .placement import without_sharded_types
from .primitive import ensemble_p
from .regions import as_vmap


def _plain(*args: Any, jaxpr: ClosedJaxpr, layout: Layout) -> ClosedJaxpr:
    return jax.make_jaxpr(without_sharded_types(as_vmap(jaxpr, layout), layout))(*args)


checkify_through(ensemble_p, _plain)
