"""The shipped models on the shipped data options, and the examples in docs/data.md."""

import csv
import re
import shlex

import numpy as np
import pytest
import torch

import stagewise
from stagewise.models.loss import SupervisedLoss

from support.data_files import everything, opened, refusal, write, write_idx
from support.runs import ROOT, TRAIN, losses, read_json

PAGE = (ROOT / "docs/data.md").read_text(encoding="utf-8")


def block(first_line):
    return re.search(rf"```\w*\n({re.escape(first_line)}.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def files(tmp_path):
    random = np.random.RandomState(0)
    images = random.rand(12, 2, 9, 14).astype(np.float32)
    np.savez(tmp_path / "labels.npz", x=images, y=np.arange(12) % 3)
    np.savez(tmp_path / "masks.npz", x=images, y=(images[:, 0] > 0.5).astype(np.uint8))
    np.savez(tmp_path / "maps.npz", x=images, y=images.repeat(2, 1)[:, :3])
    write(tmp_path / "a.text", "Some words to learn from.\n" * 30)
    write(tmp_path / "a.csv", "a,y\n" + "".join(f"{n},{n / 8}\n" for n in range(20)))
    return tmp_path


def choice(model, file):
    option = file.suffix[1:]
    return [f"model={model}", f"data={option}", f"data.path={file}", *(["data.target=y"] * (option == "csv"))]


@pytest.mark.parametrize(
    ("model", "name", "shape"),
    [
        ("mlp", "a.csv", [1]),
        ("mlp", "a.text", [64, 256]),
        ("gpt_tiny", "a.text", [64, 256]),
        ("mlp", "labels.npz", [3]),
        ("convnet", "labels.npz", [3]),
        ("unet", "masks.npz", [9, 14, 2]),
        ("unet", "maps.npz", [3, 9, 14]),
    ],
)
def test_models_take_their_sizes_from_the_data(files, model, name, shape):
    overrides = choice(model, files / name)
    x, y = everything(opened(name.split(".")[1], files / name, *overrides[3:]))
    output = stagewise.build_model(stagewise.compose(overrides))(x)
    assert list(output.shape[1:]) == shape
    assert SupervisedLoss()(output, y).isfinite()


@pytest.mark.parametrize(
    ("model", "name", "fitting"),
    [
        ("gpt_tiny", "a.csv", "mlp"),
        ("convnet", "a.csv", "mlp"),
        ("convnet", "a.text", "gpt_tiny"),
        ("unet", "labels.npz", "convnet"),
        ("convnet", "masks.npz", "unet"),
        ("mlp", "masks.npz", "unet"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(files, model, name, fitting):
    message = refusal(stagewise.build_model, stagewise.compose(choice(model, files / name)))
    assert "The model does not fit the data" in message
    assert f"model={fitting} fits" in message


@pytest.mark.long
def test_unet_on_four_workers_learns_what_plain_pytorch_does(files):
    settings = ["partition=4way", "optimizer=sgd", "trainer.steps=3", "trainer.microbatches=3", "trainer.threads=1"]
    config = stagewise.compose([*choice("unet", files / "masks.npz"), *settings])
    stagewise.train(config, files / "run")
    model, (x, y) = stagewise.build_model(config), everything(opened("npz", files / "masks.npz"))
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := SupervisedLoss()(model(x), y)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses(files / "run") == pytest.approx(expected, abs=1e-4)


def test_the_fashion_mnist_preset_runs_on_two_stages(tmp_path):
    write_idx(tmp_path / "idx")
    config = stagewise.compose(["experiment=fashion_mnist", f"data.path={tmp_path}/idx", "trainer.threads=1"])
    stagewise.train(config, tmp_path / "run")
    summary = read_json(tmp_path / "run", "summary.json")
    assert (summary["steps"], len(summary["workers"])) == (config.trainer.epochs, 2)
    assert "val_accuracy" in summary


@pytest.mark.long
def test_the_csv_example(tmp_path, start, monkeypatch):
    random = np.random.RandomState(0)
    rows = [
        f"{n % 2 * 3 + random.rand():.2f},{random.choice(['red', 'blue'])},{('elm', 'oak')[n % 2]}" for n in range(80)
    ]
    write(tmp_path / "mine.csv", "\n".join(["height,colour,species", *rows]))
    write(tmp_path / "new.csv", "Colour;Height\nred;3,5\nblue;0,5\n")
    commands = block("python train.py model=mlp data=csv").replace("\\\n", "").splitlines()
    train, evaluate, predict = (shlex.split(command)[2:] for command in commands)
    start(*TRAIN, *train, "trainer.steps=20", "trainer.threads=1").finish()
    monkeypatch.chdir(tmp_path)
    stagewise.train(stagewise.compose(evaluate), "scores")
    trained, scored = (read_json(run, "summary.json") for run in ("outputs/mine", "scores"))
    assert (scored["val_accuracy"], scored["val_loss"]) == (1, pytest.approx(trained["val_loss"], abs=1e-6))
    stagewise.train(stagewise.compose(predict), "answers")
    with open("answers/predictions.csv") as table:
        assert [row["species"] for row in csv.DictReader(table)] == ["oak", "elm"]


def test_the_own_dataset_example(tmp_path, monkeypatch):
    write(tmp_path / "waves.py", block("# waves.py"))
    conf = write(tmp_path / "my_conf/data/waves.yaml", block("# my_conf/data/waves.yaml")).parents[1]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stagewise.train(
        stagewise.compose(["model=mlp", "data=waves", "trainer.steps=30", "trainer.threads=1"], conf), "run"
    )
    history = losses("run")
    assert min(history[-5:]) < history[0] / 2


def test_a_table_says_how_it_was_read_and_remembers_what_to_let_through(tmp_path, capfd):
    rows = "".join(f"id{n},{n if n % 9 else ''},{'ab'[n % 2]},{('elm', 'oak')[n % 2]}\n" for n in range(60))
    (tmp_path / "trees.csv").write_text(f"id,height,soil,species\n{rows}")
    (tmp_path / "new.csv").write_text("id,height,soil\nid99,,c\n")

    def run(name, file, *overrides):
        common = ["model=mlp", "data=csv", f"data.path={tmp_path / file}", "partition=single"]
        return stagewise.train(stagewise.compose([*common, *overrides]), tmp_path / name)

    run("run", "trees.csv", "data.target=species", "data.missing=mean", "data.unseen=zeros", "trainer.steps=2")
    assert "learning species (2 classes) from numbers: height; categories: soil; text: id." in capfd.readouterr().out
    predicting = ["action=predict", f"model.weights={tmp_path}/run/weights"]
    assert (run("labelled", "new.csv", *predicting).run_dir / "predictions.csv").read_text().count("\n") == 2
    with pytest.raises(stagewise.StagewiseError, match="is a missing number"):
        run("strict", "new.csv", *predicting, "data.missing=refuse")
    with pytest.raises(stagewise.StagewiseError, match=r"data\.missing=false is not allowed"):
        run("wrong", "new.csv", *predicting, "data.missing=false")
