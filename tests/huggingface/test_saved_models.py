"""All that a run saves opens in transformers and PEFT, with the run's outputs and class names."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stagewise
from stagewise.common.extras import library
from stagewise.huggingface.library import AUTO_CLASSES

from support.chats import open_model, save_chat_model
from support.families import FAMILIES
from support.needs import long
from support.pretrained import save_tiny
from support.runs import compose, small_data

pytestmark = pytest.mark.usefixtures("transformers_imported")
TOKENS = torch.arange(2, 11)[None]


def config_of(directory, folder, source, *overrides):
    samples = {"_target_": f"support.pretrained.{source}"}
    given = ["model=huggingface", f"model.name={folder}", "adapter=lora", "trainer.steps=2", "partition=single"]
    data = small_data(train=samples, val=samples, batch_size=4)
    return compose(directory, *given, "trainer.microbatches=1", *overrides, data=data)


def opened(auto, folder):
    model, found = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return model


@pytest.mark.parametrize(
    ("kind", "source", "auto", "with_peft"),
    [
        ("distilbert", "texts", "AutoModelForSequenceClassification", "AutoPeftModelForSequenceClassification"),
        long("llama", "texts", "AutoModelForSequenceClassification", "AutoPeftModelForSequenceClassification"),
        long("vit", "images", "AutoModelForImageClassification", "AutoPeftModel"),  # it has a head for seven classes
    ],
)
def test_a_classifier_opens_with_its_three_classes(tmp_path, kind, source, auto, with_peft):
    auto, with_peft = getattr(transformers, auto), getattr(library("peft"), with_peft)
    # By the highest loss, the best step is not the last.
    best = ["trainer.eval_every=1", "trainer.checkpoint_every=1", "trainer.monitor_mode=max", "optimizer.lr=0.002"]
    task = f"model.task={source[:-1]}_classification"
    config = config_of(tmp_path, save_tiny(kind, tmp_path / kind), source, task, "adapter.merge=true", *best)
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    given = {"pixel_values": torch.randn(2, 3, 16, 16)} if source == "images" else {"input_ids": TOKENS.repeat(2, 1)}
    if source == "texts":  # a decoder finds the last token by the padding's id
        given["input_ids"][1, 5:] = 0
    for name in ("best", "adapter") if kind == "distilbert" else ("adapter",):
        ours = stagewise.load_model(run_dir / name)
        ours.save_pretrained(tmp_path / name)
        others = [with_peft.from_pretrained(run_dir / name), auto.from_pretrained(run_dir / name)]
        others += [opened(auto, tmp_path / name), *([opened(auto, run_dir / "weights")] if name == "adapter" else [])]
        for other in others:
            assert other.config.id2label == {0: "ant", 1: "bee", 2: "cat"}
            torch.testing.assert_close(other.eval()(**given).logits, ours(**given).logits, atol=1e-5, rtol=1e-4)
    (base,) = (run_dir / "base").iterdir()
    assert sum(not file.is_symlink() for file in base.glob("*.safetensors")) == (kind == "vit")


@pytest.mark.long
def test_an_adapter_on_other_weights_than_the_published_names_those(tmp_path):
    folder = save_tiny("gpt2", tmp_path / "gpt2")
    other = shutil.copytree(folder, tmp_path / "other")
    for file in other.glob("*.safetensors"):
        save_file({name: own * 2 for name, own in load_file(file).items()}, file, {"format": "pt"})
    config = config_of(tmp_path, folder, "windows", f"model.weights={other}")
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    adapted = library("peft").AutoPeftModelForCausalLM.from_pretrained(run_dir / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, stagewise.load_model(run_dir)(TOKENS).logits)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("gpt2", []), ("qwen2_moe", []), ("llama", ["adapter.targets=[embed_tokens,q_proj]"])],
)
def test_save_pretrained_adds_the_adapter_in(tmp_path, family, overrides):
    folder = save_chat_model(tmp_path / "model", family)
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)
    model = copy.deepcopy(stagewise.build_model(config_of(tmp_path, folder, "windows", *overrides)).eval())
    for own in model.parameters():
        if own.requires_grad:
            torch.nn.init.normal_(own, std=0.1)
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path / "saved")
    saved = opened(transformers.AutoModelForCausalLM, tmp_path / "saved")
    for other in (saved, model):
        torch.testing.assert_close(other(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert saved.generation_config.eos_token_id == [2, 7]
    assert (open_model(folder)[0](TOKENS).logits - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("modernbert", "text_classification", {"task_type": "SEQ_CLS", "target_modules": "all-linear"}),
        ("t5", "seq2seq_lm", {"task_type": "SEQ_2_SEQ_LM", "modules_to_save": ["shared"]}),
    ],
)
def test_a_folder_that_adapts_a_head_or_unties_an_embedding_of_another_task(tmp_path, family, task, settings):
    auto, peft = getattr(transformers, AUTO_CLASSES[task]), library("peft")
    config = transformers.AutoConfig.for_model(family, **FAMILIES[task][family])
    auto.from_config(config).save_pretrained(tmp_path / "model")
    tuned = peft.get_peft_model(opened(auto, tmp_path / "model"), peft.LoraConfig(**settings)).eval()
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "peft")
    given = ["model=huggingface", f"model.name={tmp_path}/model", "adapter=lora", f"adapter.weights={tmp_path}/peft"]
    data = small_data(train={"_target_": "support.families.samples", "task": task}, batch_size=4)
    (built := stagewise.build_model(compose(tmp_path, *given, data=data)).eval()).save_pretrained(tmp_path / "saved")
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {})
    for model in (built, opened(auto, tmp_path / "saved")):
        torch.testing.assert_close(model(**inputs).logits, tuned(**inputs).logits, atol=1e-4, rtol=1e-4)
