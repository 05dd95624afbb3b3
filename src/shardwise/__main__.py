"""`python -m shardwise`: describe this installation, and check that it works."""

import argparse
import sys
from collections.abc import Sequence

from shardwise._checkup import report_gpu, report_installation


def main(arguments: Sequence[str] = ()) -> int:
    """Print the report, and return the exit status: 1 if a check failed."""
    parser = argparse.ArgumentParser("python -m shardwise", description=__doc__)
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="check kernels on an NVIDIA GPU instead, in under five minutes",
    )
    return report_gpu() if parser.parse_args(arguments).gpu else report_installation()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
