"""What only CUDA has. Tests with the mark `gpu` are the only ones that may skip in CI; `make test-gpu` runs them."""

import pytest
import torch

import stagewise
from stagewise import StagewiseError

from support.cases import CASES, wide_model
from support.needs import GPUS
from support.oracle import assert_exact, assert_same_run
from support.runs import compose, layer, losses, metrics, small_model, weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
SHARED, ON_THE_CPU = "partition.devices=cuda:0", "partition.devices=cpu"


@pytest.mark.parametrize("override", ["backend=rpc backend.device_maps=true", "trainer.compile=true"])
def test_ways_that_only_cuda_has(tmp_path, override):
    assert_exact(compose(tmp_path, SHARED, *override.split(), model=wide_model("plain", "twice")), tmp_path / "run")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(tmp_path, reference, precision):
    stagewise.train(compose(tmp_path, SHARED, half := f"trainer.precision={precision}"), tmp_path / "run")
    assert_same_run(tmp_path / "run", reference(SHARED, half), tolerance=1e-3)
    exact = losses(reference(ON_THE_CPU))
    assert losses(tmp_path / "run")[0] == pytest.approx(exact[0], abs=0.05) and losses(tmp_path / "run") != exact


def test_all_stages_skip_an_overflowing_step(tmp_path):
    model = small_model(act=layer("SteepGradient", 300.0))
    config = compose(tmp_path, SHARED, "trainer.precision=fp16", "trainer.steps=1", model=model)
    stagewise.train(config, tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["skipped"]
    torch.testing.assert_close(weights(tmp_path / "run"), dict(stagewise.build_model(config).state_dict()))


def test_out_of_memory_and_nccl_on_one_gpu_are_explained(tmp_path):
    with pytest.raises(StagewiseError, match="Stage 1 is out of memory on cuda:0"):
        stagewise.train(compose(tmp_path, SHARED, model=small_model(last=layer("Trap", "allocate"))), tmp_path / "a")
    with pytest.raises(StagewiseError, match=r"would share one\. Use backend=gloo"):
        stagewise.train(compose(tmp_path, SHARED, "backend=nccl"), tmp_path / "b")


@two_gpus
@pytest.mark.parametrize(
    "overrides",
    [
        *(["backend=nccl", f"schedule={kind}"] for kind in ("zero_bubble", "1f1b", "gpipe", "interleaved")),
        ["backend=nccl", "partition=single", "partition.replicas=2"],
        ["backend=rpc", "backend.device_maps=true"],
    ],
)
def test_direct_links(tmp_path, overrides):
    model, data, more = CASES["tied and clipped"]
    assert_exact(compose(tmp_path, *overrides, *more, model=model, data=data), tmp_path / "run")
