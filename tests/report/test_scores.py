"""A score is of the data and the weights that the user named, and says which those are."""

import csv
import json
import shutil

import pytest
import torch
import yaml
from torch.nn import functional

import stagewise
from stagewise import StagewiseError
from stagewise.config.spec import make_spec

from support.chats import conversations, generated, greedy, open_model, padded, save_chat_model
from support.data_files import write
from support.inherited import QUICK, chats, table, table_overrides
from support.runs import TRAIN, compose, dataset, metrics, small_data


def run(folder, *overrides):
    return stagewise.train(stagewise.compose([*QUICK, *overrides]), folder)


def rows(file):
    with file.open() as stream:
        return list(csv.DictReader(stream))


def plain_loss(run_dir, file):
    logits = stagewise.load_model(run_dir)(stagewise.model_input(run_dir, file))
    labels = torch.tensor([int(row["species"] == "oak") for row in rows(file)])
    return pytest.approx(functional.cross_entropy(logits, labels).item(), abs=1e-5)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """A folder with a run that was validated on held.csv, and with wrong.csv, whose labels are all wrong."""
    folder = tmp_path_factory.mktemp("trees")
    table(folder / "wrong.csv", 30, 5, flipped=True)
    given = [*table_overrides(table(folder / "a.csv")), f"data.val_path={table(folder / 'held.csv', 12, 20)}"]
    assert run(folder / "run", *given, "trainer.steps=40", "optimizer.lr=0.02").val_accuracy == 1
    return folder


def test_evaluating_scores_the_file_that_is_named(tmp_path, trees, capsys):
    result = run(tmp_path, "action=evaluate", f"from_run={trees}/run", f"data.path={trees}/wrong.csv")
    assert (result.val_accuracy, result.val_loss) == (0, plain_loss(trees / "run", trees / "wrong.csv"))
    scored = {"data": f"{trees}/wrong.csv", "part": "all", "samples": 30, "weights": f"{trees}/run/weights"}
    assert json.loads((tmp_path / "summary.json").read_text())["last_evaluation"]["scored"] == scored
    assert metrics(tmp_path)[0]["scored"] == scored
    assert f"weights: {trees}/run/weights\n  data: all 30 samples of {trees}/wrong.csv\n" in capsys.readouterr().out


def test_with_no_file_named_it_scores_the_runs_own(tmp_path, trees):
    result = run(tmp_path, "action=evaluate", f"from_run={trees}/run")
    assert result.val_loss == plain_loss(trees / "run", trees / "held.csv")


def test_a_path_that_is_set_in_python_replaces_the_old_files_too(trees):
    config = stagewise.compose(["action=evaluate", f"from_run={trees}/run"])
    config.data.path = str(trees / "wrong.csv")
    assert make_spec(config).data.val["val_path"] == str(trees / "wrong.csv")


def test_training_on_validates_on_the_new_data(tmp_path, trees):
    given = [f"from_run={trees}/run", f"data.path={trees}/wrong.csv", "trainer.steps=1", "optimizer.lr=0"]
    result = run(tmp_path, *given)
    scored = {"data": f"{trees}/wrong.csv", "part": "held out", "samples": 3, "weights": f"{tmp_path} at step 1"}
    assert (result.val_accuracy, result.last_evaluation["scored"]) == (0, scored)
    kept = make_spec(stagewise.compose([*given, f"data.val_path={trees}/held.csv"]))
    assert kept.data.val["val_path"] == f"{trees}/held.csv"


def test_the_training_file_is_scored_whole_if_it_is_named(tmp_path, trees, capsys, monkeypatch):
    monkeypatch.chdir(trees)
    trained = run(tmp_path / "run", *table_overrides("a.csv"), "trainer.steps=2")
    monkeypatch.chdir(table(tmp_path / "elsewhere/a.csv", flipped=True).parent)
    assert run(tmp_path / "held", "action=evaluate", f"from_run={tmp_path}/run").val_loss == trained.val_loss
    whole = run(tmp_path / "whole", "action=evaluate", f"from_run={tmp_path}/run", f"data.path={trees}/a.csv")
    assert whole.val_loss == plain_loss(tmp_path / "run", trees / "a.csv")
    out = capsys.readouterr().out
    assert f"data: 4 held-out samples of {trees}/a.csv\n" in out
    assert f"data: all 40 samples of {trees}/a.csv, which the weights were trained on\n" in out


def test_predictions_keep_the_true_label(tmp_path, trees):
    run(tmp_path, "action=predict", f"from_run={trees}/run", f"data.path={trees}/wrong.csv")
    truth, predicted = [row["species"] for row in rows(trees / "wrong.csv")], rows(tmp_path / "predictions.csv")
    assert [row["true_species"] for row in predicted] == truth
    assert [row["species"] for row in predicted] == [{"elm": "oak", "oak": "elm"}[label] for label in truth]


def test_new_files_for_ones_own_dataset_must_replace_the_validation_file(tmp_path):
    for name in ("a", "b", "held"):
        torch.save((torch.randn(12, 8), torch.arange(12) % 4), tmp_path / name)
    files = {key: dataset("from_file", path=str(tmp_path / name)) for key, name in (("train", "a"), ("val", "held"))}
    stagewise.train(compose(tmp_path, *QUICK, "trainer.steps=1", data=small_data(**files)), tmp_path / "run")
    given = [f"from_run={tmp_path}/run", f"data.train.path={tmp_path}/b"]
    with pytest.raises(StagewiseError, match=r"data.val would still read .*held.* Add data.val.path=FILE"):
        make_spec(stagewise.compose(given))
    with pytest.raises(StagewiseError, match=r"action=evaluate reads data\.val"):
        make_spec(stagewise.compose([*given, "action=evaluate"]))
    assert make_spec(stagewise.compose([*given, f"data.val.path={tmp_path}/held"])).data.val == files["val"]


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (["from_run={}/run", "data.path={}/wrong.csv", "data.val_path={}/held.csv"], "both name a file to score"),
        (["from_run={}/run", "adapter=lora"], "a new one adds nothing"),
        (["model.weights={}/run", "data=csv", "data.path={}/a.csv", "data.val_fraction=0.2"], "scores all of"),
    ],
)
def test_keys_that_would_be_ignored_are_refused(trees, overrides, why):
    with pytest.raises(StagewiseError, match=why):
        make_spec(stagewise.compose(["action=evaluate", *(word.format(trees) for word in overrides)]))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    save_chat_model(folder / "model", tie_word_embeddings=False, eos_token_id=0)
    chats(folder / "test.jsonl", 10, 30)
    return folder


@pytest.mark.long
def test_a_base_model_and_its_adapter_can_be_compared(tmp_path, tuned, transformers_imported):
    name, trained, file = tuned / "model", tmp_path / "run", f"data.path={tuned}/test.jsonl"
    base = ["model=huggingface", f"model.name={name}", "data=chat"]
    training = ["adapter=lora", "adapter.rank=4", "optimizer.lr=0.02", "trainer.steps=4", "data.val=null"]
    run(trained, *base, *training, f"data.path={chats(tmp_path / 'a.jsonl', 0, 10)}")
    batch = padded(open_model(name)[1], conversations(30)[10:])
    for folder, overrides, adapter, weights in [
        ("base", base, None, name),
        (
            "tuned",
            [f"from_run={trained}", "adapter=lora", "adapter.merge=true"],
            trained / "adapter",
            trained / "adapter",
        ),
        ("without", [f"from_run={trained}", "adapter=none"], None, name),
    ]:
        result = run(tmp_path / folder, "action=evaluate", *overrides, file)
        assert result.val_loss == pytest.approx(open_model(name, adapter)[0](**batch).loss.item(), abs=1e-4)
        counts = {"samples": 20, "tokens": int((batch["labels"] != -100).sum()), "weights": str(weights)}
        assert result.last_evaluation["scored"] == {"data": f"{tuned}/test.jsonl", "part": "all", **counts}
    merged, adapted = (
        open_model(*each)[0](**batch).logits for each in ([tmp_path / "tuned/weights"], [name, trained / "adapter"])
    )
    torch.testing.assert_close(merged, adapted, atol=1e-3, rtol=0)
    assert stagewise.compose([f"from_run={tmp_path}/tuned"]).optimizer.lr == stagewise.compose(base).optimizer.lr
    asking = ["action=generate", f"from_run={trained}", 'generate.prompt="w1 w2"', "generate.max_new_tokens=9"]
    (line,) = generated(run(tmp_path / "answer", *asking, "adapter=none").run_dir)
    assert (
        line["text"]
        == greedy(*open_model(name), "w1 w2", 9)
        != greedy(*open_model(name, trained / "adapter"), "w1 w2", 9)
    )
    for overrides, why in [
        ([f"from_run={trained}", "adapter=none"], "would drop all that"),
        ([*base, file, "action=evaluate", f"model.weights={trained}", "adapter=none"], "has an adapter"),
    ]:
        with pytest.raises(StagewiseError, match=why):
            make_spec(stagewise.compose(overrides))


def test_from_run_in_a_config_file_is_refused(tmp_path, trees):
    write(tmp_path / "experiment/mine.yaml", "# @package _global_\n" + yaml.safe_dump({"from_run": f"{trees}/run"}))
    with pytest.raises(StagewiseError, match="where it does nothing"):
        stagewise.compose(["experiment=mine"], tmp_path)


@pytest.mark.long
def test_a_sweep_is_ranked_by_the_monitored_number_at_each_best_step(tmp_path, trees, start):
    """The validation labels are wrong, so F1 falls and the loss rises as a job learns."""
    given = [*table_overrides(trees / "a.csv"), f"data.val_path={trees}/wrong.csv", "metrics=[f1,recall]", *QUICK]
    given += ["trainer.monitor=val_f1", "trainer.eval_every=1", "trainer.steps=12", "hydra.sweep.dir=sweep"]
    out = start(*TRAIN, "-m", *given, "optimizer.lr=0.03", "seed=4,2").finish().out
    jobs = [[record for record in metrics(tmp_path / "sweep" / job) if "val_f1" in record] for job in "01"]
    best = [max(records, key=lambda record: record["val_f1"]) for records in jobs]
    winner = max(range(2), key=lambda job: best[job]["val_f1"])
    assert winner != min(range(2), key=lambda job: jobs[job][-1]["val_loss"]) and best[winner]["step"] < 12
    verdict = f"Job {winner} has the highest val_f1, {best[winner]['val_f1']:.4f}, at step {best[winner]['step']}"
    assert verdict in out and f"its weights are sweep/{winner}/best" in out
    assert verdict in (tmp_path / "sweep/report.html").read_text()
    table_rows = rows(tmp_path / "sweep/sweep.csv")
    for name in ("val_loss", "val_accuracy", "val_f1", "val_recall"):
        assert [float(row[f"best_{name}"]) for row in table_rows] == [record[name] for record in best]
        assert name in out.partition("overrides")[2].splitlines()[0]
    assert (table_rows[winner]["rank"], table_rows[winner]["samples"]) == ("1", "30")


@pytest.mark.long
def test_a_sweep_over_files_names_no_winner(trees, start):
    files = f"data.path={trees}/held.csv,{trees}/wrong.csv"
    out = start(*TRAIN, "-m", "action=evaluate", f"from_run={trees}/run", files, *QUICK).finish().out
    assert "scored on different data" in out and "all 12 samples" in out.partition("overrides")[2]


def test_a_run_that_has_trained_on_since_its_export_gives_its_newest_weights(tmp_path):
    run, data = tmp_path / "run", small_data(val=dataset("vectors"))
    stagewise.train(compose(tmp_path, "trainer.steps=2", data=data), run)
    shutil.copytree(run / "weights", tmp_path / "export")
    newest = stagewise.train(compose(tmp_path, "trainer.steps=6", f"trainer.resume={run}", data=data), run).val_loss
    expected = stagewise.load_model(run).state_dict()
    # A resume that is interrupted leaves its checkpoints beside the export of the part before it.
    shutil.rmtree(run / "best", ignore_errors=True)
    shutil.rmtree(run / "weights")
    shutil.move(tmp_path / "export", run / "weights")
    torch.testing.assert_close(stagewise.load_model(run).state_dict(), expected)
    stagewise.train(stagewise.compose(["action=evaluate", f"from_run={run}", "trainer.threads=1"]), tmp_path / "score")
    assert metrics(tmp_path / "score")[-1]["val_loss"] == pytest.approx(newest, abs=1e-5)
