"""Turn a function into a closed jaxpr that knows nothing of any mesh."""

from .staging import retrace, struct, trace

__all__ = ["retrace", "struct", "trace"]
