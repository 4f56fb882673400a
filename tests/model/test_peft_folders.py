"""A LoRA folder that PEFT wrote gives PEFT's logits, trains on as under PEFT, and merges to the same model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.model.peft_folder import open_adapter

from support import family_trial
from support.chats import conversations, lora_overrides, open_model, padded, save_chat_model, write_jsonl
from support.families import VOCABULARY
from support.in_process import InProcess
from support.needs import long
from support.runs import losses
from support.tiny_models import save_tiny_model

CHATS = conversations(4)
TIED, BIASES = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# The settings of the adapter, and those of the model.
CASES = {
    "rslora": ({"use_rslora": True}, {}),
    "dora": ({"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}, BIASES),
    "dora on Conv1D": ({"use_dora": True, "target_modules": ["c_attn"], "fan_in_fan_out": True}, {"family": "gpt2"}),
    "patterns": ({"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"^model\.layers\.1.*q_proj": 3}}, {}),
    "some layers": ({"layers_to_transform": [1], "exclude_modules": ["v_proj"]}, {}),
    "all biases": ({"bias": "all"}, BIASES),
    "its layers' biases": ({"bias": "lora_only", "lora_bias": True}, BIASES),
    "saved head": ({"modules_to_save": ["lm_head", "norm"]}, TIED),
    "saved embedding": ({"modules_to_save": ["embed_tokens"]}, TIED | {"new": 3}),
    "both saved": ({"modules_to_save": ["embed_tokens", "lm_head"]}, TIED),
    "both saved and tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "adapted head": ({"target_modules": ["q_proj", "lm_head"]}, TIED),
    "grown": ({}, {"new": 3}),
    "grown and adapted": ({"target_modules": ["q_proj", "embed_tokens"]}, TIED | {"new": 3}),
    "new tokens": ({"trainable_token_indices": [0, 12, VOCABULARY + 1]}, TIED | {"new": 3}),
    "tokens by layer": ({"trainable_token_indices": {"embed_tokens": [4, 12], "lm_head": [2]}}, {}),
    "scaled tokens": ({"trainable_token_indices": [4, 12]}, {"family": "gemma2"}),
    "experts": ({"target_parameters": EXPERTS, "rank_pattern": {"down_proj": 3}}, {"family": "qwen2_moe"}),
    "only a router": ({"target_modules": [], "target_parameters": ["mlp.gate.weight"]}, {"family": "qwen2_moe"}),
    "all linear and experts": ({"target_modules": "all-linear"}, {"family": "mixtral"}),
    "transposed experts": ({"target_parameters": EXPERTS}, {"family": "gpt_oss"}),
    "batched experts": ({"target_parameters": ["experts.down_proj"]}, {"family": "llama4_text"}),
    "pickled": ({}, {"pickled": True}),
    "pissa": ({"init_lora_weights": "pissa", "rank_pattern": {"v_proj": 3}}, {}),
    "olora": ({"init_lora_weights": "olora"}, {}),
    "mica": ({"init_lora_weights": "mica"}, {}),
}
QUICK = ("dora", "patterns", "saved embedding", "new tokens", "experts", "pissa")


def save_adapter(directory, settings, family="llama", new=0, pickled=False, **changes):
    """The config of a job that starts from such an adapter, PEFT's own model, and a batch."""
    peft, name = library("peft"), save_chat_model(directory / "model", family, **changes)
    (model, tokenizer), chats = open_model(name), CHATS
    if new:
        tokenizer.add_tokens([f"new{number}" for number in range(new)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(directory / "peft")
        chats = [[turn | {"content": turn["content"] + " new1"} for turn in chat] for chat in CHATS]
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]} | settings)
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in (parameter for parameter in tuned.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(directory / "peft", safe_serialization=not pickled)
    file = write_jsonl(directory / "chats.jsonl", ({"messages": chat} for chat in chats))
    return [*lora_overrides(name, file), f"adapter.weights={directory / 'peft'}"], tuned, padded(tokenizer, chats)


def assert_same_logits(model, expected, batch):
    torch.testing.assert_close(model.eval()(**batch).logits, expected.eval()(**batch).logits, atol=5e-4, rtol=1e-4)


def steps_of(model, batch, count=2):
    optimizer, history = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02), []
    for _ in range(count):
        (loss := model.train()(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


@pytest.mark.parametrize("case", [case if case in QUICK else long(case) for case in CASES])
def test_a_folder_gives_pefts_logits_steps_and_merged_model(tmp_path, case):
    job, tuned, batch = save_adapter(tmp_path, CASES[case][0], **CASES[case][1])
    run = InProcess(job)
    assert_same_logits(open_model(run.merged(tmp_path / "merged"))[0], tuned, batch)
    stagewise.build_model(stagewise.compose(job)).save_pretrained(tmp_path / "saved")
    open_model(tmp_path / "merged")[1].save_pretrained(tmp_path / "saved")
    assert_same_logits(open_model(tmp_path / "saved")[0], tuned, batch)
    assert_same_logits(model := run.as_a_worker_holds_it(), tuned, batch)
    assert steps_of(model, batch) == pytest.approx(steps_of(tuned, batch), abs=2e-4)
    assert_same_logits(model, tuned, batch)


WHOLE_RUNS = {
    "head": ({"modules_to_save": ["lm_head"], "use_dora": True, "bias": "all"}, TIED | BIASES | {"new": 3}),
    "tokens": ({"trainable_token_indices": [12, VOCABULARY + 1], "init_lora_weights": "pissa"}, TIED | {"new": 3}),
    "experts": ({"target_parameters": EXPERTS}, {"family": "qwen2_moe", "pickled": True}),
}


@pytest.mark.parametrize("case", map(long, WHOLE_RUNS))
def test_a_run_trains_on_and_its_results_open_without_the_folder(tmp_path, transformers_imported, case):
    job, tuned, batch = save_adapter(tmp_path, WHOLE_RUNS[case][0], **WHOLE_RUNS[case][1])
    job += ["optimizer=sgd", "optimizer.lr=0.02", "optimizer.momentum=0", "trainer.steps=2", "adapter.merge=true"]
    run_dir = stagewise.train(stagewise.compose(job), tmp_path / "run").run_dir
    assert losses(run_dir) == pytest.approx(steps_of(tuned, batch), abs=2e-4)
    shutil.rmtree(tmp_path / "peft")
    by_peft = library("peft").AutoPeftModelForCausalLM.from_pretrained(run_dir / "adapter", dtype=torch.float32)
    ours = [stagewise.load_model(run_dir / folder) for folder in ("adapter", "weights")]
    again = [stagewise.build_model(stagewise.compose([f"from_run={run_dir / name}"])) for name in ("", "weights")]
    for model in (by_peft, open_model(run_dir / "weights")[0], *ours, *again):
        assert_same_logits(model, tuned, batch)


def test_an_adapter_on_each_expert_from_before_they_were_fused(tmp_path):
    job, _, batch = save_adapter(tmp_path, {}, "mixtral")
    published = load_file(tmp_path / "model" / "model.safetensors")
    tensors = {}
    for name in (name for name in published if ".experts." in name):
        up, down = (0.2 * torch.randn(shape) for shape in ((len(published[name]), 2), (2, published[name].shape[1])))
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    save_file(tensors, tmp_path / "peft" / "adapter_model.safetensors")
    change_config(tmp_path, target_modules=["w1", "w2", "w3"])
    expected = open_model(tmp_path / "model", tmp_path / "peft")[0]
    assert (expected(**batch).logits - open_model(tmp_path / "model")[0](**batch).logits).abs().max() > 0.01
    assert_same_logits(stagewise.build_model(stagewise.compose(job)), expected, batch)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "gemma3",
            {"model.language_model.": "language_model.model.", "model.vision_tower.": "vision_tower.vision_model."},
        ),
        long("qwen2_5_vl", {"model.language_model.": "model.", "model.visual.": "visual."}),
        long("jamba", {}),
    ],
)
def test_all_linear_layers_even_those_never_called_or_under_older_names(tmp_path, family, older):
    folder, peft = save_tiny_model(tmp_path / "model", family), library("peft")
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    (tuned := peft.get_peft_model(family_trial.open_whole(folder, family), settings)).save_pretrained(tmp_path / "peft")
    tensors = load_file(file := tmp_path / "peft" / "adapter_model.safetensors")
    for now, was in older.items():
        tensors = {name.replace(f"_model.model.{now}", f"_model.model.{was}"): own for name, own in tensors.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    run = InProcess([*family_trial.job(folder, tmp_path), f"adapter.weights={tmp_path / 'peft'}"])
    assert_same_logits(run.as_a_worker_holds_it(), tuned, {"input_ids": torch.arange(5, 12)[None], "use_cache": False})


def change_config(directory, **changes):
    file = directory / "peft" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_folders_dropout_holds_unless_another_is_typed(tmp_path):
    job = save_adapter(tmp_path, {"lora_dropout": 0.25})[0]
    dropouts = [InProcess([*job, *typed]).model.adapter.dropout for typed in ([], ["adapter.dropout=0"])]
    assert dropouts == [0.25, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, {"on": True}) for name in ("arrow_config", "use_bdlora", "kasa_config", "velora_config")],
        *[("init_lora_weights", kind) for kind in ("pissa_niter_4", "corda", "astra", "lora_ga")],
        *[("monteclora_config", {"on": True}), ("megatron_config", {"on": True}), ("layer_replication", [[0, 1]])],
        *[("alora_invocation_tokens", [3]), ("use_qalora", True), ("of_a_later_peft", 1), ("peft_type", "IA3")],
        *[("rank_pattern", {"(": 2}), ("r", "two")],
    ],
)
def test_what_cannot_be_right_is_refused_by_name(tmp_path, name, value):
    library("peft").LoraConfig(target_modules=["q_proj"]).save_pretrained(tmp_path / "peft")
    save_file({}, tmp_path / "peft" / "adapter_model.safetensors")
    assert open_adapter(str(tmp_path / "peft")).config["r"] == 8  # so every default is accounted for
    change_config(tmp_path, **{name: value})
    with pytest.raises(StagewiseError, match=f" {name}="):
        open_adapter(str(tmp_path / "peft"))


def test_a_pickle_with_code_and_a_tied_adapter_are_refused(tmp_path):
    tied = {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}
    job, tuned, batch = save_adapter(tmp_path, tied, pickled=True, **TIED)
    with pytest.raises(StagewiseError, match="ensure_weight_tying=true"):
        InProcess(job)
    assert_same_logits(stagewise.build_model(stagewise.compose([*job, "action=predict"])), tuned, batch)
    torch.save({"code": print}, tmp_path / "peft" / "adapter_model.bin")
    with pytest.raises(StagewiseError, match="no code in it is run"):
        InProcess(job)
