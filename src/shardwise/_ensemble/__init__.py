"""`ensemble`: vmap's meaning, run on lanes, cores, devices and hosts.

A call goes through `arguments` (what is mapped), `staging` (trace one member) and
`primitive` (one equation that JAX can transform). When that equation is lowered,
`_regions` cuts the member into steps, and runs them on each device.
"""

import os

from shardwise._compat import hide_frames
from shardwise._regions import Report

from .call.api import ensemble, recording_ensemble
from .call.dispatch import Ensemble
from .transforms import autodiff, batching, checks  # noqa: F401  (they register rules)

hide_frames(os.path.dirname(__file__))

__all__ = ["Ensemble", "Report", "ensemble", "recording_ensemble"]
