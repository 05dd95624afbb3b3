import pytest

from shardwise._run import machine


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_limit_of_a_job_or_a_container_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"5:pids:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("4096\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.available_memory() == 4096
