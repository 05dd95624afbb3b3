"""Find keys that are used unsoundly, by reading a function's jaxpr.

`interpreter` gives each key an identity (`identities`, `rules`, `witnesses`), and
`findings` judges each pair of uses that have one in common.
"""

from collections.abc import Callable

import jax
import numpy as np

from .findings import Finding
from .interpreter import Auditor

__all__ = ["Finding", "audit"]

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


def audit(
    f: Callable[..., object], /, *args: object, **kwargs: object
) -> list[Finding]:
    """Trace `f(*args, **kwargs)` and list the places where it reuses a key.

    `f` is not run, and the arguments' values are not read: every key among them is
    taken to be distinct and unused. Arrays, `jax.ShapeDtypeStruct`s and Python floats
    are traced, and other leaves are static.

    Returns:
        One `Finding` for each pair of lines at fault; empty if keys are used soundly.
    """
    if not callable(f):
        raise TypeError(
            f"`f` must be a function, but got a {type(f).__name__}. Write "
            "`audit(f, *args)`, not `audit(f(*args))`."
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, (*_ARRAYS, float))}

    def flat(traced: dict[int, object]) -> list[jax.Array]:
        args, kwargs = tree.unflatten([traced.get(i, x) for i, x in enumerate(leaves)])
        results = jax.tree.leaves(f(*args, **kwargs))
        return [x for x in results if isinstance(x, jax.Array)]

    return Auditor().audit(jax.make_jaxpr(flat)(traced))
