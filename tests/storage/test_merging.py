"""Models with shared experts train, merge and generate as under PEFT, and a merged model is the trained one."""

import pytest
import torch
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError

from support.chats import (
    assert_like_peft,
    conversations,
    generated,
    greedy,
    lora_overrides,
    open_model,
    padded,
    save_chat_model,
    train_with_peft,
    write_jsonl,
)
from support.datasets import vectors
from support.in_process import InProcess
from support.needs import long
from support.runs import compose, layer, small_data, small_model

pytestmark = pytest.mark.usefixtures("transformers_imported")
CHATS = conversations(4)


def config_of(directory, family, *overrides, **changes):
    file = write_jsonl(directory / "chats.jsonl", ({"messages": chat} for chat in CHATS))
    job = lora_overrides(save_chat_model(directory / "model", family, **changes), file)
    job += ["optimizer=sgd", "optimizer.lr=0.02", "trainer.steps=2", "adapter.merge=true", "trainer.microbatches=2"]
    return stagewise.compose([*job, *overrides])


@pytest.mark.long
def test_shared_experts_train_merge_and_generate(tmp_path):
    config = config_of(tmp_path, "qwen2_moe")
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    base, tokenizer = open_model(config.model.name)
    targets = [name for name, own in base.model.named_modules(prefix="model") if type(own) is torch.nn.Linear]
    assert_like_peft(run_dir, train_with_peft(config, CHATS, targets=targets))
    adapted, batch = open_model(config.model.name, run_dir / "adapter")[0], padded(tokenizer, CHATS)
    for other in (
        open_model(run_dir / "weights")[0],
        *(stagewise.load_model(run_dir / name) for name in ("adapter", "weights")),
    ):
        torch.testing.assert_close(other(**batch).logits, adapted(**batch).logits, atol=1e-4, rtol=1e-4)
    merged = {name for file in run_dir.glob("weights/*.safetensors") for name in load_file(file)}
    assert {name for name in load_file(tmp_path / "model" / "model.safetensors") if ".experts." in name} <= merged
    asked = ["action=generate", f"from_run={run_dir}", 'generate.prompt="w1 w2 w3"', "generate.max_new_tokens=5"]
    stagewise.train(stagewise.compose([*asked, "trainer.threads=1"]), tmp_path / "answer")
    assert generated(tmp_path / "answer")[0]["text"].strip() == greedy(adapted, tokenizer, "w1 w2 w3", 5)


@pytest.mark.parametrize(
    ("family", "form", "changes"),
    [
        long("qwen2_moe", "nf4", {}),
        long("gpt2", "int8", {}),
        ("llama", "bf16", {"dtype": torch.float32}),
    ],
)
def test_a_merged_model_gives_what_the_run_evaluated(tmp_path, family, form, changes):
    validation = [f"data.val_path={tmp_path / 'chats.jsonl'}"]
    config = config_of(tmp_path, family, f"model.frozen_dtype={form}", *validation, **changes)
    config.data.val = stagewise.compose(["data=chat", *validation, f"data.path={config.data.path}"]).data.val
    result = stagewise.train(config, tmp_path / "run")
    merged, tokenizer = open_model(result.run_dir / "weights")
    batch = padded(tokenizer, CHATS)
    assert merged(**batch).loss.item() == pytest.approx(result.val_loss, abs=2e-5)
    logits = stagewise.load_model(result.run_dir / "adapter")(**batch).logits
    torch.testing.assert_close(merged(**batch).logits, logits, atol=1e-4, rtol=1e-4)
    on_published_weights = open_model(config.model.name, result.run_dir / "adapter")[0]
    assert (on_published_weights(**batch).logits - logits).abs().max() > 1e-3


@pytest.mark.long
def test_an_adapter_on_one_part_of_a_fused_weight_is_merged(tmp_path):
    config = config_of(tmp_path, "sarvam_moe", "adapter.targets=[v_proj]", "partition=single")
    run_dir = stagewise.train(config, tmp_path / "run").run_dir
    adapted, tokenizer = open_model(config.model.name, run_dir / "adapter")
    batch = padded(tokenizer, CHATS)
    logits = open_model(run_dir / "weights")[0](**batch).logits
    torch.testing.assert_close(logits, adapted(**batch).logits, atol=1e-4, rtol=1e-4)
    assert (open_model(config.model.name)[0](**batch).logits - logits).abs().max() > 0.01


@pytest.mark.long
def test_the_users_own_model_is_merged_as_it_was_quantized(tmp_path, reference):
    model, data = small_model(block=layer("Linear", 16, 16, _repeat_=2)), small_data(val=small_data()["train"])
    given = ["adapter=lora", "adapter.targets=[first]", "adapter.merge=true", "model.frozen_dtype=nf4"]
    given += [f"model.weights={reference(model=model) / 'weights'}", "trainer.steps=3"]
    result = stagewise.train(compose(tmp_path, *given, model=model, data=data), tmp_path / "run")
    inputs, targets = torch.utils.data.default_collate(list(vectors()))
    loss = torch.nn.functional.cross_entropy(stagewise.load_model(result.run_dir / "weights")(inputs), targets)
    assert loss.item() == pytest.approx(result.val_loss, abs=1e-5)


def test_a_merged_model_that_would_lack_a_tensor_is_refused(tmp_path):
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHATS[0]}])
    run = InProcess(lora_overrides(save_chat_model(tmp_path / "model"), file))
    del run.stored["model.norm.weight"]
    with pytest.raises(StagewiseError, match=r"no file holds model\.norm\.weight\."):
        run.merged(tmp_path / "merged")
