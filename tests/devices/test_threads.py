"""How many threads a worker gets."""

import dataclasses
import os

import pytest

import stagewise
from stagewise.cluster.hosts import HostPool
from stagewise.common import limits
from stagewise.config.spec import make_spec
from stagewise.messages.events import Events
from stagewise.messages.protocol import HostInfo

from support.data_files import write
from support.runs import compose, read_json
from support.scripted_host import ScriptedHost

LAPTOP = HostInfo("laptop", 8, 1 << 34, machine="one", cpus=tuple(range(8)), machine_cores=8)


@pytest.mark.parametrize(
    ("other", "threads"),
    [
        ({"machine": "another"}, [8, 8]),
        ({}, [4, 4]),
        ({"cores": 2}, [4, 2]),
        ({"cpus": (8, 9), "cores": 2, "machine_cores": 2}, [8, 2]),
    ],
)
def test_launchers_on_one_machine_share_its_cores(other, threads):
    pool = HostPool(make_spec(stagewise.compose()), Events(print))
    for rank, info in enumerate((LAPTOP, dataclasses.replace(LAPTOP, name="vm", **other))):
        ScriptedHost(pool, (rank,), info)
    assert [pool.fair_threads(rank) for rank in range(2)] == threads


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step\n", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/job\n",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "100000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_cgroups_limit(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(limits, "allowed_cores", lambda: 8)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", write(tmp_path / "own", groups))
    assert limits.usable_cores() == 8
    for name, content in files.items():
        write(tmp_path / name, content)
    assert limits.usable_cores() == 1


def test_omp_num_threads_and_affinity(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    stagewise.train(compose(tmp_path, "partition=single", "trainer.steps=1", "trainer.threads=null"), tmp_path / "run")
    assert read_json(tmp_path / "run", "workers.json")[0]["threads"] == 3
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert limits.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
