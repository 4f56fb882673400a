"""Pretrained models learn what they do under transformers and plain PyTorch, and open with from_pretrained after."""

import itertools
import sys

import pytest
import torch
import transformers
from torch.nn import functional

import stagewise
from stagewise.config.spec import make_spec
from stagewise.errors import StagewiseError
from stagewise.huggingface.library import AUTO_CLASSES
from stagewise.training.datasets import Datasets

from support.needs import downloaded
from support.pretrained import save_tiny
from support.runs import compose, losses, small_data

pytestmark = pytest.mark.usefixtures("transformers_imported")
STEPS = 4


def compose_pretrained(directory, name, source, *overrides):
    data = small_data(train={"_target_": f"support.pretrained.{source}"}, batch_size=4)
    settings = ["model=huggingface", f"model.name={name}", f"trainer.steps={STEPS}", "trainer.microbatches=3"]
    return compose(directory, *settings, *overrides, data=data)


def assert_matches_transformers(config, run_dir, task):
    """Only the batches and a new head's initial values come from stagewise."""
    stagewise.train(config, run_dir)
    auto = getattr(transformers, AUTO_CLASSES[task])
    labels = {} if task == "causal_lm" else {"num_labels": 3, "ignore_mismatched_sizes": True}
    model, found = auto.from_pretrained(
        config.model.name, dtype=torch.float32, output_loading_info=True, **labels, **config.model.config
    )
    if new := {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}:
        initial = stagewise.build_model(config).state_dict()
        model.load_state_dict({name: initial[name] for name in new}, strict=False)
    optimizer = torch.optim.SGD(model.train().parameters(), config.optimizer.lr, config.optimizer.momentum)
    expected = []
    batches = itertools.cycle(Datasets(make_spec(config), None).main.batches())
    for batch in itertools.islice(batches, config.trainer.steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(**batch.input).logits.flatten(0, -2), batch.target.flatten())
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses(run_dir) == pytest.approx(expected, abs=1e-4, rel=1e-4)
    trained, found = auto.from_pretrained(run_dir / "weights", output_loading_info=True)
    assert not any(found.values())
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)
    return trained


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "source", "task", "partition"),
    [
        ("gpt2", "windows", "causal_lm", "4way"),
        ("llama", "windows", "causal_lm", "2way"),
        ("distilbert", "texts", "text_classification", "2way"),
        ("resnet", "images", "image_classification", "2way"),
        ("vit", "images", "image_classification", "2way"),
    ],
)
def test_tiny_models_match_plain_pytorch(tmp_path, capsys, kind, source, task, partition):
    whole_batches = ["trainer.microbatches=1"] if kind == "resnet" else []
    folder = save_tiny(kind, tmp_path / kind)
    config = compose_pretrained(tmp_path, folder, source, f"partition={partition}", *whole_batches)
    trained = assert_matches_transformers(config, tmp_path / "run", task)
    assert ("Newly initialised" in capsys.readouterr().out) == (kind in ("distilbert", "vit"))
    assert task == "causal_lm" or trained.config.id2label == {0: "ant", 1: "bee", 2: "cat"}
    loaded = stagewise.load_model(tmp_path / "run")
    assert type(loaded) is type(trained)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


@pytest.mark.long
def test_a_real_model_from_the_hub_trains_and_generates(tmp_path):
    name = downloaded("distilbert/distilgpt2")
    no_dropout = "+model.config={attn_pdrop:0.0,embd_pdrop:0.0,resid_pdrop:0.0}"
    overrides = [no_dropout, "trainer.steps=2", "trainer.microbatches=2", "optimizer.lr=0.001"]
    config = compose_pretrained(tmp_path, name, "windows", *overrides)
    trained = assert_matches_transformers(config, tmp_path / "run", "causal_lm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "weights")
    tokens = trained.generate(**tokenizer("One red fish", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3)
    assert tokenizer.decode(tokens[0]).startswith("One red fish") and tokens.shape == (1, 6)


def test_the_defaults_suit_a_pretrained_model(tmp_path):
    config = stagewise.compose(["model=huggingface", f"model.name={save_tiny('gpt2', tmp_path)}"])
    assert Datasets(make_spec(config), None).sample().input["input_ids"].max() < 11  # tokens, not bytes
    assert config.optimizer.lr == 5e-5


@pytest.mark.parametrize(
    ("kind", "overrides", "words"),
    [
        ("gpt2", ["model.name=./nowhere"], "is not a folder"),
        ("gpt2", ["model.task=image_classification"], "cannot do that. Choose from: causal_lm, text_class"),
        ("gpt2", ["+model.config.atn_pdrop=0"], "Did you mean 'attn_pdrop'"),
        ("gpt2", ["+model.config.n_embd=32"], r"is stored as \[11, 16\]"),
        ("gpt2", ["+model.config.n_positions=4"], "reads at most 4 tokens"),
        ("gpt2", ["data.train._target_=support.datasets.vectors"], "does not fit the data.*needs token ids"),
        ("vit", ["data=python_docs"], "does not fit the data"),
        ("distilbert", ["data.train._target_=support.pretrained.texts", "action=predict"], "Train it first"),
    ],
)
def test_mistakes_are_refused(tmp_path, kind, overrides, words):
    config = compose_pretrained(tmp_path, save_tiny(kind, tmp_path / kind), "windows", *overrides)
    with pytest.raises(StagewiseError, match=words):
        stagewise.build_model(config)


def test_a_missing_name_is_asked_for():
    with pytest.raises(StagewiseError, match=r"Add model.name="):
        make_spec(stagewise.compose(["model=huggingface"]))


def test_missing_files_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    folder = save_tiny("gpt2", tmp_path / "gpt2")
    config = compose_pretrained(tmp_path, folder, "windows")
    for pattern, words in (
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "no .safetensors"),
        ("config.*", "no config"),
    ):
        for file in folder.glob(pattern):
            file.unlink()
        with pytest.raises(StagewiseError, match=words):
            stagewise.build_model(config)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(StagewiseError, match=r"stagewise\[hf\]"):
        stagewise.build_model(config)


@pytest.mark.long
def test_t5_learns_from_two_columns_of_a_csv_as_under_transformers(tmp_path):
    name, pairs = (
        downloaded("google-t5/t5-small"),
        [(f"say {n} twice{' now' * (n % 3)}", f"{n} " * (1 + n % 3)) for n in range(6)],
    )
    (tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{one},{other}\n" for one, other in pairs))
    data = [
        "data=csv",
        f"data.path={tmp_path / 'pairs.csv'}",
        "data.target=answer",
        "data.val_fraction=0",
        "data.val=null",
    ]
    given = [
        "model=huggingface",
        f"model.name={name}",
        "+model.config.dropout_rate=0.0",
        "trainer.steps=1",
        "trainer.microbatches=2",
    ]
    result = stagewise.train(stagewise.compose([*given, *data]), tmp_path / "run")
    questions, answers = map(list, zip(*pairs, strict=True))
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        questions, text_target=answers, padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == 0] = -100
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)(**batch).loss.item()
    assert result.final_loss == pytest.approx(expected, abs=1e-4) and result.caveats == []
