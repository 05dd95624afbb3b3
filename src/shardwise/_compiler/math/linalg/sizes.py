"""The size of matrix past which XLA factorises faster.

Lanes hold every member's matrix at once, so large ones fall out of the caches, while
XLA's libraries work through one blocked matrix at a time.
"""

from shardwise._jaxpr.types import Aval

from ...registry import Advice

MOST_ENTRIES = 2**15


def up_to(side: int) -> Advice:
    """Advises against a matrix whose shorter side is over `side`."""

    def reason(
        matrix: Aval, *_: Aval, full_matrices: bool = False, compute_uv: bool = True
    ) -> str | None:
        m, n = matrix.shape[-2:]
        entries = max(m, n) ** 2 if full_matrices and compute_uv else m * n
        if min(m, n) > side or entries > MOST_ENTRIES:
            return f"XLA is faster for a {m} x {n} matrix"
        return None

    return Advice(reason, f"{side} on the shorter side, and {MOST_ENTRIES:,} entries")
