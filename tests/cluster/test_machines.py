"""How much memory each worker has, and what it streams, on hosts whose agents are scripted."""

import dataclasses
import itertools

import pytest
import torch

import stagewise
from stagewise.cluster.hosts import HostPool
from stagewise.cluster.machines import Machines
from stagewise.cluster.offload import fit_to_memory
from stagewise.config.spec import make_spec
from stagewise.inspection.profiling.conversion import conversion_seconds
from stagewise.messages import protocol
from stagewise.messages.events import Events
from stagewise.planning.costs import Labels, LayerProfile, MatrixProfile, ModelProfile, estimated_times, with_conversion
from stagewise.planning.plan import Layer
from stagewise.planning.planner import Planner
from stagewise.planning.sizing import held_as

from support.scripted_host import ScriptedHost

ENTRIES = 500_000_000  # of each of ten layers, which are 1 GB each as stored


def frozen_profile(frozen_dtype="stored", quantization=None):
    names, graph, layers = ["input", *(f"block.{number}" for number in range(10))], [], []
    for before, name in itertools.pairwise(names):
        matrix = MatrixProfile(name, ENTRIES, 50_000, True, True, 4 * ENTRIES, quantization=quantization)
        graph.append(Layer(name, (before,), (name,)))
        layers.append(
            LayerProfile(name, {}, {name: ENTRIES}, {}, (), False, 4 * ENTRIES, 0, 1e9, 2, matrices=(matrix,))
        )
    profile = ModelProfile(tuple(graph), tuple(layers), {}, Labels("", 0, False, None), (1,) * 4, 2, False)
    return held_as(dataclasses.replace(profile, stored_bytes=2), frozen_dtype)


@pytest.fixture
def fit():
    """Fits the model to hosts, each of which is its ranks, its name and its GB. The first is the coordinator's."""
    pools = []

    def fit(hosts, *overrides, free=10**12, gpus=None):
        spec = make_spec(stagewise.compose(["model.depth=10", *overrides]))
        pools.append(pool := HostPool(spec, Events(print)))
        disk = protocol.DiskMeasured("/cache", free, 0, 1e9)
        for ranks, name, size in hosts:
            info = protocol.HostInfo(name, 4, int(size * 1e9))
            ScriptedHost(pool, ranks, info, lambda order: [disk] * (order == protocol.MeasureDisk()), is_own=0 in ranks)
        planner = Planner(spec, frozen_profile(spec.model.frozen_dtype))
        return fit_to_memory(Machines(pool, planner, gpus or {}), planner.first_plan(), None)

    yield fit
    for pool in pools:
        pool.dismiss("completed", None)


@pytest.mark.parametrize(("size", "streams"), [(13, False), (10.5, True), (8, True)])
def test_a_plan_and_a_run_pool_a_hosts_memory_and_leave_some_to_the_system(fit, size, streams):
    run, planned = (
        fit([((0, 1), "here", size)], "partition.cuts=[block.8]", f"action={action}").plan
        for action in ("train", "plan")
    )
    assert run.streams == streams and run == planned


def test_the_disk_must_hold_what_all_its_workers_convert(fit):
    apart = [((0,), "n1", 4), ((1,), "n2", 4), ((2,), "n2", 4)]
    job = ["topology=torchrun", "partition.cuts=[block.4,block.7]", "model.offload=always", "model.frozen_dtype=bf16"]
    (lack,) = fit(apart, *job, free=3_500_000_000).lacks_of_space  # n1 reads its 4 GB from the model's files
    assert lack.startswith("n2 needs 6 GB of disk")


def test_what_a_gpus_worker_has_pinned_is_not_timed_as_the_disks(fit):
    fitted = fit([((0,), "here", 64)], "partition=single", "model.offload=always", gpus={0: 4e9})
    assert fitted.notes[1].endswith("at 10 GB/s, with 10 GB in the host's memory")


@pytest.mark.parametrize(
    ("frozen_dtype", "quantization", "form"),
    [("stored", None, "bf16"), ("nf4", None, "nf4"), ("int8", "nf4", "int8")]
    + [("stored", kind, f"published {kind}") for kind in ("nf4", "int8", "mxfp4")],
)
def test_each_pass_converts_the_frozen_weights(frozen_dtype, quantization, form):
    profile = frozen_profile(frozen_dtype, quantization)
    assert list(conversion_seconds(profile, torch.device("cpu"), torch.float32)) == [form]
    first = with_conversion(estimated_times(profile, 1e9), profile, {form: 2e-9}, recomputes=True)[0]
    assert (first.forward, first.backward) == pytest.approx((1 + 1, 1 + 2))
