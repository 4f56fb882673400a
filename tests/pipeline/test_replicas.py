"""Copies of the pipeline share each batch, and learn what one does."""

import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError
from stagewise.planning.plan import Plan, StagePlan

from support.background import Background
from support.cases import CASES, wide_model
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_exact, assert_same_run
from support.runs import compose, dataset, gated, layer, losses, metrics, read_json, small_data, small_model, weights

TWO = "partition.replicas=2"


@pytest.mark.parametrize("backend", ["grpc", long("rpc")])
def test_two_by_two_survives_a_kill_and_resumes_as_four_stages(tmp_path, backend):
    settings = [f"backend={backend}", "trainer.checkpoint_every=6", "trainer.clip_norm=0.5"]
    whole = compose(tmp_path, TWO, *settings)
    assert_exact(whole, tmp_path / "whole")
    workers = read_json(tmp_path / "whole", "workers.json")
    assert [worker["replica"] for worker in workers] == [0, 0, 1, 1] and workers[1]["layers"] == workers[3]["layers"]

    run = Background(compose(tmp_path, TWO, *settings, model=gated(tmp_path)), tmp_path / "killed").await_steps(14)
    run.signal(3, signal.SIGKILL)
    (tmp_path / "open").touch()
    assert run.result().restarts == 1
    assert_same_run(tmp_path / "killed", tmp_path / "whole")

    resume = f"trainer.resume={tmp_path}/whole/checkpoints/step-00000012"
    for name, overrides in {"four": ["partition=4way"], "three": ["partition=single", "partition.replicas=3"]}.items():
        stagewise.train(compose(tmp_path, *settings, resume, *overrides), tmp_path / name)
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "whole")[12:], abs=1e-5)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "whole"), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("case", "more"),
    [
        ("ignored targets and changing lengths", ["partition.replicas=3"]),  # the last batch leaves one replica nothing
        long("an own masked loss", ["partition.replicas=3", "partition=single"]),
        ("a loss that couples samples", ["partition=ushape"]),
        long("class weights", ["trainer.microbatches=1", "partition=single"]),
        long("a sum", ["schedule=interleaved"]),
        ("tied and clipped", ["backend.bucket_mb=0.001", "backend=gloo"]),
        long("tied and clipped", ["partition=ushape", "schedule=1f1b", "backend.bucket_mb=0"]),
        ("nested values", ["partition.placement=[0,1,1]"]),  # with parameters that get no gradient
        long("frozen first", ["partition.placement=[0,1,1]"]),
    ],
)
def test_awkward_cases_with_replicas(tmp_path, case, more):
    model, data, overrides = CASES[case]
    assert_exact(compose(tmp_path, TWO, *overrides, *more, model=model, data=data), tmp_path / "run")


def test_gradients_that_are_put_off_or_come_after_their_bucket_has_left(tmp_path):
    model = wide_model("plain", "twice", "hook", "reentrant twice", "plain")
    assert_exact(compose(tmp_path, TWO, "backend.bucket_mb=0", "optimizer.lr=0.1", model=model), tmp_path / "run")


def test_buckets_leave_before_the_backward_pass_ends(tmp_path):
    """The first layer's last backward pass goes on only once the head's gradient has been taken away."""
    model = {"layers": {"first": layer("Linear", 8, 8), "watched": layer("WatchesItsBucket", str(tmp_path / "log"))}}
    config = compose(tmp_path, TWO, "partition=single", "backend.bucket_mb=0", "trainer.steps=1", model=model)
    stagewise.train(config, tmp_path / "run")
    assert sorted((tmp_path / "log").read_text().split()) == ["held", "held", "taken", "taken"]


@pytest.mark.parametrize("momentum", [0.3, long(None)])
def test_dropout_and_batch_norm_are_those_of_one_replica(tmp_path, reference, momentum):
    model = small_model(act=layer("Noisy"), norm=layer("BatchNorm1d", 16, momentum=momentum))
    data = small_data(train=dataset("Augmented"), val=dataset("vectors", seed=1), shuffle=True)
    config = compose(tmp_path, "partition=single", "partition.replicas=3", model=model, data=data)
    stagewise.train(config, tmp_path / "run")
    assert_same_run(tmp_path / "run", alone := reference(model=model, data=data), tolerance=1e-4)
    for name in ("val_loss", "val_accuracy"):
        assert metrics(tmp_path / "run")[-1][name] == pytest.approx(metrics(alone)[-1][name], abs=1e-4)


def test_a_cut_module_merges_its_statistics_and_warns_of_other_buffers(tmp_path, reference, capfd):
    model = {"module": {"_target_": "support.modules.TwoTowers"}, "output": "logits"}
    data = small_data(train={"_target_": "support.modules.pairs"})
    stagewise.train(compose(tmp_path, TWO, "trainer.steps=1", model=model, data=data), tmp_path / "run")
    assert capfd.readouterr().err.count("The buffer calls changes in training") == 1
    ours, alone = weights(tmp_path / "run"), weights(reference("trainer.steps=1", model=model, data=data))
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        torch.testing.assert_close(ours[f"left.1.{name}"], alone[f"left.1.{name}"])


def test_only_worker_0_opens_the_data_and_predictions_keep_their_order(tmp_path, reference):
    data = small_data(train=dataset("witnessed", log=str(tmp_path / "log")))
    config = compose(tmp_path, TWO, "action=predict", f"model.weights={reference()}", data=data)
    stagewise.train(config, tmp_path / "run")
    assert set((tmp_path / "log").read_text().split()) == {str(read_json(tmp_path / "run", "workers.json")[0]["pid"])}
    outputs = load_file(tmp_path / "run" / "predictions" / "part-00000.safetensors")["output"]
    torch.testing.assert_close(outputs, stagewise.load_model(reference())(vectors().tensors[0]))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["topology=cloud", "topology.hosts=[localhost]"], "add topology.allow_raw_input=true"),
        (["data.batch_size=1"], "more than data.batch_size=1"),
        (["optimizer._target_=torch.optim.SparseAdam"], "SparseAdam"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=rf"partition\.replicas=2 .*{words}"):
        stagewise.train(compose(tmp_path, TWO, *overrides), tmp_path / "run")


@given(st.integers(1, 9), st.integers(1, 40))
def test_shares_cover_a_batch_evenly_and_in_order(replicas, microbatches):
    plan = Plan((StagePlan(0, 0, ("layer",)),), (), (), "1f1b", None, replicas=replicas)
    shares = plan.microbatches_by_replica(microbatches)
    assert [number for share in shares for number in share] == list(range(microbatches))
    assert len(shares) == replicas and max(map(len, shares)) == len(shares[0]) <= min(map(len, shares)) + 1
