import pytest
from support.ensembles import mesh_of
from support.examples import EXAMPLES, load
from support.processes import run_pair


def test_two_processes_give_the_bits_of_one_device():
    example = load("several_hosts")
    _, variance, slope = results = example.simulate(1001, mesh_of(1))
    assert [variance, slope] == pytest.approx(example.exact(example.PULL), rel=0.15)

    first, second = run_pair(EXAMPLES / "several_hosts.py", "--particles", "1001")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 devices in 2 processes" in first.stdout
    assert f"digest {example.digest(results)}" in first.stdout
