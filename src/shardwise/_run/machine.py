"""How much memory this process can have."""

from shardwise._machine import available_memory

__all__ = ["available_memory"]
