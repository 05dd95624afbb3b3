"""What `python -m shardwise` reports and checks.

`installation` describes the machine, and checks its default devices. For a GPU,
`gpu_report` has a `worker` process run `gpu_checks`, which use `members`.
"""

from .gpu_report import report_gpu
from .installation import report_installation

__all__ = ["report_gpu", "report_installation"]
