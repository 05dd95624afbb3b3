"""A `shard_map` that accepts ordinary JAX code.

`api` describes a call (`call/`). `routes` has it traced (`traces/`), and chooses among
the traces by asking questions of their jaxprs (`analysis/`). The chosen one is
rewritten so that its derivatives are those of one device (`derivatives/`), and run.
"""

from .api import shard_map

__all__ = ["shard_map"]
