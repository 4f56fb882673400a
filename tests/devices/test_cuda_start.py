"""A GPU that cannot start, and CUDA that starts before a fork, on a made-up driver."""

import re

import pytest

from support import fake_cuda
from support.oracle import assert_same_run
from support.runs import ENVIRONMENT, TRAIN, arguments, small_model


@pytest.fixture
def train(start, tmp_path):
    def train(driver, *overrides, **described):
        path = f"{ENVIRONMENT['PYTHONPATH']}:{fake_cuda.install(tmp_path / 'plugin')}"
        environment = {"PYTHONPATH": path, "FAKE_DRIVER": driver, "CUDA_VISIBLE_DEVICES": "0"}
        words = arguments(tmp_path, "optimizer=adamw", *overrides, **described)
        run = start(*TRAIN, *words, environment=environment).finish()
        assert "could not be" not in (tmp_path / "run" / "logs" / "worker-0.log").read_text()
        return run

    return train


@pytest.mark.parametrize("devices", ["auto", pytest.param("cpu", marks=pytest.mark.long)])
def test_a_driver_that_is_too_old_leaves_the_run_to_the_cpu(train, tmp_path, reference, devices):
    """Adam asks for CUDA's stream whenever torch counts a GPU, even if all its parameters are on the CPU."""
    run = train("old", f"partition.devices={devices}")
    assert len(re.findall("GPU of .* is not used: .*driver", run.err)) == (devices == "auto")
    assert_same_run(tmp_path / "run", reference("optimizer=adamw"))


@pytest.mark.long
def test_the_trials_in_forked_children_survive_an_import_that_starts_cuda(train, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bitsandbytes, torch\nfrom torch.nn import Tanh\n\nassert torch.cuda.is_initialized()\n"
    )
    assert train("new", "partition.devices=cpu", model=small_model(act={"_target_": "mine.Tanh"})).err == ""
