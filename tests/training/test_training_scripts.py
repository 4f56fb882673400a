"""What a ported training script needs: its loss, its metrics, its sampler, averaged weights, and its best step."""

import csv
import itertools

import pytest
import torch
import torchmetrics
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import stagewise
from stagewise.errors import StagewiseError

from support import scripts
from support.datasets import vectors
from support.needs import long
from support.oracle import assert_same_run
from support.runs import compose, dataset, losses, metrics, read_json, small_data, small_model, weights

WITH_VAL = small_data(val=dataset("vectors", count=31, seed=1))
REPLICAS = ["partition.replicas=2", "backend=gloo"]


def own(name, **keywords):
    return {"_target_": f"support.scripts.{name}", **keywords}


def plain_steps(config, loss_of, parameters=(), after=lambda model: None):
    model, history = stagewise.build_model(config), []
    optimizer = torch.optim.SGD([*model.parameters(), *parameters], 0.05, 0.9)
    for x, y in itertools.islice(itertools.cycle(DataLoader(vectors(), 12)), config.trainer.steps):
        optimizer.zero_grad()
        terms = loss_of(model, x, y)
        terms["loss"].backward()
        optimizer.step()
        after(model)
        history.append({name: value.item() for name, value in terms.items()})
    return history, model


def assert_terms(run_dir, expected):
    steps = [record for record in metrics(run_dir) if "loss" in record]
    for record, terms in zip(steps, expected[-len(steps) :], strict=True):
        assert {name: record[name] for name in terms} == pytest.approx(terms, abs=1e-5)


@pytest.mark.parametrize("overrides", [[], long(REPLICAS)])
def test_a_loss_with_state_is_trained_saved_and_resumed(tmp_path, overrides):
    model = small_model() | {"loss": own("Tempered")}
    stagewise.train(compose(tmp_path, "trainer.steps=3", *overrides, model=model, data=WITH_VAL), tmp_path / "half")
    config = compose(
        tmp_path, "trainer.steps=7", f"trainer.resume={tmp_path / 'half'}", *overrides, model=model, data=WITH_VAL
    )
    result, loss = stagewise.train(config, tmp_path / "run"), scripts.Tempered()
    expected, trained = plain_steps(config, lambda model, x, y: loss(model(x), y), loss.parameters())
    assert_terms(result.run_dir, expected)
    torch.testing.assert_close(weights(result.run_dir), dict(trained.state_dict()), atol=1e-5, rtol=1e-5)
    assert result.caveats == [] and loss.temperature != 1


@pytest.mark.parametrize("overrides", [[], long(REPLICAS)])
def test_the_further_numbers_of_a_loss_are_those_of_the_whole_batch(tmp_path, capsys, overrides):
    config = compose(
        tmp_path, "trainer.steps=5", *overrides, model=small_model() | {"loss": own("with_terms")}, data=WITH_VAL
    )
    result = stagewise.train(config, tmp_path / "run")
    expected, trained = plain_steps(config, lambda model, x, y: scripts.with_terms(model(x), y))
    assert_terms(result.run_dir, expected)
    x, y = vectors(31, seed=1).tensors
    assert result.last_evaluation["val_size"] == pytest.approx(scripts.with_terms(trained(x), y)["size"].item(), 1e-5)
    shown = capsys.readouterr().out
    assert "  size " in shown and "zero_bubble" in shown and "val_size" in (result.run_dir / "report.html").read_text()


def test_a_module_that_takes_labels_computes_its_own_loss(tmp_path):
    data = small_data(train=own("flat"))
    config = compose(tmp_path, "trainer.steps=5", model={"module": own("OwnLoss")}, data=data)
    stagewise.train(config, tmp_path / "run")
    assert_terms(tmp_path / "run", plain_steps(config, lambda model, x, y: model(x, y))[0])


@pytest.mark.parametrize("overrides", [[], long(["partition=single"]), long(REPLICAS)])
def test_metrics_are_those_of_the_whole_validation_set(tmp_path, overrides):
    mine = "+metrics.kappa={_target_:torchmetrics.classification.MulticlassCohenKappa,num_classes:4}"
    config = compose(tmp_path, "metrics=[f1,auroc]", mine, "trainer.steps=8", *overrides, data=WITH_VAL)
    result, (x, y) = stagewise.train(config, tmp_path / "run"), vectors(31, seed=1).tensors
    scores, functions = stagewise.load_model(result.run_dir)(x), torchmetrics.functional.classification
    expected = {
        "val_f1": functions.multiclass_f1_score(scores, y, 4).item(),
        "val_auroc": functions.multiclass_auroc(scores.softmax(1), y, 4).item(),
        "val_kappa": functions.multiclass_cohen_kappa(scores, y, 4).item(),
    }
    assert {name: result.last_evaluation[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [(["metrics=[r2]"], "metrics.r2: it needs a number"), long(["metrics=[f1]", "trainer.monitor=f1"], "mean val_f1")],
)
def test_a_metric_that_cannot_work_is_refused_before_training(tmp_path, overrides, words):
    with pytest.raises(StagewiseError, match=words):
        stagewise.train(compose(tmp_path, *overrides, data=WITH_VAL), tmp_path / "run")
    assert not losses(tmp_path / "run")


@pytest.mark.parametrize(
    "watching",
    [
        ["trainer.monitor=peak", "trainer.monitor_mode=max"],
        long(["callbacks.early_stopping.metric=peak", "callbacks.early_stopping.mode=max"]),
    ],
)
def test_the_monitored_number_decides_the_stop_the_checkpoint_and_best(tmp_path, reference, watching):
    overrides = ["callbacks=early_stopping", "+callbacks.peak._target_=support.scripts.Peak", "trainer.eval_every=2"]
    config = compose(
        tmp_path, *overrides, *watching, "trainer.checkpoint_every=3", "trainer.keep_checkpoints=1", data=WITH_VAL
    )
    result = stagewise.train(config, tmp_path / "run")
    assert (result.steps, read_json(result.run_dir, "summary.json")["best_evaluation"]["step"]) == (10, 4)
    assert sorted(path.name[-2:] for path in (result.run_dir / "checkpoints").iterdir()) == ["04", "10"]
    best = stagewise.load_model(result.run_dir / "best").state_dict()
    torch.testing.assert_close(dict(best), weights(reference("trainer.steps=4")), atol=1e-5, rtol=1e-5)
    again = stagewise.train(stagewise.compose(["action=evaluate", f"from_run={result.run_dir}"]), tmp_path / "again")
    assert again.last_evaluation["val_loss"] == pytest.approx(result.best_evaluation["val_loss"])


def test_averaged_weights_are_evaluated_saved_and_resumed(tmp_path):
    settings = ["trainer.ema=0.8", "trainer.eval_every=2"]
    stagewise.train(compose(tmp_path, *settings, "trainer.steps=3", data=WITH_VAL), tmp_path / "half")
    config = compose(
        tmp_path, *settings, "trainer.steps=7", f"trainer.resume={tmp_path / 'half'}", "partition=4way", data=WITH_VAL
    )
    result, loss = stagewise.train(config, tmp_path / "run"), torch.nn.CrossEntropyLoss()
    average = AveragedModel(stagewise.build_model(config), multi_avg_fn=get_ema_multi_avg_fn(0.8))
    expected, _ = plain_steps(config, lambda model, x, y: {"loss": loss(model(x), y)}, after=average.update_parameters)
    assert_terms(result.run_dir, expected)
    torch.testing.assert_close(weights(result.run_dir), dict(average.module.state_dict()), atol=1e-5, rtol=1e-5)
    x, y = vectors(31, seed=1).tensors
    assert result.val_loss == pytest.approx(loss(average(x), y).item(), abs=1e-5)


@pytest.mark.long
def test_a_sampler_is_seeded_and_resumes(tmp_path, reference):
    data = small_data(sampler=own("sampler"))
    whole = reference("trainer.steps=8", data=data)
    stagewise.train(compose(tmp_path, "trainer.steps=4", data=data), tmp_path / "run")
    stagewise.train(
        compose(tmp_path, "trainer.steps=8", f"trainer.resume={tmp_path / 'run'}", data=data), tmp_path / "run"
    )
    assert_same_run(tmp_path / "run", whole)
    assert {record["samples"] for record in metrics(whole)} == {12}  # an epoch has its 36 samples, not the set's 50


def test_predictions_from_a_run_need_no_retyping_and_keep_the_id(tmp_path):
    rows = [
        {"id": f"r{n}", "size": 100 + 7 * n % 31, "day": f"2024-01-{n % 28 + 1:02}", "kind": "ab"[7 * n % 31 > 15]}
        for n in range(60)
    ]
    with (tmp_path / "table.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    table = ["model=mlp", "data=csv", f"data.path={tmp_path / 'table.csv'}"]
    run = stagewise.train(
        stagewise.compose([*table, "data.target=kind", "data.ignore=[id]", "trainer.steps=20"]), tmp_path / "run"
    ).run_dir
    expected = stagewise.load_model(run)(stagewise.model_input(run, rows)).softmax(1)[:, 1].tolist()
    for number, given in enumerate([[f"from_run={run}"], [*table, f"model.weights={run}/checkpoints/step-00000020"]]):
        stagewise.train(
            stagewise.compose(["action=predict", "data.probabilities=true", *given]), tmp_path / str(number)
        )
        with (tmp_path / str(number) / "predictions.csv").open() as stream:
            predicted = list(csv.DictReader(stream))
        assert [row["id"] for row in predicted] == [row["id"] for row in rows]
        assert [float(list(row.values())[-1]) for row in predicted] == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
def test_unshifted_targets_of_a_causal_model_get_a_warning(tmp_path, capsys):
    data = small_data(train={"_target_": "support.datasets.unshifted"})
    stagewise.train(compose(tmp_path, "model=gpt_tiny", "trainer.steps=1", data=data), tmp_path / "run")
    assert "The target equals the input" in capsys.readouterr().err
