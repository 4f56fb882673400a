"""A run explains and repeats itself: `trainer.resume` alone, `repeat`, and the digests in summary.json."""

import hashlib
import json
import os
import shutil
import sys

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import stagewise
from stagewise.config.recipe import Recipe
from stagewise.config.spec import make_spec, read_config
from stagewise.errors import StagewiseError

from support.inherited import table, table_overrides
from support.runs import TRAIN, losses, read_json, weights

SCRIPT = """
import torch
import stagewise
from support.inherited import table_overrides

class Loss(torch.nn.CrossEntropyLoss):
    pass

config = stagewise.compose([*table_overrides("trees.csv"), "trainer.steps=4", "trainer.threads=1", "seed=3"], "conf")
config.model.loss = {"_target_": "__main__.Loss"}
config.model.layers.head._target_ = "mine.Head"
config.trainer.checkpoint_every = 2
stagewise.train(config, "run")
"""
HEAD = """
import torch

class Head(torch.nn.Linear):
    def __init__(self, *arguments, **keywords):
        super().__init__(8, 2)

    def forward(self, input):
        return super().forward(input) * {}
"""


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Gives the spec of a command, and a run directory with its recipe. The test then goes on in another directory."""

    def record(*overrides):
        (home := tmp_path / "home").mkdir()
        monkeypatch.chdir(home)
        table(home / "trees.csv")
        (home / "train").mkdir()  # the splits have `split: train`, which is no path
        spec, config = read_config(stagewise.compose([*table_overrides("trees.csv"), "trainer.steps=9", *overrides]))
        (home / "run/recipe").mkdir(parents=True)
        (home / "run/recipe/recipe.json").write_text(json.dumps(Recipe(config, os.getcwd()).to_stored()))
        return spec, home / "run"

    return record


def spec_of(*overrides):
    return make_spec(stagewise.compose(overrides))


def test_the_whole_config_comes_back_in_any_directory(tmp_path, monkeypatch, recorded):
    monkeypatch.setenv("WIDTH", "24")
    monkeypatch.setenv("TOKEN", "hush")
    typed = ["partition=4way", "optimizer=sgd", "+optimizer.nesterov=true", "~optimizer.weight_decay", "seed=5"]
    typed += ["lr_scheduler=cosine", "metrics=f1", "generate.top_p=0.5", "+scale=2", "trainer.clip_norm=${scale}"]
    typed += ["model.width='${oc.decode:${oc.env:WIDTH}}'"]
    typed += ["+callbacks.own={_target_:a.b,key:'${oc.env:TOKEN}'}"]
    spec, run = recorded("++optimizer.weight_decay=0", *typed)
    assert "hush" not in (run / "recipe/recipe.json").read_text()
    monkeypatch.setenv("WIDTH", "8")

    def comparable(spec):
        plain = spec.plain() | {"reusable": None, "repeat": None}
        return json.dumps(plain | {"trainer": plain["trainer"] | {"resume": None}})

    for words in ([f"trainer.resume={run}"], [f"repeat={run}"], [f"trainer.resume={run}/checkpoints/step-00000002"]):
        assert comparable(spec_of(*words)) == comparable(spec) and spec.trainer.chooses_microbatches
    again = spec_of(*(word for word in typed if word[0] in "+~"), f"trainer.resume={run}")
    assert comparable(again) == comparable(spec)
    monkeypatch.chdir(tmp_path)
    assert comparable(spec_of(f"repeat={run}")) == comparable(spec).replace("trees.csv", f"{run.parent}/trees.csv")


def test_what_is_typed_wins(recorded):
    _, run = recorded("partition.cuts=[head]", "optimizer.lr=0.5", "backend=gloo", "backend.compression=bf16")
    resume = f"trainer.resume={run}"
    spec = spec_of(resume, "trainer.steps=12", "optimizer=sgd", "data.batch_size=3", "partition.stages=3")
    assert (spec.trainer.steps, spec.data.batch_size, spec.partition.stage_count) == (12, 3, 3)
    assert spec.optimizer == spec_of("optimizer=sgd").optimizer and spec.data.train["target"] == "species"
    assert (spec := spec_of(resume, "trainer.epochs=2")).trainer.steps is None and spec.backend.kind == "gloo"
    backend = spec_of(resume, "topology=ssh", "topology.hosts=[far]").backend
    assert (backend.kind, backend.compression) == ("grpc", "bf16")


def test_what_cannot_be_repeated_is_refused(tmp_path, recorded):
    _, run = recorded(f"trainer.resume={tmp_path}/gone")
    for words, why in (([f"repeat={tmp_path}"], "holds no recipe/"), ([f"repeat={run}"], "that checkpoint is gone")):
        with pytest.raises(StagewiseError, match=why):
            spec_of(*words)
    assert spec_of(f"repeat={run}", "trainer.resume=null").trainer.steps == 9
    (run / "recipe/recipe.json").write_text('{"format": 1, "config": {}, "directory": "/"}')
    with pytest.raises(StagewiseError, match=r"recipe\.json is damaged"):
        spec_of(f"trainer.resume={run}")


@pytest.mark.long
def test_a_run_from_python_repeats_and_resumes_from_elsewhere(tmp_path, start):
    def command(*words, status=0):
        return start(*TRAIN, *words).finish(status)

    def assert_same(one, other):
        torch.testing.assert_close(weights(one), weights(other), atol=1e-6, rtol=0)

    (home := tmp_path / "home").mkdir()
    (home / "conf/optimizer").mkdir(parents=True)
    (home / "conf/optimizer/adamw.yaml").write_text(yaml.safe_dump({"_target_": "torch.optim.Adam", "lr": 0.05}))
    (home / "mine.py").write_text(HEAD.format(2))
    (home / "script.py").write_text(SCRIPT)
    data, run = table(home / "trees.csv"), home / "run"
    start("sh", "-c", 'cd home && exec "$0" script.py', sys.executable).finish()
    summary = read_json(run, "summary.json")
    assert summary["data"]["train"] == {
        "name": str(data),
        "part": "not held out",
        "samples": 36,
        "digest": f"sha256:{hashlib.sha256(data.read_bytes()).hexdigest()}",
    }
    shutil.rmtree(home / "conf")
    (home / "script.py").unlink()

    command(f"trainer.resume={run}/checkpoints/step-00000002", "trainer.steps=6", "hydra.run.dir=longer")
    assert losses(tmp_path / "longer")[:2] == pytest.approx(losses(run)[2:]) and len(losses(tmp_path / "longer")) == 4
    (home / "mine.py").write_text(HEAD.format(3))
    command("repeat=longer", "hydra.run.dir=again", "partition=single")
    assert len(losses(tmp_path / "again")) == 6
    assert_same(tmp_path / "again", tmp_path / "longer")
    assert read_json(tmp_path / "again", "summary.json")["model"] == summary["model"]

    table(data, flipped=True)
    assert "is not the data that the run was trained on" in command(f"repeat={run}", status=1).err


@pytest.mark.long
def test_other_settings_repeat_from_their_checkpoint_and_other_weights_are_refused(tmp_path):
    def train(name, *overrides):
        return stagewise.train(stagewise.compose(overrides), tmp_path / name)

    usual = [*table_overrides(table(tmp_path / "trees.csv")), "partition=single", "trainer.threads=1"]
    first = train("first", *usual, "trainer.steps=2").run_dir
    tuned = train("tuned", f"from_run={first}", *usual[-2:], "trainer.steps=2")
    file = first / "weights" / min(name for name in os.listdir(first / "weights") if name.endswith(".safetensors"))
    assert tuned.model["files"][str(file)] == f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    faster = train("faster", f"trainer.resume={tuned.run_dir}", "trainer.steps=4", "optimizer.lr=0.1").run_dir
    again = train("again", f"repeat={faster}").run_dir
    assert losses(again) == losses(faster) and len(losses(again)) == 2
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(StagewiseError, match="has changed since repeat="):
        train("refused", f"repeat={tuned.run_dir}")
    shutil.rmtree(first)
    assert OmegaConf.to_container(stagewise.compose([f"trainer.resume={faster}"]).model)["weights"] is None
