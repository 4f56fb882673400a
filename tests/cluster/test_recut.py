"""The partition for the workers that are left, and the command that gives it."""

import pytest

from stagewise.cluster.recut import partition_for, partition_overrides
from stagewise.config.spec import make_spec

from support.runs import compose


@pytest.mark.parametrize(
    ("typed", "left", "workers", "replicas", "devices"),
    [
        ("partition.cuts=[act,norm] partition.devices=[cpu,mps,cuda]", [0, 2], (0, 1), 1, ("cpu", "cuda")),
        ("partition.stages=4 partition.placement=[0,2,1,0]", [0, 1], (0, 1, 0), 1, ("auto",)),
        ("partition=ushape", [0], (0,), 1, ("auto",)),
        ("partition=single partition.replicas=4", [0, 1, 3], (0,), 3, ("auto",)),
        ("partition.replicas=2", [0, 1, 3], (0, 1, 2), 1, ("auto",)),
    ],
)
def test_fewer_workers(tmp_path, typed, left, workers, replicas, devices):
    before = make_spec(compose(tmp_path, *typed.split())).partition
    after = partition_for(before, left)
    assert (after.stage_workers, after.replicas, after.devices) == (workers, replicas, devices)
    assert make_spec(compose(tmp_path, *typed.split(), *partition_overrides(before, after))).partition == after
