"""For every action and every key that `from_run` inherits, another value changes the result or is refused.

The keys are those that a run has stored. Each test also names the keys that must take effect, so that a refusal cannot
stand in for them.
"""

import functools
import itertools
import re

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError
from stagewise.config.actions import ACTIONS
from stagewise.config.spec import make_spec
from stagewise.data.signature import signature
from stagewise.storage.weights import open_weights
from stagewise.training.datasets import Datasets

from support.inherited import QUICK, Trained
from support.needs import long
from support.runs import metrics

REHEARSALS = ("verify", "plan", "doctor")  # of training; one adds them to its command
# These decide how the work is done, or allow what would else be refused. The result must be the same.
LEAVE_THE_RESULT = {"data.num_workers", "model.offload", "model.partial_weights", "data.download", "data.url"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return functools.cache(lambda kind: Trained(kind, tmp_path_factory.mktemp(kind)))


def config_of(run, action, *more):
    return stagewise.compose([f"from_run={run.run_dir}", f"action={action}", *QUICK, "trainer.steps=2", *more])


def changed(config, override):
    """Composing is slow, so the many keys inside the datasets are set as a Python caller would."""
    if re.match(r"\+\+data\.(train|val|predict)\.", override):
        return OmegaConf.merge(config, OmegaConf.from_dotlist([override.removeprefix("++")]))
    return None


def result_of(config, folder):
    """All that the user gets, but for times and paths."""
    stagewise.train(config, folder)
    numbers = [
        {key: round(value, 5) for key, value in record.items() if key not in ("seconds", "scored")}
        for record in metrics(folder)
    ]
    texts = [file.read_text() for name in ("predictions.csv", "generations.jsonl") for file in folder.glob(name)]
    outputs = [part.flatten() for file in sorted(folder.glob("predictions/*")) for part in load_file(file).values()]
    total = float(torch.cat(outputs).double().square().sum()) if outputs else 0.0
    return numbers, texts, f"{total:.5g}", (folder / "weights").exists()


def keys_with_effect(run, action, outcome, *more, in_full=None):
    """Asserts that each other key is refused. A key of the data, unless `in_full`, need only change the batches."""
    usual, effective, idle = outcome(composed := config_of(run, action, *more)), set(), []
    usual_batches = in_full and what_the_model_gets(composed)
    for key, override in run.others.items():
        is_how = key in LEAVE_THE_RESULT or key.startswith("data.checksums.")
        may_skip_the_run = in_full and key.startswith("data.") and key not in in_full and not is_how
        try:
            config = changed(composed, override) or config_of(run, action, *more, override)
            if may_skip_the_run and what_the_model_gets(config) != usual_batches:
                effective.add(key)
                continue
            result = outcome(config)
        except StagewiseError:
            continue
        if is_how or (key == "data.batch_size" and action != "train"):
            assert result == usual or key == "data.batch_size", key
        else:
            idle.append(override) if result == usual else effective.add(key)
    assert not idle, "these change nothing, and are not refused"
    return effective


def test_the_tests_below_cover_every_action():
    assert set(ACTIONS) == {"train", "evaluate", "predict", "generate", "chat", "export", "serve", *REHEARSALS}


FILES = {"data.path", "model.weights"}
LEARNING = {"seed", "data.batch_size", "data.shuffle", "data.sampler", "data.val_path", "model.freeze"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "action", "expected"),
    [
        ("csv", "train", {*FILES, *LEARNING, "model.dropout", "model.adamw_lr", "data.dates", "metrics.mine._target_"}),
        ("csv", "evaluate", {*FILES, "data.val_path", "data.dates", "model.loss._target_", "metrics.mine._target_"}),
        ("csv", "predict", {*FILES, "data.dates", "data.probabilities", "data.collate"}),
        ("chat", "train", {*FILES, "data.val_fraction", "adapter.dropout", "adapter.weights", "adapter.merge"}),
        ("chat", "evaluate", {*FILES, "data.train_on", "adapter.kind", "adapter.weights", "adapter.merge"}),
        ("chat", "generate", {*FILES, "model.config", "adapter.kind", "adapter.weights", "adapter.merge"}),
    ],
)
def test_each_key_changes_the_result_or_is_refused(tmp_path, transformers_imported, trained, kind, action, expected):
    run, folders = trained(kind), (tmp_path / str(number) for number in itertools.count())
    more = ["generate.max_new_tokens=6"] if action == "generate" else []
    if (kind, action) == ("csv", "predict"):
        more = [f"data.path={run.run_dir.parent}/held.csv"]  # it has a category that training lacked
    found = keys_with_effect(run, action, lambda config: result_of(config, next(folders)), *more, in_full=expected)
    assert found >= expected


def what_the_model_gets(config):
    """Each batch of each dataset, and the names of the classes."""
    spec = make_spec(config)
    fitted = None if spec.action_traits.trains else open_weights(spec.model.weights).description["fitted"]
    datasets = Datasets(spec, fitted)
    batches = [batch for loader in (datasets.main, datasets.val) if loader for batch in loader.batches()]
    return [signature((batch.input, batch.target)) for batch in batches], datasets.fitted.get("classes")


@pytest.mark.parametrize("action", [long("train"), "evaluate", long("predict")])
@pytest.mark.parametrize("kind", ["npz", long("text"), long("image_folder"), long("mnist")])
def test_each_key_of_the_other_formats_changes_the_batches_or_is_refused(trained, monkeypatch, kind, action):
    run = trained(kind)
    others = {key: word for key, word in run.others.items() if key.startswith("data.")}
    monkeypatch.setattr(run, "others", others)
    assert "data.path" in keys_with_effect(run, action, what_the_model_gets)


@pytest.mark.long
def test_rehearsals_take_each_key_as_training_does(trained):
    def sections(action, config):
        try:
            spec = make_spec(OmegaConf.merge(config, {"action": action}))
        except StagewiseError:
            return None
        return spec.model, spec.data, spec.metrics, spec.adapter, spec.seed

    usual = config_of(trained("npz"), "train")
    for override in trained("npz").others.values():
        config = changed(usual, override) or config_of(trained("npz"), "train", override)
        assert [sections(action, config) for action in REHEARSALS] == [sections("train", config)] * 3, override


@pytest.mark.parametrize(("action", "why"), [("serve", "gets its models from others"), ("generate", "language model")])
def test_actions_that_have_no_use_for_the_run(tmp_path, trained, action, why):
    with pytest.raises(StagewiseError, match=why):
        stagewise.train(config_of(trained("npz"), action, "generate.prompt=a"), tmp_path)
