"""Takes one tiny model through LoRA in two stages, merging and generating, against transformers with PEFT."""

import contextlib
import io
import json
import warnings

import torch
import transformers
from safetensors.torch import load_file

import stagewise
from stagewise.common.extras import library

from support.chats import generated, padded, write_jsonl
from support.runs import losses
from support.tiny_models import auto_class


def _chats(*texts):
    return [
        [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(chat.split())]
        for chat in texts
    ]


# Each batch has other lengths, some beyond the models' windows, so that what was traced must hold for all.
BATCHES = _chats("abc de", "abcdefg hijkl mn opqrstu"), _chats("ab cdefghijklm nopq rsta bcd efg", "ij kl")
HELD_OUT = _chats("abcdefghijklmn opq")
_PROMPT, _NEW_TOKENS, _RATE = HELD_OUT[0][0]["content"], 3, 0.02


def open_whole(folder, family):
    """Open a model as its publishers say, and check that each of its tensors is stored, and nothing else."""
    model, info = auto_class(family).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    unaccounted = sorted({*info["missing_keys"], *info["unexpected_keys"], *info["mismatched_keys"]})
    assert not unaccounted, f"{folder.name}/ does not open whole: {unaccounted[:3]}"
    return model.eval()


def logits_of(model, batch):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    if model.config.model_type == "molmo2":  # in training, it must be told that no token is an image's
        inputs["mm_token_type_ids"] = torch.zeros_like(batch["input_ids"])
    logits = model(**inputs, use_cache=False).logits
    assert logits.shape[:2] == batch["input_ids"].shape, "it gives no logits for each token"
    return logits


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(logits_of(model, batch)[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def _only_the_tokens(input_ids, attention_mask=None, **kwargs):
    return {"input_ids": input_ids, "use_cache": False}


def answer_of(model, tokenizer):
    given = tokenizer.apply_chat_template(HELD_OUT[0][:1], add_generation_prompt=True, return_tensors="pt")
    # The model is called as in training. Its own way would give RoBERTa other positions, and XLM a mask token.
    model.prepare_inputs_for_generation = _only_the_tokens
    settings = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": tokenizer.eos_token_id, "do_sample": False}
    output = model.generate(**given, **settings, use_cache=False)
    return tokenizer.decode(output[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def sees_later_tokens(folder, family):
    """Run the model in transformers alone, which raises if it cannot. Return whether it could copy its labels."""
    model, tokenizer = open_whole(folder, family), transformers.AutoTokenizer.from_pretrained(folder)
    batch = padded(tokenizer, BATCHES[0][1:])
    loss_of(model.train(), batch).backward()
    answer_of(model.eval(), tokenizer)
    with torch.no_grad():
        before = logits_of(model, batch)
        batch["input_ids"][0, 6:9] = 30
        return not torch.allclose(logits_of(model, batch)[:, :6], before[:, :6], atol=1e-3)


def job(folder, directory):
    """Return the overrides of two steps, which end with an evaluation, a sample answer and the merge."""
    chats = write_jsonl(directory / "chats.jsonl", ({"messages": chat} for batch in BATCHES for chat in batch))
    held_out = write_jsonl(directory / "held_out.jsonl", ({"messages": chat} for chat in HELD_OUT))
    return [
        *("model=huggingface", f"model.name={folder}", "partition.stages=2"),
        *("adapter=lora", "adapter.rank=4", "adapter.alpha=8", "adapter.merge=true"),
        *("data=chat", f"data.path={chats}", f"data.val_path={held_out}", "data.shuffle=false", "data.batch_size=2"),
        *("optimizer=sgd", f"optimizer.lr={_RATE}", "optimizer.momentum=0"),
        *("trainer.steps=2", "trainer.checkpoint_every=1", "trainer.threads=1"),
        *(f"generate.max_new_tokens={_NEW_TOKENS}", "generate.samples_share=null"),
    ]


def try_family(folder, family, directory, *overrides, generates_apart=True):
    """Raise unless all is as in transformers with PEFT. Return what was printed.

    The run's workers answer a prompt. With `generates_apart`, so does a second run, from the saved adapter.
    """
    config = stagewise.compose([*job(folder, directory), *overrides])
    model, tokenizer = open_whole(folder, family), transformers.AutoTokenizer.from_pretrained(folder)
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        run_dir = (result := stagewise.train(config, directory / "run")).run_dir
        assert len(result.workers) == config.partition.stages and not result.caveats, result.caveats
        adapted = _check_training(result, model, tokenizer)
        _check_merged(open_whole(run_dir / "weights", family), adapted, padded(tokenizer, BATCHES[1]))
        answers = [json.loads((run_dir / "samples.jsonl").read_text().splitlines()[-1])]
        if generates_apart:
            asked = [f"generate.prompt={_PROMPT}", f"generate.max_new_tokens={_NEW_TOKENS}", "trainer.threads=1"]
            asked += ["action=generate", f"from_run={run_dir / 'adapter'}", "partition.stages=2"]
            stagewise.train(stagewise.compose(asked), directory / "answer")
            answers += generated(directory / "answer")
    expected = answer_of(model, tokenizer)  # PEFT has put the adapter into it
    for answer in answers:
        assert answer["text"] == expected, f"it answers {answer['text']!r}, and transformers {expected!r}"
    return shown.getvalue()


def _check_training(result, model, tokenizer):
    """Open the run's adapter in PEFT, and train it anew there. Only its initial values come from stagewise."""
    with warnings.catch_warnings(record=True, action="always") as warned:
        adapted = library("peft").PeftModel.from_pretrained(model, result.run_dir / "adapter", is_trainable=True)
    assert not (missing := [own.message for own in warned if "missing adapter keys" in str(own.message)]), missing
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    stored = load_file(result.run_dir / "adapter" / "adapter_model.safetensors")
    assert len(weights) == len(stored), f"PEFT takes {len(weights)} of the adapter's {len(stored)} tensors"
    trained = {name: weight.detach().clone() for name, weight in weights.items()}
    # B starts at zero, so the first step leaves A as it was.
    files = result.run_dir.glob("checkpoints/step-00000001/weights/*")
    first = {name: tensor for file in files for name, tensor in load_file(file).items()}
    initial = {name: first[name] * (".lora_A." in name) for name in weights}
    model.load_state_dict(initial, strict=False)
    optimizer, history = torch.optim.SGD(weights.values(), _RATE), []
    for chats in BATCHES:
        optimizer.zero_grad()
        (loss := loss_of(adapted.train(), padded(tokenizer, chats))).backward()
        optimizer.step()
        history.append(loss.item())
    history.append(loss_of(adapted.eval(), padded(tokenizer, HELD_OUT)).item())
    torch.testing.assert_close([*losses(result.run_dir), result.val_loss], history, atol=2e-4, rtol=0)
    for name, weight in weights.items():  # by its change, which is small beside any fixed tolerance
        error, change = (trained[name] - weight).norm(), (weight - initial[name]).norm()
        assert error <= 0.01 * change + 1e-6, f"{name} is off by {error:.2g}, and changed by {change:.2g}"
    return adapted


@torch.no_grad()
def _check_merged(merged, adapted, batch):
    tokens = batch["attention_mask"].bool()
    expected = logits_of(adapted, batch)[tokens]
    with adapted.disable_adapter():
        learned = (logits_of(adapted, batch)[tokens] - expected).norm()
    error = (logits_of(merged, batch)[tokens] - expected).norm()
    assert error < 0.01 * learned, f"the merged logits are off by {error:.2g}, and changed by {learned:.2g}"
    state = adapted.get_base_model().state_dict()
    for name, tensor in merged.state_dict().items():  # adapted weights have other names there
        assert name not in state or torch.equal(tensor, state[name]), f"merging has changed {name}"
