"""`checkify` of an ensemble: it sees the member through plain vmap."""

from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from .._compat_ens import checkify_jaxpr, error_checks
from .layout import Layout
from .primitive import ensemble_p
from .regions import vmapped


def _checkify(
    error: Any, enabled: Any, *args: Any, jaxpr: ClosedJaxpr, layout: Layout
) -> Any:
    f = vmapped(jaxpr, layout.mapped, layout.out_mapped, layout.size, layout.axis)
    return checkify_jaxpr(jax.make_jaxpr(f)(*args), enabled, error, *args)


error_checks[ensemble_p] = _checkify
