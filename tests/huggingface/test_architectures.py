"""Vision wrappers and other structures of language models, and the refusal of those that cannot be trained on text."""

import json
import re

import pytest
import torch
import transformers

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.huggingface.build import from_config
from stagewise.inspection.probe.packing import try_packing
from stagewise.storage.resolved_model import ResolvedModel
from stagewise.training.checkpoint.unread import Unread

from support.chats import generated, padded
from support.family_trial import BATCHES, job, logits_of, loss_of, open_whole, try_family
from support.in_process import InProcess
from support.needs import long
from support.tiny_models import save_tiny_model, tiny_config


@pytest.mark.usefixtures("transformers_imported")
@pytest.mark.parametrize(
    ("family", "is_packed"),
    [
        ("mistral3", True),  # in a vision wrapper
        long("qwen3_vl_moe", True),  # with positions on three axes, and fused experts
        long("gemma4", True),  # sliding windows, and layers that share keys and values
        long("qwen3_5", False),  # linear attention, and a class for the text alone beside the wrapper
        long("deepseek_v32", False),  # latent attention over an index of keys, and shared experts
        long("mamba", False),  # a state space
        long("bloom", False),  # an attention of its own
    ],
)
def test_a_structure_trains_merges_and_generates_as_under_peft(tmp_path, family, is_packed):
    shown = try_family(save_tiny_model(tmp_path / "model", family), family, tmp_path, generates_apart=is_packed)
    assert ("Chats are padded" not in shown) == is_packed
    adapter = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    opened = library("peft").AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter")
    assert type(opened.get_base_model()) is type(open_whole(adapter["base_model_name_or_path"], family))


@pytest.mark.long
def test_a_cut_hybrid_answers_a_prompt_of_one_token(tmp_path, transformers_imported):
    folder = save_tiny_model(tmp_path / "model", "qwen3_5_text")
    (folder / "chat_template.jinja").unlink()
    asked = ["action=generate", "model=huggingface", f"model.name={folder}", "generate.prompt=k"]
    result = stagewise.train(stagewise.compose([*asked, "generate.max_new_tokens=4"]), tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode("k", return_tensors="pt")
    expected = open_whole(folder, "qwen3_5_text").generate(tokens, max_new_tokens=4)[0, 1:]
    assert tokens.numel() == 1 and len(result.workers) == 2
    assert generated(result.run_dir)[0]["text"] == tokenizer.decode(expected, skip_special_tokens=True) != ""


def batch_for(folder):
    return padded(transformers.AutoTokenizer.from_pretrained(folder), BATCHES[0])


@pytest.mark.parametrize(("family", "words"), [("gemma3", "vision|projector"), ("mllama", "vision|projector|cross")])
def test_what_is_there_for_images_is_neither_adapted_nor_rounded(tmp_path, family, words):
    folder = save_tiny_model(tmp_path / "model", family)
    built = stagewise.build_model(stagewise.compose([*job(folder, tmp_path), "model.frozen_dtype=int8"])).state_dict()
    adapted = [name for name in built if "lora_" in name]
    assert adapted and not re.search(words, " ".join(adapted))
    held = {name.replace(".base_layer", ""): tensor for name, tensor in built.items()}
    changed = [
        name for name, own in open_whole(folder, family).state_dict().items() if not torch.equal(own, held[name])
    ]
    assert changed and not re.search(words, " ".join(changed))


def test_only_built_in_data_leaves_the_image_encoder_out_of_memory(tmp_path):
    given = job(folder := save_tiny_model(tmp_path / "model", "mistral3"), tmp_path)
    parameters = open_whole(folder, "mistral3").named_parameters()
    encoder = sum(own.nbytes for name, own in parameters if own.dim() > 1 and re.search("vision|projector", name))
    own = [*given, "data.val=null", "~data.train", "+data.train={_target_:support.families.samples,task:causal_lm}"]
    sizes = [sum(layer.state_bytes for layer in InProcess(words).layers) for words in (own, given)]
    held = InProcess(given).as_a_worker_holds_it().parameters()
    unread = sum(weight.nbytes for weight in held if isinstance(getattr(weight, "matrix", None), Unread))
    assert sizes[0] - sizes[1] == unread == encoder > 0


@pytest.mark.long
def test_all_of_a_wrappers_weights_train_across_a_resume_and_keep_the_encoder(tmp_path, transformers_imported):
    folder = save_tiny_model(tmp_path / "model", "mistral3")
    given = [word for word in job(folder, tmp_path) if not word.startswith("adapter")]
    first = stagewise.train(stagewise.compose([*given, "trainer.steps=1"]), tmp_path / "first").run_dir
    run = stagewise.train(stagewise.compose([*given, f"trainer.resume={first}"]), tmp_path / "run").run_dir
    model, tokenizer = open_whole(folder, "mistral3"), transformers.AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for chats in BATCHES:
        optimizer.zero_grad()
        loss_of(model.train(), padded(tokenizer, chats)).backward()
        optimizer.step()
    for trained in (open_whole(run / "weights", "mistral3"), stagewise.load_model(run)):
        torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-5)


def test_an_adapter_of_the_text_model_alone_keeps_that_class(tmp_path):
    folder, peft = save_tiny_model(tmp_path / "model", "qwen3_5"), library("peft")
    alone = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["up_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(alone, settings)).save_pretrained(tmp_path / "adapter")
    run = InProcess([*job(folder, tmp_path), f"adapter.weights={tmp_path / 'adapter'}"])
    merged, batch = run.merged(tmp_path / "merged"), batch_for(folder)
    assert transformers.AutoConfig.from_pretrained(merged).model_type == "qwen3_5_text"
    found = logits_of(open_whole(merged, "qwen3_5_text"), batch)
    torch.testing.assert_close(found, logits_of(adapted.eval(), batch), atol=1e-4, rtol=1e-4)


def test_a_wrappers_adapter_names_no_layer_of_the_text_model_alone(tmp_path):
    adapter = InProcess(job(save_tiny_model(tmp_path / "model", "qwen3_5"), tmp_path)).model.adapter
    assert all(name.startswith("model.language_model.layers.") for name in adapter.pattern)


def test_layers_that_peft_would_not_find_again_get_no_adapter(tmp_path):
    adapter = InProcess(job(save_tiny_model(tmp_path / "model", "mistral_large4"), tmp_path)).model.adapter
    assert adapter.targets and not [name for name in adapter.targets if "shared_experts" in name]


def test_gemma_3n_may_clamp_its_frozen_coefficients(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "gemma3n_text")
    held, batch = InProcess(job(folder, tmp_path)).as_a_worker_holds_it(), batch_for(folder)
    expected = logits_of(open_whole(folder, "gemma3n_text").train(), batch)
    torch.testing.assert_close(logits_of(held.train(), batch), expected, atol=1e-4, rtol=1e-4)


def test_an_index_of_keys_rules_out_packing_however_many_it_lists():
    config = tiny_config("deepseek_v32")
    config.index_topk = 2048
    module = {"_target_": f"{from_config.__module__}.from_config", "task": "causal_lm"}
    module["config"] = config.to_json_string(use_diff=False)
    model = ResolvedModel({}, None, "auto", (), (), None, False, module=module, name="some/model")
    assert try_packing(model, 0, True).obstacle == "this model's layers do not take what packing needs"


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("blip-2", "needs an image"),
        ("idefics", "needs an image"),
        ("florence2", "no language model for text alone"),
        ("musicgen", "writes sounds"),
        ("gemma4_assistant", "only drafts"),
        ("xlnet", "sees the tokens that it should predict"),
        ("paligemma", r"should predict.*\+model\.config\.text_config\.use_bidirectional_attention=null"),
        ("unlimited_ocr", "PEFT cannot put a saved adapter back on"),
        ("reformer", "no gradient to an adapter"),
        ("gemma3n", "pip install timm"),
    ],
)
def test_what_cannot_work_is_refused_from_its_config_alone(tmp_path, monkeypatch, family, words):
    monkeypatch.setattr("transformers.utils.is_timm_available", lambda: False)
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(StagewiseError, match=f"is a {family} model, which .*{words}"):
        stagewise.build_model(stagewise.compose([*job(tmp_path, tmp_path), "model.task=causal_lm"]))


def test_an_encoder_is_no_causal_model_unless_it_is_made_one(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "bert")
    with pytest.raises(StagewiseError, match=r"should predict.*\+model\.config\.is_decoder=true"):
        stagewise.build_model(stagewise.compose([*job(folder, tmp_path), "+model.config.is_decoder=false"]))
