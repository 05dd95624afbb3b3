"""JAX's transformations of an `ensemble` equation. Importing this registers them.

`batching` is vmap, `checks` is checkify and the check for reused keys, and `autodiff/`
is jvp and its transpose.
"""

from . import autodiff, batching, checks  # noqa: F401
