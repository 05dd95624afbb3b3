"""Turn a function into a closed jaxpr that knows nothing of any mesh."""

from shardwise._trace.tracing import trace
from shardwise._trace.types import plain_type, varying_axes, with_mesh

__all__ = ["plain_type", "trace", "varying_axes", "with_mesh"]
