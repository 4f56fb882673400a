"""Tiny chat models, chats for them, and transformers with PEFT on padded batches as the oracle."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import stagewise
from stagewise.common.extras import library

from support.families import FAMILIES, SHARED_EXPERTS, VOCABULARY
from support.runs import losses

SPECIAL = ["<pad>", "<unk>", "<end>", "<system>", "<user>", "<assistant>", "<tool>", "<call>", "<think>"]
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIAL))]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% for call in m.tool_calls or [] %}<call> "
    "{{ call.function.name }} {% endfor %}<end> {% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}"
)
_OTHERS = {"gpt_oss": FAMILIES["causal_lm"]["mixtral"]}
_NO_DROPOUT = {"gpt2": ("attn_pdrop", "embd_pdrop", "resid_pdrop"), "opt": ("dropout",)}


def save_chat_model(folder, family="llama", template=TEMPLATE, dtype=torch.bfloat16, **changes):
    import tokenizers
    import transformers

    settings = (FAMILIES["causal_lm"] | SHARED_EXPERTS | _OTHERS)[family] | dict.fromkeys(
        _NO_DROPOUT.get(family, ()), 0.0
    )
    config = transformers.AutoConfig.for_model(
        family, **settings | {"initializer_range": 0.3, "eos_token_id": 2} | changes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(SPECIAL + WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def conversations(count=10, words=WORDS):
    """Of one to three turns each way, and of uneven lengths."""
    chance = random.Random(0)
    return [
        [
            {"role": role, "content": " ".join(chance.choices(words, k=chance.randint(1, 6)))}
            for role in ("user", "assistant") * (1 + number % 3)
        ]
        for number in range(count)
    ]


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def lora_overrides(model, file):
    return [
        *("model=huggingface", f"model.name={model}", "adapter=lora", "data=chat", f"data.path={file}"),
        *("data.val=null", "data.val_fraction=0", "data.shuffle=false", "data.batch_size=4", "trainer.steps=4"),
        "trainer.threads=1",
    ]


def padded(tokenizer, chats):
    def tokens(messages, prompt=False):
        """A finished chat stops at its end token, as generating does."""
        found = tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)
        return found[:-1] if not prompt and found[-2] == tokenizer.eos_token_id else found

    rows, labels = [torch.tensor(tokens(chat)) for chat in chats], []
    for chat, row in zip(chats, rows, strict=True):
        labels.append(torch.full_like(row, -100))
        for turn in range(1, len(chat), 2):
            answer = slice(len(tokens(chat[:turn], prompt=True)), len(tokens(chat[: turn + 1])))
            labels[-1][answer] = row[answer]
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def open_model(name, adapter=None):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model = library("peft").PeftModel.from_pretrained(model, adapter) if adapter else model
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def train_with_peft(config, chats, prepare=lambda model: None, targets=None):
    """Losses and the adapter. Only the adapter's initial values come from stagewise."""
    import hydra.utils

    peft, (model, tokenizer) = library("peft"), open_model(config.model.name)
    prepare(model)
    initial = {name: own for name, own in stagewise.build_model(config).state_dict().items() if "lora_" in name}
    targets = targets or list(config.adapter.targets) or "all-linear"
    model = peft.get_peft_model(model, peft.LoraConfig(r=config.adapter.rank, lora_alpha=32, target_modules=targets))
    assert not model.base_model.model.load_state_dict(initial, strict=False).unexpected_keys
    settings = {key: value for key, value in config.optimizer.items() if key != "groups"}
    optimizer = hydra.utils.instantiate(settings, [own for own in model.parameters() if own.requires_grad])
    size, history = config.data.batch_size, []
    batches = [padded(tokenizer, chats[start : start + size]) for start in range(0, len(chats), size)]
    for step in range(config.trainer.steps):
        loss = model.train()(**batches[step % len(batches)]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history, peft.get_peft_model_state_dict(model)


def adapter_of(run_dir):
    return load_file(run_dir / "adapter" / "adapter_model.safetensors")


def assert_like_peft(run_dir, expected):
    history, adapter = expected
    assert losses(run_dir) == pytest.approx(history[-len(losses(run_dir)) :], abs=1e-4)
    torch.testing.assert_close(adapter_of(run_dir), adapter, atol=1e-4, rtol=0)
    assert max(own.abs().max() for name, own in adapter.items() if "lora_B" in name) > 5e-4


def generated(run_dir):
    return [json.loads(line) for line in (run_dir / "generations.jsonl").read_text().splitlines()]


def greedy(model, tokenizer, prompt, count):
    given = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**given, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
