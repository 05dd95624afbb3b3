"""A short run of the fuzzer. `tools/fuzz.py` makes long ones."""

import pytest
from support import fuzz


@pytest.mark.parametrize("seeds", fuzz.batches(range(60)), ids=str)
def test_random_members_agree_with_vmap(seeds):
    failures = fuzz.disagreements(seeds, layouts=[{}])
    assert not failures, "\n".join(f"Seed {k}: {v}" for k, v in failures.items())


@pytest.mark.parametrize("kind", [kind for kind in fuzz.KINDS if kind != "whole"])
def test_random_members_are_right_at_edge_values(kind):
    failures = fuzz.disagreements(range(4), kind=kind)
    assert not failures, "\n".join(f"Seed {k}: {v}" for k, v in failures.items())
