"""Opening a pretrained model: its revision, an offline cache, `model.config`, and tokens that it has no row for."""

import json
import re
from pathlib import Path

import pytest
import torch

import stagewise
from stagewise.common.extras import library
from stagewise.config.spec import make_spec
from stagewise.errors import StagewiseError
from stagewise.huggingface.folder import companions, find_folder
from stagewise.huggingface.settings import change_settings
from stagewise.training.datasets import Datasets

from support.chats import TEMPLATE, conversations, lora_overrides, save_chat_model, write_jsonl
from support.runs import losses, read_json

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of lab/tiny in a hub cache, with the hub offline."""
    constants = library("huggingface_hub.constants")
    for name, value in (("HF_HUB_CACHE", str(tmp_path / "hub")), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    return tmp_path / "hub/models--lab--tiny"


def publish(cache, commit, also_listed=("eval_results.json",), **changes):
    """Fill the cache as `from_pretrained` does, which fetches only some of the files that the hub lists."""
    folder = save_chat_model(cache / "snapshots" / commit, **changes)
    files = {name: {"size": 1, "blob_id": "c" * 40} for name in (*also_listed, *(own.name for own in folder.iterdir()))}
    for name, text in (
        ("refs/main", commit),
        (f"trees/{commit}.json", json.dumps({"format_version": 1, "files": files})),
    ):
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text(text)
    return folder


def chats_file(tmp_path, *more):
    return write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in (*conversations(), *more)])


def test_offline_opens_what_from_pretrained_left(cache):
    old, new = publish(cache, OLD), publish(cache, NEW)
    assert library().AutoModelForCausalLM.from_pretrained("lab/tiny").config.model_type == "llama"
    for with_weights in (True, False):
        assert [find_folder("lab/tiny", revision, with_weights) for revision in (None, "main", OLD)] == [new, new, old]
    with pytest.raises(StagewiseError, match=r"model.revision=v2 .* no connection"):
        find_folder("lab/tiny", "v2")
    with pytest.raises(StagewiseError, match="is a folder, which has no revisions"):
        find_folder(str(new), OLD)


@pytest.mark.parametrize("lost", ["model.safetensors", "chat_template.jinja", "generation_config.json"])
def test_offline_refuses_a_broken_download(cache, lost):
    (publish(cache, OLD) / lost).unlink()
    with pytest.raises(StagewiseError, match="no connection"):
        find_folder("lab/tiny")


@pytest.mark.long
def test_a_run_keeps_to_its_commit(tmp_path, cache):
    publish(cache, OLD)
    job = [*lora_overrides("lab/tiny", chats_file(tmp_path)), "model.revision=main", "partition=single"]
    first = stagewise.train(stagewise.compose([*job, "trainer.steps=2"]), tmp_path / "first").run_dir
    assert read_json(first, "adapter/adapter_config.json")["revision"] == OLD
    before = stagewise.load_model(first)(torch.tensor([[4, 9, 2]])).logits

    publish(cache, NEW, initializer_range=0.1)
    assert torch.equal(stagewise.load_model(first)(torch.tensor([[4, 9, 2]])).logits, before)
    resumed = stagewise.train(stagewise.compose([*job, f"trainer.resume={first}"]), tmp_path / "resumed").run_dir
    assert len(losses(resumed)) == 2 and read_json(resumed, "adapter/stagewise.json")["model"]["revision"] == OLD
    assert stagewise.compose([f"from_run={resumed}"]).model.revision == OLD
    assert stagewise.compose([f"from_run={resumed}", "model.name=lab/other"]).model.revision is None
    built = stagewise.build_model(stagewise.compose([*job[:-2], f"model.weights={first}"])).eval()
    assert torch.equal(built(torch.tensor([[4, 9, 2]])).logits, before)


def test_a_nested_setting_changes_alone():
    config = library().AutoConfig.for_model("mistral3", text_config={"model_type": "mistral", "hidden_size": 64})
    expected = config.to_dict()
    expected["text_config"]["attention_dropout"] = 1.0
    expected["text_config"]["rope_parameters"]["rope_theta"] = 5.0
    change_settings(config, {"text_config": {"attention_dropout": 1, "rope_parameters": {"rope_theta": 5}}}, "it")
    assert repr(config.to_dict()) == repr(expected)
    for changes, words in (
        ({"text_config": {"hiden_size": 1}}, r"model.config.text_config.hiden_size=1: .*hidden_size"),
        ({"rms_norm_eps": 1}, "Did you mean model.config.text_config.rms_norm_eps"),
        ({"text_config": {"rope_theta": 1}}, "Did you mean model.config.text_config.rope_parameters.rope_theta"),
        ({"text_config": 1}, "that is a section"),
        ({"to_dict": 1}, "has no such setting"),
        ({"text_config": {"hidden_size": {"a": 1}}}, "has no keys"),
    ):
        with pytest.raises(StagewiseError, match=words):
            change_settings(config, changes, "it")


def test_fewer_layers_and_ropes_older_word_give_transformers_model(tmp_path):
    folder = save_chat_model(tmp_path / "model", "gemma2")  # it lists a kind for each layer
    job = [*lora_overrides(folder, chats_file(tmp_path)), "adapter=none", "model.partial_weights=true"]
    changes = ["+model.config.num_hidden_layers=1", "+model.config.rope_scaling={type:linear,factor:4.0}"]
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    settings = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "rope_parameters": rope}
    expected = library().AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)
    built, tokens = stagewise.build_model(stagewise.compose([*job, *changes])), torch.arange(9, 18)[None]
    torch.testing.assert_close(built.eval()(tokens).logits, expected(tokens).logits)
    for change, words in (("hidden_act=no", "know or lacks 'no'"), ("num_attention_heads=3", "not a multiple")):
        job[1] = f"model.name={save_chat_model(tmp_path / 'llama')}"
        with pytest.raises(StagewiseError, match=f"model.config=.*cannot build.*{words}"):
            stagewise.build_model(stagewise.compose([*job, f"+model.config.{change}"]))


def test_every_tokenizers_files_are_kept_and_none_of_the_users(tmp_path):
    sources = Path(library().__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.search(r"^VOCAB_FILES_NAMES = (\{.*?\})", file.read_text(), re.S | re.M) for file in sources)
    names = {name for table in filter(None, tables) for name in re.findall(r'"([\w.-]+\.\w+)"', table[1])}
    names |= {"generation_config.json", "video_preprocessor_config.json", "chat_template.json", "tekken.json"}
    for name in {*names, "config.json", "model.safetensors.index.json", "patients.json", "tokenized.json", "notes.txt"}:
        (tmp_path / name).touch()
    assert {Path(file).name for file in companions(tmp_path)} == names > {"source.spm", "vocab.txt"}


@pytest.mark.parametrize("place", ["template", "last chat", "text", "prompt", "label column", "nowhere"])
def test_a_token_beyond_the_embedding_is_refused_at_once(tmp_path, place):
    model = save_chat_model(tmp_path / "model", template="<note> " * (place == "template") + TEMPLATE)
    tokenizer = library().AutoTokenizer.from_pretrained(model)
    row = len(tokenizer)
    tokenizer.add_tokens(["<note>"])
    tokenizer.save_pretrained(model)
    late = [[{"role": "user", "content": "w1"}, {"role": "assistant", "content": "<note>"}]] * (place == "last chat")
    job = lora_overrides(model, chats_file(tmp_path, *late))
    (file := tmp_path / "lines.txt").write_text(
        "w0,w9\n" + "w1 w2 w3,w4\n" * 40 + "w1 <note> w2 w3 w1 w2 w3 w1 w2 w3,w5\n"
    )
    job += {
        "text": ["data=text", f"data.path={file}", "data.length=4"],
        "prompt": ["action=generate", f"data.path={file}"],
        "label column": ["data=csv", f"data.path={file}", "data.target=w9"],
    }.get(place, [])
    datasets = Datasets(make_spec(stagewise.compose(job)), None)
    if place == "nowhere":
        assert datasets.sample().samples == 4
        return
    with pytest.raises(StagewiseError, match=f"<note>, which needs row {row}.*" + re.escape('new_tokens=["<note>"]')):
        datasets.sample()
