"""What was found out about a pretrained model is used again, but never once anything that it depends on has changed."""

import dataclasses
import importlib
import math
import sys

import pytest
import torch

import stagewise
from stagewise.config.spec import make_spec
from stagewise.model import remembering
from stagewise.model.remembering import remembered
from stagewise.storage import kept_code
from stagewise.storage.cache import cache_folder
from stagewise.storage.resolved_model import ResolvedModel

from support.chats import assert_like_peft, conversations, lora_overrides, save_chat_model, train_with_peft, write_jsonl
from support.data_files import write
from support.runs import losses

TOKENS = torch.arange(6).view(2, 3)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remembering, "_IMPORTS_BEGAN", math.inf)  # other tests import files that they have just made


@pytest.fixture(scope="module")
def model():
    spec = make_spec(stagewise.compose(["model=huggingface", "model.name=a/b"]))
    module = {"_target_": "stagewise.huggingface.build.from_config", "config": "{}"}
    return dataclasses.replace(ResolvedModel(**vars(spec.model)), module=module)


@pytest.fixture
def find(tmp_path, monkeypatch):
    """Gives the number of times that it has really run."""
    monkeypatch.setenv(kept_code.VARIABLE, str(tmp_path / "kept"))
    calls = []

    @remembered
    def find(model: ResolvedModel, sample: object = None) -> tuple[int, str]:
        calls.append(sample)
        return len(calls), "calls"

    return lambda *arguments: find(*arguments)[0]


def test_only_equal_arguments_are_answered_from_the_cache(find, model):
    samples = [TOKENS, TOKENS + 1, TOKENS.view(3, 2), TOKENS.T.contiguous().T, TOKENS.view(torch.float64)]
    samples += [[TOKENS], (TOKENS,), {"input_ids": TOKENS}, TOKENS.bfloat16(), torch.tensor(1), 1, 1.0]
    models = [model, dataclasses.replace(model, packed=True), dataclasses.replace(model, weights="run")]
    models.append(dataclasses.replace(model, module={**model.module, "config": '{"rope_theta": 2}'}))
    cases = [*((model, sample) for sample in samples), *((other,) for other in models)]
    assert [find(*case) for case in cases] == [find(*case) for case in cases] == list(range(1, len(cases) + 1))
    assert find(dataclasses.replace(model, name="another/folder"), TOKENS.clone()) == 1


@pytest.mark.parametrize(
    ("changes", "sample"),
    [
        ({"name": None}, None),
        ({"loss": {"_target_": "mine.loss"}}, None),
        ({"loss": {"_target_": "torch.nn.NLLLoss", "weight": {"_target_": "torch.load", "f": "weights.pt"}}}, None),
        ({}, {"metric": {"_target_": "mine.Metric"}}),
        ({}, lambda: "cannot be pickled"),
    ],
)
def test_what_may_depend_on_anything_is_never_remembered(find, model, changes, sample):
    assert [find(dataclasses.replace(model, **changes), sample) for _ in range(2)] == [1, 2]


def test_a_change_of_any_code_is_noticed(find, model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(packages := tmp_path / "on-the-path")
    library, copy = write(packages / "a_library.py", "SCALE = 1"), kept_code.keep(write(tmp_path / "mine.py", "a = 1"))
    importlib.invalidate_caches()
    monkeypatch.setitem(sys.modules, "a_library", importlib.import_module("a_library"))
    changes = [
        lambda: None,
        lambda: write(library, "SCALE = 2"),
        lambda: write(copy, "a = 2"),
        lambda: (packages / "flash_attn-3.0.dist-info").mkdir(),
        lambda: monkeypatch.setenv("USE_HUB_KERNELS", "OFF"),
        lambda: monkeypatch.setattr(remembering, "FORMAT", remembering.FORMAT + 1),
    ]
    for calls, change in enumerate(changes, 1):
        change()
        assert find(model) == find(model) == calls
    # A process that began before the edit runs the old code, so it neither reads an entry nor leaves one.
    monkeypatch.setattr(remembering, "_IMPORTS_BEGAN", library.stat().st_ctime)
    assert [find(model), find(model)] == [len(changes) + 1, len(changes) + 2]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:40] + b"?" * 9 + data[49:], bytes.lower])
def test_a_damaged_entry_is_made_again(find, model, damage):
    find(model)
    (file,) = cache_folder().glob("*/found.json.gz")
    file.write_bytes(damage(file.read_bytes()))
    assert [find(model), find(model)] == [2, 2]


@pytest.mark.parametrize(
    ("more", "works"),
    [
        ([], ["try_packing", "_trace", "_profile_layers"]),
        pytest.param(["model.reduction=mean"], ["_trace", "_profile_layers", "_probe"], marks=pytest.mark.long),
    ],
    ids=["packed", "padded"],
)
def test_a_second_run_is_the_same_and_another_config_is_inspected_anew(tmp_path, transformers_imported, more, works):
    chats = conversations(4)
    file = write_jsonl(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    job = [*lora_overrides(save_chat_model(tmp_path / "model"), file), "optimizer=sgd", "trainer.steps=2", *more]

    def recalled_by(name):
        stagewise.train(stagewise.compose(job), tmp_path / name)
        log = (tmp_path / name / "logs" / "worker-0.log").read_text()
        return [work for work in works if f"{work} is taken from the cache" in log]

    assert (recalled_by("first"), recalled_by("second")) == ([], works)
    assert losses(tmp_path / "first") == losses(tmp_path / "second")
    save_chat_model(tmp_path / "model", num_hidden_layers=3)
    assert recalled_by("deeper") == []
    assert_like_peft(tmp_path / "deeper", train_with_peft(stagewise.compose(job), chats))
