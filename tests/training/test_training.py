"""What a local run does and leaves, beyond exactness."""

import math

import pytest
import torch

import stagewise

from support.datasets import vectors
from support.runs import (
    complaints,
    compose,
    dataset,
    layer,
    losses,
    metrics,
    read_json,
    small_data,
    small_model,
    weights,
)


def test_files_of_a_run(tmp_path, capfd):
    data = small_data(val=dataset("vectors", count=27, seed=1, ignored=13))
    config = compose(tmp_path, "trainer.steps=null", "trainer.epochs=2", "trainer.eval_every=4", data=data)
    result = stagewise.train(config, run := tmp_path / "run")

    steps = [record for record in metrics(run) if "loss" in record]
    assert [(record["step"], record["samples"]) for record in steps] == list(enumerate([12, 12, 12, 12, 2] * 2, 1))
    assert all(record["lr"] == 0.05 and record["seconds"] > 0 for record in steps)
    evaluations = [record for record in metrics(run) if "val_loss" in record]
    assert [record["step"] for record in evaluations] == [4, 8, 10]

    x, y = vectors(27, seed=1, ignored=13).tensors
    output = stagewise.load_model(run)(x)
    assert result.val_loss == pytest.approx(torch.nn.functional.cross_entropy(output, y).item(), abs=1e-5)
    assert result.val_accuracy == pytest.approx((output.argmax(1) == y).sum().item() / 14)
    assert result.objective == evaluations[-1]["val_loss"]

    workers, summary = read_json(run, "workers.json"), read_json(run, "summary.json")
    assert [(worker["rank"], worker["address"]) for worker in workers] == [(0, "127.0.0.1"), (1, "127.0.0.1")]
    assert len(workers[0]["layers"] + workers[1]["layers"]) == 9 and workers[0]["pid"] != workers[1]["pid"]
    assert (summary["status"], summary["steps"], summary["final_loss"]) == ("completed", 10, steps[-1]["loss"])
    for worker in summary["workers"]:
        assert worker["peak_rss_mb"] > 0 and worker["bytes_sent"] > 0 and 0 < worker["busy_fraction"] <= 1
        assert "interface lo" in (run / "logs" / f"worker-{worker['rank']}.log").read_text()
    assert read_json(run, "weights/model.safetensors.index.json")["weight_map"].keys() == weights(run).keys()
    assert complaints(capfd.readouterr().err) == ""


def test_each_worker_builds_only_its_own_layers_and_only_worker_0_opens_the_data(tmp_path):
    model = small_model(act=layer("Witness", 16, f"{tmp_path}/early"), norm=layer("Witness", 16, f"{tmp_path}/late"))
    data = small_data(train=dataset("witnessed", log=f"{tmp_path}/data"))
    stagewise.train(compose(tmp_path, "trainer.steps=1", model=model, data=data), tmp_path / "run")
    first, second = (str(worker["pid"]) for worker in read_json(tmp_path / "run", "workers.json"))
    seen = [(tmp_path / name).read_text().split() for name in ("early", "late", "data")]
    assert seen == [[first], [second], [first]]


def test_the_cut_follows_compute_not_the_number_of_layers(tmp_path):
    layers = {
        "small": layer("Linear", 8, 8, _repeat_=6),
        "up": layer("Linear", 8, 512),
        "large": layer("Linear", 512, 512, _repeat_=2),
        "head": layer("Linear", 512, 4),
    }
    stagewise.train(compose(tmp_path, "trainer.steps=1", model={"layers": layers}), tmp_path / "run")
    assert read_json(tmp_path / "run", "workers.json")[1]["layers"] == ["large.1", "head"]


@pytest.mark.parametrize("model", ["gpt_tiny", "mlp"])
def test_shipped_models_learn_the_default_text(tmp_path, model):
    overrides = [f"model={model}", "model.depth=2", "trainer.steps=25", "trainer.microbatches=2", "data.val=null"]
    stagewise.train(stagewise.compose(overrides), tmp_path)
    assert losses(tmp_path)[-1] < 0.7 * losses(tmp_path)[0]


def test_bf16_is_close_to_fp32_and_the_same_under_any_cut(tmp_path, reference):
    stagewise.train(
        compose(tmp_path, "trainer.precision=bf16", "trainer.kernels=default", "partition=4way"), tmp_path / "run"
    )
    assert losses(tmp_path / "run") == pytest.approx(
        losses(reference("trainer.precision=bf16", "trainer.kernels=default")), abs=1e-4
    )
    assert losses(tmp_path / "run")[:5] == pytest.approx(losses(reference())[:5], abs=0.05)
    assert losses(tmp_path / "run")[:5] != pytest.approx(losses(reference())[:5], abs=1e-5)


def test_batch_norm_warns_once_and_gets_two_samples_a_microbatch(tmp_path, capfd):
    model = small_model(act=layer("BatchNorm1d", 16), norm=layer("BatchNorm1d", 16))
    assert stagewise.train(compose(tmp_path, model=model), tmp_path / "run").status == "completed"
    assert capfd.readouterr().err.count("warning: BatchNorm") == 1


def test_a_metric_that_is_nan_is_named_once(tmp_path, capfd):
    metric = "+metrics.odd={_target_:support.recorded.Undefined}"
    data = small_data(val=dataset("vectors", seed=1))
    config = compose(tmp_path, metric, "partition=single", "trainer.steps=2", "trainer.eval_every=1", data=data)
    assert "val_odd" not in stagewise.train(config, tmp_path / "run").last_evaluation
    assert capfd.readouterr().err.count("warning: val_odd is nan, so it is left out") == 1


def test_warmup_then_cosine_for_each_group(tmp_path):
    groups = "optimizer.groups=[{params:[head.*],lr:0.1},{params:[first.*]}]"
    stagewise.train(compose(tmp_path, "lr_scheduler=cosine", "lr_scheduler.warmup_steps=4", groups), tmp_path / "run")
    expected = [0.05 * n / 4 for n in (1, 2, 3, 4)] + [0.025 * (1 + math.cos(math.pi * n / 16)) for n in range(16)]
    for key, factor in {"lr": 1, "lr_group_0": 2, "lr_group_1": 1}.items():
        assert [record[key] / factor for record in metrics(tmp_path / "run")] == pytest.approx(expected)


def test_a_plateau_lowers_the_rate_on_every_worker(tmp_path, reference):
    overrides = [
        "lr_scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau",
        "+lr_scheduler.patience=0",
        "+lr_scheduler.threshold=0.9",
        "trainer.eval_every=5",
    ]
    data = small_data(val=dataset("vectors", seed=1))
    stagewise.train(compose(tmp_path, *overrides, data=data), run := tmp_path / "run")
    assert [record["lr"] for record in metrics(run) if "lr" in record][-1] == pytest.approx(0.0005)
    torch.testing.assert_close(weights(run), weights(reference(*overrides, data=data)))


def test_a_used_directory_keeps_its_earlier_run(tmp_path):
    stagewise.train(compose(tmp_path, "trainer.steps=3"), run := tmp_path / "run")
    stagewise.train(compose(tmp_path, "trainer.steps=2"), run)
    assert (len(losses(run / "earlier-1")), len(losses(run))) == (3, 2)


@pytest.mark.long
def test_24_workers(tmp_path, reference):
    model = small_model(block=layer("Linear", 16, 16, _repeat_=22))
    stagewise.train(compose(tmp_path, "partition.stages=24", "trainer.steps=3", model=model), tmp_path / "run")
    assert len({worker["pid"] for worker in read_json(tmp_path / "run", "workers.json")}) == 24
    assert losses(tmp_path / "run") == pytest.approx(losses(reference("trainer.steps=3", model=model)), abs=1e-5)


def test_doctor_measures_each_link_and_trains_nothing(tmp_path, capfd):
    stagewise.train(compose(tmp_path, "action=doctor", "partition.stages=3"), tmp_path / "run")
    rows = [line for line in capfd.readouterr().out.splitlines() if line.endswith("yes")]
    assert [row[:5] for row in rows] == ["0 - 1", "0 - 2", "1 - 2"] and all(
        "ms" in row and "B/s" in row for row in rows
    )
    assert losses(tmp_path / "run") == []
