"""Runs that releases 0.1.0 (format 1) and 0.2.0 (format 2) stored go on as they would have then.

The fixtures must never be made again. Each is three steps. later_losses.json has the next three losses of the same
run, unbroken, from that release. In format-2-lora, the data's path was made relative afterwards.
"""

import csv
import shutil

import pytest
import torch

import stagewise

from support.chats import conversations, lora_overrides, open_model, padded
from support.runs import ROOT, compose, layer, losses, read_json, small_data, small_model, weights

FIXTURES = {kind: ROOT / "tests" / "fixtures" / f"format-1-{kind}" for kind in ("module", "csv", "huggingface")}
TABLE = ["model=mlp", "model.width=4", "model.depth=1", "data=csv", f"data.path={FIXTURES['csv']}/trees.csv"]
RUNS = {
    "module": ([], {"module": {"_target_": "support.modules.Skipping", "width": 4, "dropout": 0.3}}, None),
    "csv": ([*TABLE, "data.target=species", "data.ignore=[id]", "data.batch_size=8"], None, None),
    "huggingface": (
        ["model=huggingface", f"model.name={FIXTURES['huggingface']}/weights", "optimizer.lr=0.01"],
        None,
        small_data(train={"_target_": "support.pretrained.windows"}, batch_size=4),
    ),
}


@pytest.mark.parametrize("kind", RUNS)
def test_they_resume_with_the_same_dropout_and_load(tmp_path, request, kind):
    if kind == "huggingface":
        request.getfixturevalue("transformers_imported")
    (overrides, model, data), stored = RUNS[kind], FIXTURES[kind]
    settings = ["optimizer=adamw", "trainer.microbatches=2", "trainer.steps=6", f"trainer.resume={stored}"]
    stagewise.train(compose(tmp_path, *settings, *overrides, model=model, data=data), tmp_path / "run")
    assert losses(tmp_path / "run") == pytest.approx(read_json(stored, "later_losses.json"), abs=1e-5)
    for path in (stored, stored / "checkpoints" / "step-00000003"):
        torch.testing.assert_close(dict(stagewise.load_model(path).state_dict()), weights(stored))
    assert stagewise.RunResult.read(stored).steps == 3


def test_a_table_is_read_as_it_was_fitted(tmp_path):
    config = compose(tmp_path, *TABLE, "action=predict", f"model.weights={FIXTURES['csv']}/weights")
    stagewise.train(config, tmp_path / "run")
    now, then = (
        list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
        for run in (tmp_path / "run", FIXTURES["csv"])
    )
    assert [row["species"] for row in now] == [row["species"] for row in then]
    assert [float(row["probability"]) for row in now] == pytest.approx(
        [float(row["probability"]) for row in then], abs=1e-5
    )


def test_a_checkpoint_that_left_its_frozen_weights_out_resumes_and_loads(tmp_path):
    stored, model = ROOT / "tests" / "fixtures" / "format-2-frozen", small_model(block=layer("Linear", 16, 16))
    settings = ["optimizer=adamw", "trainer.microbatches=2", "trainer.steps=6", "model.freeze=[block]"]
    stagewise.train(compose(tmp_path, *settings, f"trainer.resume={stored}", model=model), tmp_path / "run")
    assert losses(tmp_path / "run") == pytest.approx(read_json(stored, "later_losses.json"), abs=1e-5)
    loaded = stagewise.load_model(stored / "checkpoints" / "step-00000003")
    torch.testing.assert_close(dict(loaded.state_dict()), weights(stored))


@pytest.fixture
def lora_run(tmp_path, monkeypatch, transformers_imported):
    """Its base model is named tiny/llama, which is a folder within it."""
    monkeypatch.chdir(stored := shutil.copytree(ROOT / "tests" / "fixtures" / "format-2-lora", tmp_path / "stored"))
    return stored


def test_an_adapter_resumes_with_the_same_dropout_and_loads(lora_run, tmp_path):
    adapter = ["adapter.rank=2", "adapter.alpha=4", "adapter.dropout=0.1", "adapter.targets=[q_proj,down_proj]"]
    settings = ["optimizer.lr=0.01", "trainer.microbatches=2", "trainer.steps=6", f"trainer.resume={lora_run}"]
    config = stagewise.compose([*lora_overrides("tiny/llama", "chats.jsonl"), *adapter, *settings])
    stagewise.train(config, tmp_path / "run")
    assert losses(tmp_path / "run") == pytest.approx(read_json(lora_run, "later_losses.json"), abs=1e-5)
    adapted, tokenizer = open_model("tiny/llama", lora_run / "adapter")
    batch = padded(tokenizer, conversations(4))
    for path in (lora_run, lora_run / "checkpoints" / "step-00000003"):
        torch.testing.assert_close(stagewise.load_model(path)(**batch).logits, adapted(**batch).logits)


@pytest.mark.long
def test_a_new_run_starts_from_an_adapter(lora_run, tmp_path):
    config = stagewise.compose([f"from_run={lora_run}", "adapter.dropout=0", "trainer.steps=1", "trainer.threads=1"])
    stagewise.train(config, tmp_path / "run")
    adapted, tokenizer = open_model("tiny/llama", lora_run / "adapter")
    expected = adapted(**padded(tokenizer, conversations(4))).loss.item()
    assert losses(tmp_path / "run") == pytest.approx([expected], abs=1e-5)
