"""Cut one member's jaxpr into kernels and XLA parts, run them, and explain them.

A front end states a `MapJob`. `plan_for` cuts it into steps (`plan/`), by what
`analysis/` finds in it. `execute` turns those into JAX code for the rows of one device
(`run/`), where members meet through `exchange/`. `describe` tells the user what runs
where.

The other names are questions to `analysis/`, for a front end that transforms members.
"""

import os

from shardwise._compat import hide_frames

from .analysis.callbacks import is_callback
from .analysis.guards import holds_guard
from .analysis.hazards import disturbed_by_vmap, may_hang
from .analysis.variation import (
    DEPENDENCE,
    Given,
    Variation,
    collectives_in,
    collectives_of,
)
from .exchange.shard import Shard, on_words
from .job import BACKENDS, MapJob, MapPrimitive, job_of
from .plan.backends import plan_for
from .plan.barriers import cuts
from .plan.steps import Plan
from .report import Report, describe, describe_plain_vmap
from .run.execution import execute
from .verdicts import MemberError, Sites, Verdict

hide_frames(os.path.dirname(__file__))

__all__ = [
    "BACKENDS",
    "DEPENDENCE",
    "Given",
    "MapJob",
    "MapPrimitive",
    "MemberError",
    "Plan",
    "Report",
    "Shard",
    "Sites",
    "Variation",
    "Verdict",
    "collectives_in",
    "collectives_of",
    "cuts",
    "describe",
    "describe_plain_vmap",
    "disturbed_by_vmap",
    "execute",
    "holds_guard",
    "is_callback",
    "job_of",
    "may_hang",
    "on_words",
    "plan_for",
]
