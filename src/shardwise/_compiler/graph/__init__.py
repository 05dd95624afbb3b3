"""A member's jaxpr as one flat graph, without calls, duplicates or dead code."""
