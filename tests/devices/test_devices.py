"""Which device a stage gets, and the precisions and compiling that need no GPU. test_cuda.py has the rest."""

import os
import re

import pytest
import torch
from torch.nn import functional

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec
from stagewise.devices.nvidia import trouble_of
from stagewise.planning.device_assignment import DeviceInventory, Gpu, assign_devices, gpu_memory
from stagewise.planning.plan import Edge, Plan, StagePlan
from stagewise.transport.link import LinkSettings
from stagewise.transport.rpc import device_maps

from support.data_files import write
from support.datasets import vectors
from support.oracle import assert_same_run
from support.runs import compose, layer, losses, metrics, read_json, small_model, weights


def sees(letters, **more):
    """A letter stands for one physical GPU."""
    return DeviceInventory(tuple(Gpu(letter, "A100", 80) for letter in letters), **{"nccl": True, **more})


def assigned(inventories, *overrides, placement=None):
    spec = make_spec(stagewise.compose([f"partition.stages={len(inventories)}", *overrides]))
    stages = tuple(
        StagePlan(index, worker, ()) for index, worker in enumerate(placement or spec.partition.stage_workers)
    )
    edges = tuple(Edge(index, index + 1, ()) for index in range(len(stages) - 1))
    plan = Plan(stages, edges, (), "1f1b", None, replicas=spec.partition.replicas)
    devices = assign_devices(spec, plan, inventories, [f"worker {rank}" for rank in range(len(inventories))])
    return " ".join(map("+".join, devices))


BINDINGS = {
    "no GPU": (["", ""], [], "cpu cpu"),
    "all see all": (["ABCD"] * 4, [], "cuda:0 cuda:1 cuda:2 cuda:3"),
    "Slurm binds one to each task": (["A", "B", "C", "D"], [], "cuda:0 cuda:0 cuda:0 cuda:0"),
    "Slurm binds two to each pair": (["AB", "AB", "CD", "CD"], [], "cuda:0 cuda:1 cuda:0 cuda:1"),
    "CUDA_VISIBLE_DEVICES reorders": (["BA", "AB"], [], "cuda:0 cuda:0"),
    "fewer GPUs than workers": (["A", "A"], [], "cuda:0 cpu"),
    "a laptop and a VM": (["", "A"], [], "cpu cuda:0"),
    "sharing on request": (["AB"] * 3, ["partition.devices=cuda"], "cuda:0 cuda:1 cuda:0"),
    "one for all": (["AB"] * 2, ["partition.devices=cuda:1"], "cuda:1 cuda:1"),
    "the CPU on request": (["AB"] * 2, ["partition.devices=cpu"], "cpu cpu"),
    "auto leaves a named one alone": (["AB"] * 2, ["partition.devices=[auto,cuda:0]"], "cuda:1 cuda:0"),
    "a U-shape": (["AB"] * 2, ["partition=ushape", "partition.stages=3"], "cuda:0+cuda:0 cuda:1"),
    "two devices on one worker": (
        ["AB"],
        ["partition.stages=2", "partition.placement=[0,0]", "partition.devices=[cuda:1,cpu]"],
        "cuda:1+cpu",
    ),
    "replicas": (["ABCD"] * 4, ["partition.stages=2", "partition.replicas=2"], "cuda:0 cuda:1 cuda:2 cuda:3"),
    "replicas repeat the list": (
        ["A", "A", "B", "B"],
        ["partition.stages=2", "partition.replicas=2", "partition.devices=[cpu,cuda:0]"],
        "cpu cuda:0 cpu cuda:0",
    ),
    "or each has its own": (
        ["AB"] * 2,
        ["partition.stages=1", "partition.replicas=2", "partition.devices=[cuda:1,cuda:0]"],
        "cuda:1 cuda:0",
    ),
    "nccl": (["A", "B"], ["backend=nccl"], "cuda:0 cuda:0"),
}


@pytest.mark.parametrize("case", BINDINGS)
def test_each_binding(case):
    visible, overrides, expected = BINDINGS[case]
    assert assigned([sees(letters) for letters in visible], *overrides) == expected


def test_interleaved_stages_follow_their_worker_and_mps_is_only_taken_by_name():
    inventories = [sees("M", kind="mps"), sees("A")]
    assert (
        assigned(inventories, "partition.devices=[mps,cuda:0]", placement=(0, 1, 0, 1)) == "mps:0+mps:0 cuda:0+cuda:0"
    )
    assert assigned(inventories) == "cpu cuda:0"


@pytest.mark.parametrize(
    ("inventories", "overrides", "words"),
    [
        (
            [sees("A"), sees("B", hint="CUDA_VISIBLE_DEVICES=3")],
            ["partition.devices=[cuda:0,cuda:3]"],
            r"worker 1 has no cuda:3\. It has: cpu, cuda:0 \(A100\) \(CUDA_VISIBLE_DEVICES=3\)",
        ),
        ([sees("")], ["partition.devices=mps"], "has no mps. It has: cpu."),
        ([sees("A")], ["partition.devices=gpu"], "has no gpu. It has: cpu, cuda:0"),
        ([sees("")], ["partition.devices=CUDA"], "'CUDA' is no device"),
        ([sees("", trouble="too old")], ["topology=slurm", "topology.gpus=1"], r"sees no GPU .* \(too old\)"),
        ([DeviceInventory((Gpu("A", "V100", 16, is_usable=False),))], ["partition.devices=cuda"], "has no cuda"),
        ([sees("")] * 3, ["partition.devices=[cpu,cpu]"], "names 2 devices, but the partition has 3 stages"),
        ([sees("A")] * 2, ["backend=nccl"], "worker 1 would use cpu. Use backend=grpc"),
        ([sees("A")] * 2, ["backend=nccl", "partition.devices=cuda:0"], "worker 0 and worker 1 would share one"),
        ([sees("A"), sees("B", nccl=False)], ["backend=nccl"], "built without NCCL"),
        ([sees("A"), sees("")], ["backend=rpc", "backend.device_maps=true"], "needs two neighbouring workers"),
        ([sees("A")], ["backend=gloo", "backend.device_maps=true"], "Add backend=rpc"),
        ([sees("A")], ["backend=nccl", "backend.compression=int8"], "which backend=nccl bypasses"),
    ],
)
def test_refusals(inventories, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        assigned(inventories, *overrides)


@pytest.mark.parametrize(
    ("override", "words"),
    [("partition.devices=[cpu,cuda:0]", "worker 1 has no cuda:0"), ("backend=nccl", "sees no CUDA.*backend=grpc")],
)
def test_a_missing_gpu_is_refused_before_training(tmp_path, override, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(compose(tmp_path, override), tmp_path / "run")
    assert not (tmp_path / "run" / "workers.json").exists()


CUDA_13 = "13.0", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("gpu", "build", "words"),
    [
        (("L4", 580, 8.9), CUDA_13, "^$"),
        (("A100", 550, 8.0), CUDA_13, "needs driver 580, and the A100 has driver 550.*cu126"),
        (("V100", 580, 7.0), CUDA_13, "no kernels for the V100.*cu126"),
        (("A100", 470, 8.0), CUDA_13, "driver updated"),
        (("B200", 580, 10.0), ("12.6", ["sm_70", "sm_90a"]), "no kernels for the B200.*reinstall torch$"),
    ],
)
def test_a_gpu_that_this_torch_cannot_use(gpu, build, words):
    assert re.search(words, trouble_of(*gpu, *build))


def test_an_unused_gpu_is_named_at_the_start(tmp_path, monkeypatch, capfd):
    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho 'Tesla V100, 470.161.03, 7.0'\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    stagewise.train(compose(tmp_path, "trainer.steps=1"), tmp_path / "run")
    assert len(re.findall("GPU of .* is not used: .*Tesla V100", capfd.readouterr().err)) == 1


def test_workers_keep_the_setting_that_lets_them_fork(tmp_path):
    model = small_model(act=layer("NeedsVariable", "PYTORCH_NVML_BASED_CUDA_CHECK"))
    assert stagewise.train(compose(tmp_path, "trainer.steps=1", model=model), tmp_path / "run").ok


def test_workers_share_the_memory_of_a_gpu():
    devices = [["cuda:0"], ["cuda:0", "cuda:1"], ["cuda:1", "cpu"], ["cpu"]]
    assert gpu_memory(devices, [sees("AB")] * 4) == {0: 40, 1: 80}


def test_device_maps_follow_the_partition():
    spec = make_spec(stagewise.compose(["backend=rpc", "backend.device_maps=true"]))
    devices = [["cuda:1", "cuda:1"], ["cuda:0"], ["cpu"], ["cuda:0", "cuda:1"]]
    maps = [
        device_maps(
            LinkSettings(rank, 4, [*{0, 1, 2, 3} - {rank}], "", "", spec.backend, spec.timeouts, None, devices=devices)
        )
        for rank in range(4)
    ]
    assert maps == [{1: {"cuda:1": "cuda:0"}}, {0: {"cuda:0": "cuda:1"}}, {}, {}]


def test_fp16_matches_torchs_own_scaler_and_all_stages_skip_together(tmp_path):
    """The gain's backward pass overflows on the first stage only, until the scale has come down."""
    model = small_model(act=layer("SteepGradient", 300.0))
    settings = [
        "trainer.precision=fp16",
        "trainer.kernels=default",
        "trainer.microbatches=1",
        "trainer.clip_norm=0.5",
        "trainer.checkpoint_every=2",
    ]
    config = compose(tmp_path, *settings, "trainer.keep_checkpoints=99", model=model)
    stagewise.train(config, tmp_path / "run")

    plain, scaler, expected = stagewise.build_model(config), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.SGD(plain.parameters(), config.optimizer.lr, config.optimizer.momentum)
    for x, y in list(torch.utils.data.DataLoader(vectors(), 12)) * 4:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = functional.cross_entropy(plain(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        expected.append((scale, scaler.get_scale() < scale))
    assert [(line["loss_scale"], line["skipped"]) for line in metrics(tmp_path / "run")] == expected
    assert 2 < sum(skipped for _, skipped in expected) < 15
    torch.testing.assert_close(weights(tmp_path / "run"), dict(plain.state_dict()), atol=2e-3, rtol=2e-3)

    resume = f"trainer.resume={tmp_path}/run/checkpoints/step-00000002"
    stagewise.train(compose(tmp_path, *settings, resume, "partition=4way", model=model), tmp_path / "resumed")
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "run")[2:], abs=1e-5)
    assert metrics(tmp_path / "resumed")[0]["loss_scale"] == 2**14


@pytest.mark.long
def test_fp16_with_replicas_and_a_cut_module(tmp_path, reference):
    model = {"module": {"_target_": "support.modules.Skipping"}}
    stagewise.train(
        compose(tmp_path, "trainer.precision=fp16", "trainer.kernels=default", "partition.replicas=2", model=model),
        tmp_path / "run",
    )
    assert_same_run(
        tmp_path / "run", reference("trainer.precision=fp16", "trainer.kernels=default", model=model), tolerance=1e-2
    )


def test_running_out_of_memory_names_the_stage(tmp_path):
    with pytest.raises(StagewiseError, match=r"Stage 1 is out of memory on cpu\. More stages.*schedule\.recompute"):
        stagewise.train(compose(tmp_path, model=small_model(last=layer("Trap", "allocate"))), tmp_path / "run")


@pytest.mark.long
@pytest.mark.parametrize("source", ["layers", "module"])
def test_compiled_stages_learn_the_same(tmp_path, monkeypatch, reference, source):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    layers = {"first": layer("Linear", 8, 16), "drop": layer("Dropout", 0.2), "head": layer("Linear", 16, 4)}
    model = {"layers": layers} if source == "layers" else {"module": layer("Sequential", *layers.values())}
    stagewise.train(compose(tmp_path, "trainer.compile=true", "trainer.steps=4", model=model), tmp_path / "run")
    assert_same_run(tmp_path / "run", reference("trainer.steps=4", model=model))
    assert list((tmp_path / "compiled").rglob("*.py"))
    assert read_json(tmp_path / "run", "workers.json")[0]["devices"] == ["cpu"]
