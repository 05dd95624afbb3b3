"""`ensemble`: vmap's meaning, run on lanes, cores, devices and hosts.

`call/` sorts the arguments, traces one member, and binds one equation of `primitive`,
whose `Layout` says how the member is mapped. `transforms/` rewrites that equation for
vmap and autodiff. `devices/` chooses the devices, and lowers the equation to the
program that `_regions` makes for each.
"""

import os

from shardwise._compat import hide_frames
from shardwise._jaxpr import tracing
from shardwise._regions import Report

from . import transforms  # noqa: F401  (it registers its rules)
from .call.api import ensemble, recording_ensemble
from .call.dispatch import Ensemble

# These lie between the user's call and the user's member in each traceback.
hide_frames(os.path.dirname(__file__))
hide_frames(os.path.dirname(tracing.__file__))

__all__ = ["Ensemble", "Report", "ensemble", "recording_ensemble"]
