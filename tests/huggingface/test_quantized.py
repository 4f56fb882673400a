"""Checkpoints that are already quantized train, merge and generate, and fused experts are adapted in any format."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import stagewise
from stagewise import StagewiseError
from stagewise.common.extras import library
from stagewise.kernels.frozen_weight import FrozenWeight

from support.chats import (
    conversations,
    generated,
    greedy,
    lora_overrides,
    open_model,
    padded,
    save_chat_model,
    write_jsonl,
)
from support.in_process import InProcess
from support.needs import long
from support.runs import losses

CHATS = conversations(4)
SIZES = {"hidden_size": 64, "intermediate_size": 96}
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def in_4_bits(name, weight, **options):
    functions = library("bitsandbytes.functional")
    codes, state = functions.quantize_4bit(weight, **{"quant_type": "nf4"} | options)
    parts = {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    return {name: codes, **parts}, functions.dequantize_4bit(codes, state)


def in_8_bits(name, weight):
    codes, largest, _ = library("bitsandbytes.functional").int8_vectorwise_quant(weight.half())
    stem = name.removesuffix("weight")
    parts = {name: codes, f"{stem}SCB": largest, f"{stem}weight_format": torch.tensor(0, dtype=torch.uint8)}
    return parts, codes * largest[:, None] / 127


def in_mxfp4(name, weight):
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    codes, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 124, shape).byte()
    values = library("transformers.integrations.mxfp4").convert_moe_packed_tensors(codes, scales)
    return {f"{name}_blocks": codes, f"{name}_scales": scales}, values


FORMS = {
    "nf4": ("llama", FOUR_BITS, lambda name, weight: in_4_bits(name, weight.float())),
    "nested nf4 from bf16": ("llama", FOUR_BITS, lambda *given: in_4_bits(*given, compress_statistics=True)),
    "fp4": ("llama", FOUR_BITS, lambda *given: in_4_bits(*given, quant_type="fp4", blocksize=128)),
    "nf4 experts": ("mixtral", FOUR_BITS, in_4_bits),
    "int8": ("llama", {"quant_method": "bitsandbytes", "load_in_8bit": True}, in_8_bits),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4),
}


def save_quantized(directory, form):
    """A job on a quantized model, a plain model with the same values, and a batch."""
    family, settings, quantize = FORMS[form]
    plain = save_chat_model(directory / "plain", family, **SIZES)
    folder, stored, values = shutil.copytree(plain, directory / "model"), {}, load_file(plain / "model.safetensors")
    for name, weight in values.items():
        is_linear = weight.dim() == 2 and ".layers." in name and ".gate." not in name
        is_quantized = weight.dim() == 3 if form == "mxfp4" else is_linear
        parts, values[name] = quantize(name, weight) if is_quantized else ({name: weight}, weight)
        stored |= parts
    save_file(stored, folder / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    model, tokenizer = open_model(plain)
    file = write_jsonl(directory / "chats.jsonl", ({"messages": chat} for chat in CHATS))
    return lora_overrides(folder, file), model, padded(tokenizer, CHATS)


def assert_same_logits(model, expected, batch):
    torch.testing.assert_close(model.eval()(**batch).logits, expected.eval()(**batch).logits, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_checkpoint_keeps_its_values_and_its_size(tmp_path, form):
    job, plain, batch = save_quantized(tmp_path, form)
    assert_same_logits(stagewise.build_model(stagewise.compose(job)), plain, batch)
    assert_same_logits(held := InProcess(job).as_a_worker_holds_it(), plain, batch)
    formats = {type(weight.matrix).__name__ for weight in held.parameters() if isinstance(weight, FrozenWeight)}
    assert formats - {"Floats"} == {{"int8": "EightBits", "mxfp4": "Mxfp4"}.get(form, "FourBits")}


@pytest.mark.parametrize(
    ("form", "overrides"),
    [
        long("nested nf4 from bf16", ["+model.config.rms_norm_eps=1e-6"]),
        long("mxfp4", ["adapter.targets=[all-linear,experts]", "model.offload=always"]),
    ],
)
def test_it_trains_merges_and_generates(tmp_path, transformers_imported, form, overrides):
    job, plain, batch = save_quantized(tmp_path, form)
    job += ["trainer.steps=2", "optimizer.lr=0.01", "adapter.merge=true", *overrides]
    run_dir = stagewise.train(stagewise.compose(job), tmp_path / "run").run_dir
    assert losses(run_dir)[0] == pytest.approx(plain(**batch).loss.item(), abs=2e-4) != losses(run_dir)[1]
    adapted, tokenizer = open_model(tmp_path / "plain", run_dir / "adapter")
    for model in (open_model(run_dir / "weights")[0], stagewise.load_model(run_dir / "adapter")):
        assert_same_logits(model, adapted, batch)
    asked = ["action=generate", f"from_run={run_dir}", 'generate.prompt="w1 w2 w3"', "generate.max_new_tokens=5"]
    stagewise.train(stagewise.compose([*asked, "trainer.threads=1"]), tmp_path / "answer")
    assert generated(tmp_path / "answer")[0]["text"].strip() == greedy(adapted, tokenizer, "w1 w2 w3", 5)


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8", "compressed-tensors"])
def test_another_quantization_is_refused_from_the_config_alone(tmp_path, method):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": {"quant_method": method}})
    )
    with pytest.raises(StagewiseError, match=f"is quantized with {method}.*frozen_dtype=nf4"):
        InProcess(lora_overrides(tmp_path, write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHATS[0]}])))


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("qwen2_moe", "[experts]", {"gate_up_proj", "down_proj"}),
        ("qwen2_moe", "[gate_proj,down_proj]", set()),  # its shared experts have those names
        ("mixtral", "[q_proj,w1,w3]", {"gate_up_proj"}),
    ],
)
def test_adapted_experts_stay_in_nf4_through_a_training_pass(tmp_path, family, targets, adapted):
    name = save_chat_model(tmp_path / "model", family, **SIZES, moe_intermediate_size=80)
    job = lora_overrides(name, write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHATS[0]}]))
    job += [f"adapter.targets={targets}", "adapter.rank=2", "model.frozen_dtype=nf4"]
    run, batch, saved = InProcess(job), padded(open_model(name)[1], CHATS[1:2]), []
    assert {name.rpartition(".")[2] for name in run.model.adapter.parameters} == adapted
    model, rounded = run.as_a_worker_holds_it(), stagewise.build_model(stagewise.compose(job))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(**batch).loss.backward()
    rounded(**batch).loss.backward()
    torch.testing.assert_close(
        *({name: p.grad for name, p in one.named_parameters()} for one in (model, rounded)), atol=1e-4, rtol=1e-3
    )
    experts = [weight for weight in model.parameters() if weight.dim() == 3]
    assert {type(weight.matrix).__name__ for weight in experts} == {"Nf4"}
    sizes = {tuple(sorted(weight.shape[1:])) for weight in experts}
    assert not [one for one in saved if tuple(sorted(one.shape[-2:])) in sizes and not isinstance(one, FrozenWeight)]
