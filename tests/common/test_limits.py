"""The memory that a cgroup leaves a process."""

import pytest

from stagewise.common import limits


@pytest.mark.parametrize(
    ("controller", "file", "stat"),
    [("", "memory.max", "anon 600\nfile 300\n"), ("memory", "memory.limit_in_bytes", "rss 0\ntotal_rss 600\n")],
)
def test_the_limit_of_a_job_holds_for_its_tasks(tmp_path, monkeypatch, controller, file, stat):
    (job := tmp_path / controller / "job").mkdir(parents=True)
    (job / file).write_text("1000\n")
    (job / "memory.stat").write_text(stat)
    (tmp_path / "own").write_text(f"0:{controller}:/job/task\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    assert (limits.usable_memory(), limits.available_memory()) == (1000, 400)
