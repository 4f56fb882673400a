"""Every tensor of a pretrained model and of its files is accounted for, and no pretrained weight stays random."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stagewise
from stagewise import StagewiseError
from stagewise.storage.resolved_model import PretrainedFiles, ResolvedModel
from stagewise.storage.starting_point import StartingPoint
from stagewise.storage.tensor_files import StoredTensor

from support.chats import open_model, save_chat_model
from support.families import FAMILIES, SHARED_EXPERTS
from support.runs import compose, small_data

pytestmark = pytest.mark.usefixtures("transformers_imported")
TOKENS = torch.arange(3, 12)[None]
EXPERT = "model.layers.1.mlp.experts.2"


def build(folder, *overrides, task="causal_lm", train=None):
    data = small_data(train=train or {"_target_": "support.families.samples", "task": task}, batch_size=4)
    given = ["model=huggingface", f"model.name={folder}", f"model.task={task}", *overrides]
    return stagewise.build_model(compose(folder.parent, *given, data=data)).eval()


def edit(folder, without=(), added=()):
    tensors = {name: own.clone() for name, own in load_file(folder / "model.safetensors").items()}
    for name in without:
        del tensors[name]
    save_file(tensors | {name: torch.ones(2) for name in added}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", SHARED_EXPERTS)
def test_a_new_adapter_leaves_a_model_with_shared_experts_as_it_was(tmp_path, family):
    folder = save_chat_model(tmp_path / "model", family)
    model = build(folder, "adapter=lora")
    torch.testing.assert_close(model(TOKENS).logits, open_model(folder)[0](TOKENS).logits, atol=1e-4, rtol=1e-4)
    adapted = [name for name, own in model.named_modules() if hasattr(own, "lora_A")]
    assert any("shared_expert" in name for name in adapted) and not any(".experts" in name for name in adapted)


@pytest.mark.parametrize(
    ("without", "added", "overrides", "words"),
    [
        (["model.layers.0.self_attn.q_a_proj.weight"], [], [], r"random \(1 tensor\): model.layers.0.self_attn.q_a"),
        (["model.layers.1.mlp.gate.e_score_correction_bias"], [], [], "random.*e_score_correction_bias"),
        (["lm_head.weight"], [], ["adapter=lora"], "random.*lm_head.weight"),
        ([f"{EXPERT}.up_proj.weight"], [], [], "gate_up_proj cannot be put together"),
        ([f"{EXPERT}.down_proj.weight"], [], [], r"down_proj is stored as \[3, 16, 8\]"),
        ([], ["model.layers.0.mlp.up_proj.bias"], [], "only stored.*up_proj.bias"),
        ([], ["value_head.weight"], [], "only stored.*value_head.weight"),
        ([], [], ["+model.config.first_k_dense_replace=2"], "(?s)random.*layers.1.mlp.gate_proj.*only stored"),
    ],
)
def test_what_does_not_match_is_refused_by_name(tmp_path, without, added, overrides, words):
    folder = edit(save_chat_model(tmp_path / "model", "deepseek_v3"), without, added)
    with pytest.raises(StagewiseError, match=words):
        build(folder, *overrides)


def test_partial_weights_loads_what_fits(tmp_path):
    folder = save_chat_model(tmp_path / "model")
    model = build(folder, "+model.config.num_hidden_layers=1", "model.partial_weights=true")
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1, dtype=torch.float32)
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)


def test_what_publishers_add_is_passed_over(tmp_path):
    added = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight"]
    folder = edit(save_chat_model(tmp_path / "model", "deepseek_v3", num_nextn_predict_layers=1), added=added)
    save_file({"layers.0.attention.wq.weight": torch.ones(2)}, folder / "consolidated.safetensors")
    torch.testing.assert_close(build(folder)(TOKENS).logits, open_model(folder)[0](TOKENS).logits, atol=1e-4, rtol=0)


def test_a_new_head_does_not_excuse_a_hole_in_the_body(tmp_path):
    config = transformers.BertConfig(**FAMILIES["text_classification"]["bert"])
    transformers.BertForMaskedLM(config).save_pretrained(folder := tmp_path / "model")
    assert build(folder, task="text_classification").bert.pooler
    edit(folder, ["bert.encoder.layer.1.output.dense.bias"], ["bert.encoder.layer.2.output.dense.bias"])
    with pytest.raises(
        StagewiseError, match=r"\(1 tensor\): bert.encoder.layer.1.*\n.*\(1 tensor\): bert.encoder.layer.2"
    ):
        build(folder, task="text_classification")


def test_a_classifier_whose_body_has_no_prefix_gets_a_new_head_and_adapters_in_its_body(tmp_path):
    sizes = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 3, "vocab_size": 8, "pad_token_id": 0}
    sizes |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    published = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    published.save_pretrained(folder := tmp_path / "model")
    model = build(
        folder, "adapter=lora", task="audio_classification", train={"_target_": "support.pretrained.spectrograms"}
    )
    trained = {
        name.partition(".")[0] for name, own in model.named_parameters() if own.requires_grad and "lora" not in name
    }
    assert trained == {"projector", "classifier"}
    torch.testing.assert_close(model.encoder.layers[1].fc1.weight, published.model.encoder.layers[1].fc1.weight)


@pytest.mark.parametrize("overrides", [[], ["adapter=lora"]])
def test_an_output_layer_with_its_own_values_is_not_tied_as_in_flan_t5(tmp_path, overrides):
    config = transformers.T5Config(**FAMILIES["seq2seq_lm"]["t5"], tie_word_embeddings=False)
    published = transformers.T5ForConditionalGeneration(config).eval()
    published.lm_head.weight = torch.nn.Parameter(torch.randn_like(published.lm_head.weight))
    published.save_pretrained(folder := tmp_path / "model")
    model, given = build(folder, *overrides, task="seq2seq_lm"), {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    model.save_pretrained(tmp_path / "saved")
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(**given).logits
    for other in (model, transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(other(**given).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_weight_that_building_the_model_has_renamed_is_refused():
    start, stored = StartingPoint(None, None), {"experts.down_proj": StoredTensor("file", "F32", [2], 0, 8)}
    model = ResolvedModel({}, None, "auto", (), (), None, False, name="some/model", files=PretrainedFiles(stored))
    with pytest.raises(StagewiseError, match=r"no place for experts\.down_proj"):
        start.tensors(model, {"experts.wrapped.down_proj": [2]}, {}, False, "")
